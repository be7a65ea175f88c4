"""Standard convolutions with a centred part of a kernel."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sdc_fast._core.arguments import resolve_padding, settle
from sdc_fast._core.call import convolve
from sdc_fast._core.problem import Settings, Sizes
from sdc_fast.backends.masked import CONVOLUTIONS


def with_even_padding(input: Tensor, kernel_size: Sequence[int], *options: Any) -> tuple[Tensor, Settings]:
    """Take a convolution's stride, padding, dilation and groups. Return an input and settings with numeric padding."""
    # Plain operations: a GPU would otherwise tune kernels for the shape of each part.
    settings = settle(len(kernel_size), *options, "masked")  # type: ignore[call-arg]
    padding, uneven = resolve_padding(settings, kernel_size)
    if max(uneven):
        input = F.pad(input, [amount for more in reversed(uneven) for amount in (0, more)])
    return input, settings._replace(padding=padding)


def convolve_window(
    input: Tensor, weight: Tensor, bias: Tensor | None, settings: Any, kernel_size: Sizes, size: Sizes, step: Sizes
) -> Tensor:
    """Convolve with every ``step``-th tap of the centred window of ``size``: a smaller kernel, with less padding."""
    margins = [(whole - part) // 2 for whole, part in zip(kernel_size, size, strict=True)]
    taps: list[Any] = [slice(edge, edge + part, gap) for edge, part, gap in zip(margins, size, step, strict=True)]
    padding = [p - margin * d for p, margin, d in zip(settings.padding, margins, settings.dilation, strict=True)]
    if min(padding) < 0:
        inside: list[Any] = [slice(-amount, amount) if amount < 0 else slice(None) for amount in padding]
        input = input[(..., *inside)]
    smaller = settings._replace(
        padding=tuple(max(amount, 0) for amount in padding),
        dilation=tuple(d * gap for d, gap in zip(settings.dilation, step, strict=True)),
    )
    if not isinstance(input, Tensor):  # A proxy of torch.fx.
        return CONVOLUTIONS[len(size) - 1](input, weight[(..., *taps)], bias, *smaller[:4])
    return convolve(input, weight[(..., *taps)], bias, None, None, smaller)
