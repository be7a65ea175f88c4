"""From a problem to its launches. Pure functions: no tensor, no driver, no compiler."""

import functools
import math
from typing import NamedTuple

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Pass, ceil_div, needs_wide_offsets, partial_sums
from sdc_fast.backends.cuda import depthwise_nhwc, direct
from sdc_fast.backends.cuda.geometry import THREADS, WARP, Tiling, View, view
from sdc_fast.backends.cuda.program import Program

# The longest run of terms that one float32 sum of a weight gradient should take.
MAX_SUM_TERMS = 2048
# Partial sums may take as much memory as the input and the output, and this many floats more.
SPARE_PARTIALS = 2**20
# With fewer threads than this, even a GTX 1080 Ti has under two warps for each scheduler.
FEW_THREADS = 28 * 8 * WARP
FINISH_THREADS = 256


class Launch(NamedTuple):
    program: Program
    blocks: int
    batch: int
    splits: int

    @property
    def numbers(self) -> tuple[int, ...]:
        """What follows the pointers in the kernel's `Arguments`."""
        return self.batch, self.splits


@functools.lru_cache(maxsize=1024)
def tilings(problem: Problem, which: Pass) -> dict[str, Tiling]:
    """Return the ways to run a pass, the likeliest first. There are two at most, since each costs a compilation."""
    seen = view(problem, which)
    step = "weight_gradient" if which == Pass.WEIGHT_GRADIENT else "convolve"
    found = _distinct(
        {
            name: depthwise_nhwc.tiling(seen, most, f"depthwise_nhwc_{step}")
            for name, most in depthwise_nhwc.STYLES.items()
        }
    )
    if found:
        return found
    tile = direct.weight_gradient if which == Pass.WEIGHT_GRADIENT else direct.convolution
    found = _distinct({name: tile(seen, style) for name, style in direct.STYLES.items()})
    if not found:
        return {"naive": Tiling(f"naive_{step}", {"THREADS": THREADS}, (1, 1, seen.columns.target), 0)}
    first = next(iter(found.values()))
    threads = _tiles(seen, first, problem.batch) * first.channel_blocks * first.constants["THREADS"]
    return dict(reversed(found.items())) if threads < FEW_THREADS else found


def launches(problem: Problem, which: Pass, variant: str, multiprocessors: int) -> tuple[Launch, ...]:
    """Return a pass's launch, or for the weight gradient that of its partial sums and that of finish.cu."""
    tiling = tilings(problem, which)[variant]
    seen = view(problem, which)
    tiles = _tiles(seen, tiling, problem.batch)
    program = _program(problem, seen, tiling.kernel, tiling.constants)
    if which != Pass.WEIGHT_GRADIENT:
        if tiling.kernel == "naive_convolve":
            elements = problem.input_shape if which == Pass.INPUT_GRADIENT else problem.output_shape
            return (Launch(program, ceil_div(math.prod(elements), THREADS), problem.batch, 1),)
        walks = tiling.kernel == "depthwise_nhwc_convolve"
        splits = _splits(tiling, ceil_div(tiles, tiling.workers), multiprocessors, 1, tiles) if walks else tiles
        return (Launch(program, splits * tiling.channel_blocks, problem.batch, splits),)

    partials = partial_sums(problem)
    most = max(1, (math.prod(problem.input_shape) + math.prod(problem.output_shape) + SPARE_PARTIALS) // partials)
    if tiling.kernel == "naive_weight_gradient":
        splits = min(most, tiles, ceil_div(multiprocessors * 1024, partials))
        blocks = ceil_div(splits * partials, THREADS)
    else:
        rounds = ceil_div(tiles, tiling.workers)
        splits = _splits(tiling, rounds, multiprocessors, ceil_div(rounds * tiling.terms, MAX_SUM_TERMS), most)
        blocks = splits * tiling.channel_blocks
    # A weight that fills the card by itself needs no help from sharing out its splits.
    shares = 1 if partials >= 2**17 else FINISH_THREADS // WARP
    finish = _program(problem, seen, "finish", {"THREADS": FINISH_THREADS, "SHARES": shares})
    return (
        Launch(program, blocks, problem.batch, splits),
        Launch(finish, ceil_div(partials * shares, FINISH_THREADS), problem.batch, splits),
    )


def _distinct(found: dict[str, Tiling | None]) -> dict[str, Tiling]:
    kept: dict[str, Tiling] = {}
    for name, tiling in found.items():
        if tiling is not None and tiling not in kept.values():
            kept[name] = tiling
    return kept


def _tiles(seen: View, tiling: Tiling, batch: int) -> int:
    return math.prod(map(ceil_div, (batch, seen.rows.target, seen.columns.target), tiling.tile))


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


def _program(problem: Problem, seen: View, kernel: str, constants: dict[str, int]) -> Program:
    shape: dict[str, int] = {
        "TRANSPOSED": seen.rows.transposed,
        "CHANNELS_LAST": problem.channels_last,
        "GROUPS": problem.groups,
        "GROUP_CHANNELS": problem.group_channels,
        "GROUP_FILTERS": problem.group_filters,
    }
    for suffix, axis in (("H", seen.rows), ("W", seen.columns)):
        names = ("SOURCE", "TARGET", "KERNEL", "STRIDE", "PADDING", "DILATION")
        shape |= {f"{name}_{suffix}": value for name, value in zip(names, axis, strict=False)}
    wide = kernel.startswith("naive") or needs_wide_offsets(problem)
    return Program(kernel, problem.dtype, wide, tuple((shape | constants).items()))
