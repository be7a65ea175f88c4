"""Ring geometry and the draw."""

import math

import pytest
import torch

from sdc_fast import expected_weight, sample_radius
from sdc_fast.rings import outer_ring, tap_rings


@pytest.mark.parametrize(
    ("kernel_size", "rings"),
    [
        ((1, 1), [[0]]),
        ((2, 2), [[0, 0], [0, 0]]),
        ((3, 3), [[1, 1, 1], [1, 0, 1], [1, 1, 1]]),
        ((4, 4), [[1, 1, 1, 1], [1, 0, 0, 1], [1, 0, 0, 1], [1, 1, 1, 1]]),
        ((1, 7), [[3, 2, 1, 0, 1, 2, 3]]),
        ((3, 5), [[2, 1, 1, 1, 2], [2, 1, 0, 1, 2], [2, 1, 1, 1, 2]]),
    ],
)
def test_each_taps_ring(kernel_size, rings):
    assert tap_rings(kernel_size).tolist() == rings
    assert outer_ring(kernel_size) == max(map(max, rings))


def assert_shares(radius, probabilities):
    """Hold the share of each radius from -1 up to five standard deviations."""
    counts = torch.bincount(radius.flatten() + 1, minlength=len(probabilities)).tolist()
    for count, p in zip(counts, probabilities, strict=True):
        assert abs(count - p * radius.numel()) <= 5 * math.sqrt(radius.numel() * p * (1 - p))


@pytest.mark.parametrize(
    ("kernel_size", "rate", "probabilities"),
    [(1, 0.3, [0.3, 0.7]), (3, 0.1, [0.05, 0.05, 0.9]), ((2, 7), 0.8, [0.2] * 5), (5, 0.0, [0, 0, 0, 1])],
)
def test_the_draw_has_its_distribution(kernel_size, rate, probabilities):
    radius = sample_radius((100, 1000, 2), kernel_size, rate, generator=torch.Generator().manual_seed(0))
    assert (radius.shape, radius.dtype) == ((100, 1000, 2), torch.int64)
    assert_shares(radius, probabilities)


def test_the_draw_stays_in_float32_under_a_bfloat16_default():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            radius = sample_radius(10**6, 1, 0.001, generator=torch.Generator().manual_seed(0))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_shares(radius, [0.001, 0.999])


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_the_only_randomness_is_one_call_of_rand(rate):
    torch.manual_seed(0)
    sample_radius(100, 5, rate)
    after_draw = torch.get_rng_state()
    torch.manual_seed(0)
    torch.rand(100)
    assert torch.equal(after_draw, torch.get_rng_state())


def test_a_generator_repeats_the_draw_and_leaves_the_global_one_alone():
    before = torch.get_rng_state()
    first, second = (sample_radius(100, 5, 0.5, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("kernel_size", [(1, 1), (3, 3), (4, 4), (3, 7)])
def test_the_expected_weight_is_the_mean_over_every_radius(kernel_size):
    weight = torch.randn(2, 3, *kernel_size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rate, outer, rings = 0.3, outer_ring(kernel_size), tap_rings(kernel_size)
    mean = (1 - rate) * weight + sum(rate / (outer + 1) * weight * (rings <= radius) for radius in range(-1, outer))
    torch.testing.assert_close(expected_weight(weight, rate), mean)
