"""What the kernels do, counted in the interpreter: launches, loads and multiply-adds."""

import pytest
import torch

from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
from tests.backends.triton.fixture import interpreter
from tests.backends.triton.offline import run_pass
from tests.harness import Case, encoded, operands, precision, problem_of, run

DENSE = Case(batch=1, channels=64, filters=16, size=4, kernel=5, padding=2, bias=False)
DEPTHWISE = Case(batch=1, channels=4, filters=4, groups=4, size=8, kernel=9, padding=4, bias=False)


def work(case, which, kind=""):
    """Return the record of the launch that does most of the arithmetic."""
    with interpreter() as records, precision(False):
        problem = problem_of(case)
        name = next(name for name in backend.variants(problem, which) if name.startswith(kind))
        tensors = operands(case)
        run_pass(problem, tensors, encoded(tensors), which, name)
    return max(records, key=lambda record: record.products)


@pytest.mark.parametrize("which", Pass)
def test_dense_products_are_in_step_with_the_live_taps(which):
    full, middle, centre, none = (work(DENSE.but(radius=radius), which).products for radius in (2, 1, 0, -1))
    assert centre > 0
    assert (full, middle, none) == (25 * centre, 9 * centre, 0)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("which", Pass)
def test_depthwise_work_falls_with_the_radius(which, layout):
    full, centre, none = (work(DEPTHWISE.but(radius=radius, layout=layout), which) for radius in (4, 0, -1))
    assert full.products >= 3 * centre.products > none.products == 0
    assert full.loaded >= 3 * centre.loaded


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("which", Pass)
def test_fitted_strips_multiply_next_to_no_padding(which, layout):
    """A 13x13 kernel on a 4x4 map: 16 of an output's 169 taps meet the map."""
    case = DEPTHWISE.but(batch=128, size=4, kernel=13, padding=6, radius=6, layout=layout)
    needed = case.batch * case.channels * 16 * 16
    assert needed <= work(case, which).products <= (1.25 if which == Pass.WEIGHT_GRADIENT else 1) * needed


@pytest.mark.parametrize("which", Pass)
def test_toeplitz_products_skip_dead_rows_of_taps(which):
    case = Case(batch=8, channels=1, filters=1, size=64, kernel=31, padding=15, bias=False, dtype=torch.float16)
    full, half, centre = (work(case.but(radius=radius), which, "toeplitz").products for radius in (15, 7, 0))
    assert full >= 1.5 * half >= 4 * centre > 0


@pytest.mark.parametrize("which", Pass)
def test_sorting_skips_what_the_given_order_cannot(which):
    case = DENSE.but(channels=16, filters=128, kernel=3, padding=1, radius=(1, -1), dtype=torch.bfloat16)
    assert 2 * work(case, which, "sorted").products == work(case, which, "dense").products


@pytest.mark.parametrize("which", [Pass.FORWARD, Pass.INPUT_GRADIENT])
def test_each_sample_skips_by_its_own_radii(which):
    case = DENSE.but(batch=2, per="sample")
    mixed = work(case.but(radius=(2,) * 16 + (0,) * 16), which).products
    assert 50 * mixed == 26 * work(case.but(radius=2), which).products


@pytest.mark.parametrize(
    "case",
    [Case(batch=1, channels=16, filters=16, size=16), Case(batch=16, channels=1, filters=1, size=16)],
    ids=["dense", "depthwise"],
)
def test_a_strided_input_gradient_multiplies_no_gaps(case):
    case = case.but(stride=2, radius=1)
    needed = case.batch * case.channels * case.filters * 9 * 8 * 8
    assert work(case, Pass.INPUT_GRADIENT).products == needed


@pytest.mark.parametrize(
    ("case", "forward"),
    [
        (Case(filters=72, size=3, dtype=torch.float16), ["dense_forward"]),  # Staged, and the most launches there are.
        (Case(per="sample"), ["dense_forward"]),
        (Case(per="connection", layout="channels_last"), ["dense_forward"]),
        (Case(filters=4, groups=4), ["depthwise_direct"]),
        (Case(filters=4, groups=4, layout="channels_last"), ["pack_weight", "depthwise_direct"]),
        (
            Case(filters=4, groups=4, kernel=13, padding=6, layout="channels_last", dtype=torch.float16),
            ["toeplitz_prepare", "toeplitz_product"],
        ),
    ],
    ids=repr,
)
def test_launch_budget(case, forward):
    tensors = operands(case.but(scale=True))
    with interpreter() as records:
        run("triton", case, tensors)
    launched = [record.kernel for record in records]
    assert launched[: len(forward)] == forward
    assert 3 <= len(launched) - len(forward) <= 5


@pytest.mark.parametrize(
    ("needs", "backward"),
    [
        ((True, False, False), ["pack_weight", "dense_input_gradient"]),
        ((False, True, True), ["dense_weight_gradient", "sum_partials"]),
    ],
)
def test_only_the_needed_gradients_are_launched(needs, backward):
    case = Case(needs=needs)
    with interpreter() as records:
        run("triton", case, operands(case))
    assert [record.kernel for record in records] == ["dense_forward", *backward]
