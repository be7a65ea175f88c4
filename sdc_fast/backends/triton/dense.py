"""Tiles and plans for the implicit matrix products, which take any layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import Pass, allocator, ceil_div, needs_wide_offsets, round_up
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.launch import Kernel, Launch
from sdc_fast.backends.triton.layer import LayerConstants
from sdc_fast.backends.triton.planner import (
    MAX_REGISTERS,
    MIN_SIDE,
    Convolve,
    Correlate,
    Planner,
    Pointers,
    cover,
    tile_side,
    with_packed_weight,
    with_weight_in,
)

# Hopper's fastest matrix instruction takes this many rows.
WARP_GROUP_ROWS = 64
# Every program sorts its group's filters for itself, in registers, which bounds their number, and that times the
# number of different radii.
MAX_SORTED = 1024
MAX_SORTING_COUNTS = 8192
# Below this rate nearly every filter is full, and sorting skips less than it costs.
SORTING_RATE = 0.2
# Up to this many weights a tap stay in L1, where gathering them from an NCHW weight costs less than a copy's launch.
MAX_GATHERED_WEIGHTS = 64 * 64
# From this many multiply-adds, bank conflicts cost more than the launch of a copy that avoids them.
MIN_PACKED_PRODUCTS = 2**28


class Tile(NamedTuple):
    """A program's share of a matrix product. In the weight gradient, `channels` counts (tap, channel) pairs."""

    pixels: int
    channels: int
    filters: int
    sort: int = 0  # 0 for filters in their given order, or a power of two that covers a group.
    warps: int = 4
    stages: int = 3
    # Whether the right operand comes from a copy in which its results' axis is adjacent: see `_without_tensor_cores`.
    packed: bool = False
    # Whether a sorted y is stored as it is, in whole vectors, and put in order by a second launch.
    restored: bool = False

    @property
    def name(self) -> str:
        suffix = "-packed" if self.packed else "-restored" if self.restored else ""
        return f"{'sorted' if self.sort else 'dense'}-{self.pixels}x{self.channels}x{self.filters}{suffix}"


def reads_staged(problem: Problem, tile: Tile, which: Pass) -> bool:
    """Say whether a gradient reads dy from the copy of `plan_staging`. Any two that are offered can share it."""
    return tile.sort > 0 or (_clears_empty_filters(problem) if which == Pass.INPUT_GRADIENT else tile.packed)


def _clears_empty_filters(problem: Problem) -> bool:
    """Say whether the dense input gradient needs a copy of dy with zeros for the filters that have no taps.

    In float16 their gradient may have overflowed, and zero times that is NaN.
    """
    return problem.dtype == torch.float16


def offers(problem: Problem, which: Pass) -> list[Tile]:
    """Choose tiles by the roles in a product: `long` (pixels, or pairs) by `wide` results, summed `deep` at a step."""
    gpu, itemsize, filters = device.properties(problem.device), problem.dtype.itemsize, problem.group_filters
    most_long, most_wide, most_deep = _largest_tile(problem, which)
    results, terms = (
        (problem.group_channels, filters) if which == Pass.INPUT_GRADIENT else (filters, problem.group_channels)
    )
    wide = tile_side(results, most_wide)
    if which == Pass.WEIGHT_GRADIENT:
        pairs = terms * (1 if problem.per == "sample" else math.prod(problem.kernel_size))
        least = min(WARP_GROUP_ROWS, most_long, max(cover(pairs), MIN_SIDE))
        longs, deep = [tile_side(pairs, most_long, least)], most_deep
    else:
        longs = _pixel_sides(problem, which, most_long, ceil_div(results, wide), wide)
        deep = tile_side(terms, most_deep)

    def tile(long: int, wide: int, sort: int) -> Tile:
        sides = ((long, deep, wide), (long, wide, deep), (deep, long, wide))[which]
        # Every warp repeats a step's index arithmetic, which competes with the tensor cores for issue slots: use the
        # fewest warps whose registers hold the sums. Before Hopper, registers hold the operands as well.
        sums_in_four = 128 * 128 if gpu.capability[0] == 9 else 128 * 64
        warps = 8 if long * wide > (sums_in_four if most_long == 128 else 64 * 64) else 4
        # A fourth stage, if two programs still fit a processor, so that one's start and end hide in the other's loop.
        stages = 4 if 4 * (long + wide) * deep * itemsize <= gpu.shared_bytes * 3 // 7 else 3
        return Tile(*sides, sort, warps, stages)

    plain, sort = [tile(long, wide, 0) for long in longs], _sort(problem, which)
    if sort and which == Pass.INPUT_GRADIENT and _clears_empty_filters(problem):  # dy is copied anyway.
        return [tile(long, wide, sort) for long in longs]
    # Skipping goes by whole tiles of filters, so it takes a few of them. The input gradient skips along its sum.
    by_radius = tile(longs[0], wide if which == Pass.INPUT_GRADIENT or filters > 256 else min(wide, 64), sort)
    if _without_tensor_cores(problem) and not (which == Pass.WEIGHT_GRADIENT and problem.channels_last):
        return _with_packing(problem, which, plain[0], by_radius)
    if not sort:
        return plain
    restored = []
    if which == Pass.FORWARD and problem.channels_last:
        # A sorted tile's filters lie scattered, so it stores single elements. Registers hold the addresses of only 64.
        if problem.per == "filter" and itemsize < 8 and filters * itemsize % 16 == 0:
            restored.append(by_radius._replace(restored=True))
        by_radius = tile(longs[0], min(wide, 64), sort)
    return [by_radius, *plain, *restored] if filters >= 256 else [plain[0], by_radius, *plain[1:], *restored]


def _sort(problem: Problem, which: Pass) -> int:
    """Return `Tile.sort` for a pass that may gain from sorting, and otherwise 0."""
    filters = problem.group_filters
    sortable = problem.per == "filter" or (problem.per == "sample" and which == Pass.FORWARD)
    pays = problem.outer_ring > 0 and (problem.tuning_rate is None or problem.tuning_rate >= SORTING_RATE)
    fits = filters <= MAX_SORTED and cover(filters) * cover(problem.outer_ring + 2) <= MAX_SORTING_COUNTS
    return cover(filters) if sortable and pays and fits and filters > 64 and not problem.whole else 0


def _with_packing(problem: Problem, which: Pass, plain: Tile, by_radius: Tile) -> list[Tile]:
    """Return the tiles of a pass whose right operand would conflict in shared memory as it lies."""
    packed = [plain._replace(packed=True)]
    if by_radius.sort:
        packed.insert(0 if problem.group_filters >= 256 else 1, by_radius._replace(packed=True))
    if which == Pass.INPUT_GRADIENT:  # It reads a copy of the weight in any case.
        return packed
    if which == Pass.WEIGHT_GRADIENT:  # The one copy of dy is sorted if either gradient could want that.
        packed = [max(packed, key=lambda tile: tile.sort)]
    products = math.prod(problem.output_shape) * problem.group_channels * problem.taps
    return [*packed, plain] if products >= MIN_PACKED_PRODUCTS else [plain, *packed]


def any_size(problem: Problem, which: Pass) -> Tile:
    """Return the tile that is offered whatever the size: packed if one is, and unsorted if one is."""
    found = offers(problem, which)
    if which != Pass.WEIGHT_GRADIENT:
        found = [tile for tile in found if tile.pixels == _largest_tile(problem, which)[0]]
    return min(found, key=lambda tile: (not tile.packed, tile.sort))


def plan_convolution(planner: Planner, tile: Tile, which: Pass) -> Convolve:
    return (_plan_forward if which == Pass.FORWARD else _plan_input_gradient)(planner, tile)


def plan_correlation(planner: Planner, tile: Tile) -> tuple[Correlate, int]:
    problem, layer = planner.problem, planner.layer
    # With per-sample radii dy is selected by ring, so a tile must hold only one tap.
    pitch = round_up(layer.channels, tile.channels) if layer.per_sample else layer.channels
    # A channels-last pixel is a whole run of memory, so a tile may as well take it from many samples.
    abreast = min(tile.pixels, 32)
    if not layer.channels_last or layer.per_sample or problem.batch % abreast:
        abreast = 1
    pointers = (planner.data, planner.data, planner.data, *planner.radii, planner.sums)
    staged = _staged_layer(planner) if reads_staged(problem, tile, Pass.WEIGHT_GRADIENT) else layer
    kernel = _load(planner, "dense_weight_gradient", pointers, tile, pitch, abreast, int(problem.bias), staged)
    pair_tiles = ceil_div(layer.taps * pitch, tile.channels) + problem.bias
    programs = pair_tiles * layer.groups * ceil_div(layer.filters, tile.filters)
    span, splits = planner.split(kernel, programs, _pixel_tiles(problem, problem.out_size, tile.pixels), tile.pixels)
    return kernel.bind(programs * splits, *_sizes(problem), span), splits


def plan_staging(planner: Planner, sort: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Plan the copy of dy that is sorted, cleared or transposed for the gradients."""
    launch = _plan_reordering(planner, sort, _staged_layer(planner), clear=_clears_empty_filters(planner.problem))
    new_staged = allocator(planner.problem, planner.problem.output_shape)

    def stage(dy: Tensor, levels: Tensor, table: Tensor) -> Tensor:
        staged = new_staged()
        launch(dy, levels, table, staged)
        return staged

    return stage


def _without_tensor_cores(problem: Problem) -> bool:
    """Say whether products run on the ordinary multipliers.

    Triton then keeps operands in shared memory as they came, unswizzled, and 16 lanes each read their own results of
    the right operand. If its summed axis is the adjacent one, all 16 hit the same banks.
    """
    return problem.dtype == torch.float32 and not problem.tf32


def _staged_layer(planner: Planner) -> LayerConstants:
    return planner.layer._replace(channels_last=True) if _without_tensor_cores(planner.problem) else planner.layer


def _largest_tile(problem: Problem, which: Pass) -> tuple[int, int, int]:
    """Return the most that `long`, `wide` and `deep` may be before registers spill."""
    itemsize = problem.dtype.itemsize
    if itemsize == 8:
        return 32, 32, 16
    if _without_tensor_cores(problem):  # Each thread holds its rows and columns of both operands.
        return 64, 64, 16
    if problem.per == ("connection" if which == Pass.FORWARD else "sample"):  # An operand is selected in registers.
        return 64, 64, 32
    line = 128 // itemsize  # One cache line, and the widest swizzle of shared memory.
    channels, filters = problem.group_channels, problem.group_filters
    depths = ((channels,), (filters,), (channels, filters))[which]
    if problem.channels_last and all(depth * itemsize % 16 == 0 for depth in depths):
        return 128, 64 if which != Pass.WEIGHT_GRADIENT and needs_wide_offsets(problem) else 128, line
    return 64, 128, 32  # Maps are gathered element by element, with an address each.


def _pixel_sides(problem: Problem, which: Pass, most: int, tiles_across: int, wide: int) -> list[int]:
    """Return the numbers of pixels in a tile that are worth trying."""
    if most < 128:
        return [most]
    gpu = device.properties(problem.device)
    plane = math.prod(problem.out_size if which == Pass.FORWARD else problem.in_size)
    waves = ceil_div(problem.batch * plane, 128) * tiles_across * problem.groups / gpu.processors
    if waves < 1 or (problem.per == "sample" and tile_side(plane, 128, 64) == 64):
        return [64, 128]
    # Twice the pixels read a quarter less from L2, which is what bounds the largest layers on Hopper.
    return [128, 256] if wide == 128 and waves >= 2 and gpu.capability[0] == 9 else [128, 64]


def _load(planner: Planner, name: str, pointers: Pointers, tile: Tile, *more: Any) -> Kernel:
    # Eight-warp tiles hide latency only by running side by side, so they keep the assembler's thrift.
    registers = MAX_REGISTERS if tile.warps == 4 else None
    layer, warps, stages = planner.layer._replace(tf32=planner.problem.tf32), tile.warps, tile.stages
    return planner.load(f"dense.{name}", pointers, layer, tile, *more, warps=warps, stages=stages, registers=registers)


def _plan_forward(planner: Planner, tile: Tile) -> Convolve:
    problem, layer = planner.problem, planner.layer
    channels_last = problem.channels_last or layer.filters * layer.channels > MAX_GATHERED_WEIGHTS
    pointers = (planner.data, planner.data, *planner.radii, planner.data, planner.bias)
    kernel = _load(planner, "dense_forward", pointers, tile, channels_last)
    grid = _pixel_tiles(problem, problem.out_size, tile.pixels) * layer.groups * ceil_div(layer.filters, tile.filters)
    launch = kernel.bind(grid, *_sizes(problem))
    if tile.packed:
        return with_packed_weight(planner, layer, planner.data, launch, 0 if layer.per_sample else tile.sort)
    convolve = with_weight_in(torch.channels_last if channels_last else torch.contiguous_format, launch)
    if not tile.restored:
        return convolve
    restore = _plan_reordering(planner, tile.sort, layer, restore=True)
    new_sorted = allocator(problem, problem.output_shape)

    def run(x: Tensor, w: Tensor, levels: Tensor, table: Tensor, y: Tensor, bias: Tensor | None) -> None:
        in_sorted_order = new_sorted()
        convolve(x, w, levels, table, in_sorted_order, bias)
        restore(in_sorted_order, levels, table, y)

    return run


def _plan_input_gradient(planner: Planner, tile: Tile) -> Convolve:
    problem, layer = planner.problem, planner.layer
    survey = cover(layer.filters) if layer.filters <= MAX_SORTED and not layer.per_connection else 0
    pointers = (planner.data, planner.data, *planner.radii, planner.data, None)
    staged = _staged_layer(planner) if reads_staged(problem, tile, Pass.INPUT_GRADIENT) else layer
    kernel = _load(planner, "dense_input_gradient", pointers, tile, survey, staged)
    phases = math.prod(map(min, problem.in_size, problem.stride))
    tiles = _pixel_tiles(problem, tuple(map(ceil_div, problem.in_size, problem.stride)), tile.pixels)
    launch = kernel.bind(tiles * phases * layer.groups * ceil_div(layer.channels, tile.channels), *_sizes(problem))
    return with_packed_weight(planner, layer, planner.data, launch, tile.sort, by_channel=tile.packed)


def _plan_reordering(
    planner: Planner, sort: int, target: LayerConstants, restore: bool = False, clear: bool = False
) -> Launch:
    problem, layer = planner.problem, planner.layer.without_steps()
    tile = Tile(pixels=64, channels=0, filters=min(64, cover(layer.filters)), sort=sort)
    pointers, constants = (planner.data, *planner.radii, planner.data), (tile, restore, clear, target.without_steps())
    kernel = planner.load("staging.reorder_filters", pointers, layer, *constants, warps=8, registers=None)
    programs = layer.groups * ceil_div(layer.filters, tile.filters)
    steps = ceil_div(problem.batch * math.prod(problem.out_size), tile.pixels)
    span, splits = planner.split(kernel, programs, steps, 1)
    return kernel.bind(programs * splits, problem.batch, *problem.out_size, span)


def _sizes(problem: Problem) -> tuple[int, ...]:
    return problem.batch, *problem.in_size, *problem.out_size


def _pixel_tiles(problem: Problem, size: Sizes, pixels: int) -> int:
    if problem.per == "sample":
        return problem.batch * ceil_div(math.prod(size), pixels)
    return ceil_div(problem.batch * math.prod(size), pixels)
