"""Calls torch's own convolution, and steers it around its faults on the CPU.

They are those of torch 2.14 and its oneDNN. ``python -m tests.stress --backend masked`` looks for more.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast import _compat
from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Needs

_ONEDNN_DTYPES = [dtype for dtype in (torch.float32, torch.bfloat16, torch.float16) if _compat.onednn_supports(dtype)]


def uses_onednn(dtype: torch.dtype) -> bool:
    return dtype in _ONEDNN_DTYPES and bool(torch.backends.mkldnn.enabled)


def is_faulty(problem: Problem, needs: Needs) -> bool:
    """Say whether a bare call of torch's convolution, or its backward pass for these gradients, could go wrong."""
    return _may_hang(problem) or _needs_padded_copy(problem, needs[0]) or (any(needs) and needs_channels_first(problem))


def recordable() -> Needs:
    """Return the gradients that autograd may ask of a call made now."""
    enabled = torch.is_grad_enabled()
    return enabled, enabled, enabled


def needs_float32(problem: Problem) -> bool:
    """Say whether torch would add in a half-precision type, as its CPU convolution does without oneDNN, or hang."""
    narrow = problem.dtype.itemsize == 2 and problem.device.type == "cpu"
    return narrow and (not uses_onednn(problem.dtype) or _may_hang(problem))


def needs_channels_first(problem: Problem) -> bool:
    """Say whether one of three faults in the backward pass on channels-last maps could strike.

    torch's own weight gradient is wrong for one grouped sample, which a batch folded into groups is too. oneDNN crashes
    on a strided 1x1 kernel with less than a vector of channels. And its 16-bit weight gradient is wrong, or crashes, if
    the height is dilated.
    """
    p = problem
    if p.device.type != "cpu" or not (p.channels_last or p.per in ("sample", "both")):
        return False
    grouped_sample = p.per in ("sample", "both") or (p.groups > 1 and p.batch == 1)
    wrong = grouped_sample and not uses_onednn(torch.float32 if needs_float32(p) else p.dtype)
    dilated = p.rank > 1 and p.dilation[-2] > 1 and _has_narrow_kernels(p)
    return wrong or dilated or (p.taps == 1 and max(p.stride) > 1 and p.group_channels < 16)


def _has_narrow_kernels(p: Problem) -> bool:
    return p.dtype.itemsize == 2 and p.device.type == "cpu" and uses_onednn(p.dtype)


def _may_hang(p: Problem) -> bool:
    """oneDNN can loop for ever while it generates a 16-bit depthwise kernel.

    It does when the sums of a long row leave no register for a weight. Whether they do also depends on the channels and
    the threads. That kernel takes channels-last maps, and any in 3-D or in float16.
    """
    if not (p.group_channels == p.group_filters == 1 and _has_narrow_kernels(p)):
        return False
    takes = (p.channels_last or p.rank == 3 or p.dtype == torch.float16) and p.stride[-1] == max(p.dilation) == 1
    return takes and p.kernel_size[-1] >= 15 and p.out_size[-1] >= 30


def _needs_padded_copy(p: Problem, input_gradient: bool) -> bool:
    return p.device.type == "cpu" and (_has_short_axis(p) or (input_gradient and _overruns_rows(p)))


def _overruns_rows(p: Problem) -> bool:
    """oneDNN's input gradient can be wrong if the stride divides neither a row's length nor its padding.

    Each thread then copies the output gradient to a buffer, and writes zeros past its end. If the buffer fills whole
    pages they land in the next thread's. With long kernels they reach beyond that one's padding, and spoil it.
    """
    size, stride, padding = p.in_size[-1], p.stride[-1], p.padding[-1]
    return size % stride > 0 and padding % stride > 0 and p.dilation[-1] * (p.kernel_size[-1] - 1) - padding >= stride


def _has_short_axis(p: Problem) -> bool:
    """oneDNN's weight gradient is wrong, or crashes, on some axes that are shorter than their kernel or their stride.

    In any dtype, that is the depth of a volume if it has a stride. In 16 bits it is also a volume's depth and height at
    any stride, where the forward pass can be wrong too, and a strided row of any rank.
    """

    def is_short(axis: int, margin: int = 0) -> bool:
        size, halo = p.in_size[axis], p.dilation[axis] * (p.kernel_size[axis] - 1)
        return size < p.stride[axis] or (p.padding[axis] > 0 and size <= halo + margin)

    if p.rank == 3 and p.stride[0] > 1 and p.padding[0] > 1 and is_short(0, p.stride[0]):
        return True
    if not _has_narrow_kernels(p):
        return False
    return (p.stride[-1] > 1 and is_short(-1)) or (p.rank == 3 and (is_short(0) or is_short(1)))


def convolve(problem: Problem, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with the problem's geometry. ``x`` may have its batch folded into further groups."""
    x, kernel, options = _arguments(problem, x, kernel, recordable())
    return torch.convolution(x, kernel, bias, *options)


def gradients(problem: Problem, dy: Tensor, x: Tensor, kernel: Tensor, needs: Needs) -> tuple[Tensor, Tensor]:
    x, kernel, options = _arguments(problem, x, kernel, needs)
    dx, dw, _ = torch.ops.aten.convolution_backward.default(dy, x, kernel, None, *options, (needs[0], needs[1], False))
    return _pad(problem, dx, -1) if needs[0] and _needs_padded_copy(problem, True) else dx, dw


def _arguments(problem: Problem, x: Tensor, kernel: Tensor, needs: Needs) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    stride, padding, zeros = problem.stride, problem.padding, (0,) * problem.rank
    if _needs_padded_copy(problem, needs[0]):
        x, padding = _pad(problem, x, 1), zeros
        stride = tuple(map(min, stride, x.shape[2:]))  # Either way such an axis has one output.
    if any(needs) and needs_channels_first(problem):
        x, kernel = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, kernel))
    groups = x.shape[1] // problem.group_channels
    return x, kernel, (stride, padding, problem.dilation, False, zeros, groups)


def _pad(problem: Problem, maps: Tensor, sign: int) -> Tensor:
    """Add the padding, or with a ``sign`` of -1 cut it off."""
    return F.pad(maps, [sign * padding for padding in reversed(problem.padding) for _ in range(2)])
