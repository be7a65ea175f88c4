"""`fft` runs wherever torch does, as `masked` does."""

from tests.backends.masked.fixture import fixture, simulated

__all__ = ["fixture", "simulated"]
