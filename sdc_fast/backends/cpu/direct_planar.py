"""The work of `direct-planar`, in csrc/cpu/dense/planar: a direct sum with a pixel in each lane."""

import math

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import ceil_div
from sdc_fast.backends.cpu.work import Work

# Wider groups fill the lanes of the other algorithms, and each residue of a stride has tables of its own.
_MAX_NARROW_SIDE, _MAX_CONNECTIONS, _MAX_STRIDE = 16, 2048, 8
# The sizes of a bundle of groups and of a region, as in layout.h.
_BUNDLE_CHANNELS, _REGION_FLOATS, _LEAST_CELLS, _MOST_CELLS = 64, 2**15, 256, 2048


def suits(p: Problem) -> bool:
    sides = p.group_channels, p.group_filters
    return min(sides) <= _MAX_NARROW_SIDE and math.prod(sides) <= _MAX_CONNECTIONS and max(p.stride) <= _MAX_STRIDE


def counts(p: Problem, w: Work) -> dict[str, float]:
    """The weight gradient stages its operands as the forward pass does, and the input gradient has its own counts."""
    backward = {f"{kind} for dx": count for kind, count in _pass(p, w, True).items()}
    return {
        **_pass(p, w, False),
        **backward,
        "weight": w.weights,
        "sample weight": w.weights * p.batch * (p.per == "sample"),
        "memory": w.uncached_maps * p.dtype.itemsize,
        "group": p.groups,
        "call": 1,
    }


def _halos(p: Problem, axis: int, transposed: bool, most: int) -> tuple[list[int], int]:
    """Mirrors `Bands`. Return the halo of each band, and the number of taps that read anything but padding."""
    stride, padding, dilation = p.stride[axis], p.padding[axis], p.dilation[axis]
    firsts = [tap * dilation - padding for tap in range(p.kernel_size[axis])]
    firsts = [first for first in firsts if -(p.out_size[axis] - 1) * stride <= first < p.in_size[axis]]
    step, positions = (1, sorted(-(first // stride) for first in firsts)) if transposed else (stride, firsts)
    halos: dict[int, int] = {}
    starts: dict[int, int] = {}  # Of each residue's last band.
    for position in positions:
        start = starts.get(position % step)
        if start is None or position - start > most * step:
            start = starts[position % step] = position
        halos[start] = (position - start) // step
    return list(halos.values()), len(firsts)


def _pass(p: Problem, w: Work, transposed: bool) -> dict[str, float]:
    lanes, (depth, width) = w.lanes, (w.filters, w.channels) if transposed else (w.channels, w.filters)
    bundles = ceil_div(p.groups, max(_BUNDLE_CHANNELS // max(depth, width), 1) if p.channels_last else 1)
    together = p.groups / bundles
    height, length = map(ceil_div, p.in_size, p.stride) if transposed else p.out_size
    spanned = list(map(min, p.stride, p.in_size if transposed else p.kernel_size))
    floats = (w.channels * math.prod(spanned) + w.filters) * together
    limit = min(max(int(_REGION_FLOATS / floats), _LEAST_CELLS), _MOST_CELLS)
    least_rows = max(min(2 * (p.kernel_size[0] - 1) * p.dilation[0] // p.stride[0], height, math.isqrt(limit)), 1)
    col_parts = ceil_div(length, limit // least_rows)
    cols = ceil_div(length, col_parts)
    row_parts = ceil_div(height, limit // cols)
    rows, regions = height / row_parts, p.batch * row_parts * col_parts
    down, row_taps = _halos(p, 0, transposed, math.ceil(rows))
    across, col_taps = _halos(p, 1, transposed, max(cols // 3, 2))
    pitch, (row_phases, col_phases) = cols + max(across, default=0), spanned if transposed else (1, 1)
    vectors = regions * p.groups * 2 * math.ceil(rows * pitch / (2 * lanes))
    steps, tiles = depth * row_taps * col_taps, ceil_div(width, 6 if lanes == 16 else 4)
    staged_rows = sum(rows + halo for halo in down)
    loads = regions * staged_rows * sum(ceil_div(cols + halo, lanes) for halo in across)
    stored_rows = regions * rows * row_phases
    stores = stored_rows * ceil_div(cols * col_phases, lanes)
    # How far apart the pixels lie decides how they are copied, as in copy.h.
    few = lanes * (3 if lanes == 16 else 2)
    source_pixel, result_pixel = (depth * p.groups, width * p.groups) if p.channels_last else (1, 1)
    apart = source_pixel * (1 if transposed else p.stride[1])
    gathers = apart <= lanes and (source_pixel == 1 or apart * depth * together <= few)
    interleaves = result_pixel**2 <= few
    return {
        "product": vectors * steps * width,
        "load": vectors * steps * tiles,
        "lone product": vectors * steps * (width == 1),
        "result": vectors * width * row_phases * col_phases,
        "merge": vectors * width * row_phases * col_phases**2 * (col_phases > 1),
        "fold": regions * p.groups * steps * width,
        "staged": loads * depth * p.groups,
        "staged row": regions * staged_rows * len(across) * depth * p.groups,
        "gather": loads * depth * p.groups * apart * (gathers and apart > 1),
        "loaded square": loads * bundles * math.ceil(depth * together / lanes) * (not gathers),
        "stored": stores * width * p.groups,
        "stored row": stored_rows * (width * p.groups if result_pixel == 1 else bundles),
        "interleave": stores * result_pixel**2 * (interleaves and result_pixel > 1),
        "stored square": stores * bundles * math.ceil(width * together / lanes) * (not interleaves),
        "band": regions * bundles * len(down) * len(across),
        "sum": regions * p.groups * tiles * row_phases * col_phases,
        "buffer": staged_rows * pitch * len(across) * depth * together,
    }
