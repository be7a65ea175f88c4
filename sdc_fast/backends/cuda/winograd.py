"""Tilings for csrc/cuda/winograd*, which take dense and grouped 3x3 layers with stride and dilation 1."""

from sdc_fast.backends.base import ceil_div
from sdc_fast.backends.cuda.geometry import WARP, Tiling, View

# As in winograd.cuh: a tile's side, the values of k in a chunk, and the rows or columns of a unit.
TILE = 4
CHUNK = 4
PANEL = 32
THREADS = 12 * WARP
# With fewer channels or filters in a group, a unit is mostly empty.
MIN_WIDTH = 8
# The rounding error grows with the root of a sum's length. It is about a third of the tolerance at these lengths.
MAX_SOURCES = 2048
MAX_SUM_TILES = 1024
# Fewer tiles in a unit can fill the last wave.
UNIT_TILES = (32, 28, 24, 20, 16)

# Cycles on a simulated GTX 1080 Ti. A chunk and the end of a unit each cost a fixed part and a part for each column.
CHUNK_CYCLES = (1300, 28)
DRAIN_CYCLES = (2500, 130)
# finish.cu reads a unit's partial sums at about the speed of memory, which all multiprocessors share.
FINISH_CYCLES = 150


def takes(view: View) -> bool:
    axes = (view.rows, view.columns)
    return (
        all((axis.size, axis.stride, axis.dilation) == (3, 1, 1) and axis.padding <= 2 for axis in axes)
        and min(view.sources, view.targets) >= MIN_WIDTH
        and view.sources <= MAX_SOURCES
    )


def fills_panels(view: View) -> bool:
    """Say whether the groups are wide enough for Winograd to be the likeliest winner."""
    return min(view.sources, view.targets) >= PANEL // 2


def wastes_weight_units(view: View) -> bool:
    """Say whether the weight gradient would use under a quarter of a unit, which is a panel by a panel."""
    return max(view.sources, view.targets) < PANEL // 2


def fills_tiles(view: View) -> bool:
    """Say whether the maps are large enough for that."""
    return min(view.rows.target, view.columns.target) > TILE // 2


def convolution(view: View, unit_tiles: int = PANEL) -> Tiling:
    constants = {"THREADS": THREADS, "UNIT_TILES": unit_tiles}
    panels = view.groups * ceil_div(view.targets, PANEL)
    return Tiling("winograd_convolve", constants, (1, TILE, TILE), panels, workers=unit_tiles, any_size=True)


def fitted_convolution(view: View, tiles: int, multiprocessors: int) -> Tiling:
    """Return the tiling whose last wave wastes the least."""

    def cycles(tiling: Tiling) -> int:
        waves = ceil_div(ceil_div(tiles, tiling.workers) * tiling.channel_blocks, multiprocessors)
        return waves * _unit_cycles(ceil_div(view.sources, CHUNK), tiling.workers)

    return min((convolution(view, unit_tiles) for unit_tiles in UNIT_TILES), key=cycles)


def weight_gradient(view: View) -> Tiling:
    constants = {"THREADS": THREADS}
    panels = view.groups * ceil_div(view.targets, PANEL) * ceil_div(view.sources, PANEL)
    return Tiling("winograd_weight_gradient", constants, (1, TILE, TILE), panels, workers=CHUNK, any_size=True)


def splits(tiling: Tiling, chunks: int, multiprocessors: int, most: int) -> int:
    """Choose how many units share each panel's chunks, so that the weight gradient ends soonest."""
    least = ceil_div(chunks * CHUNK, MAX_SUM_TILES)
    most = max(least, min(most, chunks, least + multiprocessors))

    def cycles(count: int) -> int:
        units = count * tiling.channel_blocks
        return ceil_div(units, multiprocessors) * _unit_cycles(ceil_div(chunks, count), PANEL) + units * FINISH_CYCLES

    return min(range(least, most + 1), key=cycles)


def _unit_cycles(chunks: int, columns: int) -> int:
    return chunks * (CHUNK_CYCLES[0] + CHUNK_CYCLES[1] * columns) + DRAIN_CYCLES[0] + DRAIN_CYCLES[1] * columns
