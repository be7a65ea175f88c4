"""What the plans of all kernel families share: loading programs, splitting sums, and the copies before a pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import allocator, ceil_div, conform, round_up
from sdc_fast.backends.triton import device
from sdc_fast.backends.triton.launch import Kernel, Launch, Program
from sdc_fast.backends.triton.layer import LayerConstants, layer_constants
from sdc_fast.rings import scale_dtype

# A split is worth its partial sums from this many steps, and adds at most this many terms in a row, to bound rounding.
MIN_SPAN = 8
MAX_TERMS = 8192
# Unless it is given a limit, the assembler spills a few registers to fit one more program on a processor.
MAX_REGISTERS = 255
# Tensor cores take no shorter side.
MIN_SIDE = 16

Pointers = tuple[torch.dtype | None, ...]
# Writes y from x, or dx from dy: (source, w, levels, table, target, bias). The source has the problem's layout.
Convolve = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], None]
# Writes the partial sums of dw and db: (dy, its staged copy, x, levels, table, partials). See `staging.sum_partials`.
Correlate = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None]


class Planner:
    """A problem, and the way to turn its programs into kernels."""

    def __init__(self, problem: Problem, load: Callable[[Program], Kernel]) -> None:
        self.problem, self._load = problem, load
        self.layer, self.gpu = layer_constants(problem), device.properties(problem.device)
        # The dtypes of pointers: to maps and weights, to sums, to the levels and the ring table, and to the bias.
        self.data, self.sums = problem.dtype, scale_dtype(problem.dtype)
        self.radii, self.bias = (torch.float32, self.sums), problem.dtype if problem.bias else None

    def load(
        self,
        name: str,
        pointers: Pointers,
        layer: LayerConstants,
        *constants: Any,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = MAX_REGISTERS,
    ) -> Kernel:
        return self._load(Program(name, self.gpu.capability, pointers, layer, constants, warps, stages, registers))

    def split(self, kernel: Kernel, programs: int, steps: int, terms: int) -> tuple[int, int]:
        """Cut a loop of ``steps``, each adding ``terms`` to a sum, into splits. Return their span and their count.

        Each split takes ``programs``. Together they fill the GPU once, or as few times as the limit on terms allows: a
        last, partial wave would take as long as a full one.
        """
        wave, longest = self.gpu.processors * kernel.resident, MAX_TERMS // terms
        wanted = round_up(programs * ceil_div(steps, longest), wave) // programs
        span = min(max(ceil_div(steps, wanted), MIN_SPAN), longest)
        splits = ceil_div(steps, span)
        return ceil_div(steps, splits), splits


def cover(count: int) -> int:
    """Return the least power of two that is at least ``count``."""
    return 1 << (count - 1).bit_length()


def tile_side(count: int, most: int, least: int = MIN_SIDE) -> int:
    """Return the largest power of two up to ``most`` whose tiles overhang ``count`` by at most a fifth."""
    side = max(min(most, cover(count)), least)
    while side > max(least, 32) and ceil_div(count, side) * side * 4 > count * 5:
        side //= 2
    return side


def with_weight_in(layout: torch.memory_format, launch: Launch) -> Convolve:
    """Run a kernel on the weight itself, or on a copy if that has another layout."""
    return lambda source, w, levels, table, target, bias: launch(
        source, conform(w, layout), levels, table, target, bias
    )


def with_packed_weight(
    planner: Planner, layer: LayerConstants, dtype: torch.dtype, launch: Launch, sort: int = 0, by_channel: bool = False
) -> Convolve:
    """Run a kernel on the copy that `staging.pack_weight` makes."""
    problem, filter_size = planner.problem, layer.taps * layer.channels
    filters, elements = 32, min(64, cover(filter_size))
    pointers, constants = (planner.data, *planner.radii, dtype), (filters, elements, sort, by_channel)
    kernel = planner.load("staging.pack_weight", pointers, layer.without_steps(), *constants)
    pack = kernel.bind(layer.groups * ceil_div(layer.filters, filters) * ceil_div(filter_size, elements))
    layout, new_packed = problem.memory_format, allocator(problem, (math.prod(problem.weight_shape),), dtype)

    def run(source: Tensor, w: Tensor, levels: Tensor, table: Tensor, target: Tensor, bias: Tensor | None) -> None:
        packed = new_packed()
        pack(conform(w, layout), levels, table, packed)
        launch(source, packed, levels, table, target, bias)

    return run
