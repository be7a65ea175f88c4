"""How it is measured: timing, memory, the backend trace, and the processes of a run."""
