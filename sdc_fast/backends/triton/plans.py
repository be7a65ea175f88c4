"""The launchers. A plan works out grids and arguments once, so that a call only allocates and launches."""

import math
from typing import Any

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import Gradients, Needs, Pass, Picks
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.kernels import dense, depthwise, staging
from sdc_fast.backends.triton.launch import Launch
from sdc_fast.backends.triton.layer import Layer, describe_layer
from sdc_fast.backends.triton.tiles import MOST_SORTED, Strips, Tile, cdiv, cover, offers
from sdc_fast.rings import scale_dtype

# Up to this many weights a tap stay in L1, where gathering them from an NCHW weight costs less than a copy's launch.
MOST_GATHERED_WEIGHTS = 64 * 64
# Programs for each processor that a split sum aims at. More would even out the load, but write more partial sums.
PROGRAMS_PER_PROCESSOR = 4
# A split is worth its partial sums from this many steps, and adds at most this many terms in a row, to bound rounding.
LEAST_SPAN = 8
MOST_TERMS = 8192
# Unless it is given a limit, the assembler spills a few registers to fit one more program on a processor.
MOST_REGISTERS = 255


class ForwardPlan:
    """One launch, after a copy of the weight into another layout if the kernel reads it faster so."""

    def __init__(self, problem: Problem, tf32: bool, variant: str | None) -> None:
        layer, tile = describe_layer(problem, tf32), _choose(problem, Pass.FORWARD, tf32, variant)
        self.problem, self.weight_format, self.pack = problem, problem.memory_format, None
        if isinstance(tile, Strips):
            self.pack = _Pack(problem, layer, tile) if tile.packed else None
            self.launch = _convolve_strips(problem, layer, tile, transposed=False)
            return
        if layer.filters * layer.channels > MOST_GATHERED_WEIGHTS:
            self.weight_format = torch.channels_last
        programs = _pixel_tiles(problem, problem.out_size, tile) * layer.groups * cdiv(layer.filters, tile.filters)
        self.launch = _launch(
            dense.forward, programs, _sizes(problem), layer, tile, self.weight_format == torch.channels_last
        )

    def __call__(self, x: Tensor, w: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None) -> Tensor:
        problem = self.problem
        w = _conform(w, self.weight_format)
        if self.pack:
            w, scale = self.pack(w, radius, scale), None
        y = problem.empty(problem.output_shape)
        self.launch(
            _conform(x, problem.memory_format), w, radius, scale, None if bias is None else bias.contiguous(), y
        )
        return y


class BackwardPlan:
    """At most five launches: staging dy, packing the weight, dx, the partial sums of dw and db, and their sum."""

    def __init__(self, problem: Problem, tf32: bool, picks: Picks, needs: Needs) -> None:
        layer = describe_layer(problem, tf32)
        self.problem, self.needs_bias = problem, needs[2]
        self.weight = _WeightGradient(problem, layer, picks[1], needs[2]) if needs[1] else None
        sort = self.weight.sort if self.weight else 0
        self.input, clear = None, False
        if needs[0]:
            tile = _choose(problem, Pass.INPUT_GRADIENT, tf32, picks[0])
            if isinstance(tile, Tile):
                # Where the weight gradient pays for sorting dy, the input gradient skips for free.
                sort = sort or tile.sort
                tile = tile._replace(sort=sort)
                # In float16 the gradient at a filter with no taps may have overflowed, and zero times that is NaN.
                clear = problem.dtype == torch.float16 and not layer.per_sample
            self.input = _InputGradient(problem, layer, tile)
        self.stage = _stage(problem, layer, sort, clear) if sort or clear else None

    def __call__(self, dy: Tensor, x: Tensor, w: Tensor, radius: Tensor, scale: Tensor | None) -> Gradients:
        problem = self.problem
        staged = dy = _conform(dy, problem.memory_format)
        if self.stage:
            staged = problem.empty(problem.output_shape)
            self.stage(dy, radius, staged)
        dx = dw = db = None
        if self.input:
            dx = self.input(staged, w, radius, scale)
        if self.weight:
            dw, db = self.weight(staged if self.weight.sort else dy, dy, x, radius, scale)
        elif self.needs_bias:
            db = dy.sum((0, 2, 3))
        return dx, dw, db


class _Pack:
    def __init__(self, problem: Problem, layer: Layer, user: Tile | Strips) -> None:
        self.size = math.prod(problem.weight_shape)
        if isinstance(user, Strips):  # One group of all the filters, widened here once and not at every use.
            layer = layer._replace(groups=1, filters=problem.out_channels)
            self.dtype, sort = scale_dtype(problem.dtype), 0
        else:
            self.dtype, sort = problem.dtype, user.sort
        tile = Tile(pixels=0, channels=min(64, cover(layer.taps * layer.channels)), filters=32, sort=sort, stages=1)
        programs = layer.groups * cdiv(layer.filters, tile.filters) * cdiv(layer.taps * layer.channels, tile.channels)
        self.launch = _launch(staging.pack_weight, programs, (), layer, tile)

    def __call__(self, w: Tensor, radius: Tensor, scale: Tensor | None) -> Tensor:
        packed = torch.empty(self.size, dtype=self.dtype, device=w.device)
        self.launch(w, radius, scale, packed)
        return packed


class _InputGradient:
    def __init__(self, problem: Problem, layer: Layer, tile: Tile | Strips) -> None:
        self.problem, self.in_strips = problem, isinstance(tile, Strips)
        if isinstance(tile, Strips):
            self.pack = _Pack(problem, layer, tile) if tile.packed else None
            self.launch = _convolve_strips(problem, layer, tile, transposed=True)
            return
        self.pack = _Pack(problem, layer, tile)
        phases = math.prod(map(min, problem.in_size, problem.stride))
        rows, columns = map(cdiv, problem.in_size, problem.stride)
        programs = (
            _pixel_tiles(problem, (rows, columns), tile) * phases * layer.groups * cdiv(layer.channels, tile.channels)
        )
        survey = cover(layer.filters) if layer.filters <= MOST_SORTED and not layer.per_connection else 0
        self.launch = _launch(dense.input_gradient, programs, _sizes(problem), layer, tile, survey)

    def __call__(self, dy: Tensor, w: Tensor, radius: Tensor, scale: Tensor | None) -> Tensor:
        problem = self.problem
        w = _conform(w, problem.memory_format)
        if self.pack:
            w, scale = self.pack(w, radius, scale), None
        dx = problem.empty(problem.input_shape)
        if self.in_strips:
            self.launch(dy, w, radius, scale, None, dx)
        else:
            self.launch(dy, w, radius, dx)
        return dx


class _WeightGradient:
    def __init__(self, problem: Problem, layer: Layer, variant: str | None, with_bias: bool) -> None:
        tile = _choose(problem, Pass.WEIGHT_GRADIENT, layer.tf32, variant)
        self.problem, self.with_bias, self.in_strips = problem, with_bias, isinstance(tile, Strips)
        if isinstance(tile, Strips):
            self.sort = 0
            bands = cdiv(problem.kernel_size[not layer.channels_last], tile.lines)
            programs = bands * cdiv(problem.out_channels, tile.channels)
            span, splits = _split(problem, programs, _strip_tiles(problem, problem.out_size, tile, 1), tile.run)
            self.launch = _launch(
                depthwise.weight_gradient, programs * splits, (*_sizes(problem), span), layer, tile, int(with_bias)
            )
        else:
            self.sort = tile.sort
            # With per-sample radii dy is selected by ring, so a tile must hold only one tap.
            pitch = cdiv(layer.channels, tile.channels) * tile.channels if layer.per_sample else layer.channels
            # A channels-last pixel is a whole run of memory, so a tile may as well take it from many samples.
            abreast = min(tile.pixels, 32)
            if not layer.channels_last or layer.per_sample or problem.batch % abreast:
                abreast = 1
            programs = (
                (cdiv(layer.taps * pitch, tile.channels) + with_bias) * layer.groups * cdiv(layer.filters, tile.filters)
            )
            span, splits = _split(problem, programs, _pixel_tiles(problem, problem.out_size, tile), tile.pixels)
            self.launch = _launch(
                dense.weight_gradient,
                programs * splits,
                (*_sizes(problem), span),
                layer,
                tile,
                pitch,
                abreast,
                int(with_bias),
            )
        split_size = math.prod(problem.weight_shape) + with_bias * problem.out_channels
        self.partials_size = splits * split_size
        # Many splits come with small weights, which would leave too few threads if each added up a whole element.
        lanes = 16 if splits > 16 else 2
        size = 1024 // lanes
        self.finish = Launch(
            staging.sum_partials,
            cdiv(split_size, size),
            problem.batch,
            splits,
            layer,
            lanes,
            size,
            num_stages=1,
            maxnreg=MOST_REGISTERS,
        )

    def __call__(
        self, staged: Tensor, dy: Tensor, x: Tensor, radius: Tensor, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        problem = self.problem
        partials = torch.empty(self.partials_size, dtype=scale_dtype(problem.dtype), device=problem.device)
        gradients = (dy,) if self.in_strips else (dy, staged)
        self.launch(*gradients, _conform(x, problem.memory_format), radius, partials)
        dw = problem.empty(problem.weight_shape)
        db = torch.empty(problem.out_channels, dtype=problem.dtype, device=problem.device) if self.with_bias else None
        self.finish(partials, radius, scale, dw, db)
        return dw, db


def _choose(problem: Problem, which: Pass, tf32: bool, variant: str | None) -> Tile | Strips:
    found = offers(problem, which, tf32)
    if variant is not None and variant not in found:
        raise ValueError(f"variant must be one of {tuple(found)} for this {which.name.lower()} pass, got {variant!r}")
    return found[variant or next(iter(found))]


def _conform(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Return the tensor in the one layout and alignment that a kernel is compiled for."""
    if tensor.is_contiguous(memory_format=memory_format) and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=memory_format)


def _launch(
    kernel: Any, programs: int, sizes: tuple[int, ...], layer: Layer, tile: Tile | Strips, *more: int
) -> Launch:
    # Strips and eight-warp tiles hide latency only by running side by side, so they keep the assembler's thrift.
    registers = MOST_REGISTERS if isinstance(tile, Tile) and tile.warps == 4 else None
    return Launch(
        kernel, programs, *sizes, layer, tile, *more, num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers
    )


def _sizes(problem: Problem) -> tuple[int, ...]:
    return problem.batch, *problem.in_size, *problem.out_size


def _pixel_tiles(problem: Problem, size: Sizes, tile: Tile) -> int:
    if problem.per == "sample":
        return problem.batch * cdiv(math.prod(size), tile.pixels)
    return cdiv(problem.batch * math.prod(size), tile.pixels)


def _strip_tiles(problem: Problem, size: Sizes, tile: Strips, phases: int) -> int:
    along = int(problem.channels_last)
    return cdiv(problem.batch * cdiv(size[along], tile.run) * cdiv(size[1 - along], phases), tile.strips) * phases


def _split(problem: Problem, programs: int, steps: int, terms: int) -> tuple[int, int]:
    """Cut a loop of ``steps``, each adding ``terms`` to a sum, into splits. Return their span and their count."""
    wanted = max(device.card(problem.device).processors * PROGRAMS_PER_PROCESSOR // programs, 1)
    span = min(max(cdiv(steps, wanted), LEAST_SPAN), MOST_TERMS // terms)
    splits = cdiv(steps, span)
    return cdiv(steps, splits), splits


def _convolve_strips(problem: Problem, layer: Layer, tile: Strips, transposed: bool) -> Launch:
    source, target = (problem.out_size, problem.in_size) if transposed else (problem.in_size, problem.out_size)
    phases = problem.stride[not layer.channels_last] if transposed else 1
    depth = problem.in_channels if transposed else problem.out_channels
    programs = _strip_tiles(problem, target, tile, phases) * cdiv(depth, tile.channels)
    return _launch(depthwise.convolve, programs, (problem.batch, *source, *target), layer, tile, transposed)


def _stage(problem: Problem, layer: Layer, sort: int, clear: bool) -> Launch:
    tile = Tile(pixels=64, channels=0, filters=min(64, cover(layer.filters)), sort=sort, warps=8, stages=1)
    programs = layer.groups * cdiv(layer.filters, tile.filters)
    span, splits = _split(problem, programs, _pixel_tiles(problem, problem.out_size, tile), 1)
    return _launch(
        staging.stage_gradient, programs * splits, (problem.batch, *problem.out_size, span), layer, tile, clear
    )
