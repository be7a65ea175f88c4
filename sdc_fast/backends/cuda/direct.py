"""Tilings for the direct kernels (csrc/cuda/direct*), which take any layer whose window fits in shared memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sdc_fast.backends.base import ceil_div, round_up, stride_phases
from sdc_fast.backends.cuda import banks
from sdc_fast.backends.cuda.banks import Box
from sdc_fast.backends.cuda.geometry import THREADS, WARP, Axis, Tiling, View, resident_blocks

# Four blocks of this much shared memory fit a GTX 1080 Ti's multiprocessor. A block may take the second figure when
# nothing less will do: 48 KB, less its lists of filters.
USUAL_FLOATS = 6000
MAX_FLOATS = 12000
MULTIPROCESSOR_FLOATS = 4 * USUAL_FLOATS
# Sums that a thread keeps for a weight gradient: 8 filters of 3x3, or one of 9x9.
MAX_SUMS = 81
# Source channels staged in one round of the forward pass: enough that a round of 3x3 is 4,608 multiply-adds a thread.
# A strided input gradient has fewer products for each, and stages twice as many.
MAX_CHUNK = 8
# A strip's window lives in registers, and its loops are unrolled.
MAX_WINDOW = 96
MAX_KERNEL_SIZE = 63
# Beyond this, a tile's 32-bit coordinates could overflow.
MAX_STEP = 2**16
# Rough costs in instructions, against 1 for a multiply-add. Shared memory delivers a quarter as many values a cycle as
# there are multiply-adds; a fetch from global memory takes index arithmetic;
# a round of staging waits on memory and on two barriers.
READ_COST = 4
FETCH_COST = 20
ROUND_COST = 500
# L2 delivers about one 32-byte sector to a multiprocessor in the time that it takes to issue this many instructions.
SECTOR_COST = 6
# How many groups a block may take side by side. Eight float32 channels fill a sector.
SIDES = (1, 4, 8)
# Up to this stride, a block of the input gradient keeps to rows that meet the same kernel rows.
MAX_PHASES = 4
# Registers for addresses, loop counters and loads in flight.
SPARE_REGISTERS = 56


class Style(NamedTuple):
    depth: int  # Target channels a thread.
    longest: int  # The longest strip of a thread that serves one or two channels.


# Wide feeds the most multiply-adds from each value read. Narrow makes twice the threads with half the registers.
STYLES = {"direct-wide": Style(8, 32), "direct-narrow": Style(4, 16)}
# Short strips fit a row of unknown length best.
ANY_SIZE_STYLE = Style(8, 8)
LONGEST_DEEP_STRIP = 8


class Tile(NamedTuple):
    samples: int
    rows: int
    strips: int


def tiling(view: View, style: Style, for_weight: bool) -> Tiling | None:
    """Tile a pass, or return None if a window does not fit."""
    sides = [side for side in SIDES if side == 1 or (view.is_depthwise_nhwc and side < 2 * view.groups)]
    found = ((_weight_gradient if for_weight else _convolution)(view, style, side) for side in sides)
    return min(filter(None, found), key=lambda each: each.cost, default=None)


def _convolution(view: View, style: Style, side: int) -> Tiling | None:
    """Tile the forward pass or the input gradient, with ``side`` groups in a block."""
    rows, columns = view.rows, view.columns
    phases = rows.period if rows.period <= MAX_PHASES and not view.is_one_dimensional else 1
    staged_rows = ceil_div(rows.size, stride_phases(phases, rows.dilation)[0])
    depth = _depth(view.targets, style.depth)
    while depth > 1 and staged_rows * _weight_pitch(columns, depth) > USUAL_FLOATS // 2:
        depth //= 2
    strip = _strip(view, depth, style)
    if strip is None or (side > 1 and strip * WARP * (side | 1) > MAX_FLOATS):
        return None
    team_weights = staged_rows * _weight_pitch(columns, depth)
    if side > 1:
        teams, team_threads = side, WARP
    else:
        teams = max(1, min(THREADS // WARP, ceil_div(view.targets, depth), USUAL_FLOATS // 2 // team_weights))
        team_threads = THREADS // WARP // teams * WARP
    threads = teams * team_threads
    products = depth * strip * view.taps // (rows.period * columns.period)
    # The rows of one phase lie on the source as those of a plain convolution with a shorter kernel do.
    phase_rows = Axis(rows.source, ceil_div(rows.target, phases), rows.reach // phases + 1, 1, 0, 1, False, rows.fixed)
    phase = view._replace(rows=phase_rows) if phases > 1 else view

    def floats(tile: Tile) -> int:
        return side * _patch(phase, strip, tile).floats(tile.samples) + teams * team_weights

    def chunk(tile: Tile) -> int:
        most = MAX_CHUNK * min(2, phases)
        return _depth(view.sources, max(1, min(most, USUAL_FLOATS * 5 // 4 // floats(tile))))

    def cost(tile: Tile) -> float:
        pixels = side * _patch(phase, strip, tile).fetches(tile.samples) * _fetch_cost(view, side)
        weights = teams * depth * staged_rows * columns.size * FETCH_COST
        stores = strip * (_fetch_cost(view, side) - FETCH_COST)
        return products + (pixels + weights) / threads + stores + ROUND_COST / chunk(tile)

    tiles = (
        Tile(min(view.batch, team_threads // (down * across)), down, across)
        for across in _even_parts(ceil_div(columns.target, strip), team_threads)
        for down in _even_parts(phase.rows.target, team_threads // across)
    )
    tiles = (fewer for tile in tiles for fewer in _with_fewer_samples(tile))
    total, tile = _cheapest(phase, strip, threads, tiles, floats, cost)
    if tile is None:
        return None
    patch = _patch(phase, strip, tile)
    slots = list(itertools.product(range(tile.samples), range(tile.rows), range(tile.strips)))
    lanes = [(0, sample, phase.rows.shift(row), columns.shift(at * strip)) for sample, row, at in slots]
    registers = depth * strip + min(patch.window, columns.span(strip)) + min(depth * columns.size, 32)
    resident = resident_blocks(threads, registers + SPARE_REGISTERS)
    staged = chunk(tile)
    spare = _spare_floats(staged * floats(tile), resident) // (side * staged)
    layout = banks.layout(patch, tile.samples, lanes, spare)
    # Stage fewer channels at a time if only the padding keeps a fourth block off the multiprocessor. In simulation,
    # that makes a 3x3 layer of stride 2 a tenth faster.
    sizes = (tile.samples * patch.rows * patch.columns, layout.channel_pitch)
    bare, padded = (side * size + teams * team_weights for size in sizes)
    if staged * bare <= USUAL_FLOATS < staged * padded:
        staged = _depth(view.sources, max(1, USUAL_FLOATS // padded))
    constants = {
        **_shared_constants(view, strip, tile, patch),
        **layout.constants("PATCH"),
        "THREADS": threads,
        "MIN_BLOCKS": resident,
        "TEAMS": teams,
        "SIDE_BY_SIDE": side > 1,
        "ROW_PHASES": phases,
        "DEPTH": depth,
        "CHUNK": staged,
        "WEIGHT_PITCH": _weight_pitch(columns, depth),
    }
    blocks = ceil_div(view.groups, side) * ceil_div(view.targets, teams * depth) * phases
    size = (tile.samples, tile.rows * phases, tile.strips * strip)
    return Tiling("direct_convolve", constants, size, blocks, cost=total * blocks)


def _weight_gradient(view: View, style: Style, side: int) -> Tiling | None:
    """Tile the weight gradient, with ``side`` groups in a block."""
    rows, columns = view.rows, view.columns
    depth = _depth(view.targets, max(1, min(style.depth, MAX_SUMS // columns.size)))
    strip = _strip(view, depth, style)
    if strip is None:
        return None
    # A thread that serves several filters keeps the windows of all its rows at once.
    whole = depth * view.taps <= MAX_SUMS and (depth == 1 or rows.size * columns.span(strip) <= MAX_WINDOW * 2 // 3)
    own_rows = rows.size if whole else 1
    parts = rows.size // own_rows
    chunk = min(WARP, 1 << (view.sources - 1).bit_length())
    while chunk > 1 and (chunk * parts > 2 * THREADS or chunk * _least_floats(view, strip) > USUAL_FLOATS * 3 // 4):
        chunk //= 2
    teams = max(1, min(THREADS // round_up(chunk * parts, WARP), ceil_div(view.targets, depth)))
    # With many parts, a block of twice the size leaves each part a quarter of a warp.
    doubled = parts > THREADS // 8 and columns.size < MAX_FLOATS // (2 * THREADS + 1)
    slices = max(1, (2 if doubled else 1) * THREADS // WARP // teams * WARP // (chunk * parts))
    if side > 1:
        teams, slices = side, max(1, WARP // parts)
    threads = teams * round_up(chunk * slices * parts, WARP)
    if (own_rows * columns.size + 1) * (threads + 1) > MAX_FLOATS:
        return None
    strip_cost = depth * strip * own_rows * columns.size + depth * strip + READ_COST * own_rows * columns.span(strip)

    def floats(tile: Tile) -> int:
        patch = _patch(view, strip, tile)
        return (
            side * chunk * patch.floats(tile.samples)
            + teams * depth * _dy(view, strip, tile).floats(tile.samples)
            + patch.window
        )

    def cost(tile: Tile) -> float:
        fetches = side * chunk * _patch(view, strip, tile).fetches(tile.samples)
        fetches += teams * depth * _dy(view, strip, tile).fetches(tile.samples)
        staging = _fetch_cost(view, side) * fetches / threads + ROUND_COST
        return ceil_div(math.prod(tile), slices) * strip_cost + staging

    tiles = (
        Tile(samples, down, across)
        for across in _even_parts(ceil_div(columns.target, strip), 8)
        for down in _even_parts(rows.target, 64)
        for samples in _even_parts(view.batch, min(WARP, max(1, MAX_FLOATS // (down * across * strip * chunk))))
    )
    total, tile = _cheapest(view, strip, threads, tiles, floats, cost)
    if tile is None:
        return None
    patch, dy = _patch(view, strip, tile), _dy(view, strip, tile)
    slots = list(itertools.product(range(tile.rows), range(tile.samples), range(tile.strips)))[:slices]
    members = list(itertools.islice(itertools.product(range(parts), slots, range(chunk)), THREADS))
    lanes = [
        (channel, sample, rows.shift(row) + part * rows.dilation, columns.shift(at * strip))
        for part, (row, sample, at), channel in members
    ]
    dy_lanes = [(0, sample, row, at * strip) for _, (row, sample, at), _ in members]
    registers = depth * (own_rows * columns.size + 1) + 2 * strip + min(own_rows, 3) * columns.span(strip)
    resident = resident_blocks(threads, registers + SPARE_REGISTERS)
    spare = _spare_floats(floats(tile), resident) // (side * chunk + teams * depth)
    constants = {
        **_shared_constants(view, strip, tile, patch),
        **banks.layout(patch, tile.samples, lanes, spare).constants("PATCH"),
        **banks.layout(dy, tile.samples, dy_lanes, spare).constants("DY"),
        "THREADS": threads,
        "MIN_BLOCKS": resident,
        "TEAMS": teams,
        "SIDE_BY_SIDE": side > 1,
        "ROW_PHASES": 1,
        "DEPTH": depth,
        "CHUNK": chunk,
        "OWN_ROWS": own_rows,
        "SLICES": slices,
    }
    blocks = ceil_div(view.groups, side) * ceil_div(view.targets, teams * depth) * ceil_div(view.sources, chunk)
    return Tiling(
        "direct_weight_gradient",
        constants,
        (tile.samples, tile.rows, tile.strips * strip),
        blocks,
        overhead=(ROUND_COST + FETCH_COST * depth * own_rows * columns.size) / cost(tile),
        terms=ceil_div(math.prod(tile), slices) * strip,
        cost=total * blocks,
    )


def _fetch_cost(view: View, side: int) -> float:
    """Return what a pixel's fetch costs. In a channels-last depthwise layer, only ``side`` lanes share each sector."""
    return FETCH_COST + (SECTOR_COST * WARP / side if view.is_depthwise_nhwc else 0)


def _depth(channels: int, most: int) -> int:
    """Return the even share that covers ``channels`` in the fewest parts of at most ``most``."""
    return ceil_div(channels, ceil_div(channels, most))


def _weight_pitch(columns: Axis, depth: int) -> int:
    """An odd number of 4-float vectors, so that lanes on different kernel rows read different banks."""
    return (ceil_div(columns.size * depth, 4) | 1) * 4


def _strip(view: View, depth: int, style: Style) -> int | None:
    """Return the strip length that covers a row at the least cost."""
    for axis in (view.rows, view.columns):
        if axis.size > MAX_KERNEL_SIZE or max(axis.stride, axis.padding, axis.dilation) > MAX_STEP:
            return None
    columns = view.columns

    def cost(strip: int) -> int:
        products = depth * strip * columns.size // columns.period
        whole_row = columns.is_spanned_by(strip)
        reads = min(columns.span(strip), columns.source) if whole_row else columns.span(strip)
        # Strips that start off a multiple of four floats are read in more, narrower pieces.
        pieces = ceil_div(reads, 4 if whole_row else math.gcd(4, columns.shift(strip)))
        return ceil_div(columns.target, strip) * (products + READ_COST * (reads + depth * columns.size // 4) + pieces)

    longest = min(columns.target, style.longest if depth <= 2 else LONGEST_DEEP_STRIP)
    lengths = (strip for strip in range(longest, 0, -1) if columns.allows(strip))
    return min((strip for strip in lengths if columns.span(strip) <= MAX_WINDOW), key=cost, default=None)


def _patch(view: View, strip: int, tile: Tile) -> Box:
    columns, width = view.columns, tile.strips * strip
    rows = view.rows.clip(view.rows.span(tile.rows))
    # A vector must start on a multiple of its length in every tile.
    vector = math.gcd(view.vectors[0], 0 if columns.is_spanned_by(width) else columns.shift(width))
    if columns.is_spanned_by(strip):
        used = max(1, min(columns.source, columns.highest(strip - 1) + 1))
        return Box(rows, round_up(used, vector), vector, 4, 0, round_up(used, 4))
    aligned = math.gcd(4, columns.shift(strip))
    unit = max(vector, aligned)
    left = columns.lowest(0) // unit * unit
    window = round_up(max(1, columns.highest(strip - 1) + 1 - left), aligned)
    return Box(rows, round_up(columns.shift(width - strip) + window, unit), vector, aligned, left, window)


def _dy(view: View, strip: int, tile: Tile) -> Box:
    width = tile.strips * strip
    return Box(tile.rows, width, math.gcd(view.vectors[1], width), math.gcd(4, strip))


def _least_floats(view: View, strip: int) -> int:
    """Return one channel's patch for a tile of a few rows."""
    return _patch(view, strip, Tile(1, min(view.rows.target, 4), 1)).floats(1)


def _even_parts(length: int, most: int) -> list[int]:
    """Return the sizes up to ``most`` that no smaller size matches in the number of parts it cuts ``length`` into."""
    return sorted({_depth(length, size) for size in range(1, min(length, most) + 1)})


def _with_fewer_samples(tile: Tile) -> Iterator[Tile]:
    return (tile._replace(samples=tile.samples >> halvings) for halvings in range(tile.samples.bit_length()))


def _cheapest(
    view: View,
    strip: int,
    threads: int,
    tiles: Iterator[Tile],
    floats: Callable[[Tile], int],
    cost: Callable[[Tile], float],
) -> tuple[float, Tile | None]:
    """Return the least cost of covering the target, and its tile. A large tile also costs residency."""

    def total(tile: Tile, size: int) -> float:
        count = ceil_div(view.batch, tile.samples) * ceil_div(view.rows.target, tile.rows)
        count *= ceil_div(view.columns.target, tile.strips * strip)
        return count * threads * cost(tile) * math.sqrt(max(1.0, size / USUAL_FLOATS / max(1, threads // THREADS)))

    fitting = ((total(tile, size), tile) for tile in tiles if (size := floats(tile)) <= MAX_FLOATS)
    return min(fitting, default=(0.0, None))


def _spare_floats(floats: int, blocks: int) -> int:
    """Return by how much a block's shared memory can grow before fewer fit a multiprocessor, counting to ``blocks``."""
    resident = min(blocks, MULTIPROCESSOR_FLOATS // floats)
    return min(MAX_FLOATS, MULTIPROCESSOR_FLOATS // resident) - floats


def _shared_constants(view: View, strip: int, tile: Tile, patch: Box) -> dict[str, int]:
    return {
        "STRIP": strip,
        "TILE_SAMPLES": tile.samples,
        "TILE_ROWS": tile.rows,
        "TILE_STRIPS": tile.strips,
        "TARGET_VECTOR": _dy(view, strip, tile).vector,
        "WINDOW": patch.window,
        "PATCH_ROWS": patch.rows,
        "PATCH_COLUMNS": patch.columns,
        "PATCH_LEFT": patch.left,
        "PATCH_VECTOR": patch.vector,
        "PATCH_ALIGNED": patch.aligned,
    }
