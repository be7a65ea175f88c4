"""The launches and the work that the kernels do, as the emulator counts them."""

import functools

import pytest
import torch

import sdc_fast
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cuda import plans
from tests import harness
from tests.backends.cuda.cases import BFLOAT, LAST, SMALL, dense, depthwise
from tests.backends.cuda.fixture import Emulator, installed

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["dense, several chunks and filter blocks", "depthwise_nhwc, pairs"])
def test_many_splits_are_right(name):
    with installed(Emulator(multiprocessors=132)) as card:
        harness.check("cuda", SMALL[name].but(batch=20), device=CPU)
    assert card.records[-1].launch.splits > 8


def test_a_large_weight_is_finished_one_thread_an_element():
    with installed(Emulator()) as card:
        harness.check("cuda", dense(64, 64, 3, batch=1, needs=(False, True, True)), device=CPU)
    assert dict(card.records[-1].launch.program.constants)["SHARES"] == 1


def _work(case):
    """Return the records of the three passes, without that of finish.cu."""
    with installed(Emulator()) as card:
        harness.check("cuda", case, device=CPU)
    return card.records[:3]


@pytest.mark.parametrize(
    "case",
    [dense(8, 16, 16, 5), depthwise(4, 16, 5), depthwise(32, 16, 5, **LAST)],
    ids=["dense", "depthwise", "depthwise_nhwc"],
)
def test_work_falls_with_the_radius(case):
    full, *smaller, empty = (_work(case.but(batch=1, bias=False, radius=radius)) for radius in (2, 1, 0, -1))
    for records, share in zip(smaller, (9 / 25, 1 / 25), strict=True):
        for record, whole in zip(records, full, strict=True):
            # Of the 16 x 5 products along an axis, the full kernel may also leave out the 6 with padding.
            assert 0 < record.products <= share * whole.products * (80 / 74) ** 2 + 1
        assert records[0].loaded_bytes < full[0].loaded_bytes
    for record, whole in zip(empty, full, strict=True):
        assert record.products <= whole.products / 25
        assert record.loaded_bytes < whole.loaded_bytes / 4


def test_sorting_keeps_a_full_filter_from_slowing_its_neighbours():
    case = dense(7, 64, 8, batch=1)
    full, mixed = _work(case.but(radius=1)), _work(case.but(radius=(1, -1, -1, -1)))
    assert [4 * record.products for record in mixed] == [record.products for record in full]


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
def test_winograd_multiplies_only_the_points_that_a_filter_needs(layout):
    case = dense(32, 32, 16, batch=4, **layout)
    tiles = 4 * 16
    # Channels-last, the input gradient skips filters in pairs.
    for radius, points in ((1, 36), (0, 16), (-1, 0), ((1, 1, 0, 0, 1, 1, -1, -1), (36 + 16 + 36) / 4)):
        forward, input_gradient, weight_gradient = (record.products for record in _work(case.but(radius=radius)))
        assert forward == weight_gradient == points * 32 * 32 * tiles
        # A unit with no live filter still runs one chunk of four, on its inner points.
        assert input_gradient == max(points * 32, 16 * 4) * 32 * tiles


@pytest.mark.parametrize("which", [0, 2], ids=["forward", "weight gradient"])
def test_each_scheduler_gets_its_share_of_wide_teams(which):
    """Half the filters have no taps, so two of a block's four teams have nothing to do."""
    case = dense(32, 32, 32, stride=2, batch=8, radius=(1, -1))
    variant = "direct-wide"
    with installed(Emulator(multiprocessors=1)) as card:
        harness.check("cuda", case, variant, device=CPU)
    by_scheduler = card.records[which].scheduler_products
    assert min(by_scheduler) > 0.6 * max(by_scheduler)


def test_a_large_kernel_on_a_small_map_multiplies_no_padding():
    forward, input_gradient, weight_gradient = _work(depthwise(1, 7, 13, batch=1, radius=6))
    assert forward.products == input_gradient.products == weight_gradient.products == 7**4


@pytest.mark.parametrize(
    ("needs", "launches"),
    [((True, True, True), 3), ((True, False, False), 1), ((False, True, True), 2), ((False, False, True), 0)],
)
def test_launch_counts(needs, launches):
    with installed(Emulator()) as card:
        harness.check("cuda", harness.Case(needs=needs), device=CPU)
    assert len(card.records) == 1 + launches


def test_a_layer_trains_on_its_own_draw():
    layer, x = sdc_fast.SDConv2d(4, 6, 3, padding=1, rate=0.6, backend="cuda"), torch.randn(2, 4, 7, 6)
    results = []
    for layer.backend in ("cuda", "masked"):
        torch.manual_seed(0)
        with installed(Emulator()) as card:
            y = layer(x)
            results.append((y, *torch.autograd.grad(y.square().sum(), layer.weight), len(card.records)))
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=1e-4, atol=1e-4)
    assert [launches for *_, launches in results] == [3, 0]


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
def test_offsets_past_32_bits(layout):
    """Only the blocks of the last samples run, so the rest of each 4 GB tensor never takes up memory."""
    small = depthwise(32, 32, 3, batch=1, **layout, **BFLOAT)
    problem = harness.problem_of(small)._replace(batch=2**16 + 1)
    variant = plans.variants(problem, Pass.FORWARD, 2)[0]
    (launch,) = plans.launches(problem, Pass.FORWARD, variant, 2)
    if layout:  # These blocks walk over many tiles. Give each worker one.
        constants = dict(launch.program.constants)
        rounds = problem.batch * 32 * 32 // (constants["TILE_H"] * constants["TILE_W"])
        rounds //= constants["THREADS"] // constants["LANES"]
        launch = launch._replace(splits=rounds, blocks=rounds * launch.blocks // launch.splits)

    operands = harness.operands(small)
    x, y = problem.empty(problem.input_shape), problem.empty(problem.output_shape)
    x[-1:] = operands.x
    assert x[-1].storage_offset() >= 2**31
    run = functools.partial(Emulator().run, skipped_blocks=launch.blocks - 64)
    levels, rings = harness.encoded(operands)
    run(launch, x, operands.w, levels, rings.values, operands.bias, y)
    harness.assert_close(y[-1:], harness.expected(small, operands)[0], small.tolerance)
