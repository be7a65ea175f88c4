"""The dense and direct depthwise variants against the reference, and the paths that the common suite does not reach.

These tests run on the GPU if there is one.
"""

import itertools
import math
import random
import re
from unittest import mock

import pytest
import torch

import sdc_fast
from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
from sdc_fast.backends.triton import layer
from tests.backends.triton.offline import with_processors
from tests.harness import (
    Case,
    assert_close,
    check,
    check_variants,
    fixture,
    operands,
    precision,
    problem_of,
    random_case,
)

LAST = {"layout": "channels_last"}
HALF = {"dtype": torch.float16}
BRAIN = {"dtype": torch.bfloat16}


def depthwise(channels, multiplier=1, **fields):
    return Case(channels=channels, filters=channels * multiplier, groups=channels, scale=True, **fields)


DENSE = [
    Case(channels=24, filters=136, size=(5, 7), scale=True, **LAST, **HALF),  # Sorted, with overhanging tiles.
    Case(channels=20, filters=70, size=5, kernel=(5, 3), padding=2, stride=2, scale=True),
    Case(channels=32, filters=144, groups=2, size=5, tf32=True, **LAST),  # Each group is sorted apart.
    Case(channels=8, filters=72, size=(9, 8), per="sample", scale=True, **LAST, **BRAIN),
    Case(channels=40, filters=20, per="sample", stride=(2, 1), **HALF),
    Case(channels=40, filters=36, groups=2, per="connection", scale=True, **LAST, **HALF),
    Case(batch=64, channels=8, filters=8, size=(3, 2), scale=True, **LAST, **BRAIN),  # Samples abreast.
    Case(batch=3, size=13, dtype=torch.float64, scale=True),  # Several splits.
    Case(kernel=(1, 7), padding=(0, 3), scale=True),
    Case(kernel=(6, 3), stride=(3, 2), padding=(4, 0), size=9, scale=True, **LAST),
    Case(kernel=4, stride=(4, 2), dilation=(2, 3), padding=3, size=9),  # Phases that no tap reaches.
    Case(size=(2, 3), stride=5, padding=4),  # More phases than pixels.
    depthwise(3, stride=5, size=11),  # Too sparse for strips.
]
DEPTHWISE = [
    depthwise(72, size=(5, 11), **LAST, **HALF),
    depthwise(3, batch=5, size=(19, 15), kernel=5, padding=2),
    depthwise(6, kernel=7, padding=3, size=(3, 10), **LAST),  # Two bands of lines.
    depthwise(4, 3, kernel=(4, 5), stride=(2, 3), padding=(1, 4), size=11, **LAST, **HALF),
    depthwise(4, 2, kernel=(3, 4), stride=(4, 2), dilation=(3, 2), padding=(5, 2), size=11, dtype=torch.float64),
    depthwise(8, per="sample", kernel=5, padding=2, stride=2, **LAST),
    depthwise(3, 2, per="sample", **HALF),
    depthwise(1, batch=20, size=(9, 30), radius=1, bias=False),  # Several splits.
    depthwise(3, kernel=(9, 7), padding=(4, 3), size=(5, 3)),  # Fitted strips.
    depthwise(4, 2, kernel=(8, 6), padding=(9, 3), size=(3, 4), per="sample", **LAST),
    depthwise(3, batch=19, kernel=(1, 5), stride=(1, 2), padding=(0, 2), size=(1, 21)),  # Samples for rows.
]


@pytest.mark.parametrize("case", DENSE + DEPTHWISE, ids=repr)
def test_every_variant(case):
    check_variants("triton", case)


def test_the_tile_that_only_hopper_takes():
    case = Case(batch=1, channels=128, filters=128, size=(17, 16), radius=(1, 0), bias=False, **LAST, **BRAIN)
    with fixture("triton") as device, with_processors(device, 1) as gpu:
        if gpu.capability[0] != 9:
            pytest.skip("needs compute capability 9")
        for name in ("dense-256x64x128", "dense-256x128x64"):
            check("triton", case, name, device=device)


def test_more_splits_than_lanes():
    case = Case(batch=9, channels=2, filters=3, size=16, needs=(False, True, True), kernel=1, padding=0)
    with fixture("triton") as device, with_processors(device, 132):
        check("triton", case, device=device)


@pytest.mark.parametrize(
    "case", [Case(filters=70, size=3), Case(filters=70, size=3, **LAST, **HALF), Case(size=3)], ids=repr
)
def test_any_two_gradient_variants_work_together(case):
    """They share one staged copy of dy."""
    plan = backend.plan_backward
    with fixture("triton") as device:
        problem = problem_of(case, device)
        for picks in itertools.product(*(backend.variants(problem, which) for which in list(Pass)[1:])):
            with mock.patch.object(backend, "plan_backward", lambda p, _, needs, picks=picks: plan(p, picks, needs)):
                check("triton", case, device=device)


@pytest.mark.parametrize("case", [DENSE[4], DENSE[6], DENSE[8], DEPTHWISE[3], DEPTHWISE[6], DEPTHWISE[10]], ids=repr)
def test_64_bit_offsets(case):
    with mock.patch.object(layer, "needs_wide_offsets", lambda _: True):
        check_variants("triton", case)


def test_a_map_of_more_than_2_to_the_31_elements():
    """Only the four corners are read, so the map's other pages are never touched."""
    side = 46_400
    with fixture("triton") as device:
        x = torch.empty(1, 1, side, side, dtype=torch.float16, device=device)
        corners = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=x.dtype, device=device)
        x[0, 0, :: side - 1, :: side - 1] = corners
        w = x.new_full((1, 1, 1, 1), 2.0, requires_grad=True)
        y = sdc_fast.conv2d(x, w, x.new_zeros(1, dtype=torch.int64), stride=side - 1, backend="triton")
        y.sum().backward()
    assert torch.equal(y[0, 0], 2 * corners)
    assert w.grad.item() == 10


@pytest.mark.parametrize(
    "factors", [(0, 1, 2), (1, 0, 2), (1, 2, 0), (0, 0, 0), (-1, 3, -0.5), (1e-30, 1, 1e20), (1e20, 1e-30, 1)], ids=str
)
def test_ring_factors_of_any_size(factors):
    """The forward kernel divides one ring's factor by the next."""
    with fixture("triton") as device, precision(False):
        x, w, radius, *_ = operands(Case(kernel=5), device)
        scale = torch.tensor(factors, dtype=torch.float32, device=device)
        y = sdc_fast.conv2d(x, w, radius, ring_scale=scale, backend="triton")
    assert_close(y, sdc_fast.reference.conv2d(x.double(), w.double(), radius, ring_scale=scale), 2e-5)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_tap_dead_in_every_sample_gets_no_gradient_from_an_infinite_input(groups):
    with fixture("triton") as device:
        x, w, radius, _, _, dy = operands(Case(filters=4, groups=groups, per="sample", radius=(1, 0)), device)
        x[0, :, 3, 3] = math.inf
        sdc_fast.conv2d(x, w.requires_grad_(), radius, padding=1, groups=groups, backend="triton").backward(dy)
    assert not w.grad[1::2, :, 0].any()
    assert not w.grad[::2].isfinite().any()


def test_an_unknown_variant_is_named():
    with (
        fixture("triton") as device,
        pytest.raises(ValueError, match=r"variant must be one of .*dense-.*got 'fastest'"),
    ):
        backend.plan_forward(problem_of(Case(), device), "fastest")


def test_the_cases_reach_every_kind_of_variant():
    with fixture("triton") as device:
        problems = [problem_of(case, device) for case in DENSE + DEPTHWISE]
        names = {name for problem in problems for which in Pass for name in backend.variants(problem, which)}
    assert {re.sub(r"-[\dx]+", "", name) for name in names} == {
        *("dense", "dense-packed", "sorted", "sorted-packed", "sorted-restored"),
        *("depthwise", "depthwise-packed", "depthwise-fitted"),
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(300))
def test_every_variant_of_random_problems(seed):
    rng = random.Random(seed)
    case = random_case(rng, small=seed % 4 > 0, per=rng.choice(("filter", "filter", "sample", "connection")))
    check_variants("triton", case.but(needs=(True, True, True)))
