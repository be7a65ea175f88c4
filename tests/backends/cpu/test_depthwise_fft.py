"""The FFT for large depthwise kernels: every shape of transform and tile, and the exactness of a direct sum."""

import math
import random

import pytest
import torch

from tests import extremes, harness
from tests.backends.cpu.test_depthwise import LAST, check, layer

LAYERS = {
    "31x31": layer(19, 20, 31, batch=1),
    "in place": layer(32, 14, 13, **LAST),
    "a kernel far larger than the map": layer(5, (3, 2), 27),
    "one pixel": layer(5, 1, 7),
    "even": layer(5, (11, 13), (8, 6)),
    "tall": layer(5, (40, 9), (51, 5), batch=1),
    "one column of taps": layer(5, (30, 3), (27, 1)),
    "one row of taps": layer(5, (3, 30), (1, 27)),
    "1-D": layer(5, (1, 250), (1, 31)),
    "1-D, several passes": layer(2, (1, 1500), (1, 701), batch=1),
    "tiles along a row": layer(3, (1, 3001), (1, 33), batch=1),
    "tiles along both axes": layer(2, (171, 203), (5, 7), batch=1),
    "tiles in place": layer(16, (150, 9), 5, batch=1, padding=(0, 3), **LAST),
    "no padding": layer(5, (13, 20), 7, padding=0),
    "outputs that read only padding": layer(5, (6, 200), 5, padding=9, batch=1),
    "strided": layer(5, (23, 190), 9, stride=(2, 3), batch=1),
    "a stride beyond the kernel": layer(5, 23, 5, stride=7),
    "dilated": layer(5, (19, 25), 5, dilation=(3, 2)),
    "per sample": layer(19, (13, 20), 7, batch=3, per="sample", padding=0, radius=0.5),
    "per sample, in tiles": layer(3, (5, 400), 5, batch=3, per="sample", radius=0.5),
    "more tiles than one sum takes": layer(3, 5, 5, batch=70),
    "bfloat16": layer(19, 14, 13, dtype=torch.bfloat16),
    "float16": layer(19, 14, 13, dtype=torch.float16, **LAST),
    "odd strides": layer(5, 14, 9, layout="strided", weight_layout="transposed", gradient_layout="expanded"),
    "a large mean": layer(5, 20, 9, mean=1000.0),
    "input gradient alone": layer(5, 14, 9, needs=(True, False, False)),
    "weight gradient alone": layer(5, 14, 9, needs=(False, True, True)),
}
# In these a filter of each radius fits one vector, whatever its width, so the radii never make the direct sum faster.
GUARDED = {
    "one tile": layer(4, (26, 30), 13, radius=(6, 0, 6, 2)),
    "tiles": layer(4, (9, 260), 7, batch=1, radius=(3, 0, 3, 1), padding=(0, 5), **LAST),
    "1-D": layer(4, (1, 700), (1, 41), radius=(20, 0, 20, 3)),
    "strided": layer(4, 31, 9, stride=2, radius=(4, 1, 4, -1)),
}


def run(case, tensors, variant="fft"):
    return extremes.run("cpu", case, tensors, variant)


def transformed(case, tensors):
    """Say for the output and the input gradient of each sample, and for the weight gradient, whether the FFT made it.

    The two algorithms round differently, so a result far from equal bits is the FFT's.
    """
    differences = [(a != b, b != 0) for a, b in zip(run(case, tensors), run(case, tensors, "depthwise"), strict=True)]
    (y, dx), dw = (zip(*pair, strict=True) for pair in differences[:2]), [differences[2]]
    return [[bool(differs.sum() > 0.5 * nonzero.sum()) for differs, nonzero in parts] for parts in (y, dx, dw)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
def test_layers(case, threads):
    check(case, "fft", threads)


def test_every_length_of_row_and_column():
    for size in range(1, 76):
        harness.check("cpu", layer(2, (size, 76 - size), 5, batch=1, radius=2), "fft")


@pytest.mark.parametrize("value", extremes.VALUES)
@pytest.mark.parametrize("case", GUARDED.values(), ids=GUARDED)
def test_empty_windows_and_outliers(case, value):
    for seed, name in enumerate(extremes.PATTERNS):
        extremes.check("cpu", case.but(seed=seed), name, value, ("x", "dy")[(seed + bool(value)) % 2], "fft")


@pytest.mark.parametrize("case", [layer(16, (56, 56), 31, batch=1), layer(16, (1, 3000), (1, 501), batch=1)], ids=str)
def test_empty_windows_are_exact_beside_periodic_data_whose_errors_do_not_cancel(case):
    case = case.but(radius=999, bias=False, scale=False, needs=(False, False, False))
    tensors, generator = harness.operands(case), torch.Generator().manual_seed(0)
    width, reach = case.size[1], harness.pair(case.kernel)[1] // 2
    for kernel in (tensors.w.clone(), 1.0, (-1.0) ** torch.arange(2 * reach + 1)):
        for frequencies in (torch.zeros(16), torch.full((16,), math.pi), 3 * torch.rand(16, generator=generator)):
            tensors.w[:] = kernel
            tensors.x[:] = 0.7 * torch.cos(frequencies.view(-1, 1, 1) * torch.arange(width))
            tensors.x[..., width // 3 :] = 0
            y = run(case, tensors)[0]
            assert y.any() and not y[..., width // 3 + reach :].any()


def test_a_lone_faint_value_is_kept_where_it_is_all_that_a_result_reads():
    case = layer(4, 40, 9, batch=1, radius=4, bias=False)
    tensors = harness.operands(case)
    tensors.x.abs_().add_(1)[..., 12:] = 0
    tensors.x[0, 2, 20, 30] = 1e-8
    harness.assert_close(run(case, tensors)[0][..., 16:], harness.expected(case, tensors)[0][..., 16:], case.tolerance)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("operand", ["x", "dy"])
def test_a_lone_faint_value_is_kept_where_it_is_all_that_a_tap_sums(operand, stride):
    case = layer(4, 24, 13, batch=1, radius=6, stride=stride)
    tensors = harness.operands(case)
    tensors.x.abs_().add_(1)[..., 12:] = tensors.dy.abs_().add_(1)[..., : 12 // stride] = 0
    # Taps from the middle column on now sum nothing but this value's terms.
    getattr(tensors, operand)[0, 2, 6, 15 if operand == "x" else 8 // stride] = 1e-8
    found, wanted = run(case, tensors)[2], harness.expected(case, tensors)[2]
    assert wanted[..., 6:].any()
    harness.assert_close(found[..., 6:], wanted[..., 6:], case.tolerance)
    assert transformed(case, tensors)[2] == [True]


@pytest.mark.parametrize("operand", ["x", "dy"])
def test_outliers_on_an_empty_sample_spoil_no_tap_that_they_do_not_enter(operand):
    case = layer(4, 24, 9, batch=3, radius=4)
    tensors = harness.operands(case)
    large, other = (tensors.x, tensors.dy) if operand == "x" else (tensors.dy, tensors.x)
    large[1].zero_()[..., 12] = 1e9
    other[1, ..., 10:15] = 0
    found, wanted = run(case, tensors)[2], harness.expected(case, tensors)[2]
    assert wanted[..., 2:7].abs().max() < 1e3 < wanted[..., 0].abs().max()
    harness.assert_close(found[..., 2:7], wanted[..., 2:7], case.tolerance)


@pytest.mark.parametrize("factor", [1e-36, 1e-25, 1e-12, 1e12, 1e25])
@pytest.mark.parametrize("operand", ["x", "w", "dy"])
def test_any_scale_keeps_the_tolerance_and_the_empty_windows(operand, factor):
    case = layer(4, 24, 9, radius=4, bias=False)
    tensors = harness.operands(case)
    tensors.x[..., 9:] = tensors.dy[..., 12:, :] = 0
    getattr(tensors, operand).mul_(factor)
    extremes.checker(case, tensors)(run(case, tensors))


def test_results_that_cancel_are_summed_directly():
    case = layer(4, 24, 5, batch=1, radius=2, padding=0, bias=False, scale=False)
    tensors = harness.operands(case)
    tensors.x.mul_(4).round_().add_(10_000)
    tensors.w.round_()[..., 2, 2] -= tensors.w.sum((2, 3))
    assert torch.equal(run(case, tensors)[0].double(), harness.expected(case, tensors)[0])


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e9, 0.5])
def test_no_sample_affects_another(value):
    case = layer(19, 14, 13, batch=3, radius=6)
    tensors = harness.operands(case)
    before = run(case, tensors)
    tensors.x[1, :, 3, 3] = tensors.dy[1, :, 3, 3] = value
    after = run(case, tensors)
    for old, new in zip(before[:2], after, strict=False):
        assert torch.equal(old[::2], new[::2])
        assert new[1, :, :10, :10].isfinite().any() == math.isfinite(value)
    assert after[2].isfinite().all() == math.isfinite(value)


def test_ordinary_data_keeps_the_fft():
    case = layer(16, 28, 13, batch=4, radius=0.1, bias=False)
    tensors = harness.operands(case)
    tensors.x.relu_()[..., :16, :] = 0
    tensors.x[1] *= torch.logspace(-3, 3, 28)  # A wide range, but no gap.
    tensors.x[2, 5, 22, 14] = 1e-12  # A gap, which changes no result.
    tensors.x[:, 7] *= 1e-30  # A channel that weight decay has switched off.
    tensors.dy.mul_(1e-9)[3] *= 1e-4
    assert transformed(case, tensors) == [[True] * 4, [True] * 4, [True]]


def test_small_radii_and_idle_taps_get_the_direct_sum():
    case = layer(16, 28, 21, radius=8)
    tensors = harness.operands(case)
    assert transformed(case, tensors) == [[True] * 2, [True] * 2, [True]]
    assert not any(map(any, transformed(case, tensors._replace(radius=tensors.radius - 7))))
    tensors.w[..., 10, 11] = 0
    assert not any(map(any, transformed(case, tensors)))


@pytest.mark.parametrize("count", [20, pytest.param(800, marks=pytest.mark.exhaustive)])
def test_random_layers_and_data(count):
    rng = random.Random(count)
    for i in range(count):
        channels, kernel = rng.choice((1, 3, 16, 19)), rng.choice((5, 7, 13, (9, 4), (1, 31), (27, 1), (21, 5)))
        case = harness.random_case(rng, channels=channels, filters=channels, groups=channels, kernel=kernel, batch=2)
        case = harness.acceptable("cpu", case, "cpu")
        if i % 2:
            extremes.check("cpu", case, *extremes.random_data(rng), "fft")
        else:
            check(case, "fft", rng.choice((1, 2, 5)))
