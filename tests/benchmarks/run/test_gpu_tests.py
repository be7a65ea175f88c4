import math
import time

import pytest

from benchmarks.run import gpu_tests, machine

# The second test "loses the GPU", and the fourth its process.
SUITE = """
import os, time, pytest
from benchmarks.run import machine
lost = []
machine.gpu_is_lost = lambda: bool(lost)
pytestmark = pytest.mark.parametrize("backend", ["cuda"])
def test_first(backend): pass
def test_illegal_access(backend):
    lost.append(True)
    raise RuntimeError("an illegal memory access")
def test_after(backend): assert not lost
def test_crash(backend): os.abort()
def test_away(backend): pytest.skip()
def test_last(backend): pass
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)
    (tmp_path / "pytest.ini").touch()
    return tmp_path


def test_tests_carry_on_after_a_fatal_error_and_keep_its_traceback(folder):
    (folder / "test_few.py").write_text(SUITE)
    (folder / "test_no_gpu.py").write_text("def test_left_out(): 1 / 0")
    (folder / "test_unloadable.py").write_text("import a_missing_package")
    summary, failures = gpu_tests.run(time.time() + 600, [str(folder)])
    assert summary.startswith("3 passed, 3 failed and 1 skipped")
    assert "an illegal memory access" in failures["test_few.py::test_illegal_access[cuda]"]
    assert "crashed" in failures["test_few.py::test_crash[cuda]"]
    assert "a_missing_package" in failures["test_unloadable.py"]


def test_tests_stop_when_the_time_is_up(folder):
    summary, failures = gpu_tests.run(-math.inf, [str(folder)])
    assert "the time ran out" in summary and not failures


@pytest.mark.parametrize(
    ("path", "backend", "markers", "on_h100", "on_pascal"),
    [
        ("tests/test_shapes.py", "auto", set(), True, True),
        ("tests/test_shapes.py", "masked", set(), True, True),
        ("tests/test_shapes.py", "triton", set(), True, False),
        ("tests/test_shapes.py", "cpu", {"gpu"}, False, False),
        ("tests/test_shapes.py", "cuda", {"exhaustive"}, False, False),
        ("tests/test_rings.py", None, set(), False, False),
        ("tests/test_process.py", None, {"gpu"}, True, True),
        ("tests/backends/cuda/test_kernels.py", None, set(), True, True),
        ("tests/backends/cuda/test_compile.py", None, set(), False, False),
        ("tests/backends/cpu/test_kernels.py", None, set(), False, False),
        ("tests/backends/triton/test_kernels.py", None, set(), True, False),
    ],
)
def test_which_tests_are_taken(path, backend, markers, on_h100, on_pascal):
    assert [gpu_tests.is_wanted(path, backend, markers, triton) for triton in (True, False)] == [on_h100, on_pascal]
