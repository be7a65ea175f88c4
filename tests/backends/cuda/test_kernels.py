"""The kernels against the reference: on the GPU if there is one, and otherwise in the emulator."""

import math
import random

import pytest
import torch

from sdc_fast.backends import cuda
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cuda import winograd
from tests import harness
from tests.backends.cuda.cases import HALF, LAST, REAL, SMALL, VARIANTS, dense, depthwise, random_winograd_case

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", SMALL)
def test_every_variant_is_right(name):
    assert harness.check_variants("cuda", SMALL[name])


def test_the_small_cases_reach_every_variant_of_every_pass():
    with harness.fixture("cuda") as device:
        problems = [harness.problem_of(case, device) for case in SMALL.values()]
        reached = {(w, v) for problem in problems for w in Pass for v in cuda.variants(problem, w)}
    # The weight gradient fills its last wave by the number of splits.
    assert reached == {(w, v) for w in Pass for v in VARIANTS} - {(Pass.WEIGHT_GRADIENT, "winograd-fitted")}


@pytest.mark.parametrize("size", [(1, 1), (3, 18), (13, 5), (8, 8), (35, 4), (2, 135)])
@pytest.mark.parametrize("name", ["winograd, several panels and units", "winograd, channels-last"])
def test_one_winograd_program_is_right_at_every_size(name, size):
    harness.check("cuda", SMALL[name].but(size=size, batch=3), "winograd")


@pytest.mark.parametrize("size", [(1, 37), (45, 39), (3, 71)])
@pytest.mark.parametrize("name", ["dense, channels-last, strided", "depthwise_nhwc, strided"])
def test_one_any_size_program_is_right_at_every_size(name, size):
    harness.check(
        "cuda", SMALL[name].but(size=size, batch=1), f"{'direct' if 'dense' in name else 'depthwise_nhwc'}-any"
    )


@pytest.mark.parametrize(
    "radius",
    [1, 0, -1, 0.1, 0.9, (1,) * 32 + (-1,) * 9, (-1,) * 32 + (0,) * 9, (0,) * 35 + (1,)],
    ids=["whole", "centres", "empty", "rate 0.1", "rate 0.9", "last panel empty", "first panel empty", "one whole"],
)
@pytest.mark.parametrize("name", ["winograd, several panels and units", "winograd, channels-last"])
def test_winograd_is_right_for_every_mix_of_radii(name, radius):
    harness.check("cuda", SMALL[name].but(radius=radius, batch=1, bias=radius != 0), "winograd")


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("name", ["winograd, several panels and units", "winograd, channels-last"])
def test_winograd_keeps_a_non_finite_value_in_its_own_sample(name, value):
    """Neighbouring lanes lend each other pixels, and a block goes from sample to sample with the same registers."""
    case = SMALL[name].but(batch=9, radius=(1, 0, -1, 1))
    with harness.fixture("cuda") as device:
        tensors = harness.operands(case, device)
        clean = harness.run("cuda", case, tensors)
        tensors.x[1], tensors.dy[1] = value, value
        y, dx, dw, _ = harness.run("cuda", case, tensors)
    others = torch.arange(case.batch) != 1
    assert torch.equal(y[others], clean[0][others]) and torch.equal(dx[others], clean[1][others])
    assert not y[1, tensors.radius >= 0].isfinite().any() and not dx[1].isfinite().any()
    live = harness.live_taps(tensors.radius, dw.shape)
    assert not dw[live].isfinite().any() and not dw[~live].any()


@pytest.mark.exhaustive
@pytest.mark.parametrize("mean", [0, 3])
def test_winograds_longest_sums_keep_half_the_tolerance(mean):
    for case in (dense(winograd.MAX_SOURCES, 32, 16, batch=2), dense(32, 32, 128, batch=4)):
        case = case.but(radius=1, mean=mean)
        actual = harness.check("cuda", case, "winograd")
        for found, wanted in zip(actual, harness.expected(case, harness.operands(case)), strict=True):
            harness.assert_close(found, wanted, case.tolerance / 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(40))
def test_winograd_is_right_on_random_cases(seed):
    harness.check_variants("cuda", random_winograd_case(seed))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(80))
def test_every_variant_is_right_on_random_cases(seed):
    case = harness.random_case(random.Random(seed), per="filter", batch=seed % 3 + 1)
    if case.dtype == torch.float64 or case.groups < case.channels:
        case = case.but(dtype=torch.float32)
    harness.check_variants("cuda", case)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
@pytest.mark.parametrize("name", ["ResNet-50 stage 2", "ConvNeXt stage 1", "RepLKNet 27x27"])
def test_real_layers_are_right_and_repeat_bit_for_bit(name, layout):
    """A race between threads or blocks shows as a difference between runs."""
    case = REAL[name].but(batch=8, radius=0.5, **layout)
    harness.check_variants("cuda", case)
    tensors = harness.operands(case, "cuda")
    first = harness.run("cuda", case, tensors)
    for _ in range(100):
        assert all(map(torch.equal, first, harness.run("cuda", case, tensors)))


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
def test_an_overflowed_gradient_of_a_filter_with_no_taps_reaches_only_its_bias(layout):
    case = depthwise(4, 6, 3, radius=(1, -1, -1, 0), **layout, **HALF)
    with harness.fixture("cuda") as device:
        tensors = harness.operands(case, device)
        wanted = harness.run("cuda", case, tensors)
        tensors.dy[:, 1:3] = math.inf
        _, dx, dw, db = harness.run("cuda", case, tensors)
    assert torch.equal(dx, wanted[1]) and torch.equal(dw, wanted[2])
    assert db.isinf().tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (harness.Case(per="sample"), "radii"),
        (harness.Case(per="connection"), "radii"),
        (harness.Case(dtype=torch.float16), "depthwise layers only"),
        (depthwise(4, 6, 3, dtype=torch.float64), "got torch.float64"),
    ],
)
def test_refusals_give_their_reason(case, reason):
    with pytest.raises(RuntimeError, match=reason):
        harness.check("cuda", case)


def test_cpu_tensors_are_refused():
    assert "NVIDIA GPU" in cuda.refusal(harness.problem_of(harness.Case()))
