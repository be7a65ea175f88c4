"""The variants of each pass, as a pure function of the problem and the device. The rule's pick comes first.

Each offer costs the tuner a compilation, so a pass has at most three.
"""

import math
from typing import NamedTuple

import torch

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Pass, ceil_div
from sdc_fast.backends.triton import device

# Tensor cores take no shorter side.
MIN_SIDE = 16
# Hopper's fastest matrix instruction takes this many rows.
WARP_GROUP_ROWS = 64
# Every program sorts its group's filters for itself, in registers, which bounds their number, and that times the
# number of different radii.
MAX_SORTED = 1024
MAX_SORTING_COUNTS = 8192
# Below this rate nearly every filter is full, and sorting skips less than it costs.
SORTING_RATE = 0.2
# A depthwise kernel unrolls a line of taps over a strip. Layers beyond these limits run as grouped ones.
MAX_STRIP_INPUTS = 80
MAX_STRIP_STRIDE = 4
MAX_MULTIPLIER = 4
# A depthwise program's threads. Each holds one strip, for one channel or a few adjacent ones.
STRIP_THREADS = 128


class Tile(NamedTuple):
    """A program's share of a matrix product. In the weight gradient, `channels` counts (tap, channel) pairs."""

    pixels: int
    channels: int
    filters: int
    sort: int = 0  # 0 for filters in their given order, or a power of two that covers a group.
    warps: int = 4
    stages: int = 3

    @property
    def name(self) -> str:
        return f"{'sorted' if self.sort else 'dense'}-{self.pixels}x{self.channels}x{self.filters}"


class Strips(NamedTuple):
    """A program's share of a depthwise layer."""

    strips: int
    channels: int
    run: int  # Outputs in a strip.
    lines: int  # Lines of taps that a program of the weight gradient takes.
    packed: bool  # Whether the weight is read from a copy with channels adjacent.
    warps: int
    stages: int = 1  # Loads go straight to registers.

    @property
    def name(self) -> str:
        return f"depthwise-{self.strips}x{self.channels}x{self.run}{'-packed' if self.packed else ''}"


def offers(problem: Problem, which: Pass) -> dict[str, Tile | Strips]:
    found = _strips(problem, which) if _runs_in_strips(problem) else _products(problem, which)
    return {tile.name: tile for tile in found}


def clears_empty_filters(problem: Problem) -> bool:
    """Say whether the dense input gradient needs a copy of dy with zeros for the filters that have no taps.

    In float16 their gradient may have overflowed, and zero times that is NaN.
    """
    return problem.dtype == torch.float16 and problem.per != "sample"


def cover(count: int) -> int:
    """Return the least power of two that is at least ``count``."""
    return 1 << (count - 1).bit_length()


def _side(count: int, most: int, least: int = MIN_SIDE) -> int:
    """Return the largest power of two up to ``most`` whose tiles overhang ``count`` by at most a fifth."""
    side = max(min(most, cover(count)), least)
    while side > max(least, 32) and ceil_div(count, side) * side * 4 > count * 5:
        side //= 2
    return side


def _products(problem: Problem, which: Pass) -> list[Tile]:
    """Choose tiles by the roles in a product: `long` (pixels, or pairs) by `wide` results, summed `deep` at a step."""
    gpu, itemsize, filters = device.properties(problem.device), problem.dtype.itemsize, problem.group_filters
    most_long, most_wide, most_deep = _largest_tile(problem, which)
    results, terms = (
        (problem.group_channels, filters) if which == Pass.INPUT_GRADIENT else (filters, problem.group_channels)
    )
    wide = _side(results, most_wide)
    if which == Pass.WEIGHT_GRADIENT:
        pairs = terms * (1 if problem.per == "sample" else math.prod(problem.kernel_size))
        longs, deep = (
            [_side(pairs, most_long, min(WARP_GROUP_ROWS, most_long, max(cover(pairs), MIN_SIDE)))],
            most_deep,
        )
    else:
        longs, deep = _pixel_sides(problem, which, most_long, ceil_div(results, wide), wide), _side(terms, most_deep)

    def tile(long: int, wide: int, sort: int) -> Tile:
        sides = ((long, deep, wide), (long, wide, deep), (deep, long, wide))[which]
        # Every warp repeats a step's index arithmetic, which competes with the tensor cores for issue slots: use the
        # fewest warps whose registers hold the sums. Before Hopper, registers hold the operands as well.
        sums_in_four = 128 * 128 if gpu.capability[0] == 9 else 128 * 64
        warps = 8 if long * wide > (sums_in_four if most_long == 128 else 64 * 64) else 4
        # A fourth stage, if two programs still fit a processor, so that one's start and end hide in the other's loop.
        stages = 4 if 4 * (long + wide) * deep * itemsize <= gpu.shared_bytes * 3 // 7 else 3
        return Tile(*sides, sort, warps, stages)

    plain = [tile(long, wide, 0) for long in longs]
    sortable = problem.per == "filter" or (problem.per == "sample" and which == Pass.FORWARD)
    pays = problem.outer_ring > 0 and (problem.tuning_rate is None or problem.tuning_rate >= SORTING_RATE)
    fits = filters <= MAX_SORTED and cover(filters) * cover(problem.outer_ring + 2) <= MAX_SORTING_COUNTS
    if not (sortable and pays and fits and filters > 64):
        return plain
    if which == Pass.INPUT_GRADIENT and clears_empty_filters(problem):  # dy is copied anyway, so sorting it is free.
        return [tile(long, wide, cover(filters)) for long in longs]
    # Skipping goes by whole tiles of filters, so it takes a few of them. The input gradient skips along its sum.
    by_radius = tile(longs[0], wide if which == Pass.INPUT_GRADIENT or filters > 256 else min(wide, 64), cover(filters))
    return [by_radius, *plain] if filters >= 256 else [plain[0], by_radius, *plain[1:]]


def _largest_tile(problem: Problem, which: Pass) -> tuple[int, int, int]:
    """Return the most that `long`, `wide` and `deep` may be before registers spill."""
    itemsize = problem.dtype.itemsize
    if itemsize == 8:
        return 32, 32, 16
    if itemsize == 4 and not problem.tf32:  # No tensor cores: each thread holds its rows and columns of both operands.
        return 64, 64, 16
    if problem.per == ("connection" if which == Pass.FORWARD else "sample"):  # An operand is selected in registers.
        return 64, 64, 32
    line = 128 // itemsize  # One cache line, and the widest swizzle of shared memory.
    depths = ((problem.group_channels,), (problem.group_filters,), (problem.group_channels, problem.group_filters))[
        which
    ]
    if problem.channels_last and all(depth * itemsize % 16 == 0 for depth in depths):
        return 128, 128, line
    return 64, 128, 32  # Maps are gathered element by element, with an address each.


def _pixel_sides(problem: Problem, which: Pass, most: int, tiles_across: int, wide: int) -> list[int]:
    """Return the numbers of pixels in a tile that are worth trying."""
    if most < 128:
        return [most]
    gpu = device.properties(problem.device)
    plane = math.prod(problem.out_size if which == Pass.FORWARD else problem.in_size)
    waves = ceil_div(problem.batch * plane, 128) * tiles_across * problem.groups / gpu.processors
    if waves < 1 or (problem.per == "sample" and _side(plane, 128, 64) == 64):
        return [64, 128]
    # Twice the pixels read a quarter less from L2, which is what bounds the largest layers on Hopper.
    return [128, 256] if wide == 128 and waves >= 2 and gpu.capability[0] == 9 else [128, 64]


def _runs_in_strips(problem: Problem) -> bool:
    along = int(problem.channels_last)
    inputs = 8 * problem.stride[along] + (problem.kernel_size[along] - 1) * problem.dilation[along]
    return (
        problem.group_channels == 1
        and problem.group_filters <= MAX_MULTIPLIER
        and max(problem.stride) <= MAX_STRIP_STRIDE
        and inputs <= MAX_STRIP_INPUTS
    )


def _strips(problem: Problem, which: Pass) -> list[Strips]:
    along = int(problem.channels_last)
    kernel, stride = problem.kernel_size[along], problem.stride[along]
    transposed = which == Pass.INPUT_GRADIENT
    size = problem.in_size if transposed else problem.out_size
    depth = problem.in_channels if transposed else problem.out_channels
    words = max(problem.dtype.itemsize // 4, 1)  # Registers for one value.

    # A longer strip spreads the loads of its two ends and of the weights over more products. NCHW, with one channel a
    # thread, has the registers for it. Equal strips leave the least overhang: 14 outputs are two of 7.
    longest = 8 if problem.channels_last or stride > 1 or words > 1 or kernel > 15 else 16
    run = ceil_div(size[along], ceil_div(size[along], longest))
    if transposed:
        run = ceil_div(run, stride) * stride
    lines = 1
    extent = (kernel - 1) * problem.dilation[along]
    inputs = ceil_div(run + extent, stride) if transposed else (run - 1) * stride + extent + 1
    held = run + inputs
    if which == Pass.WEIGHT_GRADIENT:
        # Each band of lines reads dy and x again, so it takes as many as registers and compile time allow.
        across = problem.kernel_size[1 - along]
        lines = ceil_div(across, ceil_div(across, max(min(32 // words // kernel, 72 // inputs), 1)))
        held += lines * kernel

    strips = problem.batch * ceil_div(size[along], run) * size[1 - along]
    if problem.channels_last:
        # Adjacent channels in a thread share its addresses and bounds checks, and load as one vector.
        vector = 4 if held * words <= 36 else 2 if held * words <= 80 else 1
        vector = math.gcd(vector, depth, 16 // problem.dtype.itemsize) if problem.group_filters == 1 else 1
        channels = _side(depth, 32 * min(vector, 2), least=4)
        lanes = STRIP_THREADS * vector // channels
    else:
        # With one channel a program, the weights are the same in every lane, and no dead line of taps is run.
        lanes = min(STRIP_THREADS, cover(strips))
        channels = STRIP_THREADS // lanes
    in_place = Strips(lanes, channels, run, lines, False, STRIP_THREADS // 32)
    if which == Pass.WEIGHT_GRADIENT:
        return [in_place]
    # A weight read in place is selected, widened and scaled at every use, and across channels it is gathered too.
    packed = in_place._replace(packed=True)
    return [packed, in_place] if problem.channels_last or transposed else [in_place, packed]
