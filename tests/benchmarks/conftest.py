import pytest

from benchmarks.run import machine, measure, timing


@pytest.fixture(autouse=True)
def light(monkeypatch):
    """Leave the allocator as the other tests expect it, and time each step once a round."""
    for module in (timing, machine, measure):
        monkeypatch.setattr(module, "keep_pages", lambda: None)
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-9)
