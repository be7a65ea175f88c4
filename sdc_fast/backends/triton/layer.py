"""The part of a problem that is compiled into a kernel. Batch and image size stay run-time arguments."""

from typing import NamedTuple

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import needs_wide_offsets, stride_phases


class AxisConstants(NamedTuple):
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    # See `stride_phases`.
    period: int = 1
    hop: int = 1


class LayerConstants(NamedTuple):
    rows: AxisConstants
    columns: AxisConstants
    taps: int
    outer_ring: int
    groups: int
    channels: int  # Of one group.
    filters: int  # Of one group.
    per_sample: bool
    per_connection: bool
    channels_last: bool
    wide: bool  # Offsets take 64 bits.
    tf32: bool = False  # Set only for kernels with a matrix product, so that the others compile once for both.

    def without_steps(self) -> "LayerConstants":
        """Drop stride, padding and dilation, so that layers which differ only in those share a compilation."""
        return self._replace(rows=AxisConstants(self.rows.kernel), columns=AxisConstants(self.columns.kernel))


def layer_constants(problem: Problem) -> LayerConstants:
    axes = zip(problem.kernel_size, problem.stride, problem.padding, problem.dilation, strict=True)
    rows, columns = (
        AxisConstants(kernel, stride, padding, dilation, *stride_phases(stride, dilation))
        for kernel, stride, padding, dilation in axes
    )
    return LayerConstants(
        rows,
        columns,
        problem.taps,
        problem.outer_ring,
        problem.groups,
        problem.group_channels,
        problem.group_filters,
        problem.per == "sample",
        problem.per == "connection",
        problem.channels_last,
        needs_wide_offsets(problem),
    )
