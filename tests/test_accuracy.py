"""On a CPU every algorithm is as exact as a direct sum: on empty windows, beside outliers, and near overflow."""

import math

import pytest
import torch
import torch.nn.functional as F

import sdc_fast
from sdc_fast.backends import cpu
from sdc_fast.backends.base import Pass
from tests import extremes, harness
from tests.harness import Case

LOWEST = torch.finfo(torch.float32).min
LAST = {"layout": "channels_last", "weight_layout": "channels_last"}
DENSE = Case(channels=13, filters=32, size=(21, 26), scale=True)
DEPTHWISE = Case(channels=19, filters=19, groups=19, size=(30, 34), scale=True)
LAYERS = {
    "3x3": DENSE,
    "3x3 in place": DENSE.but(channels=16, radius=1, **LAST),
    "5x5": DENSE.but(kernel=5, padding=2, **LAST),
    "7x7": DENSE.but(channels=4, filters=6, kernel=7, padding=3),
    "1-D": DENSE.but(size=(1, 200), kernel=(1, 3), padding=(0, 1)),
    "dilated": DENSE.but(dilation=2, padding=2),
    "wide padding": DENSE.but(size=(9, 10), padding=4),
    "grouped": DENSE.but(channels=12, filters=18, groups=3),
    "per sample": DENSE.but(per="sample"),
    "per connection": DENSE.but(per="connection"),
    "bfloat16": DENSE.but(dtype=torch.bfloat16),
    "float16": DENSE.but(dtype=torch.float16, **LAST),
    "depthwise 7x7": DEPTHWISE.but(kernel=7, padding=3, **LAST),
    "depthwise 13x13": DEPTHWISE.but(batch=1, kernel=13, padding=6),
}


def ways(case):
    """Each variant of `cpu`, and `auto`."""
    return [("cpu", variant) for variant in extremes.variants(case)] + [("auto", None)]


def results(case, tensors):
    return [extremes.run(backend, case, tensors, variant) for backend, variant in ways(case)]


@pytest.mark.parametrize("value", extremes.VALUES)
@pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
def test_every_algorithm_keeps_the_promises(case, value):
    names = extremes.PATTERNS
    if value:  # Each pattern meets each operand, with one of the three values.
        names = names[extremes.VALUES.index(value) - 1 :: 3]
    for seed, name in enumerate(names):
        for operand in ("x", "dy"):
            tensors, large = extremes.operands(case.but(seed=seed), name, value, operand)
            check = extremes.checker(case, tensors, **{f"large_{operand}": large})
            for backend, variant in ways(case):
                # Where `auto` is torch's own convolution, it overflows as torch does.
                if backend == "cpu" or value != LOWEST:
                    check(extremes.run(backend, case, tensors, variant))


@pytest.mark.parametrize("value", [-9999.0, LOWEST])
def test_a_raster_whose_loss_leaves_out_its_missing_columns(value):
    case = Case(channels=13, filters=32, size=64, radius=0.1)
    x, w, radius, bias, _, dy = harness.operands(case)
    x.uniform_(generator=torch.Generator().manual_seed(0))[..., :21] = value
    dy[..., :22] = 0
    tensors = harness.Operands(x, w * 0.05, radius, bias, None, dy)
    check = extremes.checker(case, tensors, large_x=x == value)
    for found in results(case, tensors):
        check(found)


def test_filters_of_radius_zero_are_exact_right_beside_a_stripe():
    case = DENSE.but(radius=(0, 1))
    tensors = harness.operands(case)
    tensors.x[..., 9:11] = -9999
    wanted = harness.expected(case, tensors)[0][:, ::2, :, [8, 11]]
    for y, *_ in results(case, tensors):
        harness.assert_close(y[:, ::2, :, [8, 11]], wanted, case.tolerance)


@pytest.mark.parametrize("operand", ["x", "dy"])
def test_outliers_on_an_empty_map_give_no_weight_gradient_where_they_meet_nothing(operand):
    case = DENSE.but(bias=False)
    tensors = harness.operands(case)
    large, other = (tensors.x, tensors.dy) if operand == "x" else (tensors.dy, tensors.x)
    large[0].zero_()[..., 9] = 1e9
    other[0, ..., 8:11] = 0
    wanted = harness.expected(case, tensors)[2]
    for _, _, dw, _ in results(case, tensors):
        harness.assert_close(dw, wanted, case.tolerance)


def test_outliers_are_found_although_every_pixel_has_one():
    case = DENSE.but(radius=1)
    tensors = harness.operands(case)
    tensors.x[:, 0] = tensors.x[:, 1:3, :, 9] = 1e9
    tensors.dy[..., 8:11] = 0
    wanted = harness.expected(case, tensors)[2][:, 1:]
    for _, _, dw, _ in results(case, tensors):
        harness.assert_close(dw[:, 1:], wanted, case.tolerance)


@pytest.mark.parametrize("backend", ["cpu", "auto"])
def test_relu_passes_no_noise_from_a_black_background(backend):
    generator = torch.Generator().manual_seed(0)
    x = torch.zeros(4, 32, 32, 32)
    x[..., 13:18, 9:14] = torch.rand(4, 32, 5, 5, generator=generator)
    weights = torch.randn(2, 32, 32, 3, 3, generator=generator) / 17
    radius = torch.ones(32, dtype=torch.long)

    def bias_gradients(convolve, dtype, **options):
        y, biases = x.to(dtype), torch.zeros(2, 32, dtype=dtype, requires_grad=True)
        for weight, bias in zip(weights.to(dtype), biases, strict=True):
            y = convolve(y, weight, radius, bias, padding=1, **options).relu()
        return torch.autograd.grad(y.sum(), biases)[0]

    wanted = bias_gradients(sdc_fast.reference.conv2d, torch.float64)
    harness.assert_close(bias_gradients(sdc_fast.conv2d, torch.float32, backend=backend), wanted, 2e-5)


@pytest.mark.parametrize("name", ["3x3 in place", "5x5", "7x7", "1-D", "depthwise 13x13"])
def test_nothing_passes_through_a_causal_mask(name):
    case = LAYERS[name].but(radius=99)
    tensors = harness.operands(case)
    kernel = torch.zeros(harness.pair(case.kernel))
    kernel.view(-1)[: kernel.numel() // 2] = 1
    tensors.w.mul_(kernel)
    row, col = (size // 2 + 1 if size > 1 else 0 for size in case.size)
    pixel = row * case.size[1] + col
    tensors.dy.zero_()[..., row, col] = 1
    changed = tensors.x.clone()
    changed[..., row, col:] = changed[..., row + 1 :, :] = 3
    for (y, dx, *_), (other, *_) in zip(
        results(case, tensors), results(case, tensors._replace(x=changed)), strict=True
    ):
        assert dx.any() and not dx.flatten(2)[..., pixel:].any()
        assert torch.equal(y.flatten(2)[..., : pixel + 1], other.flatten(2)[..., : pixel + 1])


@pytest.mark.parametrize("large", ["x", "w", "dy"])
@pytest.mark.parametrize("name", ["3x3", "5x5", "per sample", "bfloat16", "depthwise 13x13"])
def test_a_result_is_finite_if_its_value_is_although_every_value_is_huge(name, large):
    case = LAYERS[name].but(scale=False, bias=False)
    tensors = harness.operands(case)
    for operand in ("x", "w", "dy"):
        getattr(tensors, operand).clamp_(-3, 3).mul_(1e38 if operand == large else 0.1)
    wanted = harness.expected(case, tensors)
    for variant in extremes.variants(case):
        for found, value in zip(extremes.run("cpu", case, tensors, variant)[:3], wanted, strict=False):
            fits = value.abs() < 3.3e38
            harness.assert_close(found[fits], value[fits], 5 * case.tolerance)  # The largest values do not fit.


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(value):
    case = DENSE.but(radius=1)
    tensors = harness.operands(case)
    tensors.x[0, 3, 9, 9] = value
    reached = ~F.conv2d(tensors.x, tensors.w, padding=1).isfinite()
    for y, *_ in results(case, tensors):
        assert torch.equal(~y.isfinite(), reached)


def test_the_guard_keeps_the_fast_algorithm_for_ordinary_samples():
    """Two algorithms round differently, so equal bits show which one ran."""
    case = DENSE.but(batch=3, radius=1)
    tensors = harness.operands(case)
    tensors.x.relu_()[..., :9, :14] = 0
    tensors.x[2] *= torch.logspace(-6, 6, 26)  # A wide range, but no gap.
    assert "winograd" in cpu.variants(harness.problem_of(case), Pass.FORWARD)
    before = extremes.run("cpu", case, tensors, "winograd")
    assert not torch.equal(before[2], extremes.run("cpu", case, tensors, "direct")[2])
    tensors.x[1, :, 15, 15] = -9999
    fast, direct = (extremes.run("cpu", case, tensors, variant)[0] for variant in ("winograd", "direct"))
    assert [torch.equal(*pair) for pair in zip(fast, direct, strict=True)] == [False, True, False]
    assert torch.equal(fast[::2], before[0][::2])
