"""Blocks and plans for large depthwise layers on tensor cores. `kernels.toeplitz` explains the product."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import ALIGNMENT, Pass, allocator, ceil_div, conform, needs_wide_offsets, round_up
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.launch import Kernel
from sdc_fast.backends.triton.layer import LayerConstants, layer_constants
from sdc_fast.backends.triton.planner import Convolve, Correlate, Planner, Pointers, cover

# With fewer taps the direct kernels are bound by memory, and with narrower rows T is nearly all zeros.
MIN_TAPS = 31
MIN_WIDTH = 5
# A step sums this many bytes of each row of an operand: one cache line, and the widest swizzle of shared memory.
STEP_BYTES = 128
# Narrower loads and stores take more registers and instructions than a copy of the map costs.
MIN_VECTOR_BYTES = 8
# A program's start and end take about as long as loading this many bytes.
PROGRAM_BYTES = 32 * 1024


class Blocks(NamedTuple):
    """A program's share of a channel. In the weight gradient, `blocks` is a step of the sum."""

    blocks: int
    rows: int  # Of a block of outputs.
    columns: int
    in_rows: int  # Of a step through its window.
    in_columns: int
    chunks: int
    lead: int
    copies: int  # The elements in a full vector, and so the shifted copies of each row of taps.
    copied: bool  # Whether the maps are read from planar copies.
    in_vector: int  # Rows start at multiples of these: of the map that windows read, and of the one that blocks cover.
    out_vector: int
    channels: int = 1  # That a program takes in turn.
    abreast: int = 1  # Samples whose blocks at one place are located together.
    fitted: bool = False  # Whether it was chosen for one size of map.

    @property
    def name(self) -> str:
        return f"toeplitz-{self.blocks}x{self.rows}x{self.columns}{'-fitted' if self.fitted else ''}"


class Copy(NamedTuple):
    """A program's share of a planar copy, whose rows are padded to whole vectors."""

    pixels: int
    channels: int
    vector: int


def takes(problem: Problem) -> bool:
    return (
        (problem.dtype.itemsize == 2 or problem.tf32)
        and (problem.group_channels, problem.group_filters, problem.per) == (1, 1, "filter")
        and max(*problem.stride, *problem.dilation) == 1
        and problem.taps >= MIN_TAPS
        and problem.kernel_size[1] >= MIN_WIDTH
        and all(padding < size for padding, size in zip(problem.padding, problem.kernel_size, strict=True))
        and not needs_wide_offsets(problem)  # With 64-bit offsets the product's addresses spill.
    )


def offers(problem: Problem, which: Pass) -> list[Blocks]:
    tile = _cheapest(_oriented(problem, which), which, device.properties(problem.device).processors, fitted=True)
    return [tile if tile == any_size(problem, which) else tile._replace(fitted=True)]


def any_size(problem: Problem, which: Pass) -> Blocks:
    """Return the blocks that suit a large map. They assume nothing of its width, so they read a copy."""
    size = (1, 4096) if problem.kernel_size[0] == 1 else (128, 128)
    large = _oriented(problem, which)._replace(batch=32, in_size=size, out_size=size)
    return _cheapest(large, which, 1, fitted=False)


def plan_convolution(planner: Planner, tile: Blocks, which: Pass) -> Convolve:
    problem, data = _oriented(planner.problem, which), planner.data
    layer, length = layer_constants(problem), tile.chunks * tile.in_columns + tile.columns - tile.copies
    layer, flipped = layer._replace(wide=planner.layer.wide), which == Pass.INPUT_GRADIENT
    lines, wide = problem.kernel_size[0] * tile.copies, min(cover(length), 128)
    deep, copy = min(1024 // wide, cover(lines)), _copy(problem)

    pointers = (data, data, *planner.radii, data, data if tile.copied else None)
    kernel = planner.load(
        "toeplitz.toeplitz_prepare", pointers, layer, tile, length, flipped, deep, wide, copy, registers=None
    )
    pieces, new_planes = _plan_copy(problem, problem.in_size) if tile.copied else (0, None)
    grid = problem.groups * ceil_div(lines, deep) * ceil_div(length, wide) + pieces
    prepare = kernel.bind(grid, problem.batch, *problem.in_size)

    buffered = tile.out_vector * data.itemsize < MIN_VECTOR_BYTES
    operands = (data, data, *planner.radii, data, None if flipped else planner.bias, data if buffered else None)
    kernel = _load(planner, "toeplitz_product", operands, layer, tile, tile.blocks, length)
    grid = ceil_div(_block_count(problem, tile), tile.blocks) * ceil_div(problem.groups, tile.channels)
    multiply = kernel.bind(grid, problem.batch, *problem.in_size, *problem.out_size)
    scratch_size = grid * tile.channels * tile.blocks * tile.rows * tile.columns
    new_scratch = allocator(problem, (scratch_size,)) if buffered else None
    layout, new_bands = problem.memory_format, allocator(problem, (problem.groups * lines * length,))

    def run(source: Tensor, w: Tensor, levels: Tensor, table: Tensor, target: Tensor, bias: Tensor | None) -> None:
        bands, planes = new_bands(), new_planes() if new_planes else None
        prepare(source, conform(w, layout), levels, table, bands, planes)
        scratch = new_scratch() if new_scratch else None
        multiply(source if planes is None else planes, bands, levels, table, target, bias, scratch)

    return run


def plan_correlation(planner: Planner, tile: Blocks) -> tuple[Correlate, int]:
    problem, data, layer = planner.problem, planner.data, planner.layer
    sizes, inputs = (problem.batch, *problem.in_size, *problem.out_size), tile.in_rows * tile.in_columns
    pointers = (data, data, *planner.radii, planner.sums)
    kernel = _load(planner, "toeplitz_weight_gradient", pointers, layer, tile, inputs, int(problem.bias))
    programs = (_row_steps(problem, tile) + problem.bias) * tile.chunks * problem.groups
    span, splits = planner.split(kernel, programs, ceil_div(_block_count(problem, tile), tile.blocks), tile.blocks)
    multiply, partials = kernel.bind(programs * splits, *sizes, span), splits * tile.chunks * tile.rows
    if not tile.copied:
        return lambda dy, staged, x, levels, table, sums: multiply(dy, x, levels, table, sums), partials

    x_pieces, new_x_planes = _plan_copy(problem, problem.in_size)
    dy_pieces, new_dy_planes = _plan_copy(problem, problem.out_size)
    kernel = planner.load(
        "toeplitz.toeplitz_planes", (data,) * 4, layer.without_steps(), _copy(problem), registers=None
    )
    copy = kernel.bind(x_pieces + dy_pieces, *sizes, x_pieces)

    def run(dy: Tensor, staged: Tensor, x: Tensor, levels: Tensor, table: Tensor, sums: Tensor) -> None:
        x_planes, dy_planes = new_x_planes(), new_dy_planes()
        copy(x, dy, x_planes, dy_planes)
        multiply(dy_planes, x_planes, levels, table, sums)

    return run, partials


def _load(
    planner: Planner, name: str, pointers: Pointers, layer: LayerConstants, tile: Blocks, long: int, *more: Any
) -> Kernel:
    """Load a kernel whose sums are ``long`` by a block's outputs. No thread gets more than 64 of them."""
    warps = 8 if long * tile.rows * tile.columns > 64 * 128 else 4
    layer = layer._replace(tf32=planner.problem.tf32)
    return planner.load(f"toeplitz.{name}", pointers, layer, tile, *more, warps=warps, stages=3)


def _copy(problem: Problem) -> Copy:
    channels = min(cover(problem.groups), 64)
    return Copy(min(4096 // channels, 512), channels, ALIGNMENT // problem.dtype.itemsize)


def _plan_copy(problem: Problem, size: Sizes) -> tuple[int, Callable[[], Tensor]]:
    """Return the programs that a planar copy of maps takes, and its allocator."""
    copy = _copy(problem)
    pixels = problem.batch * size[0] * round_up(size[1], copy.vector)
    pieces = ceil_div(pixels, copy.pixels) * ceil_div(problem.groups, copy.channels)
    return pieces, allocator(problem, (pixels * problem.groups,))


def _oriented(problem: Problem, which: Pass) -> Problem:
    """The input gradient is the convolution of dy with the flipped kernel, and the opposite padding."""
    if which != Pass.INPUT_GRADIENT:
        return problem
    padding = tuple(size - 1 - padding for size, padding in zip(problem.kernel_size, problem.padding, strict=True))
    return problem._replace(in_size=problem.out_size, out_size=problem.in_size, padding=padding)


def _block_count(problem: Problem, tile: Blocks) -> int:
    return problem.batch * ceil_div(problem.out_size[0], tile.rows) * ceil_div(problem.out_size[1], tile.columns)


def _row_steps(problem: Problem, tile: Blocks) -> int:
    return ceil_div(problem.kernel_size[0] + tile.rows - 1, tile.in_rows)


@functools.lru_cache(maxsize=256)
def _cheapest(problem: Problem, which: Pass, processors: int, fitted: bool) -> Blocks:
    cost = _correlation_bytes if which == Pass.WEIGHT_GRADIENT else _convolution_bytes
    tile = min(_shapes(problem, which, fitted), key=functools.partial(cost, problem))
    if which == Pass.WEIGHT_GRADIENT:  # It locates new blocks at every step. The bias's steps are half as long.
        return tile._replace(abreast=math.gcd(problem.batch, tile.blocks // 2) if fitted else 1)
    if not problem.channels_last:
        return tile
    # Enough channels for a store to be a full vector, or half as many if processors would otherwise stand idle.
    programs = ceil_div(_block_count(problem, tile), tile.blocks) * ceil_div(problem.groups, tile.copies)
    return tile._replace(channels=tile.copies if programs >= processors else tile.copies // 2)


def _shapes(problem: Problem, which: Pass, fitted: bool) -> Iterator[Blocks]:
    """Yield every shape of block and of step that fills the tensor cores' tiles."""
    itemsize, of_weight = problem.dtype.itemsize, which == Pass.WEIGHT_GRADIENT
    full, deep = ALIGNMENT // itemsize, STEP_BYTES // itemsize
    in_vector, out_vector = (
        math.gcd(size[1], full) if fitted and not problem.channels_last else 1
        for size in (problem.in_size, problem.out_size)
    )
    loaded = min(in_vector, out_vector) if of_weight else in_vector
    copied = not fitted or problem.channels_last or loaded * itemsize < MIN_VECTOR_BYTES
    if copied:
        in_vector, out_vector = full, full if of_weight else out_vector
    sides = (8, 16, 32, 64)
    for long, outputs, columns, in_columns in itertools.product((128, 64), (128, 64, 32), sides, sides):
        blocks, inputs = (deep, long) if of_weight else (long, deep)
        if columns > outputs or in_columns > inputs:
            continue
        lead = round_up(problem.padding[1], in_vector)
        window = lead - problem.padding[1] + columns + problem.kernel_size[1] - 1
        if fitted and columns >= problem.out_size[1]:  # One block spans the map, so its window needs no padding.
            lead, window = 0, problem.in_size[1]
        steps = (inputs // in_columns, in_columns, ceil_div(window, in_columns), lead)
        yield Blocks(blocks, outputs // columns, columns, *steps, full, copied, in_vector, out_vector)


def _convolution_bytes(problem: Problem, tile: Blocks) -> float:
    """Estimate a channel's time, as bytes through L2. Both operands stream from there, and that bounds the product."""
    count, outputs = _block_count(problem, tile), tile.rows * tile.columns
    block_rows = ceil_div(problem.out_size[0], tile.rows)
    spanned = min(ceil_div(tile.blocks * block_rows, count), block_rows)
    steps = min(_row_steps(problem, tile), ceil_div(problem.in_size[0] + (spanned - 1) * tile.rows, tile.in_rows))
    loads = steps * tile.chunks * (tile.blocks + outputs) * tile.in_rows * _row_bytes(problem, tile.in_columns)
    stores = tile.blocks * tile.rows * _row_bytes(problem, tile.columns)
    return ceil_div(count, tile.blocks) * (PROGRAM_BYTES + loads + stores)


def _correlation_bytes(problem: Problem, tile: Blocks) -> float:
    """`_convolution_bytes` for the weight gradient, whose programs end by summing diagonals."""
    per_block = tile.rows * _row_bytes(problem, tile.columns) + tile.in_rows * _row_bytes(problem, tile.in_columns)
    loads = round_up(_block_count(problem, tile), tile.blocks) * per_block
    diagonals = 4 * tile.rows * tile.columns * tile.in_rows * (tile.in_columns + problem.kernel_size[1])
    return _row_steps(problem, tile) * tile.chunks * (PROGRAM_BYTES + loads + diagonals)


def _row_bytes(problem: Problem, columns: int) -> int:
    """Memory moves in sectors of 32 bytes, and on average a row's ends waste half of one."""
    return columns * problem.dtype.itemsize + 16
