"""The frozen description of one convolution, and the checks that make it valid."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

Pair = tuple[int, int]
Per = Literal["filter", "sample", "connection", "both"]

# Kernels hold one image's coordinates in 32 bits (offsets into tensors take 64).
MAX_EXTENT = 2**31 - 1
MAX_IMAGE_ELEMENTS = 2**44


class Settings(NamedTuple):
    """What a call fixes apart from its tensors."""

    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    # The radius tensor holds radius + radius_offset, 0 or 1. A layer passes its draw, a count of live rings,
    # as it comes, which saves a launch.
    radius_offset: int = 0
    # The rate that a GPU choice should be timed at, or None to time it on the call's own radii.
    tuning_rate: float | None = None


class Problem(NamedTuple):
    """Everything a backend may base a plan on. Hashable; holds no tensor."""

    batch: int
    in_channels: int
    out_channels: int
    in_size: Pair
    out_size: Pair
    kernel_size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    per: Per
    radius_offset: int
    tuning_rate: float | None
    channels_last: bool
    dtype: torch.dtype
    device: torch.device

    @property
    def outer_ring(self) -> int:
        return (max(self.kernel_size) - 1) // 2

    @property
    def group_channels(self) -> int:
        """Input channels that one filter reads."""
        return self.in_channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.out_channels // self.groups

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.in_channels, *self.in_size)

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return (self.out_channels, self.group_channels, *self.kernel_size)

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.out_channels, *self.out_size)

    @property
    def memory_format(self) -> torch.memory_format:
        """The format of the output, the input gradient and the weight gradient."""
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def empty(self, shape: Sequence[int]) -> torch.Tensor:
        """Allocate a 4-D result."""
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.memory_format)


def describe(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    radius_shape: Sequence[int],
    settings: Settings,
    channels_last: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Problem:
    """Check 4-D shapes against the settings. What `F.conv2d` refuses is a RuntimeError here too."""
    stride, padding, dilation, groups, radius_offset, tuning_rate = settings
    batch, in_channels, height, width = input_shape
    out_channels, group_channels, kernel_height, kernel_width = weight_shape
    for name, values, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        if min(values) < least or max(values) > MAX_EXTENT:
            raise RuntimeError(f"{name} must be between {least} and {MAX_EXTENT}, got {values}")
    if groups < 1 or out_channels % groups:
        raise RuntimeError(f"groups must be positive and divide the weight's {out_channels} filters, got {groups}")
    if min(out_channels, group_channels, kernel_height, kernel_width) < 1:
        raise RuntimeError(f"weight must have no empty dimension, got shape {tuple(weight_shape)}")
    if in_channels != group_channels * groups:
        raise RuntimeError(
            f"input has {in_channels} channels, but a weight of shape {tuple(weight_shape)} with "
            f"groups={groups} expects {group_channels * groups}"
        )
    if (height < 1 or width < 1) and batch > 0:
        raise RuntimeError(f"input must have a positive height and width, got shape {tuple(input_shape)}")
    padded = (height + 2 * padding[0], width + 2 * padding[1])
    window = (dilation[0] * (kernel_height - 1) + 1, dilation[1] * (kernel_width - 1) + 1)
    if padded[0] < window[0] or padded[1] < window[1]:
        raise RuntimeError(f"the weight's dilated kernel size {window} is larger than the padded input {padded}")
    if padded[0] > MAX_EXTENT or padded[1] > MAX_EXTENT:
        raise RuntimeError(f"input size plus padding must be at most {MAX_EXTENT}, got {padded}")
    out_size = ((padded[0] - window[0]) // stride[0] + 1, (padded[1] - window[1]) // stride[1] + 1)
    if out_channels * out_size[0] * out_size[1] > MAX_IMAGE_ELEMENTS:
        raise RuntimeError(f"input size and padding {padding} give an output of {out_size}, which no memory can hold")
    return Problem(
        batch,
        in_channels,
        out_channels,
        (height, width),
        out_size,
        (kernel_height, kernel_width),
        stride,
        padding,
        dilation,
        groups,
        radius_kind(radius_shape, batch, weight_shape),
        radius_offset,
        tuning_rate,
        channels_last,
        dtype,
        device,
    )


def radius_kind(radius_shape: Sequence[int], batch: int, weight_shape: Sequence[int]) -> Per:
    """Say what a radius of this shape varies by, or raise if the shape is not allowed."""
    filters, channels = weight_shape[:2]
    if len(radius_shape) == 1 and radius_shape[0] == filters:
        return "filter"
    if len(radius_shape) == 3 and radius_shape[1] == filters:
        samples, _, connections = radius_shape
        if (samples == 1 or samples == batch) and (connections == 1 or connections == channels):
            if samples == 1:
                return "filter" if connections == 1 else "connection"
            return "sample" if connections == 1 else "both"
    raise ValueError(
        f"radius must have shape ({filters},) or ({batch} or 1, {filters}, {channels} or 1), got {tuple(radius_shape)}"
    )


def looks_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Follow torch's reading of 4-D strides, slices and size-1 dimensions included. Ties go to NCHW."""
    reach = strides[1]
    if reach == 0:
        return False
    for dim in (1, 3, 2, 0):
        if shape[dim] == 0 or strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * shape[dim]
    return True
