"""The Toeplitz variants against the reference. These tests run on the GPU if there is one."""

import math
import random

import pytest
import torch

from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
from sdc_fast.backends.triton import toeplitz
from tests import harness
from tests.backends.triton.offline import run_pass, with_processors
from tests.harness import Case, fixture, problem_of


def depthwise(channels, **fields):
    usual = {"channels": channels, "filters": channels, "groups": channels, "scale": True, "dtype": torch.bfloat16}
    return Case(**usual | fields)


IN_PLACE = depthwise(3, batch=4, kernel=11, padding=5, size=(9, 12), radius=(5, 2, -1))
LAST = depthwise(9, batch=3, kernel=(13, 12), padding=(6, 2), size=(5, 21), layout="channels_last", dtype=torch.float16)
CASES = [
    IN_PLACE,
    LAST,
    # Rows of odd length, in blocks side by side.
    depthwise(2, kernel=(15, 9), padding=(0, 8), size=(18, 71), dtype=torch.float32, tf32=True, bias=False),
    # A 1-D layer whose window takes several chunks.
    depthwise(3, batch=40, kernel=(1, 71), padding=(0, 35), size=(1, 150), radius=(35, 9, -1)),
    # Tiles of blocks that meet the padding at different steps, and several splits.
    depthwise(1, batch=96, kernel=(21, 7), padding=(10, 3), size=(40, 24), radius=8),
]


def variants(problem, which):
    return [name for name in backend.variants(problem, which) if name.startswith("toeplitz")]


def check_variants(case, device):
    problem = problem_of(case, device)
    names = dict.fromkeys(name for which in Pass for name in variants(problem, which))
    assert names
    for name in names:
        harness.check("triton", case, name, device=device)


def results(case, tensors):
    """Return y, dx and dw from the first Toeplitz variant of each pass."""
    problem, radii = problem_of(case, tensors.x.device), harness.encoded(tensors)
    y, (dx, _, _), (_, dw, _) = (run_pass(problem, tensors, radii, each, variants(problem, each)[0]) for each in Pass)
    return y.cpu(), dx.cpu(), dw.cpu()


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_variant(case):
    with fixture("triton") as device, with_processors(device, 132):
        check_variants(case, device)


def test_maps_that_need_64_bit_offsets_are_left_to_the_direct_kernels():
    assert not toeplitz.takes(problem_of(IN_PLACE)._replace(batch=2**30))


@pytest.mark.parametrize(("case", "value"), [(IN_PLACE, math.inf), (LAST, math.nan)], ids=["NCHW", "channels-last"])
def test_a_non_finite_value_shows_in_its_own_maps_and_in_no_other(case, value):
    """The zeros of a Toeplitz matrix spread it. It lies at a map's end, beside another map in memory."""
    case = case.but(radius=(5, 2))
    with fixture("triton") as device:
        tensors = harness.operands(case, device)
        wanted = harness.expected(case, tensors)
        tensors.x[1, 0, -1, -1] = tensors.dy[1, 0, 0, 0] = value
        found = results(case, tensors)
    live = harness.live_taps(tensors.radius, tensors.w.shape).cpu()
    for result, clean, own in zip(found, wanted, [(1, 0), (1, 0), (0,)], strict=False):
        others = torch.ones(result.shape, dtype=torch.bool)
        others[own] = False
        assert not result[own].isfinite().all()
        harness.assert_close(result[others], clean[others], case.tolerance)
    assert not found[2][~live].any()


def test_in_float16_the_gradient_at_a_filter_with_no_taps_is_not_used():
    case = LAST.but(radius=(6, -1))
    with fixture("triton") as device:
        tensors = harness.operands(case, device)
        wanted = harness.expected(case, tensors)
        tensors.dy[:, 1::2] = math.inf
        for result, value in zip(results(case, tensors), wanted, strict=False):
            harness.assert_close(result, value, case.tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": torch.float32},
        {"dtype": torch.float64},
        {"per": "sample"},
        {"filters": 6},
        {"stride": 2},
        {"dilation": 2, "padding": 10},
        {"kernel": 5, "padding": 2},
        {"kernel": (11, 3), "padding": 1},
        {"padding": 11},
    ],
    ids=str,
)
def test_layers_that_it_leaves_to_the_direct_kernels(changes):
    assert toeplitz.takes(problem_of(IN_PLACE))
    assert not toeplitz.takes(problem_of(IN_PLACE.but(**changes)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(100))
def test_random_problems(seed):
    rng = random.Random(seed)
    kernel = rng.choice(
        [(rng.randint(7, 33),) * 2, (rng.randint(7, 33), rng.randint(5, 33)), (1, rng.randint(31, 140))]
    )
    padding = tuple(rng.choice((size // 2, rng.randrange(size))) for size in kernel)
    size = [max(k - 2 * p, 1) + rng.randrange(rng.choice((8, 30, 90))) for k, p in zip(kernel, padding, strict=True)]
    dtype = rng.choice((torch.float16, torch.bfloat16, torch.float32))
    case = depthwise(rng.choice((1, 2, 5)), batch=rng.choice((1, 2, 3, 8)), kernel=kernel, padding=padding, seed=seed)
    case = case.but(size=(size[0], size[1] + rng.choice((0, -size[1] % 8))), bias=rng.random() < 0.5)
    case = case.but(layout=rng.choice(harness.LAYOUTS[:2] * 2 + harness.LAYOUTS), dtype=dtype, tf32=dtype.itemsize == 4)
    with fixture("triton") as device, with_processors(device, rng.choice((1, 132))):
        check_variants(case, device)
