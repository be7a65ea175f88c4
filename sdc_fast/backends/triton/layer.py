"""The part of a problem that is compiled into a kernel. Batch and image size stay run-time arguments."""

import math
from typing import NamedTuple

from sdc_fast._core.problem import Problem

# Offsets take 64 bits from here on: half of what 32 bits hold, which leaves room for a tile's overhang.
WIDE_FROM = 2**30


class Axis(NamedTuple):
    kernel: int
    stride: int
    padding: int
    dilation: int
    # Every `period`-th tap reaches a given input position, each from `hop` outputs before the last.
    period: int
    hop: int


class Layer(NamedTuple):
    rows: Axis
    columns: Axis
    taps: int
    outer_ring: int
    groups: int
    channels: int  # Of one group.
    filters: int  # Of one group.
    per_sample: bool
    per_connection: bool
    radius_offset: int
    channels_last: bool
    wide: bool
    tf32: bool


def describe_layer(problem: Problem, tf32: bool) -> Layer:
    rows, columns = (
        Axis(
            kernel,
            stride,
            padding,
            dilation,
            stride // math.gcd(stride, dilation),
            dilation // math.gcd(stride, dilation),
        )
        for kernel, stride, padding, dilation in zip(
            problem.kernel_size, problem.stride, problem.padding, problem.dilation, strict=True
        )
    )
    area = math.prod(
        size + 2 * axis.padding + axis.stride + axis.dilation
        for size, axis in zip(problem.in_size, (rows, columns), strict=True)
    )
    largest = max(
        problem.batch * max(problem.in_channels, problem.out_channels) * area, math.prod(problem.weight_shape)
    )
    return Layer(
        rows,
        columns,
        rows.kernel * columns.kernel,
        problem.outer_ring,
        problem.groups,
        problem.group_channels,
        problem.group_filters,
        problem.per == "sample",
        problem.per == "connection",
        0,
        problem.channels_last,
        largest >= WIDE_FROM,
        tf32,
    )
