"""The algorithms of csrc/cpu/volume, and the work that each does.

`direct` takes a volume as it is, and `winograd` most. A 2-D algorithm that runs on slices keeps its name, and so its
prices.
"""

import math
from typing import Any

import torch

from sdc_fast._core.problem import MAX_EXTENT, Problem
from sdc_fast.backends.base import ceil_div
from sdc_fast.backends.cpu import dense, depthwise, direct_planar
from sdc_fast.backends.cpu.work import Counts, measure, reads, stride_phases

DEPTHWISE = "depthwise-3d"
# The size of a chunk of slices, as in csrc/cpu/volume/slices.h.
_HELD_FLOATS, _FLOATS_PER_WEIGHT, _FEW_PIXELS = 3 * 2**19, 8, 512
# This algorithm takes the depth taps of a stem as further channels. The size of a stack is as in volume/stacked.h.
_STACKED, _STACK_FLOATS, _LEAST_STEM_OUTPUTS = "direct-planar", 2**18, 2**13
_AXES = ("in_size", "out_size", "kernel_size", "stride", "padding", "dilation")


def counts(problem: Problem, lanes: int) -> Counts:
    """Count the work of each algorithm that can take a 2-D or 3-D problem, on vectors of ``lanes`` numbers."""
    p = fold(problem)
    if p.rank == 2:
        return _flat(p, lanes)
    if p.in_size[0] == 1 and p.padding[0] == 0:  # One slice runs as a 2-D layer, with all its samples at once.
        found = _flat(_slices(p, p.batch), lanes)
    else:
        found = _sliced(p, lanes) | dense.counts(p, measure(p, lanes))
    if _is_stem(p):
        found[_STACKED] = _stacked(p, lanes)
    if p.dtype.itemsize < 4:
        found.pop("planar", None)  # It cannot write float32 sums of narrower operands.
    centred = all(2 * p.padding[axis] == p.dilation[axis] * (p.kernel_size[axis] - 1) for axis in (1, 2))
    if p.per == "connection" and not centred:
        # Short connections may then read only padding. Winograd leaves noise there, and its guard, which sees only the
        # slices that a result reads, cannot tell whether those are full of outliers.
        found.pop("winograd", None)
    if p.group_channels == p.group_filters == 1:
        found[DEPTHWISE] = _depthwise(p, lanes)
        if min(p.kernel_size[0], p.in_size[0]) > 1:
            del found["depthwise"]  # Slice by slice it runs the same windows, and adds up their results besides.
    return found


def fold(problem: Problem) -> Problem:
    """Return a 3-D problem that convolves along its depth alone as a 2-D one, with a slice in each row.

    Any other problem comes back as it is.
    """
    p, area = problem, math.prod(problem.in_size[1:])
    if p.rank < 3 or (*p.kernel_size[1:], *p.stride[1:], *p.padding[1:]) != (1, 1, 1, 1, 0, 0) or area > MAX_EXTENT:
        return p
    row = (area, area, 1, 1, 0, 1)
    fields: dict[str, Any] = {name: (getattr(p, name)[0], value) for name, value in zip(_AXES, row, strict=True)}
    return p._replace(**fields)


def algorithm(problem: Problem, variant: str) -> str:
    """Name the extension's plan for a variant of a folded problem."""
    return "stacked" if variant == _STACKED and _is_stem(problem) else variant


def _is_stem(p: Problem) -> bool:
    """Say whether a sample's output repays calls of its own, and dwarfs a copy of its input for each depth tap."""
    if p.rank < 3 or p.kernel_size[0] == 1 or p.in_size[0] == 1 or not direct_planar.suits(_stack(p, 1)):
        return False
    outputs = p.out_channels * math.prod(p.out_size)
    return 2 * p.out_size[0] * _stacked_image(p) <= outputs and outputs >= _LEAST_STEM_OUTPUTS


def _stacked_image(p: Problem) -> int:
    """Count the floats that are stacked for one output slice."""
    return p.in_channels * p.kernel_size[0] * math.prod(p.in_size[1:])


def _stack(p: Problem, slices: int) -> Problem:
    """Return the problem of one 2-D call on so many stacked slices."""
    channels = p.in_channels * p.kernel_size[0]
    return _slices(p, slices)._replace(in_channels=channels, per="filter", dtype=torch.float32, whole=True)


def _stacked(p: Problem, lanes: int) -> dict[str, float]:
    image = _stacked_image(p)
    chunks = ceil_div(p.out_size[0], max(_STACK_FLOATS // image, 1))
    flat = _stack(p, ceil_div(p.out_size[0], chunks))
    images, calls, weights = p.batch * p.out_size[0], p.batch * chunks, math.prod(p.weight_shape)
    own = {
        "stack call": calls,
        "stack move": images * image / lanes,
        "stack plane": images * flat.in_channels,
        "stack weight": calls * weights,
        "stack mask": weights * (p.batch if p.per == "sample" else 1),
        "slice memory": measure(p, lanes).uncached_maps / lanes,
    }
    return _repeated(direct_planar.counts(flat, measure(flat, lanes)), images / flat.batch) | own


def _repeated(work: dict[str, float], times: float) -> dict[str, float]:
    return {kind: count * times for kind, count in work.items()}


def _flat(p: Problem, lanes: int) -> Counts:
    return dense.counts(p, measure(p, lanes)) | depthwise.counts(p, lanes)


def _slices(p: Problem, batch: int) -> Problem:
    """Return the problem of one 2-D call."""
    return p._replace(**{name: getattr(p, name)[1:] for name in _AXES}, batch=batch)


def _sliced(p: Problem, lanes: int) -> Counts:
    inputs, outputs, weights = (math.prod(shape) for shape in (p.input_shape, p.output_shape, p.weight_shape))
    taps, depth, volume = p.kernel_size[0], p.out_size[0], max(inputs, outputs, 1) / max(p.batch, 1)
    floats = max(_HELD_FLOATS / max(taps, 3), _FLOATS_PER_WEIGHT * weights / taps)
    separate = p.per == "sample" and math.prod(p.out_size) > _FEW_PIXELS
    together = 1 if separate else max(min(int(floats / volume), p.batch), 1)
    chunks = ceil_div(p.batch, together) * min(math.ceil(volume / floats), depth)
    images = p.batch * reads(p, 0)
    calls = min(chunks * taps, images)
    flat = _slices(p, max(round(images / max(calls, 1)), 1))._replace(per="filter" if separate else p.per)
    added = images / max(p.batch * depth, 1) * (taps > 1 or together > 1)  # The terms of a result.
    own = {
        "slice call": calls,
        "slice output": outputs * added / lanes,
        "slice input": inputs * added / lanes,
        "slice run": images * (1 if p.channels_last else p.in_channels + p.out_channels) * (added > 0),
        "slice copy": (inputs + outputs) * (together > 1) / lanes,
        "slice weight": weights * chunks * (chunks > 1) / lanes,
        "slice memory": measure(p, lanes).uncached_maps / lanes,
    }
    return {name: _repeated(work, images / flat.batch) | own for name, work in _flat(flat, lanes).items()}


def _depthwise(p: Problem, lanes: int) -> dict[str, float]:
    blocks, (slices, rows, cols) = ceil_div(p.groups, lanes), (reads(p, axis) for axis in range(3))
    volumes, (depth, height, width) = blocks * p.batch, p.out_size
    moves, phases = volumes * (math.prod(p.in_size) + math.prod(p.out_size)), stride_phases(p)
    elements = math.prod(p.input_shape) + math.prod(p.output_shape)
    uncached = max(elements * p.dtype.itemsize - depthwise.CACHED_BYTES, 0) / 64
    # Channels-last float32 maps are read where they lie, as `may_stay` says in volume/depthwise.h.
    crowded = p.groups * p.dilation[2] % (256 if p.taps <= 64 else 64) == 0
    fills = p.groups % lanes == 0 or (p.groups > lanes and p.taps <= 64)
    stays = p.channels_last and p.dtype.itemsize == 4 and fills and not crowded
    return {
        "product": volumes * slices * rows * cols,
        "load": volumes * slices * rows * cols * (p.stride[2] > 2 or p.dilation[2] > 1),
        "row": volumes * slices * rows * ceil_div(width, 8),
        "pass": volumes * slices * height * ceil_div(width, 8),
        "strip": volumes * depth * height * ceil_div(width, 8) * phases,
        "slide": volumes * depth,
        "phase": volumes * depth * phases,
        "move": moves,
        "staged": moves * (not stays),
        "unaligned": moves * (p.channels_last and p.groups % lanes > 0),
        "transposed": moves * (not p.channels_last),
        "scatter": moves * (not p.channels_last and math.prod(p.out_size[1:]) < 4),
        "memory": uncached,
        # The first slices of a box are not fetched ahead.
        "first memory": uncached * min(p.kernel_size[0] / p.in_size[0], 1),
        "box": volumes,
        "weight": blocks * p.taps,
        "sample": volumes * p.taps * (p.per == "sample"),
        "call": 1,
    }
