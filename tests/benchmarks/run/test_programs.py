import math
import time
from unittest import mock

import pytest
import torch

from benchmarks.cases.implementations import implementations
from benchmarks.cases.suites import Case
from benchmarks.cases.workloads import Layer, Network
from benchmarks.run import machine, programs
from sdc_fast._dispatch import select
from sdc_fast.backends import triton
from tests.backends.triton.offline import GPUS, planning_for

CPU = torch.device("cpu")
CASE = Case("dense", Layer(16, 16, 8, 3), 2, precision="bfloat16")


@pytest.fixture
def h100(monkeypatch):
    """Let `auto` weigh Triton's kernels for CPU tensors, as if they were on an H100."""
    monkeypatch.setattr(select, "DEVICE_TYPES", {"triton": "cpu"})
    monkeypatch.setattr(triton, "refusal", lambda problem: None)
    with planning_for(GPUS[90]):
        yield


@pytest.mark.parametrize(
    "case",
    [
        CASE,
        Case("resnet32-eval", Layer(4, 4, 5, 3, rank=3), 1, via="accelerate", training=False, gradients=False),
        Case("resnet32-step", Network("resnet32", 8, (2, 2)), 2, precision="autocast-bfloat16"),
    ],
    ids=str,
)
def test_the_listed_problems_are_those_of_a_real_step(case):
    ways = implementations(case, CPU)
    listed = programs.problems(ways, "NHWC")
    with mock.patch.object(select, "select", wraps=select.select) as spy:
        ways.step(ways.ours("auto", "NHWC"), "NHWC")()
    assert listed and listed == [call.args[1:3] for call in spy.call_args_list]


def test_modes_share_their_programs_and_evaluation_needs_fewer(h100):
    def jobs(*cases):
        return programs.jobs(cases, CPU, math.inf)

    training = jobs(CASE)
    assert training == jobs(CASE, Case(**vars(CASE) | {"mode": "graph"}))
    assert set() < set(jobs(Case(**vars(CASE) | {"gradients": False}))) < set(training)
    assert programs.jobs([CASE], CPU, 0) == []


def test_programs_are_compiled_into_the_disk_cache_by_other_processes(h100, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine, "cores", lambda: 1)
    jobs = [programs.jobs([CASE], CPU, math.inf)[0], ("triton", "no program")]
    outcome = programs.compile_all(jobs, time.time() + 600)
    assert outcome.startswith("1 of 2 programs") and outcome.endswith("and 1 failed")
    assert len(list(tmp_path.glob("*/*.cubin"))) == 1
    assert programs.compile_all(jobs, 0).startswith("0 of 2 programs")
