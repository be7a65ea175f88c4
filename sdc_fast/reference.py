"""The oracle: the convolution written with masks, in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast.operands import check_operands, widen_radius
from sdc_fast.problem import looks_channels_last, radius_kind
from sdc_fast.rings import scale_dtype, tap_rings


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
) -> Tensor:
    """Compute what `sdc_fast.conv2d` computes, by masking the weight."""
    check_operands(input, weight, radius, bias, ring_scale)
    batched = input if input.dim() != 3 else input[None]
    per = radius_kind(radius.shape, batched.shape[0], weight.shape)
    radius = widen_radius(radius)
    if radius.dim() == 1:
        radius = radius[None, :, None]
    rings = tap_rings(weight.shape[2:], weight.device)

    def convolve(samples: Tensor, radii: Tensor) -> Tensor:
        kernel = torch.where(rings <= radii[:, :, None, None], weight, 0)
        if ring_scale is not None:
            kernel = (kernel * ring_scale.detach().to(scale_dtype(weight.dtype))[rings]).to(weight.dtype)
        # NCHW throughout: torch 2.14's CPU weight gradient is wrong for one grouped channels-last sample.
        samples, kernel = (t.clone(memory_format=torch.contiguous_format) for t in (samples, kernel))
        output = F.conv2d(samples, kernel, bias, stride, padding, dilation, groups)
        no_taps = torch.zeros_like(output) if bias is None else bias.to(output.dtype)[:, None, None]
        return torch.where((radii >= 0).any(1)[:, None, None], output, no_taps)

    if per in ("filter", "connection"):
        output = convolve(batched, radius[0])
    elif batched.shape[0] == 0:
        output = convolve(batched, radius.sum(0))
    else:
        output = torch.cat([convolve(sample[None], radii) for sample, radii in zip(batched, radius, strict=True)])
    if any(looks_channels_last(t.shape, t.stride()) for t in (batched, weight)):
        output = output.contiguous(memory_format=torch.channels_last)
    return output if input.dim() != 3 else output[0]
