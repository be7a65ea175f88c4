"""The kernels against the reference, and the work that they do."""

import functools
import math
import random

import pytest
import torch

import sdc_fast
from sdc_fast.backends import cuda
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cuda import plans
from tests import harness
from tests.backends.cuda.cases import BFLOAT, HALF, LAST, REAL, SMALL, dense, depthwise
from tests.backends.cuda.rig import Emulator, installed

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", SMALL)
def test_every_variant_is_right(name):
    assert harness.check_variants("cuda", SMALL[name])


def test_the_small_cases_reach_every_variant_of_every_pass():
    reached = {(w, v) for case in SMALL.values() for w in Pass for v in cuda.variants(harness.problem_of(case), w)}
    assert reached == {
        (w, v)
        for w in Pass
        for v in ("direct-wide", "direct-narrow", "depthwise_nhwc", "depthwise_nhwc-small", "naive")
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(80))
def test_every_variant_is_right_on_random_cases(seed):
    case = harness.random_case(random.Random(seed), per="filter", batch=seed % 3 + 1)
    if case.dtype == torch.float64 or case.groups < case.channels:
        case = case.but(dtype=torch.float32)
    harness.check_variants("cuda", case)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
@pytest.mark.parametrize("name", ["ResNet-32 stage 2", "ConvNeXt stage 1", "RepLKNet 27x27"])
def test_real_layers_are_right_and_repeat_bit_for_bit(name, layout):
    """A race between threads or blocks shows as a difference between runs."""
    case = REAL[name].but(batch=8, radius=0.5, **layout)
    harness.check_variants("cuda", case)
    tensors = harness.operands(case, "cuda")
    first = harness.run("cuda", case, tensors)
    for _ in range(100):
        assert all(map(torch.equal, first, harness.run("cuda", case, tensors)))


@pytest.mark.parametrize("name", ["dense, several chunks and filter blocks", "depthwise_nhwc, pairs"])
def test_many_splits_are_right(name):
    with installed(Emulator(multiprocessors=132)) as card:
        harness.check("cuda", SMALL[name].but(batch=40), device=CPU)
    assert card.records[-1].launch.splits > 8


def test_a_large_weight_is_finished_one_thread_an_element():
    with installed(Emulator()) as card:
        harness.check("cuda", dense(128, 128, 2, batch=1, needs=(False, True, True)), device=CPU)
    assert dict(card.records[-1].launch.program.constants)["SHARES"] == 1


@pytest.mark.parametrize("layout", [{}, LAST], ids=["NCHW", "channels-last"])
def test_an_overflowed_gradient_of_a_filter_with_no_taps_reaches_only_its_bias(layout):
    case = depthwise(4, 6, 3, radius=(1, -1, -1, 0), **layout, **HALF)
    with harness.rig("cuda") as device:
        tensors = harness.operands(case, device)
        wanted = harness.run("cuda", case, tensors)
        tensors.dy[:, 1:3] = math.inf
        _, dx, dw, db = harness.run("cuda", case, tensors)
    assert torch.equal(dx, wanted[1]) and torch.equal(dw, wanted[2])
    assert db.isinf().tolist() == [False, True, True, False]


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
    case = dense(8, 64, 8, batch=1)
    full, mixed = _work(case.but(radius=1)), _work(case.but(radius=(1, -1, -1, -1)))
    assert [4 * record.products for record in mixed] == [record.products for record in full]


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
    (launch,) = plans.launches(problem, Pass.FORWARD, next(iter(plans.tilings(problem, Pass.FORWARD))), 2)
    tiling = next(iter(plans.tilings(problem, Pass.FORWARD).values()))
    rounds = math.prod(-(-n // size) for n, size in zip((problem.batch, 32, 32), tiling.tile, strict=True))
    rounds //= tiling.workers
    launch = launch._replace(splits=rounds, blocks=rounds * tiling.channel_blocks)

    operands = harness.operands(small)
    x, y = problem.empty(problem.input_shape), problem.empty(problem.output_shape)
    x[-1:] = operands.x
    assert x[-1].storage_offset() >= 2**31
    run = functools.partial(Emulator().run, skipped_blocks=launch.blocks - 64)
    levels, rings = harness.encoded(operands)
    run(launch, x, operands.w, levels, rings.values, operands.bias, y)
    harness.assert_close(y[-1:], harness.expected(small, operands)[0], small.tolerance)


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
