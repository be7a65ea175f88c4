"""Calls torch's own convolution, and steers it around its faults on the CPU."""

from typing import Any

import torch
from torch import Tensor

from sdc_fast import _compat
from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Needs

_ONEDNN_DTYPES = [dtype for dtype in (torch.float32, torch.bfloat16, torch.float16) if _compat.onednn_supports(dtype)]


def uses_onednn(dtype: torch.dtype) -> bool:
    return dtype in _ONEDNN_DTYPES and bool(torch.backends.mkldnn.enabled)


def needs_float32(problem: Problem) -> bool:
    """Say whether torch would add in a half-precision type, as its CPU convolution does without oneDNN, or hang."""
    narrow = problem.dtype.itemsize == 2 and problem.device.type == "cpu"
    return narrow and (not uses_onednn(problem.dtype) or may_hang(problem))


def may_hang(problem: Problem) -> bool:
    """Say whether oneDNN in torch 2.14 could loop for ever while it generates a 16-bit depthwise kernel.

    It does when the sums of a long row leave no register for a weight. Whether they do also depends on the channels and
    the threads. That kernel takes channels-last maps, and any in 3-D or in float16.
    """
    p = problem
    if p.dtype.itemsize != 2 or p.device.type != "cpu" or not p.group_channels == p.group_filters == 1:
        return False
    long_rows = p.kernel_size[-1] >= 15 and p.out_size[-1] >= 30 and p.stride[-1] == max(p.dilation) == 1
    return long_rows and (p.channels_last or p.rank == 3 or p.dtype == torch.float16) and uses_onednn(p.dtype)


def needs_channels_first(problem: Problem) -> bool:
    """Say whether one of two faults of torch 2.14 on channels-last maps could strike.

    Its own weight gradient is wrong for one grouped sample, which a batch folded into groups is too. And oneDNN's
    backward pass crashes on a strided 1x1 kernel with less than a vector of channels.
    """
    if problem.device.type != "cpu" or not (problem.channels_last or problem.per in ("sample", "both")):
        return False
    grouped_sample = problem.per in ("sample", "both") or (problem.groups > 1 and problem.batch == 1)
    wrong = grouped_sample and not uses_onednn(torch.float32 if needs_float32(problem) else problem.dtype)
    return wrong or (problem.taps == 1 and max(problem.stride) > 1 and problem.group_channels < 16)


def convolve(problem: Problem, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with the problem's geometry. ``x`` may have its batch folded into further groups."""
    x, kernel, options = _arguments(problem, x, kernel)
    return torch.convolution(x, kernel, bias, *options)


def gradients(problem: Problem, dy: Tensor, x: Tensor, kernel: Tensor, needs: Needs) -> tuple[Tensor, Tensor]:
    x, kernel, options = _arguments(problem, x, kernel)
    return torch.ops.aten.convolution_backward.default(dy, x, kernel, None, *options, (needs[0], needs[1], False))[:2]


def _arguments(problem: Problem, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    if needs_channels_first(problem):
        x, kernel = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, kernel))
    groups = x.shape[1] // problem.group_channels
    return x, kernel, (problem.stride, problem.padding, problem.dilation, False, (0,) * problem.rank, groups)
