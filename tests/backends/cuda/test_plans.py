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
    return [plans.launches(problem, which, variant, 132) for variant in plans.variants(problem, which, 132)]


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
        variants = plans.variants(problem, which, 132)
        assert (
            2 <= len(variants) <= 3 and "naive" not in variants and plans.any_size_variant(problem, which) in variants
        )
    for launch, _ in _launches(problem, Pass.WEIGHT_GRADIENT):
        maps = math.prod(problem.input_shape) + math.prod(problem.output_shape)
        assert launch.splits * partial_sums(problem) <= maps + plans.SPARE_PARTIALS


def test_a_last_short_batch_needs_no_new_compilation():
    for which in Pass:
        full, short = (_launches(problem_of(REAL["dense 5x5"].but(batch=batch)), which) for batch in (128, 80))
        assert {launch.program for launch in sum(full, ())} == {launch.program for launch in sum(short, ())}


def _any_size_programs(case):
    problem = problem_of(case)
    passes = (plans.launches(problem, which, plans.any_size_variant(problem, which), 28) for which in Pass)
    return {launch.program for launches in passes for launch in launches}


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
@pytest.mark.parametrize("name", ["ResNet-50 stage 1", "dense, stride 2", "ResNeXt", "ConvNeXt stage 1"])
def test_changing_image_sizes_need_few_programs(name, layout):
    cases = [REAL[name].but(size=(50 + 3 * i, 130 - 5 * i), batch=1 + i % 5, **layout) for i in range(16)]
    programs = set().union(*map(_any_size_programs, cases))
    # Three passes and finish.cu. A direct NCHW pass may move the source, the target or both in vectors.
    assert len(programs) == 4 if layout or name.startswith("ResNet") else len(programs) <= 3 * 4 + 1


@pytest.mark.parametrize("multiprocessors", [20, 28, 68, 132])
@pytest.mark.parametrize("name", [name for name in REAL if name.startswith("ResNet-50")])
def test_winograds_last_wave_is_nearly_full_on_any_card(name, multiprocessors):
    problem = problem_of(REAL[name])
    tiles, panels = problem.batch * math.ceil(problem.out_size[0] / 4) ** 2, problem.out_channels // 32
    forward, weight_gradient = (
        plans.launches(problem, which, plans.variants(problem, which, multiprocessors)[0], multiprocessors)[0]
        for which in (Pass.FORWARD, Pass.WEIGHT_GRADIENT)
    )
    units = math.ceil(tiles / dict(forward.program.constants)["UNIT_TILES"]) * panels
    for launch, count in ((forward, units), (weight_gradient, weight_gradient.splits * panels**2)):
        assert launch.blocks <= multiprocessors
        assert count / (math.ceil(count / multiprocessors) * multiprocessors) > 0.85


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
@pytest.mark.parametrize("groups", [1, 256])
@pytest.mark.parametrize("length", [100, 1000])
def test_a_one_dimensional_layer_keeps_most_threads_busy(length, groups, layout):
    problem = problem_of(dense(256, 256, (1, length), (1, 31 if groups > 1 else 3), groups=groups, batch=32, **layout))
    for variant in plans.variants(problem, Pass.FORWARD, 28):
        constants = dict(plans.launches(problem, Pass.FORWARD, variant, 28)[0].program.constants)
        if "TEAMS" in constants:
            strips = constants["TILE_SAMPLES"] * constants["TILE_STRIPS"]
            assert constants["TILE_ROWS"] == 1 and strips * constants["TEAMS"] >= 0.75 * constants["THREADS"], variant
