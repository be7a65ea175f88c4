"""Strips and plans for the direct depthwise kernels."""

import math
from typing import Any, NamedTuple

from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import Pass, ceil_div, round_up
from sdc_fast.backends.triton.launch import Kernel
from sdc_fast.backends.triton.planner import (
    MAX_REGISTERS,
    Convolve,
    Correlate,
    Planner,
    Pointers,
    cover,
    tile_side,
    with_packed_weight,
    with_weight_in,
)

# The kernels unroll a line of taps over a strip. Layers beyond these limits run as grouped ones.
MAX_INPUTS = 80
MAX_STRIDE = 4
MAX_MULTIPLIER = 4
# A program's threads. Each holds one strip, for one channel or a few adjacent ones.
THREADS = 128
# The longest strip, and so the largest map that one strip can span.
MAX_RUN = 16
# Kernels are compiled for one size of map only if this share of their products or more would meet padding.
MIN_PADDING_SHARE = 0.2
# From this many taps, arithmetic takes several times as long as memory, and a launch that packs the weight is nothing.
LARGE_KERNEL = 11 * 11


class Strips(NamedTuple):
    """A program's share of a depthwise layer."""

    strips: int
    channels: int
    run: int  # Outputs in a strip.
    lines: int  # Lines of taps that a program of the weight gradient takes.
    packed: bool  # Whether the weight is read from a copy with channels adjacent.
    fitted: int  # If one strip spans the map and skips the padding, the length of the map that it reads. Otherwise 0.
    stacked: bool  # Whether the samples of a 1-D layer stand in for rows.

    @property
    def name(self) -> str:
        kind = "-fitted" if self.fitted else "-packed" if self.packed else ""
        return f"depthwise-{self.strips}x{self.channels}x{self.run}{kind}"


def takes(problem: Problem) -> bool:
    along = int(problem.channels_last)
    inputs = 8 * problem.stride[along] + (problem.kernel_size[along] - 1) * problem.dilation[along]
    return (
        problem.group_channels == 1
        and problem.group_filters <= MAX_MULTIPLIER
        and max(problem.stride) <= MAX_STRIDE
        and inputs <= MAX_INPUTS
    )


def offers(problem: Problem, which: Pass) -> list[Strips]:
    batch, source, target = _maps(problem, which)
    along = int(problem.channels_last)
    if _mostly_padding(problem):
        return [_strips(problem, which, target[along], batch * target[1 - along], fitted=source[along])]
    # Equal strips leave the least overhang: 14 outputs are two of 7.
    blocks = ceil_div(target[along], _longest_run(problem))
    likeliest = _strips(problem, which, ceil_div(target[along], blocks), batch * blocks * target[1 - along])
    if which == Pass.WEIGHT_GRADIENT or problem.taps >= LARGE_KERNEL:
        return [likeliest]
    return [likeliest, likeliest._replace(packed=not likeliest.packed)]


def any_size(problem: Problem, which: Pass) -> Strips:
    return _strips(problem, which, 8, THREADS)


def plan_convolution(planner: Planner, tile: Strips, which: Pass) -> Convolve:
    problem, transposed = planner.problem, which == Pass.INPUT_GRADIENT
    weight, bias = planner.sums if tile.packed else planner.data, None if transposed else planner.bias
    pointers = (planner.data, weight, *planner.radii, planner.data, bias)
    kernel = _load(planner, "depthwise_direct", pointers, tile, transposed)
    batch, source, target = _maps(problem, which)
    phases = problem.stride[not problem.channels_last] if transposed else 1
    depth = problem.in_channels if transposed else problem.out_channels
    grid = _strip_tiles(problem, batch, target, tile, phases) * ceil_div(depth, tile.channels)
    launch = kernel.bind(grid, batch, *source, *target)
    if not tile.packed:
        return with_weight_in(problem.memory_format, launch)
    # One group of all the filters, widened here once and not at every use.
    return with_packed_weight(planner, planner.layer._replace(groups=1, filters=problem.out_channels), weight, launch)


def plan_correlation(planner: Planner, tile: Strips) -> tuple[Correlate, int]:
    problem = planner.problem
    pointers = (planner.data, planner.data, planner.data, *planner.radii, planner.sums)
    kernel = _load(planner, "depthwise_weight_gradient", pointers, tile, int(problem.bias))
    batch, source, target = _maps(problem, Pass.WEIGHT_GRADIENT)
    bands = ceil_div(problem.kernel_size[not problem.channels_last], tile.lines)
    programs = bands * ceil_div(problem.out_channels, tile.channels)
    span, splits = planner.split(kernel, programs, _strip_tiles(problem, batch, target, tile, 1), tile.run)
    return kernel.bind(programs * splits, batch, *source, *target, span), splits


def _load(planner: Planner, name: str, pointers: Pointers, tile: Strips, *more: Any) -> Kernel:
    # Loads go straight to registers, and other programs hide their latency. So the assembler keeps its thrift, but for
    # the kernels with so many loads or selections for each product that it would spill.
    problem, warps = planner.problem, THREADS // 32
    crowded = problem.per == "sample" or (name == "depthwise_weight_gradient" and max(problem.stride) > 1)
    crowded |= name == "depthwise_direct" and tile.fitted > 0 and problem.dtype.itemsize > 2
    registers = MAX_REGISTERS if crowded else None
    return planner.load(f"depthwise.{name}", pointers, planner.layer, tile, *more, warps=warps, registers=registers)


def _stacks(problem: Problem) -> bool:
    """Say whether strips run across samples. In NCHW they run down the rows, and a 1-D layer has only one."""
    flat = (problem.in_size[0], problem.kernel_size[0], problem.stride[0], problem.padding[0]) == (1, 1, 1, 0)
    return flat and not problem.channels_last and problem.per != "sample"


def _maps(problem: Problem, which: Pass) -> tuple[int, Sizes, Sizes]:
    """Return the batch, the size of the map that strips read with a halo, and that of the map they cover."""
    source, target = problem.in_size, problem.out_size
    if which == Pass.INPUT_GRADIENT:
        source, target = target, source
    if _stacks(problem):
        return 1, (problem.batch, source[1]), (problem.batch, target[1])
    return problem.batch, source, target


def _mostly_padding(problem: Problem) -> bool:
    along = int(problem.channels_last)
    size, outputs = problem.in_size[along], problem.out_size[along]
    kernel, padding = problem.kernel_size[along], problem.padding[along]
    if max(size, outputs) > MAX_RUN or kernel < 5 or max(*problem.stride, *problem.dilation) > 1:
        return False
    wasted = sum(not 0 <= output + tap - padding < size for output in range(outputs) for tap in range(kernel))
    return wasted >= MIN_PADDING_SHARE * outputs * kernel


def _longest_run(problem: Problem) -> int:
    """A longer strip spreads the loads of its two ends and of the weights over more products, and takes registers."""
    roomy = not problem.channels_last and problem.dtype.itemsize < 8  # NCHW has one channel a thread.
    return MAX_RUN if roomy and problem.stride[0] == 1 and problem.kernel_size[0] <= 15 else 8


def _strips(problem: Problem, which: Pass, run: int, strips: int, fitted: int = 0) -> Strips:
    """Lay out a program for about ``run`` outputs a strip, where a channel has ``strips`` in all."""
    along, transposed = int(problem.channels_last), which == Pass.INPUT_GRADIENT
    kernel, stride = problem.kernel_size[along], problem.stride[along]
    depth = problem.in_channels if transposed else problem.out_channels
    words = max(problem.dtype.itemsize // 4, 1)  # Registers for one value.
    run = round_up(run, stride) if transposed else run
    extent = (kernel - 1) * problem.dilation[along]
    inputs = fitted or (ceil_div(run + extent, stride) if transposed else (run - 1) * stride + extent + 1)
    lines, held = 1, run + inputs
    if which == Pass.WEIGHT_GRADIENT:
        # Each band of lines reads dy and x again, so it takes as many as registers and compile time allow.
        across = problem.kernel_size[1 - along]
        lines = ceil_div(across, ceil_div(across, max(min(32 // words // kernel, 72 // inputs), 1)))
        held += lines * kernel
    elif fitted:  # Few products separate the loads of a line's weights, so they are all in flight at once.
        held += kernel

    if problem.channels_last:
        # Adjacent channels in a thread share its addresses and bounds checks, and load as one vector.
        vector = 4 if held * words <= 36 else 2 if held * words <= 80 else 1
        vector = math.gcd(vector, depth, 16 // problem.dtype.itemsize) if problem.group_filters == 1 else 1
        channels = tile_side(depth, 32 * min(vector, 2), least=4)
        lanes = THREADS * vector // channels
    else:
        # With one channel a program, the weights are the same in every lane, and no dead line of taps is run.
        lanes = min(THREADS, cover(strips))
        channels = THREADS // lanes
    # A weight read in place is selected, widened and scaled at every use, and across channels it is gathered too.
    large = problem.taps >= LARGE_KERNEL
    packed = which != Pass.WEIGHT_GRADIENT and (problem.channels_last or transposed or fitted > 0 or large)
    return Strips(lanes, channels, run, lines, packed, fitted, _stacks(problem))


def _strip_tiles(problem: Problem, batch: int, size: Sizes, tile: Strips, phases: int) -> int:
    along = int(problem.channels_last)
    strips = batch * ceil_div(size[along], tile.run) * ceil_div(size[1 - along], phases)
    return ceil_div(strips, tile.strips) * phases
