"""The algorithms of csrc/cpu/depthwise, and the work that each does."""

import math

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import ceil_div

ALGORITHMS = ("depthwise", "fft")
PRICES = {
    "depthwise": {"product": 0.19, "move": 3.6, "weight": 21, "scatter": 4.9, "row": 6.4, "call": 42e3},
    "fft": {"butterfly": 0.9, "move": 5, "tile": 300, "weight": 21, "call": 42e3},
}
# Smaller kernels never gain from an FFT, and the spectrum of one that spans more pixels would not stay in a cache.
FFT_LEAST_TAPS, FFT_MOST_SPAN = 25, 2**14


def counts(problem: Problem, lanes: int) -> dict[str, dict[str, float]]:
    """Count the work of each algorithm that can take the problem, on vectors of ``lanes`` numbers."""
    p, channels, filters = problem, problem.group_channels, problem.group_filters
    span = math.prod(d * (k - 1) + 1 for k, d in zip(p.kernel_size, p.dilation, strict=True))
    suits_fft = channels == filters == 1 and p.taps >= FFT_LEAST_TAPS and span <= FFT_MOST_SPAN
    if not suits_fft and (p.groups == 1 or min(channels, filters) >= 2 * lanes):
        return {}
    blocks = ceil_div(p.groups, lanes)
    inputs, outputs = p.batch * math.prod(p.in_size), p.batch * math.prod(p.out_size)
    moves = blocks * (inputs * channels + outputs * filters)
    scattered = p.channels_last and (channels * filters > 1 or p.groups < lanes)
    weights = blocks * p.taps * channels * filters
    found: dict[str, dict[str, float]] = {
        "depthwise": {
            "product": blocks * outputs * p.taps * channels * filters,
            "move": moves,
            "weight": weights,
            "scatter": moves * scattered,
            "row": blocks * p.batch * p.out_size[0] * p.kernel_size[0] * channels * filters,
            "call": 1,
        }
    }
    if suits_fft:
        (down, height), (across, width) = (_fft_tiles(p, axis) for axis in (0, 1))
        tiles, kernels = blocks * p.batch * down * across, blocks * (p.batch if p.per == "sample" else 1)
        butterflies = (tiles + kernels / 2) * height * width * math.log2(height * width + 1)
        found["fft"] = {"butterfly": butterflies, "move": moves, "tile": tiles, "weight": weights, "call": 1}
    return found


def _fft_tiles(p: Problem, axis: int) -> tuple[int, int]:
    """Estimate how many tiles fft/tiling.h cuts an axis into, and the length of their transforms."""
    size, padding, halo = p.in_size[axis], p.padding[axis], p.dilation[axis] * (p.kernel_size[axis] - 1)
    whole, longest = size + min(padding, size - 1), max(72, 3 * halo)
    if whole <= longest:
        return 1, whole
    tiles = ceil_div(size, longest - halo)
    return tiles, ceil_div(size, tiles) + halo
