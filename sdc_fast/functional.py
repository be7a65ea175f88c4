"""`conv2d`: describes the problem, and hands it to eager autograd, to the compiler or to plain operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdc_fast import autograd
from sdc_fast.arguments import prepare, settle
from sdc_fast.backends import check_name, masked
from sdc_fast.modes import needs_plain_ops
from sdc_fast.problem import Settings


def conv2d(
    input: Tensor,
    weight: Tensor,
    radius: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    ring_scale: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Convolve as `F.conv2d` does, using only the taps within each filter's radius.

    Args:
        radius: Integers of shape ``(C_out,)``, or ``(N or 1, C_out, C_in / groups or 1)`` to vary by sample or by
            connection. For a 5x5 kernel, 2, 1, 0 and -1 keep 5x5, 3x3, 1x1 and nothing. The bias is always kept.
        ring_scale: One factor for each ring, from the centre outwards. It gets no gradient.
        backend: ``"auto"``, ``"triton"``, ``"cuda"``, ``"cpu"`` or ``"masked"``. A named backend runs its own
            kernels or raises a RuntimeError that says why it cannot.

    Example:
        >>> y = conv2d(torch.ones(1, 5, 5), torch.ones(4, 1, 5, 5), torch.tensor([2, 1, 0, -1]))
        >>> y.flatten().round().int().tolist()  # The live taps of each filter.
        [25, 9, 1, 0]
    """
    input, radius, scale, settings = settle(input, weight, radius, bias, stride, padding, dilation, groups, ring_scale)
    return convolve(input, weight, radius, bias, scale, settings, check_name(backend))


def convolve(
    input: Tensor,
    weight: Tensor,
    radius: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    settings: Settings,
    backend: str,
) -> Tensor:
    """`conv2d` for the layers, which build the settings, the int64 radius and the scale themselves."""
    problem, x, weight, bias, scale = prepare(input, weight, radius, bias, scale, settings)
    if needs_plain_ops(backend, x, weight, radius, bias, scale):
        y = masked.forward(problem, x, weight, radius, bias, scale)
    elif torch.compiler.is_compiling():
        from sdc_fast import tracing

        y = tracing.convolve(problem, backend, x, weight, radius, bias, scale)
    else:
        y = autograd.convolve(problem, backend, x, weight, radius, bias, scale)
    return y if input.dim() == 4 else y[0]
