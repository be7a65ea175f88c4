"""The oracle: the convolutions written with masks, in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast._core.checks import Radius, check_operands, radius_kind
from sdc_fast._core.problem import looks_channels_last
from sdc_fast.rings import outer_ring, scale_dtype, tap_rings


class Convolution(Protocol):
    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        radius: Radius,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        *,
        ring_scale: Tensor | None = None,
    ) -> Tensor: ...


def _reference(rank: int, plain: Callable[..., Tensor], channels_last: torch.memory_format) -> Convolution:
    each_tap = (..., *[None] * rank)

    def convolution(
        input: Tensor,
        weight: Tensor,
        radius: Radius,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        *,
        ring_scale: Tensor | None = None,
    ) -> Tensor:
        """Compute what the function of this name in `sdc_fast` computes, by masking the weight."""
        check_operands(rank, input, weight, radius, bias, ring_scale)
        batched = input if input.dim() == rank + 2 else input[None]
        if not isinstance(radius, Tensor):
            radius = torch.full(weight.shape[:1], float(outer_ring(weight.shape[2:]) if radius is None else radius))
        per = radius_kind(radius.shape, batched.shape[0], weight.shape)
        radius = radius.float().to(weight.device)  # Not every integer dtype can be compared.
        if radius.dim() == 1:
            radius = radius[None, :, None]
        rings = tap_rings(weight.shape[2:], weight.device)

        def convolve(samples: Tensor, radii: Tensor) -> Tensor:
            kernel = torch.where(rings <= radii[each_tap], weight, 0)
            if ring_scale is not None:
                kernel = (kernel * ring_scale.to(scale_dtype(weight.dtype))[rings]).to(weight.dtype)
            # Channels first throughout: torch 2.14's CPU weight gradient is wrong for one grouped channels-last sample.
            samples, kernel = (t.clone(memory_format=torch.contiguous_format) for t in (samples, kernel))
            output = plain(samples, kernel, bias, stride, padding, dilation, groups)
            no_taps = torch.zeros_like(output) if bias is None else bias.to(output.dtype)[each_tap]
            return torch.where((radii >= 0).any(1)[each_tap], output, no_taps)

        if per in ("filter", "connection"):
            output = convolve(batched, radius[0])
        elif batched.shape[0] == 0:
            output = convolve(batched, radius.sum(0))
        else:
            output = torch.cat([convolve(sample[None], radii) for sample, radii in zip(batched, radius, strict=True)])
        if any(looks_channels_last(t.shape, t.stride()) for t in (batched, weight)):
            output = output.contiguous(memory_format=channels_last)
        return output if input.dim() == rank + 2 else output[0]

    convolution.__name__ = convolution.__qualname__ = f"conv{rank}d"
    return convolution


conv1d = _reference(1, F.conv1d, torch.contiguous_format)
conv2d = _reference(2, F.conv2d, torch.channels_last)
conv3d = _reference(3, F.conv3d, torch.channels_last_3d)
