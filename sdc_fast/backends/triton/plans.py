"""The bound plans. Each works out its programs, grids and arguments once, and returns what allocates and launches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import (
    Backward,
    Forward,
    Gradients,
    Needs,
    Pass,
    Picks,
    allocator,
    ceil_div,
    conform,
    partial_sums,
    round_up,
)
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.launch import Kernel, Launch, Program
from sdc_fast.backends.triton.layer import LayerConstants, layer_constants
from sdc_fast.backends.triton.tiles import MAX_SORTED, Strips, Tile, clears_empty_filters, cover, offers
from sdc_fast.rings import scale_dtype

# Up to this many weights a tap stay in L1, where gathering them from an NCHW weight costs less than a copy's launch.
MAX_GATHERED_WEIGHTS = 64 * 64
# A split is worth its partial sums from this many steps, and adds at most this many terms in a row, to bound rounding.
MIN_SPAN = 8
MAX_TERMS = 8192
# Unless it is given a limit, the assembler spills a few registers to fit one more program on a processor.
MAX_REGISTERS = 255

Pointers = tuple[torch.dtype | None, ...]
# (w, levels, table) -> the weight as a kernel reads it
Prepare = Callable[[Tensor, Tensor, Tensor], Tensor]


class Planner:
    """A problem, and the way to turn its programs into kernels."""

    def __init__(self, problem: Problem, load: Callable[[Program], Kernel]) -> None:
        self.problem, self._load = problem, load
        self.layer, self.gpu = layer_constants(problem), device.properties(problem.device)
        self.dense_layer = self.layer._replace(tf32=problem.tf32)
        self.sizes = (problem.batch, *problem.in_size, *problem.out_size)
        # The dtypes of pointers: to maps and weights, to sums, and to the levels and the ring table.
        self.data, self.sums = problem.dtype, scale_dtype(problem.dtype)
        self.radii, self.bias = (torch.float32, self.sums), problem.dtype if problem.bias else None
        # Every kernel for dw takes dy, its staged copy, x, levels, table and the partial sums.
        self.correlation = (self.data, self.data, self.data, *self.radii, self.sums)

    def choose(self, which: Pass, variant: str) -> Tile | Strips:
        found = offers(self.problem, which)
        if variant not in found:
            raise ValueError(
                f"variant must be one of {tuple(found)} for this {which.name.lower()} pass, got {variant!r}"
            )
        return found[variant]

    def convolution(self, weight: torch.dtype, bias: torch.dtype | None) -> Pointers:
        """Every kernel for y or dx takes the source, the weight, levels, table, the target and the bias."""
        return self.data, weight, *self.radii, self.data, bias

    def load(
        self,
        name: str,
        pointers: Pointers,
        layer: LayerConstants,
        *constants: Any,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
    ) -> Kernel:
        return self._load(Program(name, self.gpu.capability, pointers, layer, constants, warps, stages, registers))

    def load_tiled(
        self, name: str, pointers: Pointers, layer: LayerConstants, tile: Tile | Strips, *more: Any
    ) -> Kernel:
        # Strips and eight-warp tiles hide latency only by running side by side, so they keep the assembler's thrift.
        registers = MAX_REGISTERS if isinstance(tile, Tile) and tile.warps == 4 else None
        return self.load(name, pointers, layer, tile, *more, warps=tile.warps, stages=tile.stages, registers=registers)

    def split(self, kernel: Kernel, programs: int, steps: int, terms: int) -> tuple[int, int]:
        """Cut a loop of ``steps``, each adding ``terms`` to a sum, into splits. Return their span and their count.

        Each split takes ``programs``, and all of them together fill the GPU once: a second, partial wave would take
        as long as the first.
        """
        wanted = max(self.gpu.processors * kernel.resident // programs, 1)
        span = min(max(ceil_div(steps, wanted), MIN_SPAN), MAX_TERMS // terms)
        splits = ceil_div(steps, span)
        return ceil_div(steps, splits), splits


def forward(planner: Planner, variant: str) -> Forward:
    """One launch, after a copy of the weight into another layout if the kernel reads it faster so."""
    problem, tile = planner.problem, planner.choose(Pass.FORWARD, variant)
    prepare, launch = _direct(planner, tile, False) if isinstance(tile, Strips) else _dense_forward(planner, tile)
    layout, new_output = problem.memory_format, allocator(problem, problem.output_shape)

    def run(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        table, y = rings.values, new_output()
        launch(
            conform(x, layout), prepare(w, levels, table), levels, table, y, bias if bias is None else bias.contiguous()
        )
        return y

    return run


def backward(planner: Planner, picks: Picks, needs: Needs) -> Backward:
    """At most five launches: staging dy, packing the weight, dx, the partial sums of dw and db, and their sum."""
    problem = planner.problem
    for_input = planner.choose(Pass.INPUT_GRADIENT, picks[0]) if needs[0] else None
    for_weight = planner.choose(Pass.WEIGHT_GRADIENT, picks[1]) if needs[1] else None
    input_sort, weight_sort = (tile.sort if isinstance(tile, Tile) else 0 for tile in (for_input, for_weight))
    # Where both gradients read the staged copy, `offers` has seen to it that they agree on its order.
    input_staged = input_sort or (isinstance(for_input, Tile) and clears_empty_filters(problem))
    stage = _stage(planner, input_sort or weight_sort) if input_staged or weight_sort else None
    input_gradient = None if for_input is None else _input_gradient(planner, for_input)
    weight_gradient = None if for_weight is None else _weight_gradient(planner, for_weight)
    layout, needs_bias = problem.memory_format, needs[2]

    def run(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        table, dy = rings.values, conform(dy, layout)
        staged = stage(dy, levels, table) if stage else dy
        dx = input_gradient(staged if input_staged else dy, w, levels, table) if input_gradient else None
        if weight_gradient is None:
            return dx, None, None
        dw, db = weight_gradient(dy, staged if weight_sort else dy, conform(x, layout), levels, table)
        return dx, dw, db if needs_bias else None

    return run


def _input_gradient(planner: Planner, tile: Tile | Strips) -> Callable[..., Tensor]:
    prepare, launch = _direct(planner, tile, True) if isinstance(tile, Strips) else _dense_input_gradient(planner, tile)
    new_gradient = allocator(planner.problem, planner.problem.input_shape)

    def run(dy: Tensor, w: Tensor, levels: Tensor, table: Tensor) -> Tensor:
        dx = new_gradient()
        launch(dy, prepare(w, levels, table), levels, table, dx, None)
        return dx

    return run


def _weight_gradient(planner: Planner, tile: Tile | Strips) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The bias gradient comes with it whenever there is a bias, so that a frozen one compiles nothing more."""
    problem, layer = planner.problem, planner.layer
    launch, splits = (
        _strip_weight_gradient(planner, tile) if isinstance(tile, Strips) else _dense_weight_gradient(planner, tile)
    )
    split_size = partial_sums(problem)
    # A small weight comes in many splits, and would leave too few threads if each added up a whole element.
    lanes = 16 if split_size < 2**17 else 2
    size = 1024 // lanes
    pointers = (planner.sums, *planner.radii, planner.data, planner.bias)
    kernel = planner.load("staging.sum_partials", pointers, layer.without_steps(), lanes, size, registers=MAX_REGISTERS)
    finish = kernel.bind(ceil_div(split_size, size), problem.batch, splits)
    new_partials = allocator(problem, (splits * split_size,), planner.sums)
    new_dw = allocator(problem, problem.weight_shape)
    new_db = allocator(problem, (problem.out_channels,)) if problem.bias else None

    def run(dy: Tensor, staged: Tensor, x: Tensor, levels: Tensor, table: Tensor) -> tuple[Tensor, Tensor | None]:
        partials, dw, db = new_partials(), new_dw(), new_db() if new_db else None
        launch(dy, staged, x, levels, table, partials)
        finish(partials, levels, table, dw, db)
        return dw, db

    return run


def _dense_forward(planner: Planner, tile: Tile) -> tuple[Prepare, Launch]:
    problem, layer = planner.problem, planner.dense_layer
    channels_last = problem.channels_last or layer.filters * layer.channels > MAX_GATHERED_WEIGHTS
    pointers = planner.convolution(planner.data, planner.bias)
    kernel = planner.load_tiled("dense.dense_forward", pointers, layer, tile, channels_last)
    grid = _pixel_tiles(problem, problem.out_size, tile) * layer.groups * ceil_div(layer.filters, tile.filters)
    return _in_place(torch.channels_last if channels_last else torch.contiguous_format), kernel.bind(
        grid, *planner.sizes
    )


def _dense_input_gradient(planner: Planner, tile: Tile) -> tuple[Prepare, Launch]:
    problem, layer = planner.problem, planner.dense_layer
    survey = cover(layer.filters) if layer.filters <= MAX_SORTED and not layer.per_connection else 0
    pointers = planner.convolution(planner.data, None)
    kernel = planner.load_tiled("dense.dense_input_gradient", pointers, layer, tile, survey)
    phases = math.prod(map(min, problem.in_size, problem.stride))
    tiles = _pixel_tiles(problem, tuple(map(ceil_div, problem.in_size, problem.stride)), tile)
    grid = tiles * phases * layer.groups * ceil_div(layer.channels, tile.channels)
    return _packed(planner, planner.layer, planner.data, tile.sort), kernel.bind(grid, *planner.sizes)


def _dense_weight_gradient(planner: Planner, tile: Tile) -> tuple[Launch, int]:
    problem, layer = planner.problem, planner.dense_layer
    # With per-sample radii dy is selected by ring, so a tile must hold only one tap.
    pitch = round_up(layer.channels, tile.channels) if layer.per_sample else layer.channels
    # A channels-last pixel is a whole run of memory, so a tile may as well take it from many samples.
    abreast = min(tile.pixels, 32)
    if not layer.channels_last or layer.per_sample or problem.batch % abreast:
        abreast = 1
    constants = (pitch, abreast, int(problem.bias))
    kernel = planner.load_tiled("dense.dense_weight_gradient", planner.correlation, layer, tile, *constants)
    pair_tiles = ceil_div(layer.taps * pitch, tile.channels) + problem.bias
    programs = pair_tiles * layer.groups * ceil_div(layer.filters, tile.filters)
    span, splits = planner.split(kernel, programs, _pixel_tiles(problem, problem.out_size, tile), tile.pixels)
    return kernel.bind(programs * splits, *planner.sizes, span), splits


def _direct(planner: Planner, tile: Strips, transposed: bool) -> tuple[Prepare, Launch]:
    problem, layer = planner.problem, planner.layer
    if tile.packed:  # One group of all the filters, widened here once and not at every use.
        prepare = _packed(planner, layer._replace(groups=1, filters=problem.out_channels), planner.sums, 0)
    else:
        prepare = _in_place(problem.memory_format)
    pointers = planner.convolution(planner.sums if tile.packed else planner.data, None if transposed else planner.bias)
    kernel = planner.load_tiled("depthwise.depthwise_direct", pointers, layer, tile, transposed)
    source, target = (problem.out_size, problem.in_size) if transposed else (problem.in_size, problem.out_size)
    phases = problem.stride[not layer.channels_last] if transposed else 1
    depth = problem.in_channels if transposed else problem.out_channels
    grid = _strip_tiles(problem, target, tile, phases) * ceil_div(depth, tile.channels)
    return prepare, kernel.bind(grid, problem.batch, *source, *target)


def _strip_weight_gradient(planner: Planner, tile: Strips) -> tuple[Launch, int]:
    problem, layer = planner.problem, planner.layer
    name = "depthwise.depthwise_weight_gradient"
    kernel = planner.load_tiled(name, planner.correlation, layer, tile, int(problem.bias))
    bands = ceil_div(problem.kernel_size[not layer.channels_last], tile.lines)
    programs = bands * ceil_div(problem.out_channels, tile.channels)
    span, splits = planner.split(kernel, programs, _strip_tiles(problem, problem.out_size, tile, 1), tile.run)
    return kernel.bind(programs * splits, *planner.sizes, span), splits


def _in_place(layout: torch.memory_format) -> Prepare:
    return lambda w, levels, table: conform(w, layout)


def _packed(planner: Planner, layer: LayerConstants, dtype: torch.dtype, sort: int) -> Prepare:
    problem, filter_size = planner.problem, layer.taps * layer.channels
    tile = Tile(pixels=0, channels=min(64, cover(filter_size)), filters=32, sort=sort, stages=1)
    pointers = (planner.data, *planner.radii, dtype)
    kernel = planner.load_tiled("staging.pack_weight", pointers, layer.without_steps(), tile)
    launch = kernel.bind(layer.groups * ceil_div(layer.filters, tile.filters) * ceil_div(filter_size, tile.channels))
    layout, new_packed = problem.memory_format, allocator(problem, (math.prod(problem.weight_shape),), dtype)

    def pack(w: Tensor, levels: Tensor, table: Tensor) -> Tensor:
        packed = new_packed()
        launch(conform(w, layout), levels, table, packed)
        return packed

    return pack


def _stage(planner: Planner, sort: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    problem, layer = planner.problem, planner.layer.without_steps()
    tile = Tile(pixels=64, channels=0, filters=min(64, cover(layer.filters)), sort=sort, warps=8, stages=1)
    pointers = (planner.data, *planner.radii, planner.data)
    kernel = planner.load_tiled("staging.stage_gradient", pointers, layer, tile, clears_empty_filters(problem))
    programs = layer.groups * ceil_div(layer.filters, tile.filters)
    span, splits = planner.split(kernel, programs, _pixel_tiles(problem, problem.out_size, tile), 1)
    launch = kernel.bind(programs * splits, problem.batch, *problem.out_size, span)
    new_staged = allocator(problem, problem.output_shape)

    def stage(dy: Tensor, levels: Tensor, table: Tensor) -> Tensor:
        staged = new_staged()
        launch(dy, levels, table, staged)
        return staged

    return stage


def _pixel_tiles(problem: Problem, size: Sizes, tile: Tile) -> int:
    if problem.per == "sample":
        return problem.batch * ceil_div(math.prod(size), tile.pixels)
    return ceil_div(problem.batch * math.prod(size), tile.pixels)


def _strip_tiles(problem: Problem, size: Sizes, tile: Strips, phases: int) -> int:
    along = int(problem.channels_last)
    strips = problem.batch * ceil_div(size[along], tile.run) * ceil_div(size[1 - along], phases)
    return ceil_div(strips, tile.strips) * phases
