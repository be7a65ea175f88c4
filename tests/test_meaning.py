"""What a radius means, on every backend. `harness.check` itself puts NaN in every dead weight."""

import math

import pytest
import torch
import torch.nn.functional as F

import sdc_fast
from sdc_fast._core.call import convolve
from sdc_fast._core.levels import rate_table
from sdc_fast._core.problem import Settings
from tests import harness
from tests.harness import Case

DENSE = Case()
DEPTHWISE = Case(channels=6, groups=6)
dense_and_depthwise = pytest.mark.parametrize("base", [DENSE, DEPTHWISE], ids=["dense", "depthwise"])


@pytest.mark.parametrize(
    ("kernel", "dilation", "taps"),
    [((5, 5), 1, [25, 9, 1, 0]), ((5, 5), 2, [25, 9, 1, 0]), ((4, 4), 1, [16, 16, 4, 0]), ((2, 5), 1, [10, 6, 2, 0])],
)
def test_a_radius_keeps_the_taps_of_its_rings_and_the_bias(backend, device, kernel, dilation, taps):
    x = torch.ones(1, 1, *(dilation * (k - 1) + 1 for k in kernel), device=device)
    w, bias = torch.ones(4, 1, *kernel, device=device), torch.full((4,), 100.0, device=device)
    y = sdc_fast.conv2d(x, w, torch.tensor([2, 1, 0, -1], device=device), bias, dilation=dilation, backend=backend)
    assert y.flatten().tolist() == pytest.approx([100 + count for count in taps], rel=2e-5)


@dense_and_depthwise
def test_with_no_live_tap_the_output_is_exactly_the_bias(backend, device, check, base):
    case = base.but(radius=-1)
    y, dx, dw, _ = check(case)
    assert torch.equal(y, harness.operands(case, device).bias[:, None, None].expand_as(y))
    assert not dx.any()
    assert not dw.any()


@dense_and_depthwise
def test_an_empty_filter_among_full_ones_gives_exact_zeros(check, base):
    assert not check(base.but(radius=(1, -1), bias=False))[0][:, 1::2].any()


@dense_and_depthwise
@pytest.mark.parametrize("per", ["filter", "sample", "connection"])
def test_radii_beyond_the_rings_are_clamped(check, base, per):
    """2^32 and its neighbours catch a kernel that narrows to 32 bits before it clamps."""
    check(base.but(per=per, radius=(2**63 - 1, -(2**63), 2**32 - 1, -(2**32), 2**32, -2)))


@pytest.mark.parametrize(
    "dtype",
    [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64],
    ids=str,
)
def test_a_radius_of_any_integer_dtype(backend, device, dtype):
    limits = torch.iinfo(dtype)
    radius = torch.tensor([limits.max, 1, 0, limits.min], dtype=dtype).to(device)
    x, w = torch.ones(1, 1, 5, 5, device=device), torch.ones(4, 1, 5, 5, device=device)
    y = sdc_fast.conv2d(x, w, radius, backend=backend)
    assert y.flatten().tolist() == pytest.approx([25, 9, 1, 0 if limits.min else 1], rel=2e-5)


def test_a_three_dimensional_radius_may_broadcast_over_both_axes(backend, device):
    tensors = harness.operands(DENSE, device)
    actual = harness.run(backend, DENSE, tensors._replace(radius=tensors.radius[None, :, None]))
    harness.assert_results(DENSE, actual, harness.expected(DENSE, tensors))


@dense_and_depthwise
def test_changes_in_place_reach_the_next_call(backend, device, base):
    """Nothing derived from a weight, a radius or a scale may be kept. `.data` leaves even the version unchanged."""
    case = base.but(radius=1, scale=True)
    tensors = harness.operands(case, device)
    harness.run(backend, case, tensors)
    tensors.w.data.neg_()
    tensors.radius.data[::2] = 0
    tensors.scale.data[0] = 3
    harness.assert_results(case, harness.run(backend, case, tensors), harness.expected(case, tensors))


@dense_and_depthwise
@pytest.mark.parametrize("per", ["filter", "sample", "connection"])
def test_in_float16_the_gradient_at_an_empty_filter_reaches_only_its_bias(backend, device, require, base, per):
    case = base.but(dtype=torch.float16, per=per)
    require(case)
    tensors = harness.operands(case, device)
    tensors.radius[(0, 2) if per != "filter" else 2] = -1
    wanted = harness.expected(case, tensors)
    tensors.dy[0, 2] = math.inf
    _, dx, dw, db = harness.run(backend, case, tensors)
    harness.assert_close(dx, wanted[1], case.tolerance)
    harness.assert_close(dw, wanted[2], case.tolerance)
    assert db.isfinite().tolist() == [True, True, False, True, True, True]


@dense_and_depthwise
@pytest.mark.parametrize(("operand", "value"), [("x", math.inf), ("x", math.nan), ("dy", -math.inf), ("w", math.nan)])
def test_a_non_finite_value_under_a_live_tap_shows_in_the_results(backend, device, base, operand, value):
    """Loss scaling depends on it. It may spread through its own sample, but to no other and to no dead weight."""
    case = base.but(radius=(1, 0, -1), bias=False)
    tensors = harness.operands(case, device)
    clean = harness.expected(case, tensors)
    spot = (0, 0, 1, 1)
    getattr(tensors, operand)[spot] += 1
    reached = [(a - b).abs() > 1e-9 for a, b in zip(harness.expected(case, tensors)[:3], clean, strict=False)]
    getattr(tensors, operand)[spot] = value
    y, dx, dw, _ = harness.run(backend, case, tensors)
    assert sum(bool(mask.any()) for mask in reached) == 2
    for result, mask in zip((y, dx, dw), reached, strict=True):
        assert not result.cpu()[mask].isfinite().any()
    assert not dw[~harness.live_taps(tensors.radius, dw.shape)].any()
    if operand != "w":
        harness.assert_close(y[1], clean[0][1], case.tolerance)
        harness.assert_close(dx[1], clean[1][1], case.tolerance)


@pytest.mark.parametrize("weight_layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "channel_slice", "transposed"])
def test_the_output_has_the_memory_format_of_conv2d(backend, device, layout, weight_layout):
    x, w, radius, *_ = harness.operands(Case(layout=layout, weight_layout=weight_layout), device)
    assert sdc_fast.conv2d(x, w, radius, backend=backend).stride() == F.conv2d(x, w).stride()


@pytest.mark.parametrize("per", ["filter", "sample"])
def test_the_scale_gets_its_gradient(backend, device, require, per):
    """It is linear, so each factor's gradient is the result with that factor at 1 and the others at 0."""
    case = Case(kernel=5, per=per, scale=True, bias=False, needs=(False,) * 3)
    require(case)
    x, w, radius, _, scale, dy = tensors = harness.operands(case, device)
    y = sdc_fast.conv2d(x, w, radius, padding=1, ring_scale=scale.requires_grad_(), backend=backend)
    alone = [harness.expected(case, tensors._replace(scale=unit))[0] for unit in torch.eye(3)]
    harness.assert_close(y, harness.expected(case, tensors._replace(scale=scale.detach()))[0], case.tolerance)
    wanted = torch.stack([(part * dy.cpu()).sum() for part in alone])
    harness.assert_close(torch.autograd.grad(y, scale, dy)[0], wanted, case.tolerance)


@pytest.mark.parametrize(("radius", "taps"), [(None, 25), (2, 25), (2**70, 25), (1, 9), (0, 1), (-1, 0), (-(2**70), 0)])
@pytest.mark.parametrize("factor", [None, 2.0])
def test_one_radius_for_all_filters_or_none(backend, device, radius, taps, factor):
    x, w = torch.ones(1, 1, 5, 5, device=device), torch.ones(4, 1, 5, 5, device=device)
    scale = None if factor is None else x.new_full((3,), factor)
    for y in (
        sdc_fast.conv2d(x, w, radius, ring_scale=scale, backend=backend),
        sdc_fast.reference.conv2d(x, w, radius, ring_scale=scale),
    ):
        assert y.flatten().tolist() == pytest.approx([taps * (factor or 1)] * 4, rel=2e-5)


@dense_and_depthwise
def test_what_an_accelerated_layer_passes_keeps_every_tap(backend, device, base):
    case = base.but(radius=1)
    tensors = harness.operands(case, device)
    leaves = [t.requires_grad_() for t in (tensors.x, tensors.w, tensors.bias)]
    y = convolve(*leaves, None, None, Settings((1, 1), (1, 1), (1, 1), case.groups, backend))
    harness.assert_results(case, (y, *torch.autograd.grad(y, leaves, tensors.dy)), harness.expected(case, tensors))


@dense_and_depthwise
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_level_on_a_cutoff_keeps_that_ring_and_one_just_below_does_not(backend, device, require, base, dtype):
    """What a layer passes: random numbers and drop probabilities, compared in float32 whatever the weight's dtype."""
    case = base.but(kernel=5, dtype=dtype, radius=(0, 1, 2, -1, 0, 1), scale=True)
    require(case)
    rings = rate_table(0.7, 2, dtype, device)
    cutoffs = torch.tensor([0.7 / 3, 1.4 / 3, 0.7], device=device)
    levels = torch.cat([cutoffs, cutoffs.nextafter(torch.zeros_like(cutoffs))]).view(6, 1, 1, 1)
    scale = 1 / (1 - 0.7 * torch.arange(1, 4, dtype=torch.float64) / 3)
    tensors = harness.operands(case, device)._replace(scale=scale)
    leaves = [t.requires_grad_() for t in (tensors.x, tensors.w, tensors.bias)]
    y = convolve(*leaves, levels, rings, Settings((1, 1), (1, 1), (1, 1), case.groups, backend))
    harness.assert_results(case, (y, *torch.autograd.grad(y, leaves, tensors.dy)), harness.expected(case, tensors))
