"""The 3-D algorithms. cases.py has the small cases, which also run under sanitizers."""

import random

import pytest
import torch

from sdc_fast.backends.cpu import launch, volumes
from tests import extremes, harness
from tests.backends.cpu import builds
from tests.backends.cpu.cases import DEPTHWISE_VOLUME, LAST, STEM, VOLUME

THIN = VOLUME.but(batch=1, channels=2, filters=3, kernel=(3, 1, 2), padding=(1, 0, 1), size=(5, 190, 200))
FEW = DEPTHWISE_VOLUME.but(batch=1, channels=2, filters=2, groups=2)


@pytest.mark.parametrize(
    "case",
    [
        THIN,
        THIN.but(stride=(2, 1, 1), dilation=(3, 1, 1), size=(9, 150, 200), dtype=torch.bfloat16, **LAST),
        THIN.but(batch=5, size=(4, 120, 120), per="connection"),
        VOLUME.but(batch=9, per="sample", size=2),
        VOLUME.but(batch=9, per="sample", size=3, dtype=torch.bfloat16),
        THIN.but(batch=65, per="sample", size=(2, 16, 17)),
        THIN.but(batch=130, per="sample", size=(2, 16, 17), dtype=torch.bfloat16),
        FEW.but(channels=150, filters=150, groups=150, size=(3, 9, 30), dtype=torch.bfloat16, **LAST),
        DEPTHWISE_VOLUME.but(size=10),  # Sorted channels.
        FEW.but(channels=48, filters=48, groups=48, size=(7, 40, 70), stride=(2, 1, 2), **LAST),  # Read in place.
        VOLUME.but(
            batch=1, channels=9, filters=40, size=(21, 20, 30), radius=0.5, **LAST
        ),  # Slabs of Winograd's tiles.
        VOLUME.but(batch=7, size=(4, 6, 6), kernel=(2, 5, 5), padding=(1, 2, 2)),  # Samples that share a slab.
        VOLUME.but(batch=1, channels=170, filters=170, size=3, radius=0.5),  # Weights that are transformed in pieces.
        FEW.but(channels=137, filters=137, groups=137, size=(5, 6, 9), **LAST),  # The last block overlaps.
        VOLUME.but(batch=1, channels=20, filters=40, size=(30, 9, 8), stride=(2, 1, 1)),  # Regions of several slices.
        FEW.but(size=(7, 50, 130), stride=(1, 2, 1)),
        FEW.but(size=(40, 3, 3), kernel=(4, 2, 1), dilation=(3, 1, 1), stride=(2, 1, 1), padding=(11, 0, 0)),
    ],
    ids=repr,
)
def test_volumes_that_are_cut_into_pieces_are_right(case):
    with builds.replacing(launch.extension(), thread_counter=lambda problem: lambda: 3):
        harness.check_variants("cpu", case)


@pytest.mark.parametrize(
    "case",
    [
        STEM.but(per="connection", **LAST),
        STEM.but(groups=2, layout="strided", dtype=torch.float16, needs=(True, False, False)),
        STEM.but(size=(13, 12, 7), kernel=(4, 2, 3), stride=(3, 2, 1), dilation=(2, 1, 1), padding=(9, 1, 1)),
        STEM.but(
            batch=1, channels=1, filters=7, size=(4, 170, 180), kernel=(3, 1, 2), padding=(1, 0, 1)
        ),  # Two stacks.
    ],
    ids=repr,
)
def test_stems_stack_their_depth_taps_and_are_right(case):
    assert volumes.algorithm(harness.problem_of(case), "direct-planar") == "stacked"
    with builds.replacing(launch.extension(), thread_counter=lambda problem: lambda: 3):
        assert {"direct", "direct-planar"} <= set(harness.check_variants("cpu", case))


@pytest.mark.parametrize("layout", harness.LAYOUTS)
@pytest.mark.parametrize(("case", "algorithm"), [(VOLUME, "winograd"), (DEPTHWISE_VOLUME, "depthwise")], ids=str)
def test_a_kernel_along_the_depth_alone_takes_the_2d_algorithms(case, algorithm, layout):
    case = case.but(kernel=(3, 1, 1), padding=(1, 0, 0), layout=layout, weight_layout=layout)
    assert algorithm in harness.check_variants("cpu", case)


def test_random_volumes_are_right():
    rng = random.Random(0)
    cases = [harness.acceptable("cpu", harness.random_case(rng, small=True, rank=3), "cpu") for _ in range(40)]
    names = {name for case in cases for name in harness.check_variants("cpu", case)}
    assert names >= {"direct", "winograd", "depthwise", "depthwise-3d"}


@pytest.mark.parametrize("value", extremes.VALUES)
@pytest.mark.parametrize(
    "case", [VOLUME, STEM, FEW.but(kernel=(3, 5, 5), padding=(1, 2, 2))], ids=["dense", "stem", "depthwise"]
)
def test_every_algorithm_keeps_the_promises(case, value):
    case = case.but(size=(6, 11, 14))
    for variant in extremes.variants(case):
        for name, operand in (("patch", "x"), ("pixel", "dy")):
            extremes.check("cpu", case, name, value, operand, variant)


@pytest.mark.parametrize("operand", ["x", "dy"])
def test_outliers_on_an_empty_slice_spare_the_results_that_read_its_ordinary_neighbours(operand):
    case = VOLUME.but(channels=9, filters=9, size=(5, 11, 14), radius=1)
    tensors = harness.operands(case)
    target = getattr(tensors, operand).clamp_(-9, 9)
    target[:, :, 2] = 0
    target[:, :, 2, 5, 5] = 1e9
    check = extremes.checker(case, tensors, **{f"large_{operand}": target == 1e9})
    check(extremes.run("cpu", case, tensors, "winograd"))


def test_each_depth_tap_gets_no_weight_gradient_from_outliers_that_meet_nothing_through_it():
    case = VOLUME.but(size=(5, 11, 14), radius=1)
    tensors = harness.operands(case)
    tensors.x[0].zero_()[:, 2, 5, 5] = 1e9
    tensors.dy[0, :, 1, 4:7, 4:7] = 0
    extremes.checker(case, tensors, large_x=tensors.x == 1e9)(extremes.run("cpu", case, tensors, "winograd"))


def test_small_volumes_that_share_a_region_keep_winograd_whatever_their_neighbours_hold():
    """Two algorithms round differently, so equal bits show which one ran."""
    case = VOLUME.but(batch=4, size=(3, 4, 4), radius=1, bias=False)
    tensors = harness.operands(case)
    tensors.x.sign_()
    before = extremes.run("cpu", case, tensors, "winograd")[0]
    assert not torch.equal(before[1], extremes.run("cpu", case, tensors, "direct")[0][1])
    tensors.x[::2] *= 1e9
    assert torch.equal(extremes.run("cpu", case, tensors, "winograd")[0][1::2], before[1::2])


def test_a_slice_full_of_outliers_spares_connections_that_read_only_padding():
    case = VOLUME.but(batch=1, channels=24, filters=3, size=(7, 2, 7), kernel=(1, 3, 3), padding=(4, 4, 0))
    case = case.but(per="connection", seed=4725)
    for variant in extremes.variants(case):
        extremes.check("cpu", case, "outside", 1e9, "dy", variant)


@pytest.mark.parametrize("case", [VOLUME.but(batch=600, per="sample", size=2), FEW.but(size=70)], ids=repr)
def test_equal_terms_whose_errors_do_not_cancel_stay_within_tolerance(case):
    x, w, radius, bias, scale, dy = harness.operands(case.but(radius=1))
    tensors = harness.Operands(x.fill_(0.1), w, radius, bias, scale, dy.fill_(0.3))
    wanted = harness.expected(case, tensors)
    for variant in extremes.variants(case):
        harness.assert_results(case, extremes.run("cpu", case, tensors, variant), wanted)


@pytest.mark.parametrize("case", [VOLUME, STEM, DEPTHWISE_VOLUME], ids=["dense", "stem", "depthwise"])
def test_an_infinite_float16_gradient_of_a_filter_with_no_taps_reaches_only_its_bias(case):
    case = case.but(dtype=torch.float16)
    tensors = harness.operands(case)
    wanted = harness.expected(case, tensors)
    tensors.dy[:, tensors.radius < 0] = torch.inf
    for variant in extremes.variants(case):
        _, dx, dw, db = extremes.run("cpu", case, tensors, variant)
        harness.assert_close(dx, wanted[1], case.tolerance)
        harness.assert_close(dw, wanted[2], case.tolerance)
        assert torch.equal(db.isinf(), tensors.radius < 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padding", [0, 1])
def test_a_single_slice_is_offered_only_what_takes_its_per_sample_radii(padding, dtype):
    case = harness.Case(rank=3, size=(1, 7, 7), kernel=(1, 5, 5), padding=(padding, 2, 2), per="sample", dtype=dtype)
    assert ("winograd" in harness.check_variants("cpu", case)) == (dtype == torch.float32)
