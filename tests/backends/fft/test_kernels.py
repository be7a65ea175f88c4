"""The products of spectra against the reference: on a GPU if there is one, and otherwise on CPU tensors."""

import math
import random

import pytest
import torch

from sdc_fast.backends import fft
from tests import harness
from tests.harness import Case, check_variants, problem_of

BASE = Case(channels=6, filters=6, groups=6, size=(15, 11), kernel=13, padding=6, scale=True)


def run(case, tensors):
    x, w, _, bias, _, dy = tensors
    problem, radii = problem_of(case, x.device), harness.encoded(tensors)
    dx, dw, _ = fft.plan_backward(problem, ("spectra",) * 2, (True, True, False))(dy, x, w, *radii)
    return fft.plan_forward(problem, "spectra")(x, w, bias, *radii), dx, dw


@pytest.mark.parametrize("layout", harness.LAYOUTS)
@pytest.mark.parametrize("dtype", harness.DTYPES, ids=str)
def test_each_dtype_and_layout(dtype, layout):
    check_variants("fft", BASE.but(dtype=dtype, layout=layout, weight_layout=layout))


@pytest.mark.parametrize(
    "changes",
    [
        {"kernel": 31, "padding": 15, "size": 56, "mean": 3.0},
        {"kernel": 31, "padding": 15, "size": 3},  # The kernel sets the transform's size.
        {"kernel": (14, 16), "padding": (13, 0), "size": (5, 21), "bias": False},
        {"kernel": (1, 171), "padding": (0, 85), "size": (1, 300)},
        {"kernel": (171, 1), "padding": (85, 0), "size": (40, 1)},
        {"radius": -1},
        {"radius": 0, "batch": 1},
        {"gradient_layout": "expanded"},
        {"needs": (True, False, False)},
        {"needs": (False, True, True)},
    ],
    ids=str,
)
def test_shapes(changes):
    check_variants("fft", BASE.but(**changes))


@pytest.mark.parametrize("seed", range(12))
def test_random_geometry(seed):
    rng = random.Random(seed)
    kernel = (rng.randint(13, 20), rng.randint(13, 20))
    padding = tuple(rng.randrange(size) for size in kernel)
    size = tuple(max(k - 2 * p, 1) + rng.randrange(12) for k, p in zip(kernel, padding, strict=True))
    check_variants("fft", BASE.but(kernel=kernel, padding=padding, size=size, seed=seed))


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize(("operand", "reached"), [("x", (0, 2)), ("dy", (1, 2)), ("w", (0, 1))])
def test_a_non_finite_value_shows_in_its_own_maps_and_in_no_other(operand, reached, value):
    case = BASE.but(channels=3, filters=3, groups=3, batch=3, radius=(6, 2, 4))
    with harness.fixture("fft") as device:
        tensors = harness.operands(case, device)
    wanted = harness.expected(case, tensors)
    getattr(tensors, operand)[(2, 0, 6, 6) if operand == "w" else (0, 2, 14, 10)] = value
    live = harness.live_taps(tensors.radius, tensors.w.shape).cpu()
    for number, result in enumerate(run(case, tensors)):
        spoilt = torch.zeros(result.shape, dtype=torch.bool)
        if number == 2:
            spoilt[2] = live[2] & (number in reached)
        else:
            spoilt[slice(None) if operand == "w" else 0, 2] = number in reached
        assert torch.equal(~result.isfinite().cpu(), spoilt)
        harness.assert_close(result.cpu()[~spoilt], wanted[number][~spoilt], case.tolerance)


def test_in_float16_the_gradient_at_a_filter_with_no_taps_is_not_used():
    case = BASE.but(dtype=torch.float16, radius=(6, -1))
    with harness.fixture("fft") as device:
        tensors = harness.operands(case, device)
    wanted = harness.expected(case, tensors)
    tensors.dy[:, 1::2] = math.inf
    for result, value in zip(run(case, tensors), wanted, strict=False):
        harness.assert_close(result, value, case.tolerance)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"groups": 1}, "only depthwise"),
        ({"filters": 12}, "one filter a channel"),
        ({"per": "sample"}, "one radius a filter"),
        ({"stride": (1, 2)}, "no stride"),
        ({"dilation": (2, 1)}, "or dilation"),
        ({"kernel": 7}, "too slow"),
        ({"padding": (6, 13)}, "padding as large"),
    ],
    ids=str,
)
def test_refusals(changes, reason):
    assert reason in fft.refusal(problem_of(BASE.but(**changes)))


def test_huge_spectra_are_refused():
    assert "memory" in fft.refusal(problem_of(BASE)._replace(batch=2**20))


@pytest.mark.parametrize(("size", "expected"), [((56, 28), (64, 36)), ((1, 15), (14, 24)), ((7, 9), (14, 16))])
def test_transforms_have_even_lengths_with_small_factors(size, expected):
    assert fft.transform_size(problem_of(BASE.but(size=size))) == expected
