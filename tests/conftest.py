"""Markers and fixtures for the whole suite."""

import pytest
import torch

from tests import harness


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the long sweeps")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    config.addinivalue_line("markers", "exhaustive: a long sweep, run only with --exhaustive")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory, request):
    """Keep the tests out of the user's own cache. Parallel workers share one, so that each kernel compiles once."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "SDC_FAST_CACHE", str((folder.parent if hasattr(request.config, "workerinput") else folder) / "cache")
        )
        yield


@pytest.fixture(params=harness.BACKENDS)
def backend(request):
    """Each backend's name, and "auto"."""
    return request.param


@pytest.fixture
def device(backend, request):
    """The device on which the backend runs, with its fixture set up for the length of the test."""
    with harness.fixture(backend) as device, harness.precision(tf32=False):
        if request.node.get_closest_marker("gpu") and device.type != "cuda":
            pytest.skip("the backend does not run on this card")
        yield device


@pytest.fixture
def require(backend, device):
    """Skip a case that the backend refuses, and fail if it has no right to."""

    def require(case):
        if reason := harness.allowed_refusal(backend, case, device):
            pytest.skip(reason)

    return require


@pytest.fixture
def check(backend, device, require):
    """`harness.check` for this backend."""

    def check(case):
        require(case)
        return harness.check(backend, case, device=device)

    return check


@pytest.fixture
def full_size(backend, request):
    """Keep a large case off an interpreter or emulator."""
    if harness.simulated(backend) and not request.config.getoption("--exhaustive"):
        pytest.skip("too large to simulate without --exhaustive")
