"""The algorithms of csrc/cpu/depthwise, and the work that each does."""

import math

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import ceil_div, round_up
from sdc_fast.backends.cpu.work import LARGEST_CACHE_BYTES, reads, stride_phases

ALGORITHMS = ("depthwise", "planar", "fft")
# Smaller kernels never gain from an FFT. Its memory follows the kernel's span, so that may not be mostly gaps.
FFT_LEAST_TAPS, FFT_FREE_SPAN, FFT_MOST_TAPS, FFT_MOST_SIDE = 25, 2**14, 2**20, 2**16
# `planar` holds the rows of a halo at once, and adds up all the taps in one running sum.
PLANAR_MOST_SPAN, PLANAR_MOST_TAPS = (64, 2**14), 200
# Maps of more bytes than this are unlikely to be in a cache.
CACHED_BYTES = 2**23
# The largest kernel that reads channels-last maps in place if its taps are no multiple of so many floats apart.
_STAYING = ((13, 128), (7, 512), (5, 1024), (4, 0))


def counts(problem: Problem, lanes: int) -> dict[str, dict[str, float]]:
    """Count the work of each algorithm that can take the problem, on vectors of ``lanes`` numbers."""
    p, found = problem, {}
    plain = p.group_channels == p.group_filters == 1
    spans = [d * (k - 1) + 1 for k, d in zip(p.kernel_size, p.dilation, strict=True)]
    if plain or (p.groups > 1 and min(p.group_channels, p.group_filters) < 2 * lanes):
        found["depthwise"] = _sliding(p, lanes)
    short = all(span <= most for span, most in zip(spans, PLANAR_MOST_SPAN, strict=True))
    if plain and short and p.taps <= PLANAR_MOST_TAPS and p.stride == (1, 1) and not p.channels_last:
        found["planar"] = _planar(p, lanes)
    compact = math.prod(spans) <= max(FFT_FREE_SPAN, p.taps) and max(spans) <= FFT_MOST_SIDE
    if plain and compact and FFT_LEAST_TAPS <= p.taps <= FFT_MOST_TAPS:
        found["fft"] = _fft(p, lanes)
    return found


def _moves(p: Problem, lanes: int, all_stay: bool | None = None) -> dict[str, float]:
    """Count the vectors that are read and written with a group in each lane, and the copies that some need for that.

    ``all_stay`` says whether depthwise maps are used in place. By default whole channels-last blocks of float32 are.
    """
    blocks, partial = ceil_div(p.groups, lanes), p.groups % lanes > 0
    staged = 0 if all_stay else partial if all_stay is None and p.dtype.itemsize == 4 else blocks
    found = dict.fromkeys(("move", "staged", "transposed", "shuffle", "scatter"), 0.0)
    for size, planes in ((p.in_size, p.group_channels), (p.out_size, p.group_filters)):
        each = p.batch * math.prod(size) * planes
        found["move"] += blocks * each
        if not (p.channels_last or all_stay) and math.prod(size) > 1:
            found["transposed" if math.prod(size) >= 4 else "scatter"] += blocks * each
        elif planes == 1:
            found["staged"] += each * staged
        else:
            shuffled = blocks - partial if planes <= lanes else 0
            found["staged"] += shuffled * each
            found["shuffle"] += shuffled * each * planes
            found["scatter"] += (blocks - shuffled) * each
    elements = math.prod(p.input_shape) + math.prod(p.output_shape)
    uncached = max(elements * p.dtype.itemsize - CACHED_BYTES, 0) / 64
    # The elements of a vector, or the vectors of a row, then compete for a few sets of the cache.
    crowded = (p.in_channels if p.channels_last else math.prod(p.in_size)) % 256 == 0
    return {
        **found,
        "crowded": found["move"] * crowded,
        "unaligned": found["move"] * (p.channels_last and partial),
        "narrow": found["move"] * (p.dtype.itemsize < 4),
        "memory": uncached,
        # Pixels that are no whole cache lines cannot be written past the caches.
        "unstreamed memory": uncached * (p.channels_last and p.out_channels % 16 > 0),
        "transposed memory": uncached * (not p.channels_last),
        "far memory": max(elements * p.dtype.itemsize - LARGEST_CACHE_BYTES, 0) / 64,
        "call": 1,
    }


def _sliding(p: Problem, lanes: int) -> dict[str, float]:
    kernels = ceil_div(p.groups, lanes) * p.group_channels * p.group_filters
    # Tall maps are taken column by column: sliding.h.
    down, across = (1, 0) if p.out_size[1] < 7 and p.out_size[0] >= max(2 * p.out_size[1], 4) else (0, 1)
    rows, cols, height, width = reads(p, down), reads(p, across), p.out_size[down], p.out_size[across]
    stride, dilation = p.stride[across], p.dilation[across] if p.kernel_size[across] > 1 else 1
    shares_sources = stride <= 2 if dilation == 1 else stride == 1 and width > 3 * dilation
    spacing = dilation if shares_sources else 1
    strips = spacing * ceil_div(width, 8 * spacing)
    step = p.in_channels * p.dilation[1]
    may_stay = p.taps <= next(side**2 for side, period in _STAYING if not period or step % period)
    side_by_side = p.group_channels == p.group_filters == 1 and (p.channels_last or p.groups == 1)
    fills = side_by_side and (p.groups >= lanes or lanes == 16)  # With AVX-512, a walk masks the lanes beyond.
    walks = _walks(p, lanes, converts=fills and p.dtype.itemsize < 4)
    all_stay = fills and (walks or (may_stay and p.dtype.itemsize == 4 and p.groups >= lanes))
    # Each chunk of blocks starts its windows anew for each sample, or each few small ones. A last, partial block is a
    # chunk of its own if it is staged.
    chunks = (p.groups >= lanes) + (p.groups % lanes > 0 and not (all_stay and p.groups > lanes))
    floats = max(math.prod(p.input_shape), math.prod(p.output_shape)) // p.batch
    at_once = 1 if p.per == "sample" else max((2**15 if all_stay else 2**12) // floats, 1)
    starts = chunks * ceil_div(p.batch, at_once)
    scatters = _scatters(p)
    phases = 1 if scatters else stride_phases(p)
    windows = {
        "product": kernels * p.batch * rows * cols,
        "scattered": kernels * p.batch * rows * cols * scatters,
        "scattered output": kernels * p.batch * height * width * scatters,
        "load": kernels * p.batch * rows * cols * (not shares_sources),
        "row": kernels * p.batch * rows * strips,
        "strip": kernels * p.batch * height * strips * (1 if scatters else math.prod(p.stride)),
        "block phase": kernels * p.batch * phases,
    }
    return {
        **_moves(p, lanes, all_stay),
        **{name: count * (not walks) for name, count in windows.items()},
        **dict(
            zip(("band", "column", "walked"), _walk(p, lanes, kernels * p.batch) if walks else (0, 0, 0), strict=True)
        ),
        "slide": starts * p.group_filters,
        "phase": starts * p.group_channels * phases,
        # With so many phases along a row, a thread no longer remembers their strips: strips.h.
        "forgotten phase": starts * p.group_channels * phases * (min(p.stride[1], p.in_size[1]) > 8 and not scatters),
        "block": kernels * p.batch,
        "image": kernels * p.batch * (not p.channels_last),
        "kernel": kernels,
        "weight": kernels * p.taps,
        "sample": kernels * p.batch * (p.taps + 8) * (p.per == "sample"),
    }


def _scatters(p: Problem) -> bool:
    """Mirrors `apart::scatters`."""
    disjoint = all(d * (k - 1) < s for k, d, s in zip(p.kernel_size, p.dilation, p.stride, strict=True))
    return p.stride[1] > 1 and (math.prod(p.out_size) <= 4 or (disjoint and p.stride[1] > 5))


def _walks(p: Problem, lanes: int, converts: bool) -> bool:
    """Say whether the kernels for up to 3x3 taps take the layer, as `can_walk` does in walking.h."""

    def fits(size: int, kernel: int, stride: int, dilation: int) -> bool:
        dilation = dilation if kernel > 1 else 1
        least_size = 2 if converts else 5
        return kernel <= 3 and stride == p.stride[0] <= (1 if dilation > 1 else 2) and size >= least_size * dilation

    if lanes < 16 and not converts:
        return False
    plain = p.group_channels == p.group_filters == 1
    return plain and all(map(fits, p.in_size, p.kernel_size, p.stride, p.dilation)) and (converts or p.taps >= 4)


def _walk(p: Problem, lanes: int, maps: int) -> tuple[int, int, int]:
    """Count the bands on so many maps of vectors, the columns in those bands, and the results in those columns."""
    down, across = (d if k > 1 else 1 for k, d in zip(p.kernel_size, p.dilation, strict=True))
    high = {1: 7, 2: 4}[p.stride[0]] if lanes == 16 else 4 // p.stride[0]
    whole, rest = divmod(ceil_div(p.out_size[0], down), high)
    low = ceil_div(rest, 2) if rest <= high // 2 else 0  # A few last rows go two at a time.
    whole += rest > high // 2
    columns = down * (p.out_size[1] + 2 * across // p.stride[1])
    return (
        maps * down * across * (whole + low),
        maps * columns * (whole + low),
        maps * columns * (whole * high + 2 * low),
    )


def _planar(p: Problem, lanes: int) -> dict[str, float]:
    planes, (height, width) = p.batch * p.groups, p.out_size
    shared = {"memory": _moves(p, lanes)["memory"], "weight": p.groups * p.taps, "call": 1}
    if p.in_size[0] == height == p.kernel_size[0] == 1:
        return shared | _sequences(p, lanes)
    vectors = planes * 8 * ceil_div(height * ceil_div(width, lanes), 8)
    return shared | {
        "product": vectors * p.taps,
        "load": vectors * p.taps,
        "move": vectors,
        "narrow": vectors * (p.dtype.itemsize < 4),
        "row": planes * height,
        "ragged": planes * height * (width % lanes > 0),
        "plane": planes,
    }


def _sequences(p: Problem, lanes: int) -> dict[str, float]:
    """Maps of one row have a kernel of their own, in which taps a vector or half a vector apart share their loads."""
    sequences, dilation, shared, gap = p.batch * p.groups, p.dilation[1], 4 if lanes == 16 else 2, min(lanes, 8)
    vectors, apart = round_up(ceil_div(p.out_size[1], lanes), shared), p.taps if gap % dilation else gap // dilation
    whole, rest = divmod(p.taps, shared * apart)
    loads = whole * apart + min(rest, apart)
    return {
        "sequence product": sequences * vectors * p.taps,
        "sequence load": sequences * vectors * loads,
        "sequence tap": sequences * loads,
        "sequence move": sequences * (vectors + (p.taps - 1) * dilation / (2 * lanes)),
        "sequence": sequences,
    }


def _fft(p: Problem, lanes: int) -> dict[str, float]:
    blocks = ceil_div(p.groups, lanes)
    (down, height), (across, width) = (_fft_tiles(p, axis) for axis in (0, 1))
    tiles, kernels = blocks * p.batch * down * across, blocks * (p.batch if p.per == "sample" else 1)
    butterflies = height * width * math.log2(height * width + 1)
    return {
        **_moves(p, lanes),
        "butterfly": tiles * butterflies,
        "spectrum": kernels * butterflies,
        "tile": tiles,
        "weight": kernels * p.taps,
    }


def _fft_tiles(p: Problem, axis: int) -> tuple[int, int]:
    """Estimate how many tiles fft/tiling.h cuts an axis into, and the length of their transforms."""
    size, padding, halo = p.in_size[axis], p.padding[axis], p.dilation[axis] * (p.kernel_size[axis] - 1)
    halo -= 2 * max(padding - size + 1, 0) if 2 * padding <= halo else 0  # Taps that only meet padding are left out.
    whole, longest = size + min(padding, halo), max(72 if min(p.in_size) > 1 else 256, 3 * halo)
    if whole <= longest:
        return 1, whole
    tiles = ceil_div(size, longest - halo)
    return tiles, ceil_div(size, tiles) + halo
