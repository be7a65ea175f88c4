"""The variants of each pass, and their bound plans, which only allocate and launch.

Three families of kernels each choose their tiles and plan their launches: `dense`, `depthwise` and `toeplitz`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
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
)
from sdc_fast.backends.triton import dense, depthwise, toeplitz
from sdc_fast.backends.triton.planner import Convolve, Planner

Variant = dense.Tile | depthwise.Strips | toeplitz.Blocks
FAMILIES: dict[type, Any] = {dense.Tile: dense, depthwise.Strips: depthwise, toeplitz.Blocks: toeplitz}


def offers(problem: Problem, which: Pass) -> dict[str, Variant]:
    """Name the variants of a pass, the likeliest to win first. Each costs the tuner a compilation, so they are few."""
    found = [tile for family in _families(problem) for tile in family.offers(problem, which)]
    return {tile.name: tile for tile in (*found, any_size(problem, which))}


def any_size(problem: Problem, which: Pass) -> Variant:
    """Return the variant whose programs serve every batch and image size."""
    return _families(problem)[0].any_size(problem, which)


def forward(planner: Planner, variant: str) -> Forward:
    """One launch, or two where a copy of the weight or of a map pays."""
    problem, tile = planner.problem, _choose(planner.problem, Pass.FORWARD, variant)
    convolve = _convolution(planner, tile, Pass.FORWARD)
    layout, new_output = problem.memory_format, allocator(problem, problem.output_shape)

    def run(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        y = new_output()
        convolve(conform(x, layout), w, levels, rings.values, y, None if bias is None else bias.contiguous())
        return y

    return run


def backward(planner: Planner, picks: Picks, needs: Needs) -> Backward:
    """At most five launches: two for dx, two for dw and db, and a copy of the maps that they read."""
    problem = planner.problem
    for_input = _choose(problem, Pass.INPUT_GRADIENT, picks[0]) if needs[0] else None
    for_weight = _choose(problem, Pass.WEIGHT_GRADIENT, picks[1]) if needs[1] else None
    input_staged = isinstance(for_input, dense.Tile) and dense.reads_staged(problem, for_input, Pass.INPUT_GRADIENT)
    weight_staged = isinstance(for_weight, dense.Tile) and dense.reads_staged(problem, for_weight, Pass.WEIGHT_GRADIENT)
    sort = max(tile.sort if isinstance(tile, dense.Tile) else 0 for tile in (for_input, for_weight))
    stage = dense.plan_staging(planner, sort) if input_staged or weight_staged else None
    convolve = None if for_input is None else _convolution(planner, for_input, Pass.INPUT_GRADIENT)
    weight_gradient = None if for_weight is None else _weight_gradient(planner, for_weight)
    layout, new_dx, needs_bias = problem.memory_format, allocator(problem, problem.input_shape), needs[2]

    def run(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        table, dy, dx = rings.values, conform(dy, layout), None
        staged = stage(dy, levels, table) if stage else dy
        if convolve:
            dx = new_dx()
            convolve(staged if input_staged else dy, w, levels, table, dx, None)
        if weight_gradient is None:
            return dx, None, None
        dw, db = weight_gradient(dy, staged if weight_staged else dy, conform(x, layout), levels, table)
        return dx, dw, db if needs_bias else None

    return run


def _families(problem: Problem) -> list[Any]:
    """Return the families that take the problem, the likeliest to win first."""
    if not depthwise.takes(problem):
        return [toeplitz if toeplitz.takes(problem) else dense]
    if not toeplitz.takes(problem):
        return [depthwise]
    # A strip's inputs serve its taps only along the strip, and in NCHW a kernel of one row has none that way.
    direct_is_slow = problem.taps >= depthwise.LARGE_KERNEL or problem.kernel_size[problem.channels_last] == 1
    return [toeplitz, depthwise] if direct_is_slow else [depthwise, toeplitz]


def _choose(problem: Problem, which: Pass, variant: str) -> Variant:
    found = offers(problem, which)
    if variant not in found:
        raise ValueError(f"variant must be one of {tuple(found)} for this {which.name.lower()} pass, got {variant!r}")
    return found[variant]


def _convolution(planner: Planner, tile: Variant, which: Pass) -> Convolve:
    return FAMILIES[type(tile)].plan_convolution(planner, tile, which)


def _weight_gradient(planner: Planner, tile: Variant) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The bias gradient comes with it whenever there is a bias, so that a frozen one compiles nothing more."""
    problem, split_size = planner.problem, partial_sums(planner.problem)
    correlate, splits = FAMILIES[type(tile)].plan_correlation(planner, tile)
    # A small weight comes in many splits, and would leave too few threads if each added up a whole element.
    lanes = 16 if split_size < 2**17 else 2
    size = 1024 // lanes
    pointers = (planner.sums, *planner.radii, planner.data, planner.bias)
    kernel = planner.load("staging.sum_partials", pointers, planner.layer.without_steps(), lanes, size)
    finish = kernel.bind(ceil_div(split_size, size), problem.batch, splits)
    new_partials = allocator(problem, (splits * split_size,), planner.sums)
    new_dw = allocator(problem, problem.weight_shape)
    new_db = allocator(problem, (problem.out_channels,)) if problem.bias else None

    def run(dy: Tensor, staged: Tensor, x: Tensor, levels: Tensor, table: Tensor) -> tuple[Tensor, Tensor | None]:
        partials, dw, db = new_partials(), new_dw(), new_db() if new_db else None
        correlate(dy, staged, x, levels, table, partials)
        finish(partials, levels, table, dw, db)
        return dw, db

    return run
