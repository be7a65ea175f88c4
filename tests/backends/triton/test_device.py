"""Where the backend runs and why it refuses, and the names of Triton's that it or its fixtures rely on."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from sdc_fast.backends import triton as backend
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.launch import InterpretedKernel
from tests.backends.triton.fixture import interpreter, simulated
from tests.backends.triton.offline import GPUS, planning_for
from tests.harness import Case, check, fixture, operands, problem_of, run

triton = pytest.importorskip("triton")
ON_GPU = problem_of(Case(), "cuda:0")

STOCK_INTERPRETER = """
import pytest, torch
from tests.harness import Case, check

for case in (Case(scale=True, size=4), Case(filters=4, groups=4, size=3, dtype=torch.float16, layout="channels_last")):
    check("triton", case, device="cpu")
with pytest.raises(RuntimeError, match="interpreter computes wrongly in torch.bfloat16"):
    check("triton", Case(dtype=torch.bfloat16), device="cpu")
"""
WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import pytest, torch, sdc_fast

with pytest.raises(RuntimeError, match="Triton cannot be imported"):
    sdc_fast.conv2d(torch.ones(1, 3, 3), torch.ones(1, 1, 3, 3), torch.tensor([1]), backend="triton")
"""


@pytest.mark.parametrize(
    ("script", "interpret"), [(STOCK_INTERPRETER, "1"), (WITHOUT_TRITON, "0")], ids=["stock interpreter", "no Triton"]
)
def test_in_a_fresh_process(script, interpret, pytestconfig):
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize("interpret", ["0", "1"])
def test_cpu_tensors_need_the_interpreter_from_the_start(interpret, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    assert "TRITON_INTERPRET=1 before Python starts" in backend.refusal(problem_of(Case()))


def test_other_devices_are_refused():
    assert "NVIDIA GPU" in backend.refusal(problem_of(Case(), "mps"))
    with mock.patch.object(torch.version, "hip", "7.0"):
        assert "ROCm" in backend.refusal(ON_GPU)


def test_an_old_card_is_refused():
    with planning_for(device.Properties((6, 1), 28, 48 * 1024)):
        assert "8.0 or more, and this card has 6.1" in backend.refusal(ON_GPU)


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    with planning_for(GPUS[80]), mock.patch.object(triton.runtime.driver, "_active", mock.Mock()):
        monkeypatch.setenv("CC", sys.executable)
        assert backend.refusal(ON_GPU) is None
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(tmp_path))
        assert "C compiler" in backend.refusal(ON_GPU)


def test_a_driver_that_does_not_build_is_named(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    with planning_for(GPUS[80]), mock.patch.object(triton.runtime.driver, "_active", mock.Mock()):
        triton.runtime.driver.active.get_current_target = mock.Mock(side_effect=OSError("no Python.h"))
        assert "no Python.h" in backend.refusal(ON_GPU)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_torch_reports_the_shared_memory_that_a_program_can_have():
    assert hasattr(torch._C._CudaDeviceProperties, "shared_memory_per_block_optin")


def test_the_interpreter_fixture_catches_an_access_out_of_bounds():
    case, bind = Case(), InterpretedKernel.bind

    def shortened(*arguments):
        return lambda x, *rest: bind(*arguments)(x.flatten()[:-1], *rest)

    with (
        interpreter(),
        mock.patch.object(InterpretedKernel, "bind", shortened),
        pytest.raises(triton.runtime.errors.InterpreterError, match="out of bounds"),
    ):
        run("triton", case, operands(case))


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 64])
def test_a_side_stream_on_the_last_card(groups):
    if simulated():
        pytest.skip("needs compute capability 8.0")
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    case = Case(batch=32, channels=64, filters=64, groups=groups, size=28, layout="channels_last")
    with fixture("triton"), torch.cuda.stream(torch.cuda.Stream(last)), torch.cuda.device(0):
        first, later = (check("triton", case, device=last) for _ in range(2))
    assert all(map(torch.equal, first, later))
