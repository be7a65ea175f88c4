"""The algorithms of csrc/cpu/dense, and the work that each does.

A product is one multiply-add of vectors. The forward pass has filters in the lanes and the input gradient has channels
there, so both kinds are counted, and each pass has its own prices for them.
"""

import math

import torch

from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import ceil_div
from sdc_fast.backends.cpu import direct_planar
from sdc_fast.backends.cpu.work import CACHED_WEIGHTS, Counts, Work, patches, stride_phases

# For each kernel, the results and the points of a Winograd tile along each axis, as in winograd/tiles.h.
_ONE = (1, 1)
_TILES: dict[Sizes, tuple[tuple[int, int], ...]] = {
    (2, 2): ((5, 6), (5, 6)),
    (3, 3): ((4, 6), (4, 6)),
    (4, 4): ((3, 6), (5, 8)),
    (5, 5): ((4, 8), (4, 8)),
    (7, 7): ((4, 10), (3, 11)),
    (1, 3): (_ONE, (6, 8)),
    (1, 4): (_ONE, (5, 8)),
    (1, 5): (_ONE, (6, 10)),
    (1, 7): (_ONE, (4, 10)),
    (1, 9): (_ONE, (6, 19)),
    (1, 11): (_ONE, (5, 19)),
    (3, 1): ((6, 8), _ONE),
    (5, 1): ((4, 8), _ONE),
    (7, 1): ((4, 10), _ONE),
}
_WEIGHT_GRADIENT_TILES = _TILES | {
    (5, 5): ((4, 8), (2, 6)),
    (7, 7): ((3, 11), (3, 11)),
    (1, 7): (_ONE, (5, 15)),
    (7, 1): ((5, 15), _ONE),
}
# `direct` reads so many float32 planes where they lie.
_FEW_PLANES = 8
# The source of one of its regions, and the fewest pixels of one, as in direct/regions.h.
_REGION_FLOATS, _LEAST_PIXELS = 48 << 10, 96


def counts(problem: Problem, work: Work) -> Counts:
    """Count the work of each algorithm that can take a 2-D problem, or a 3-D one as it is."""
    found = {"direct": _direct(problem, work, False)}
    if problem.per == "sample":
        found["direct-by-sample"] = _direct(problem, work, True)
    if problem.rank == 2 and direct_planar.suits(problem):
        found["direct-planar"] = direct_planar.counts(problem, work)
    if _suits_winograd(problem):
        found["winograd"] = _winograd(problem, work)
    return found


def _suits_winograd(p: Problem) -> bool:
    """Mirrors `WinogradPlan::takes`."""
    axes = list(zip(p.kernel_size, p.padding, p.dilation, p.out_size, strict=True))[-2:]
    aligned = all(k == 1 or (pad % d == 0 and out > pad) for k, pad, d, out in axes)
    rounds_once = not _has_inner_pass(p) or p.dtype == torch.float32
    plain = max(p.dilation) == 1 and p.per != "sample"
    suits_depth = p.rank == 2 or (plain and p.padding[0] < p.kernel_size[0] <= min(p.kernel_size[1:]))
    return p.kernel_size[-2:] in _TILES and max(p.stride) == 1 and aligned and rounds_once and suits_depth


def _has_inner_pass(p: Problem) -> bool:
    """Say whether a direct sum follows Winograd's, for the filters that a sample cuts short."""
    return p.per == "sample" and max(p.kernel_size) > 3


def _shared(p: Problem, w: Work) -> dict[str, float]:
    """Copies of the maps, and what depends on the kind of radii."""
    planes = not p.channels_last and math.prod(p.in_size) > 1
    interleaved = p.channels_last and p.groups > 1
    return {
        "input": w.inputs * w.channel_vectors,
        "output": w.outputs * w.filter_vectors,
        "transpose": w.moves * planes,
        "short plane": w.moves * (planes and math.prod(p.out_size[-2:]) < 16),
        "pixel": w.inputs + w.outputs,
        # Each group goes through all the pixels of channels-last maps, and two threads may write to one cache line.
        "group pixel": (w.inputs + w.outputs) * interleaved,
        "shared input line": w.inputs * (interleaved and w.channels * p.dtype.itemsize % 64 > 0),
        "shared output line": w.outputs * (interleaved and w.filters * p.dtype.itemsize % 64 > 0),
        "memory": w.uncached_maps,
        "weight from memory": w.uncached_weights,
        "image": p.batch * p.groups,
        "group": p.groups,
        "sample radius": w.moves * (p.outer_ring + 1) * (p.per == "sample"),
        "connection radius": p.out_channels * w.channels * (p.per == "connection"),
        "call": 1,
    }


def _multiplies_pairs() -> bool:
    """Mirrors `multiplies_pairs` in csrc/cpu/core/pairs.h, for the AVX-512 build."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_tile")


def _direct(p: Problem, w: Work, by_sample: bool) -> dict[str, float]:
    lanes, packings = w.lanes, p.batch if by_sample else 1
    # A region copies its halo too. The weight gradient's are about 11 pixels a side.
    axes = zip(p.kernel_size, p.dilation, p.stride, p.out_size, strict=True)
    halo = math.prod(min(k, 1 + d * (k - 1) / (11 * s)) if size > 11 else 1 for k, d, s, size in axes)
    # The input gradient pads its copy of the output gradient.
    axes = zip(p.kernel_size, p.dilation, p.stride, p.in_size, strict=True)
    padded = p.batch * p.groups * math.prod((size + min(d, size) * (k - 1)) / s for k, d, s, size in axes)
    filter_dots, channel_dots = _takes_dots(w.filters, w.channels, lanes), _takes_dots(w.channels, w.filters, lanes)
    # A step of bfloat16 pairs takes two channels, two filters or, in the weight gradient, two samples.
    pairs = p.dtype == torch.bfloat16 and lanes == 16 and _multiplies_pairs()
    channel_pairs = pairs and w.channels > 1 and not filter_dots
    filter_pairs = pairs and w.filters > 1 and not channel_dots
    sample_pairs = pairs and p.batch > 1 and not by_sample
    channels, filters = ceil_div(w.channels, 1 + channel_pairs), ceil_div(w.filters, 1 + filter_pairs)
    copies_x, copies_dy = (
        not (p.channels_last and count % 2 == 0)
        if paired
        else p.dtype != torch.float32 or not (p.channels_last or count <= _FEW_PLANES)
        for count, paired in ((w.channels, channel_pairs), (w.filters, filter_pairs))
    )
    # Each patch of each region goes through its own weights, however few pixels it has. Many small ones are merged, in
    # a copy that holds the padding.
    patch_count, patch_taps = (
        math.prod(column) for column in zip(*(patches(p, i) for i in range(p.rank)), strict=True)
    )
    area, source = math.prod(p.out_size), math.prod(p.in_size) * lanes
    images = [
        1 if by_sample else min(max(_REGION_FLOATS // (source * vectors), _LEAST_PIXELS // area, 1), max(p.batch, 1))
        for vectors in (w.channel_vectors, w.filter_vectors)
    ]
    regions = [p.groups * ceil_div(p.batch, count) for count in images]
    merges = patch_count > max(9, area // 16) and images[0] < 4
    sides = zip(p.in_size, p.padding, p.kernel_size, p.out_size, p.stride, strict=True)
    padded_inputs = p.batch * p.groups * math.prod(min(size + 2 * pad, k * out * s) for size, pad, k, out, s in sides)
    # The weight gradient has the channels in the lanes if that saves many products, as in `transposes_gradient`.
    saves = 1.3 * w.inputs * w.filters * w.channel_vectors < w.outputs * w.channels * w.filter_vectors
    transposes = (
        saves and max(p.stride) == 1 and (p.taps > 1 or not p.channels_last) and (by_sample or p.per != "sample")
    )
    pixels, rows, vectors = (
        (w.inputs, w.filters, w.channel_vectors) if transposes else (w.outputs, w.channels, w.filter_vectors)
    )
    # With few rows it multiplies the padding too, but fills its tiles.
    joins_taps = rows < (8 if lanes == 16 else 6) and p.taps > 1
    weight_reads = (pixels * p.taps if joins_taps else w.reads) * ceil_div(p.batch, 1 + sample_pairs) / max(p.batch, 1)
    # Sums of pairs are scaled and written ring by ring.
    rings = 1 if p.whole else p.outer_ring + 1
    return _shared(p, w) | {
        "copied input": w.inputs * w.channel_vectors * copies_x,
        "halo": w.inputs * w.channel_vectors * (halo - 1) * copies_x,
        "padded input": padded_inputs * w.channel_vectors * (copies_x or merges),
        "patch": regions[0] * patch_count * w.filter_panels,
        "filter patch": regions[0] * patch_taps * channels * w.filter_panels * (not filter_dots),
        "channel patch": regions[1] * patch_taps * filters * w.channel_panels * (not channel_dots),
        "dot patch": regions[0] * patch_taps * w.channel_vectors * w.filters * filter_dots,
        "padded gradient": padded * w.filter_vectors * copies_dy,
        "partial input": w.inputs * (w.channels % lanes > 0),
        "partial output": w.outputs * (w.filters % lanes > 0),
        "filter product": w.reads * channels * w.filter_vectors * (not filter_dots),
        "channel product": w.reads * filters * w.channel_vectors * (not channel_dots),
        "weight product": weight_reads * rows * vectors,
        "filter panel": w.reads * channels * w.filter_panels * (not filter_dots),
        "channel panel": w.reads * filters * w.channel_panels * (not channel_dots),
        "weight panel": weight_reads * rows * ceil_div(vectors, 2),
        # Products of up to half a vector take two steps at once.
        "wide filter product": w.reads * channels * w.filter_vectors * (2 * w.filters > lanes),
        "wide channel product": w.reads * filters * w.channel_vectors * (2 * w.channels > lanes),
        "filter dot": w.reads * w.filters * w.channel_vectors * filter_dots,
        "channel dot": w.reads * w.channels * w.filter_vectors * channel_dots,
        # Each phase of a strided input gradient has its own tables, and writes pixels that lie apart.
        "phase": p.groups * stride_phases(p) * packings,
        "strided input": w.inputs * w.channel_vectors * (max(p.stride) > 1),
        "slice": p.batch
        * p.groups
        * (p.in_size[0] * w.channel_panels + p.out_size[0] * w.filter_panels)
        * (p.rank == 3),
        "filter run": w.reads * w.filter_panels,
        "weight run": w.reads * ceil_div(vectors, 2) * (not joins_taps),
        "transposed gradient": w.inputs * w.channel_vectors * transposes,
        "channel run": w.reads * w.channel_panels,
        "filter weight": packings * p.groups * p.taps * w.channels * w.filter_vectors,
        "channel weight": packings * p.groups * p.taps * w.filters * w.channel_vectors,
        "pair output": w.outputs * w.filter_vectors * rings * channel_pairs,
        "pair input": w.inputs * w.channel_vectors * rings * filter_pairs,
        "pair move": w.moves * sample_pairs,
        "pair weight": packings * w.weights / lanes * pairs,
    }


def _takes_dots(width: int, depth: int, lanes: int) -> bool:
    """Mirrors `direct::Packing`: a result this narrow has the channels that it sums over in the lanes."""
    return width <= min(4 if lanes == 16 else 3, lanes // 2) and depth >= 3 * width + 2


def _points(p: Problem, tile: tuple[tuple[int, int], ...], size: tuple[int, ...]) -> int:
    """Count the points of all the tiles of a pass whose results have this size, less those that overhang skips."""
    total = p.batch * p.groups * math.prod(size[:-2])
    axes = zip(tile, size[-2:], p.kernel_size[-2:], p.dilation[-2:], strict=True)
    for (results, points), length, kernel, dilation in axes:
        sheets = min(dilation, length) if kernel > 1 else 1
        longest = ceil_div(length, sheets)
        total *= sheets * (ceil_div(longest, results) * points - min(-longest % results, 2))
    return total


def _winograd(p: Problem, w: Work) -> dict[str, float]:
    tile, slices = _TILES[p.kernel_size[-2:]], math.prod(p.kernel_size[:-2])
    forward, backward = _points(p, tile, p.out_size), _points(p, tile, p.in_size)
    for_weight = _points(p, _WEIGHT_GRADIENT_TILES[p.kernel_size[-2:]], p.in_size)
    points = p.groups * math.prod(points for _, points in tile)
    kernels = slices * points
    # Several small volumes share a region, with empty slices between them.
    if p.rank == 3 and p.batch > 2 and forward <= 64 * p.batch * points:
        forward, backward, for_weight = (n + n * p.padding[0] // p.in_size[0] for n in (forward, backward, for_weight))
    # Up to four tiles multiply their weights as they transform them, as in winograd/few_tiles.h.
    few_tiles = w.lanes == 16 and p.kernel_size == (3, 3) and forward <= 4 * kernels
    # The share of a region's transformed source, of up to 64 tiles, that the L2 cache does not hold.
    region = min(forward, 64 * points * min(slices, 3)) / p.groups * max(w.channels, w.filters)
    spills = 1 - CACHED_WEIGHTS / max(region, CACHED_WEIGHTS)
    axes = zip(p.dilation, p.in_size, p.kernel_size, strict=True)
    sheets = p.batch * p.groups * math.prod(p.in_size[:-2]) * math.prod(min(d, size) for d, size, k in axes if k > 1)
    # In planes the pixels of a sheet lie apart, so the maps are copied first: csrc/cpu/channels_last.h.
    copies = not p.channels_last and p.kernel_size[-1] > 1 < p.dilation[-1]
    return _shared(p, w) | {
        "filter product": slices * forward * w.channels * w.filter_vectors,
        "channel product": slices * backward * w.filters * w.channel_vectors,
        "weight product": slices * for_weight * w.filters * w.channel_vectors,
        "transform": forward * (w.channel_vectors + w.filter_vectors),
        "weight transform": for_weight * (w.channel_vectors + w.filter_vectors),
        "halo": forward * (w.channel_vectors + w.filter_vectors) * (slices > 1),
        "filter weight": kernels * w.channels * w.filter_vectors,
        "channel weight": kernels * w.filters * w.channel_vectors,
        "stored weight": kernels * w.channels * w.filter_vectors * (not few_tiles),
        "spilled weight": max(kernels // p.groups * w.channels * w.filters - CACHED_WEIGHTS, 0) * p.groups,
        "spilled transform": forward * (w.channel_vectors + w.filter_vectors) * spills,
        "spilled product": slices * forward * w.channels * w.filter_vectors * spills,
        "sheet": sheets,
        "sheet block": sheets * (w.channel_vectors + w.filter_vectors),
        "copy": w.moves * copies,
        "copy from memory": w.uncached_maps * copies,
        "copy call": copies,
        "short filter": w.reads * w.channel_vectors * w.filters * (p.per == "sample"),
        "inner weight": p.batch * w.weights * _has_inner_pass(p),
        "inner move": w.moves * _has_inner_pass(p),
        "inner call": p.batch * p.groups * _has_inner_pass(p),
    }
