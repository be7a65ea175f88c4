"""The variants of each pass, as a pure function of the problem and the card. The rule's pick comes first.

Each offer costs the tuner a compilation, so a pass has at most three.
"""

import math
from typing import NamedTuple

import torch

from sdc_fast.backends.protocol import Pass
from sdc_fast.backends.triton import device
from sdc_fast.problem import Problem

# Tensor cores take no shorter side.
LEAST_SIDE = 16
# Every program sorts its group's filters for itself, in registers, which bounds their number.
MOST_SORTED = 1024
# Below this rate nearly every filter is full, and sorting skips less than it costs.
SORTING_RATE = 0.2
# A depthwise kernel unrolls a line of taps over a strip. Layers beyond these limits run as grouped ones.
MOST_STRIP_INPUTS = 80
MOST_STRIP_STRIDE = 4
MOST_MULTIPLIER = 4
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


def offers(problem: Problem, which: Pass, tf32: bool) -> dict[str, Tile | Strips]:
    found = _strips(problem, which) if _runs_in_strips(problem) else _products(problem, which, tf32)
    return {tile.name: tile for tile in found}


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def cover(count: int) -> int:
    """Return the least power of two that is at least ``count``."""
    return 1 << (count - 1).bit_length()


def _side(count: int, most: int, least: int = LEAST_SIDE) -> int:
    """Return the largest power of two up to ``most`` whose tiles overhang ``count`` by at most a fifth."""
    side = max(min(most, cover(count)), least)
    while side > max(least, 32) and cdiv(count, side) * side * 4 > count * 5:
        side //= 2
    return side


def _products(problem: Problem, which: Pass, tf32: bool) -> list[Tile]:
    """Choose tiles by the roles in a product: `long` (pixels, or pairs) by `wide` results, summed `deep` at a step."""
    card, itemsize = device.card(problem.device), problem.dtype.itemsize
    channels, filters = problem.group_channels, problem.group_filters
    plane = math.prod(problem.out_size)
    if which == Pass.WEIGHT_GRADIENT:
        long = channels * (1 if problem.per == "sample" else math.prod(problem.kernel_size))
        wide, deep = filters, 64
    else:
        long = 256
        wide, deep = (filters, channels) if which == Pass.FORWARD else (channels, filters)
    # Only whole 16-byte vectors are copied to shared memory asynchronously. Anything else passes through registers,
    # as do operands that are selected in the loop and all products that are not on tensor cores: those get small tiles.
    vectors = problem.channels_last and channels * itemsize % 16 == 0
    vectors &= which == Pass.FORWARD or filters * itemsize % 16 == 0
    tensor_cores = itemsize == 2 or tf32
    selects = problem.per == "connection" if which == Pass.FORWARD else problem.per == "sample"
    streams = tensor_cores and vectors and not selects
    if problem.dtype == torch.float64:
        most = (32, 32, 16)
    elif not tensor_cores:
        most = (64, 64, 16)
    elif not streams:
        most = (64, 64 if selects else 128, 32)
    else:
        most = (128, 128, 128 // itemsize)  # Rows of 128 bytes: one cache line, and the widest swizzle.
    long, wide, deep = (
        _side(long, most[0], 32 if problem.per == "sample" else 64),
        _side(wide, most[1]),
        _side(deep, most[2]),
    )
    long = min(long, most[0])

    def programs(long: int, wide: int) -> int:
        across = filters if which == Pass.FORWARD else channels
        pixels = problem.batch * (plane if which == Pass.FORWARD else math.prod(problem.in_size))
        return cdiv(pixels, long) * cdiv(across, wide) * problem.groups

    def tile(long: int, wide: int, sort: bool) -> Tile:
        sides = {
            Pass.FORWARD: (long, deep, wide),
            Pass.INPUT_GRADIENT: (long, wide, deep),
            Pass.WEIGHT_GRADIENT: (deep, long, wide),
        }[which]
        # Every warp repeats a step's index arithmetic, which competes with the tensor cores for issue slots: use the
        # fewest warps whose registers hold the sums.
        warps = 8 if long * wide > (128 * 128 if streams else 64 * 64) else 4
        stages = 4 if 4 * (long + wide) * deep * itemsize <= card.shared_bytes * 3 // 7 else 3
        return Tile(*sides, cover(filters) if sort else 0, warps, stages)

    others = []
    if which != Pass.WEIGHT_GRADIENT and long == 128:
        if programs(128, wide) < card.processors or (problem.per == "sample" and _side(plane, 128, 64) == 64):
            long, others = 64, [tile(128, wide, False)]
        elif (
            wide == 128
            and card.shared_bytes > 160 * 1024
            and problem.per == "filter"
            and programs(256, 128) >= card.processors
        ):
            others = [tile(256, 128, False)]  # A quarter less traffic from L2, which is what bounds the largest layers.
        else:
            others = [tile(64, wide, False)]
    plain = tile(long, wide, False)

    sortable = problem.per == "filter" or (problem.per == "sample" and which == Pass.FORWARD)
    rate = problem.tuning_rate
    if (
        not sortable
        or not 64 < filters <= MOST_SORTED
        or problem.outer_ring == 0
        or (rate is not None and rate < SORTING_RATE)
    ):
        return [plain, *others]
    # Skipping goes by whole tiles of filters, so it takes a few of them. The input gradient skips along its sum.
    by_radius = tile(long, wide if which == Pass.INPUT_GRADIENT or filters > 256 else min(wide, 64), True)
    return [by_radius, plain, *others] if rate is not None and filters >= 256 else [plain, by_radius, *others]


def _runs_in_strips(problem: Problem) -> bool:
    along = int(problem.channels_last)
    inputs = 8 * problem.stride[along] + (problem.kernel_size[along] - 1) * problem.dilation[along]
    return (
        problem.group_channels == 1
        and problem.group_filters <= MOST_MULTIPLIER
        and max(problem.stride) <= MOST_STRIP_STRIDE
        and inputs <= MOST_STRIP_INPUTS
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
    run = cdiv(size[along], cdiv(size[along], longest))
    if transposed:
        run = cdiv(run, stride) * stride
    lines = 1
    extent = (kernel - 1) * problem.dilation[along]
    inputs = cdiv(run + extent, stride) if transposed else (run - 1) * stride + extent + 1
    held = run + inputs
    if which == Pass.WEIGHT_GRADIENT:
        # Each band of lines reads dy and x again, so it takes as many as registers and compile time allow.
        across = problem.kernel_size[1 - along]
        lines = cdiv(across, cdiv(across, max(min(32 // words // kernel, 72 // inputs), 1)))
        held += lines * kernel

    strips = problem.batch * cdiv(size[along], run) * size[1 - along]
    if not problem.channels_last:
        # With one channel a program, the weights are the same in every lane and skipping is exact.
        lanes = min(STRIP_THREADS, cover(strips))
        return [Strips(lanes, STRIP_THREADS // lanes, run, lines, False, STRIP_THREADS // 32)]

    # Adjacent channels in a thread share its addresses and bounds checks, and load as one vector.
    vector = 4 if held * words <= 36 else 2 if held * words <= 80 else 1
    vector = math.gcd(vector, depth, 16 // problem.dtype.itemsize) if problem.group_filters == 1 else 1
    channels = _side(depth, 32 * min(vector, 2), least=max(vector, 4))
    tile = Strips(STRIP_THREADS * vector // channels, channels, run, lines, False, STRIP_THREADS // 32)
    # A filter's taps are adjacent in the weight, so across channels each load of it in place is a gather.
    return [tile] if which == Pass.WEIGHT_GRADIENT else [tile._replace(packed=True), tile]
