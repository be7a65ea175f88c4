"""The frozen description of one convolution, and the checks that make it valid."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from sdc_fast.rings import outer_ring

# One number for each spatial axis. A GPU kernel's problem always has two: see `sdc_fast.backends.ranks`.
Sizes = tuple[int, ...]
Per = Literal["filter", "sample", "connection", "both"]

# Kernels hold one image's coordinates in 32 bits (offsets into tensors take 64).
MAX_EXTENT = 2**31 - 1
MAX_IMAGE_ELEMENTS = 2**44
# Radii travel as float32, which holds every integer up to this.
MAX_KERNEL_SIZE = 2**24


class Settings(NamedTuple):
    """What a call fixes apart from its tensors. A plain tuple in this order will do as well."""

    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    groups: int
    backend: str = "auto"
    # The rate that a GPU choice should be timed at, or None to time it on the call's own radii.
    tuning_rate: float | None = None


class Problem(NamedTuple):
    """Everything a backend may base a plan on. Hashable; holds no tensor."""

    batch: int
    in_channels: int
    out_channels: int
    in_size: Sizes
    out_size: Sizes
    kernel_size: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    per: Per
    # The layout of the results, and the one that the input most likely has.
    channels_last: bool
    dtype: torch.dtype
    device: torch.device
    bias: bool = True
    # Every tap is live and unscaled. Kernels still get levels and a table that say so.
    whole: bool = False
    # float32 products may be rounded to TF32.
    tf32: bool = False
    tuning_rate: float | None = None

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    @property
    def outer_ring(self) -> int:
        return outer_ring(self.kernel_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def group_channels(self) -> int:
        """Input channels that one filter reads."""
        return self.in_channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.out_channels // self.groups

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.in_channels, *self.in_size)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.group_channels, *self.kernel_size)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.out_channels, *self.out_size)

    @property
    def memory_format(self) -> torch.memory_format:
        """The format of the output, the input gradient and the weight gradient."""
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last if self.rank == 2 else torch.channels_last_3d

    def empty(self, shape: Sequence[int]) -> torch.Tensor:
        """Allocate a result. A plan uses `backends.base.allocator`, which is faster."""
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.memory_format)


def describe(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    per: Per,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    channels_last: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Problem:
    """Check a batched input's shape against the rest. What torch's convolution refuses is a RuntimeError here too."""
    batch, in_channels, *in_size = input_shape
    out_channels, group_channels, *kernel_size = weight_shape
    for name, values, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
        if min(values) < least or max(values) > MAX_EXTENT:
            raise RuntimeError(f"{name} must be between {least} and {MAX_EXTENT}, got {values}")
    if groups < 1 or out_channels % groups:
        raise RuntimeError(f"groups must be positive and divide the weight's {out_channels} filters, got {groups}")
    check_weight_shape(weight_shape)
    if in_channels != group_channels * groups:
        raise RuntimeError(
            f"input has {in_channels} channels, but a weight of shape {tuple(weight_shape)} with "
            f"groups={groups} expects {group_channels * groups}"
        )
    if any(size < 1 for size in in_size) and batch > 0:
        raise RuntimeError(f"input must have a positive size along each axis, got shape {tuple(input_shape)}")
    padded = tuple(size + 2 * pad for size, pad in zip(in_size, padding, strict=True))
    window = tuple(gap * (size - 1) + 1 for size, gap in zip(kernel_size, dilation, strict=True))
    if any(size < needed for size, needed in zip(padded, window, strict=True)):
        raise RuntimeError(f"the weight's dilated kernel size {window} is larger than the padded input {padded}")
    if any(size > MAX_EXTENT for size in padded):
        raise RuntimeError(f"input size plus padding must be at most {MAX_EXTENT}, got {padded}")
    out_size = tuple((size - span) // step + 1 for size, span, step in zip(padded, window, stride, strict=True))
    if out_channels * math.prod(out_size) > MAX_IMAGE_ELEMENTS:
        raise RuntimeError(f"input size and padding {padding} give an output of {out_size}, which no memory can hold")
    return Problem(
        batch,
        in_channels,
        out_channels,
        tuple(in_size),
        out_size,
        tuple(kernel_size),
        stride,
        padding,
        dilation,
        groups,
        per,
        channels_last,
        dtype,
        device,
    )


def check_weight_shape(shape: Sequence[int]) -> None:
    if min(shape) < 1:
        raise RuntimeError(f"weight must have no empty dimension, got shape {tuple(shape)}")
    if max(shape[2:]) > MAX_KERNEL_SIZE:
        raise RuntimeError(f"weight must have at most {MAX_KERNEL_SIZE} taps along an axis, got shape {tuple(shape)}")


def looks_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Follow torch's reading of strides, slices and size-1 dimensions included. Ties go to channels first.

    A 1-D convolution's result is never channels-last.
    """
    reach = strides[1]
    if reach == 0 or len(shape) < 4:
        return False
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[dim] == 0 or strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * shape[dim]
    return True
