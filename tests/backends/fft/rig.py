"""`fft` runs wherever torch does, as `masked` does."""

from tests.backends.masked.rig import rig, simulated

__all__ = ["rig", "simulated"]
