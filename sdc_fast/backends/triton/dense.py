"""Tiles and plans for the implicit matrix products, which take any layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import Pass, allocator, ceil_div, round_up
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.launch import Kernel, Launch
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


def clears_empty_filters(problem: Problem) -> bool:
    """Say whether the dense input gradient needs a copy of dy with zeros for the filters that have no taps.

    In float16 their gradient may have overflowed, and zero times that is NaN.
    """
    return problem.dtype == torch.float16 and problem.per != "sample"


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
        longs, deep = (
            [tile_side(pairs, most_long, min(WARP_GROUP_ROWS, most_long, max(cover(pairs), MIN_SIDE)))],
            most_deep,
        )
    else:
        longs, deep = (
            _pixel_sides(problem, which, most_long, ceil_div(results, wide), wide),
            tile_side(terms, most_deep),
        )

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


def any_size(problem: Problem, which: Pass) -> Tile:
    """Return the tile that is offered whatever the size, with filters in their given order if there is such a one."""
    found = offers(problem, which)
    if which != Pass.WEIGHT_GRADIENT:
        found = [tile for tile in found if tile.pixels == _largest_tile(problem, which)[0]]
    return min(found, key=lambda tile: tile.sort)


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
    kernel = _load(planner, "dense_weight_gradient", pointers, tile, pitch, abreast, int(problem.bias))
    pair_tiles = ceil_div(layer.taps * pitch, tile.channels) + problem.bias
    programs = pair_tiles * layer.groups * ceil_div(layer.filters, tile.filters)
    span, splits = planner.split(kernel, programs, _pixel_tiles(problem, problem.out_size, tile.pixels), tile.pixels)
    return kernel.bind(programs * splits, *_sizes(problem), span), splits


def plan_staging(planner: Planner, sort: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Plan the copy of dy that sorted tiles read, or that `clears_empty_filters` asks for."""
    launch = _plan_reordering(planner, sort, restore=False, clear=clears_empty_filters(planner.problem))
    new_staged = allocator(planner.problem, planner.problem.output_shape)

    def stage(dy: Tensor, levels: Tensor, table: Tensor) -> Tensor:
        staged = new_staged()
        launch(dy, levels, table, staged)
        return staged

    return stage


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
    if waves < 1 or (problem.per == "sample" and tile_side(plane, 128, 64) == 64):
        return [64, 128]
    # Twice the pixels read a quarter less from L2, which is what bounds the largest layers on Hopper.
    return [128, 256] if wide == 128 and waves >= 2 and gpu.capability[0] == 9 else [128, 64]


def _load(planner: Planner, name: str, pointers: Pointers, tile: Tile, *more: Any) -> Kernel:
    # Eight-warp tiles hide latency only by running side by side, so they keep the assembler's thrift.
    options = {"warps": tile.warps, "stages": tile.stages, "registers": MAX_REGISTERS if tile.warps == 4 else None}
    layer = planner.layer._replace(tf32=planner.problem.tf32)
    return planner.load(f"dense.{name}", pointers, layer, tile, *more, **options)  # type: ignore[arg-type]


def _plan_forward(planner: Planner, tile: Tile) -> Convolve:
    problem, layer = planner.problem, planner.layer
    channels_last = problem.channels_last or layer.filters * layer.channels > MAX_GATHERED_WEIGHTS
    pointers = (planner.data, planner.data, *planner.radii, planner.data, planner.bias)
    kernel = _load(planner, "dense_forward", pointers, tile, channels_last)
    grid = _pixel_tiles(problem, problem.out_size, tile.pixels) * layer.groups * ceil_div(layer.filters, tile.filters)
    launch = kernel.bind(grid, *_sizes(problem))
    return with_weight_in(torch.channels_last if channels_last else torch.contiguous_format, launch)


def _plan_input_gradient(planner: Planner, tile: Tile) -> Convolve:
    problem, layer = planner.problem, planner.layer
    survey = cover(layer.filters) if layer.filters <= MAX_SORTED and not layer.per_connection else 0
    pointers = (planner.data, planner.data, *planner.radii, planner.data, None)
    kernel = _load(planner, "dense_input_gradient", pointers, tile, survey)
    phases = math.prod(map(min, problem.in_size, problem.stride))
    tiles = _pixel_tiles(problem, tuple(map(ceil_div, problem.in_size, problem.stride)), tile.pixels)
    launch = kernel.bind(tiles * phases * layer.groups * ceil_div(layer.channels, tile.channels), *_sizes(problem))
    return with_packed_weight(planner, layer, planner.data, launch, tile.sort)


def _plan_reordering(planner: Planner, sort: int, restore: bool, clear: bool) -> Launch:
    problem, layer = planner.problem, planner.layer.without_steps()
    tile = Tile(pixels=64, channels=0, filters=min(64, cover(layer.filters)), sort=sort)
    pointers = (planner.data, *planner.radii, planner.data)
    kernel = planner.load("staging.reorder_filters", pointers, layer, tile, restore, clear, warps=8, registers=None)
    programs = layer.groups * ceil_div(layer.filters, tile.filters)
    span, splits = planner.split(kernel, programs, _pixel_tiles(problem, problem.out_size, tile.pixels), 1)
    return kernel.bind(programs * splits, problem.batch, *problem.out_size, span)


def _sizes(problem: Problem) -> tuple[int, ...]:
    return problem.batch, *problem.in_size, *problem.out_size


def _pixel_tiles(problem: Problem, size: Sizes, pixels: int) -> int:
    if problem.per == "sample":
        return problem.batch * ceil_div(math.prod(size), pixels)
    return ceil_div(problem.batch * math.prod(size), pixels)
