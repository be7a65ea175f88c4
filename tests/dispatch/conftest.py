import pytest

from sdc_fast._dispatch import autotune
from tests.dispatch import fakes


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A pretend GPU in a new process with an empty cache. So far it has only masked."""
    device = fakes.Device()
    device.install(monkeypatch)
    device.add("masked", shared=(100, 200))
    monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SDC_FAST_DISABLE", raising=False)
    autotune.forget()
    yield device
    autotune.forget()
