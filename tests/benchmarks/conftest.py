import pytest

from benchmarks.run import machine, timing


@pytest.fixture(autouse=True)
def light(monkeypatch):
    """Leave the allocator as the other tests expect it, and time each step once a round."""
    monkeypatch.setattr(timing, "keep_pages", lambda: None)
    monkeypatch.setattr(machine, "keep_pages", lambda: None)
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-9)
