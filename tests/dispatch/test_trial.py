"""The check itself: it accepts whatever keeps the documented tolerances, and little else."""

import random

import pytest
import torch

from sdc_fast import backends
from sdc_fast._dispatch import trial
from sdc_fast._dispatch.candidates import Candidate
from sdc_fast.backends.base import Pass
from tests import harness
from tests.dispatch.steps import served
from tests.harness import Case


def faults(problem, backend):
    """Check each pass alone, and return what was wrong."""
    offered = backends.load(backend).variants
    alone = [(Candidate(which, backend, offered(problem, which)[0]),) for which in Pass]
    comparisons = trial.Trial(problem, (True, True, problem.bias), None).comparisons(alone)
    return [fault for _, compare in comparisons if (fault := compare())]


def test_the_tolerances_are_the_common_suites():
    assert (trial.TOLERANCES, trial.TF32_TOLERANCE) == (harness.TOLERANCES, harness.TF32_TOLERANCE)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.exhaustive)], ids=str)
def test_a_right_kernel_is_never_rejected(seeds, monkeypatch):
    """The CPU's kernels stand in, Winograd among them. Small chunks take the oracle through its loop."""
    monkeypatch.setattr(trial, "CHUNK_ELEMENTS", 2000)
    for seed in seeds:
        case = harness.acceptable("cpu", harness.random_case(random.Random(seed)), "cpu")
        assert not faults(harness.problem_of(case)._replace(whole=seed % 7 == 0 and case.per == "filter"), "cpu"), case


@pytest.mark.parametrize("kernel", [1, 2, 3, 5])
def test_nor_is_one_whose_few_tf32_sums_happen_to_cancel(gpu, kernel):
    def truncated(tensor):
        return (tensor.view(torch.int32) & -8192).view(torch.float32)

    triton = gpu.add("triton", tile=(1, 1))
    plan_forward = triton.plan_forward
    triton.plan_forward = lambda *arguments: (
        lambda x, w, *rest: plan_forward(*arguments)(truncated(x), truncated(w), *rest)
    )
    for channels in range(1, 40):
        case = Case(batch=1, channels=channels, filters=1, kernel=kernel, size=kernel, padding=0, bias=False, tf32=True)
        assert not faults(harness.problem_of(case), "triton"), case
    assert faults(harness.problem_of(case.but(tf32=False)), "triton")


@pytest.mark.parametrize(("share", "count"), [(0.5, 0), (1.5, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_limit_is_the_dtypes_tolerance(gpu, dtype, share, count):
    def spoil(which, result, radii):
        result[0, 0, 0, 0] += share * harness.TOLERANCES[dtype] * result.abs().max()
        return result

    gpu.add("triton", tile=(1, 1)).spoilers["tile"] = spoil
    assert len(faults(harness.problem_of(Case(channels=16, filters=12, dtype=dtype)), "triton")) == count


@pytest.mark.parametrize("spoil", [lambda result: result[:1], torch.Tensor.double, lambda result: None])
def test_a_result_of_another_kind_is_a_fault(gpu, spoil):
    gpu.add("triton", tile=(1, 1)).spoilers["tile"] = lambda which, result, radii: spoil(result)
    assert len(faults(harness.problem_of(Case()), "triton")) == 3


def test_the_oracle_never_widens_more_than_a_few_samples(gpu, monkeypatch):
    monkeypatch.setattr(trial, "CHUNK_ELEMENTS", 2 * 6 * 7 * 6)
    masked, batches = gpu.backends["masked"], []
    masked.spoilers["shared"] = lambda which, result, radii: batches.extend([len(result)] * (which == 0)) or result
    gpu.add("triton", tile=(1, 1))
    assert not faults(harness.problem_of(Case(batch=5)), "triton")
    assert batches == [2, 2, 1]


def test_one_run_of_the_oracle_serves_a_whole_search(gpu):
    exact = []
    gpu.backends["masked"].spoilers["shared"] = lambda which, result, radii: (
        exact.extend([which] * (result.dtype == torch.float64)) or result
    )
    gpu.add("triton", slow=(20, 50), fast=(20, 30))
    assert served(gpu) == ["triton.fast"] * 3
    assert exact == list(Pass)
