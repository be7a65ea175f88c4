"""Launches of sizes that cannot be run here."""

import math

import pytest

from sdc_fast.backends.base import Pass, partial_sums
from sdc_fast.backends.cuda import plans
from tests.backends.cuda.cases import LAST, REAL, dense, depthwise, problem_of

HUGE = {
    "samples": depthwise(8, 4, 3, batch=2**25),
    "channels": depthwise(2**17, 7, 3, batch=400),
    "pixels": dense(4, 4, 2**15, batch=1),
    "a single row": depthwise(1, (1, 2**30), (1, 3), batch=3),
}


def _launches(problem, which):
    return [plans.launches(problem, which, variant, 132) for variant in plans.tilings(problem, which)]


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
@pytest.mark.parametrize("name", HUGE)
def test_huge_problems_get_wide_offsets_and_a_grid_that_a_card_takes(name, layout):
    problem = problem_of(HUGE[name].but(**layout))
    assert math.prod(problem.input_shape) > 2**31
    for which in Pass:
        for launch in sum(_launches(problem, which), ()):
            assert launch.program.wide_offsets and 0 < launch.blocks < 2**31


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
@pytest.mark.parametrize("name", REAL)
def test_real_layers_get_few_tiled_variants_and_small_partial_sums(name, layout):
    problem = problem_of(REAL[name].but(**layout))
    for which in Pass:
        assert 1 <= len(plans.tilings(problem, which)) <= 2 and "naive" not in plans.tilings(problem, which)
    for launch, _ in _launches(problem, Pass.WEIGHT_GRADIENT):
        maps = math.prod(problem.input_shape) + math.prod(problem.output_shape)
        assert launch.splits * partial_sums(problem) <= maps + plans.SPARE_PARTIALS


def test_a_last_short_batch_needs_no_new_compilation():
    for which in Pass:
        full, short = (_launches(problem_of(REAL["ResNet-32 stage 2"].but(batch=batch)), which) for batch in (128, 80))
        assert {launch.program for launch in sum(full, ())} == {launch.program for launch in sum(short, ())}
