"""From a problem to its variants and their launches. Pure functions: no tensor, no driver, no compiler."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Pass, ceil_div, needs_wide_offsets, partial_sums
from sdc_fast.backends.cuda import depthwise_nhwc, direct, winograd
from sdc_fast.backends.cuda.geometry import THREADS, WARP, Tiling, View, size_class, view
from sdc_fast.backends.cuda.program import Program

# The longest run of terms that one float32 sum of a weight gradient should take.
MAX_SUM_TERMS = 2048
# Partial sums may take as much memory as the input and the output, and this many floats more.
SPARE_PARTIALS = 2**20
# With fewer threads than this, a multiprocessor has under two warps for each scheduler.
FEW_THREADS = 8 * WARP
# The second style of a kernel makes more and smaller blocks, for about this many times the instructions.
SECOND_STYLE_COST = 1.15
# Beyond this, a tile's 32-bit coordinates could overflow.
MAX_EXTENT = 2**29
FINISH_THREADS = 256
# A small weight's splits are shared out until finish.cu has up to this many threads. More would mostly wait.
FINISH_GRID_THREADS = 2**16


class Launch(NamedTuple):
    program: Program
    blocks: int
    batch: int
    splits: int
    multiprocessors: int
    # The source's height and width, and then the target's.
    sizes: tuple[int, int, int, int]

    @property
    def numbers(self) -> tuple[int, ...]:
        """What follows the pointers in the kernel's `Arguments`."""
        return self.batch, self.splits, self.multiprocessors, *self.sizes


@functools.lru_cache(maxsize=1024)
def variants(problem: Problem, which: Pass, multiprocessors: int) -> tuple[str, ...]:
    """Name the ways to run a pass, the likeliest first. There are three at most, since each costs a compilation."""
    seen, general = view(problem, which), any_size_variant(problem, which)
    if not _is_tileable(seen):
        return (general,)
    styles = depthwise_nhwc.STYLES if general == "depthwise_nhwc-any" else direct.STYLES
    sized = _distinct(problem, which, styles, multiprocessors)
    names = list(sized)
    if len(names) == 2:
        first, second = (_occupancy(seen, tiling, problem.batch, multiprocessors) for tiling in sized.values())
        if second > first * SECOND_STYLE_COST:
            names.reverse()
    if not winograd.takes(seen) or (which == Pass.WEIGHT_GRADIENT and winograd.wastes_weight_units(seen)):
        return (*names, general)
    if general != "winograd":
        return (*names[:1], "winograd", general)
    fast = reversed(_distinct(problem, which, ("winograd", "winograd-fitted"), multiprocessors))
    return (*fast, *names[:1]) if winograd.fills_tiles(seen) else (*names[:1], *fast)


def any_size_variant(problem: Problem, which: Pass) -> str:
    """Name the variant whose programs serve every batch, and every image of a `size_class`."""
    seen = view(problem, which)
    if not _is_tileable(seen):
        return "naive"
    if winograd.takes(seen) and winograd.fills_panels(seen):
        return "winograd"
    return next(name for name in ("depthwise_nhwc-any", "direct-any", "naive") if _tiling(problem, which, name, 1))


def launches(problem: Problem, which: Pass, variant: str, multiprocessors: int) -> tuple[Launch, ...]:
    """Return a pass's launch, or for the weight gradient that of its partial sums and that of finish.cu."""
    tiling, seen = _tiling(problem, which, variant, multiprocessors), view(problem, which)
    if tiling is None:
        raise ValueError(f"the cuda backend has no variant {variant!r} for this pass")
    sizes = (seen.rows.source, seen.columns.source, seen.rows.target, seen.columns.target)
    program = _program(problem, seen, tiling)
    grid = _weight_gradient_grid if which == Pass.WEIGHT_GRADIENT else _convolution_grid
    blocks, splits = grid(problem, seen, tiling, multiprocessors)
    launch = Launch(program, blocks, problem.batch, splits, multiprocessors, sizes)
    if which != Pass.WEIGHT_GRADIENT:
        return (launch,)
    shares = max(1, min(FINISH_THREADS // WARP, FINISH_GRID_THREADS >> partial_sums(problem).bit_length()))
    constants = {"THREADS": FINISH_THREADS, "SHARES": shares, "PARTIALS_CHANNELS_LAST": _partials_last(seen, tiling)}
    finish = _program(problem, seen, Tiling("finish", constants, tiling.tile, 1, any_size=True))
    return launch, launch._replace(program=finish, blocks=ceil_div(partial_sums(problem) * shares, FINISH_THREADS))


def _is_tileable(seen: View) -> bool:
    return max(seen.rows.source, seen.rows.target, seen.columns.source, seen.columns.target) <= MAX_EXTENT


def _distinct(problem: Problem, which: Pass, names: Iterable[str], multiprocessors: int) -> dict[str, Tiling]:
    """Return the variants that have a tiling, less those that repeat an earlier one."""
    kept: dict[str, Tiling] = {}
    for name in names:
        tiling = _tiling(problem, which, name, multiprocessors)
        if tiling is not None and tiling not in kept.values():
            kept[name] = tiling
    return kept


def _tiling(problem: Problem, which: Pass, variant: str, multiprocessors: int) -> Tiling | None:
    seen, for_weight = view(problem, which), which == Pass.WEIGHT_GRADIENT
    if variant == "naive":
        kernel = "naive_weight_gradient" if for_weight else "naive_convolve"
        return Tiling(kernel, {"THREADS": THREADS}, (1, 1, seen.columns.target), 0, any_size=True)
    if not variant.startswith("winograd"):
        return _searched_tiling(size_class(seen) if variant.endswith("-any") else seen, for_weight, variant)
    if not winograd.takes(seen):
        return None
    if for_weight:
        return winograd.weight_gradient(seen)
    whole = winograd.convolution(seen)
    if variant == "winograd":
        return whole
    return winograd.fitted_convolution(seen, _tiles(seen, whole, problem.batch), multiprocessors)


@functools.lru_cache(maxsize=4096)
def _searched_tiling(seen: View, for_weight: bool, variant: str) -> Tiling | None:
    """The search for a tile takes milliseconds, and is shared by all problems with the same view."""
    if variant.startswith("direct"):
        style = direct.ANY_SIZE_STYLE if variant == "direct-any" else direct.STYLES[variant]
        tiling = direct.tiling(seen, style, for_weight)
    else:
        most = depthwise_nhwc.ANY_SIZE_STYLE if variant == "depthwise_nhwc-any" else depthwise_nhwc.STYLES[variant]
        tiling = depthwise_nhwc.tiling(seen, most, for_weight)
    return tiling and tiling._replace(any_size=not seen.columns.fixed)


def _tiles(seen: View, tiling: Tiling, batch: int) -> int:
    return math.prod(map(ceil_div, (batch, seen.rows.target, seen.columns.target), tiling.tile))


def _occupancy(seen: View, tiling: Tiling, batch: int, multiprocessors: int) -> float:
    """Return the share of the card that a tiling keeps busy, given a last partial wave or too few threads."""
    blocks = ceil_div(_tiles(seen, tiling, batch), tiling.workers) * tiling.channel_blocks
    waves = max(ceil_div(blocks, multiprocessors), FEW_THREADS / tiling.constants["THREADS"])
    return blocks / (waves * multiprocessors)


def _convolution_grid(problem: Problem, seen: View, tiling: Tiling, multiprocessors: int) -> tuple[int, int]:
    """Return the blocks and the splits of a forward pass or an input gradient."""
    tiles = _tiles(seen, tiling, problem.batch)
    rounds = ceil_div(tiles, tiling.workers)
    if tiling.kernel == "naive_convolve":
        return ceil_div(tiles * seen.columns.target * seen.groups * seen.targets, THREADS), 1
    if tiling.kernel == "winograd_convolve":
        return min(rounds * tiling.channel_blocks, multiprocessors), 1
    splits = tiles if tiling.kernel == "direct_convolve" else _splits(tiling, rounds, multiprocessors, 1, tiles)
    return splits * tiling.channel_blocks, splits


def _weight_gradient_grid(problem: Problem, seen: View, tiling: Tiling, multiprocessors: int) -> tuple[int, int]:
    """Return the blocks and the splits of a weight gradient's partial sums."""
    partials, tiles = partial_sums(problem), _tiles(seen, tiling, problem.batch)
    rounds = ceil_div(tiles, tiling.workers)
    most = max(1, (math.prod(problem.input_shape) + math.prod(problem.output_shape) + SPARE_PARTIALS) // partials)
    if tiling.kernel == "naive_weight_gradient":
        splits = min(most, tiles, ceil_div(multiprocessors * 1024, partials))
        return ceil_div(splits * partials, THREADS), splits
    if tiling.kernel == "winograd_weight_gradient":
        splits = winograd.splits(tiling, rounds, multiprocessors, most)
        return min(splits * tiling.channel_blocks, multiprocessors), splits
    splits = _splits(tiling, rounds, multiprocessors, ceil_div(rounds * tiling.terms, MAX_SUM_TERMS), most)
    return splits * tiling.channel_blocks, splits


def _splits(tiling: Tiling, rounds: int, multiprocessors: int, least: int, most: int) -> int:
    """Choose how many blocks share ``rounds`` rounds of tiles, so that the busiest multiprocessor ends soonest."""
    resident = tiling.constants["MIN_BLOCKS"]
    most = min(most, rounds)
    least = min(least, most)

    def time(splits: int) -> float:
        blocks = ceil_div(splits * tiling.channel_blocks, multiprocessors)
        # Fewer blocks than fit are no faster, as latency then bounds them. Blocks also end unevenly, by about one.
        return (max(blocks, resident) + 1) * (ceil_div(rounds, splits) + tiling.overhead)

    enough = least + ceil_div(4 * resident * multiprocessors, tiling.channel_blocks)
    return min(range(least, min(most, enough) + 1), key=time)


def _partials_last(seen: View, tiling: Tiling) -> bool:
    """Say whether the partial sums are channels-last. Winograd's lanes always lie along the channels."""
    return seen.channels_last or tiling.kernel == "winograd_weight_gradient"


def _program(problem: Problem, seen: View, tiling: Tiling) -> Program:
    shape: dict[str, int] = {
        "TRANSPOSED": seen.rows.transposed,
        "CHANNELS_LAST": problem.channels_last,
        "PARTIALS_CHANNELS_LAST": _partials_last(seen, tiling),
        "GROUPS": problem.groups,
        "GROUP_CHANNELS": problem.group_channels,
        "GROUP_FILTERS": problem.group_filters,
    }
    for suffix, axis in (("H", seen.rows), ("W", seen.columns)):
        known = not tiling.any_size or (suffix == "H" and seen.is_one_dimensional)
        names = ("SOURCE", "TARGET", "KERNEL", "STRIDE", "PADDING", "DILATION")
        values = axis if known else axis._replace(source=0, target=0)
        shape |= {f"{name}_{suffix}": value for name, value in zip(names, values, strict=False)}
    wide = tiling.kernel.startswith("naive") or needs_wide_offsets(problem)
    return Program(tiling.kernel, problem.dtype, wide, tuple((shape | tiling.constants).items()))
