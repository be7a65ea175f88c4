"""The choice of a backend and a variant for each pass: by rule on a CPU, by checking and timing on a GPU."""
