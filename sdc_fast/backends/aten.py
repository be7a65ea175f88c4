"""Calls torch's own convolution, and steers it around its faults on the CPU."""

from typing import Any

import torch
from torch import Tensor

from sdc_fast.backends.protocol import Needs
from sdc_fast.problem import Problem, looks_channels_last

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_ONEDNN_DTYPES = {
    torch.float32: _HAS_ONEDNN,
    torch.bfloat16: _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    torch.float64: False,
}
# torch does not give oneDNN a single image of up to this many elements.
_SMALL_IMAGE = 20480


def uses_onednn(dtype: torch.dtype) -> bool:
    return _ONEDNN_DTYPES[dtype] and bool(torch.backends.mkldnn.enabled)


def needs_float32(problem: Problem) -> bool:
    """Say whether torch would add in a half-precision type, as its CPU convolution does without oneDNN."""
    if problem.dtype.itemsize != 2 or problem.device.type != "cpu":
        return False
    small = problem.batch == 1 and problem.in_channels * problem.in_size[0] * problem.in_size[1] <= _SMALL_IMAGE
    return small or not uses_onednn(problem.dtype)


def convolve(problem: Problem, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with the problem's geometry. ``x`` may have its batch folded into further groups."""
    x, kernel, options = _arguments(problem, x, kernel)
    return torch.convolution(x, kernel, bias, *options)


def gradients(problem: Problem, dy: Tensor, x: Tensor, kernel: Tensor, needs: Needs) -> tuple[Tensor, Tensor]:
    x, kernel, options = _arguments(problem, x, kernel)
    return torch.ops.aten.convolution_backward.default(dy, x, kernel, None, *options, (needs[0], needs[1], False))[:2]


def _arguments(problem: Problem, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    groups = x.shape[1] // problem.group_channels
    if x.is_cpu:
        # Two faults of torch 2.14 on channels-last maps: its own weight gradient is wrong for one grouped sample,
        # and oneDNN's backward pass crashes on a strided 1x1 kernel with less than a vector of channels.
        wrong = groups > 1 and not uses_onednn(x.dtype) and x.shape[0] == 1
        crashes = problem.kernel_size == (1, 1) and problem.stride != (1, 1) and problem.group_channels < 16
        if (wrong or crashes) and any(looks_channels_last(t.shape, t.stride()) for t in (x, kernel)):
            x, kernel = (t.clone(memory_format=torch.contiguous_format) for t in (x, kernel))
    return x, kernel, (problem.stride, problem.padding, problem.dilation, False, (0, 0), groups)
