"""Counts of a problem's work that the estimates for several algorithms share."""

import math
from typing import NamedTuple

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import ceil_div

# For each algorithm, how much it does of each kind of work.
Counts = dict[str, dict[str, float]]

# Beyond so many elements, tensors come from memory and not from a cache.
CACHED_MAPS, CACHED_WEIGHTS = 2**21, 2**18
LARGEST_CACHE_BYTES = 2**25


class Work(NamedTuple):
    """A problem's sizes. Pixels count over the batch and the groups, and widths are a group's."""

    inputs: int
    outputs: int
    # Pairs of an output pixel and a tap that does not read padding.
    reads: int
    channels: int
    filters: int
    channel_vectors: int
    filter_vectors: int
    uncached_maps: int
    weights: int
    uncached_weights: int
    lanes: int

    @property
    def channel_panels(self) -> int:
        return ceil_div(self.channel_vectors, 2)

    @property
    def filter_panels(self) -> int:
        return ceil_div(self.filter_vectors, 2)

    @property
    def moves(self) -> int:
        """Vectors in the input and the output."""
        return self.inputs * self.channel_vectors + self.outputs * self.filter_vectors


def measure(problem: Problem, lanes: int) -> Work:
    p, images = problem, problem.batch * problem.groups
    maps, weights = math.prod(p.input_shape) + math.prod(p.output_shape), math.prod(p.weight_shape)
    return Work(
        images * math.prod(p.in_size),
        images * math.prod(p.out_size),
        images * math.prod(reads(p, axis) for axis in range(p.rank)),
        p.group_channels,
        p.group_filters,
        ceil_div(p.group_channels, lanes),
        ceil_div(p.group_filters, lanes),
        max(maps - CACHED_MAPS, 0),
        weights,
        max(weights - CACHED_WEIGHTS, 0),
        lanes,
    )


def widths(p: Problem) -> tuple[int, ...]:
    """Return what fills the lanes: a depthwise layer's groups, or a group's channels and filters."""
    return (p.groups,) if p.group_channels == 1 < p.groups else (p.group_channels, p.group_filters)


def is_ragged(p: Problem, lanes: int) -> bool:
    return any(width % lanes for width in widths(p))


def stride_phases(p: Problem) -> int:
    """Count the phases of the input gradient: one for each residue of the strides that the input has."""
    return math.prod(map(min, p.stride, p.in_size))


def _outputs_of_taps(p: Problem, axis: int) -> list[range]:
    """Return for each tap along an axis the outputs for which it does not fall on padding."""
    size, stride = p.in_size[axis], p.stride[axis]
    firsts = (tap * p.dilation[axis] - p.padding[axis] for tap in range(p.kernel_size[axis]))
    return [range(max(ceil_div(-i, stride), 0), min(ceil_div(size - i, stride), p.out_size[axis])) for i in firsts]


def reads(p: Problem, axis: int) -> int:
    """Count the pairs of an output and a tap along an axis that do not fall on padding."""
    return sum(map(len, _outputs_of_taps(p, axis)))


def patches(p: Problem, axis: int) -> tuple[int, int]:
    """Count the runs of outputs along an axis that have the same taps off the padding, and the taps of all runs."""
    spans = list(filter(None, _outputs_of_taps(p, axis)))
    edges = sorted({0, p.out_size[axis], *(edge for span in spans for edge in (span.start, span.stop))})
    place = {edge: i for i, edge in enumerate(edges)}
    return len(edges) - 1, sum(place[span.stop] - place[span.start] for span in spans)
