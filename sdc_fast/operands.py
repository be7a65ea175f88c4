"""Checks on the tensors of a call, shared by `conv2d` and the reference."""

import torch
from torch import Tensor

from sdc_fast.rings import outer_ring

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_floats(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Check that the differentiable operands agree in dtype and device."""
    dtype, device = input.dtype, input.device
    if dtype not in _FLOATS:
        raise RuntimeError(f"input must be float16, bfloat16, float32 or float64, got {dtype}")
    if weight.dtype != dtype or weight.device != device:
        raise RuntimeError(f"weight is {weight.dtype} on {weight.device}, but input is {dtype} on {device}")
    if bias is not None:
        if bias.dtype != dtype or bias.device != device:
            raise RuntimeError(f"bias is {bias.dtype} on {bias.device}, but input is {dtype} on {device}")
        if bias.shape != weight.shape[:1]:
            raise RuntimeError(f"bias must have shape ({weight.shape[0]},), got {tuple(bias.shape)}")


def check_operands(
    input: Tensor, weight: Tensor, radius: Tensor, bias: Tensor | None, ring_scale: Tensor | None
) -> None:
    """Check each operand's type, and all about the weight's rank, the radius and the scale but the radius's shape."""
    operands = (("input", input), ("weight", weight), ("radius", radius), ("bias", bias), ("ring_scale", ring_scale))
    for name, value in operands:
        if not isinstance(value, Tensor):
            if value is None and name in ("bias", "ring_scale"):
                continue
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if value.layout != torch.strided:
            raise RuntimeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if weight.dim() != 4:
        raise RuntimeError(f"weight must be 4-D, got shape {tuple(weight.shape)}")
    if radius.is_floating_point() or radius.is_complex() or radius.dtype == torch.bool:
        raise TypeError(f"radius must have an integer dtype, got {radius.dtype}")
    if radius.device != weight.device:
        raise RuntimeError(f"radius is on {radius.device}, but weight is on {weight.device}")
    if ring_scale is not None:
        rings = outer_ring(weight.shape[2:]) + 1
        if not ring_scale.is_floating_point():
            raise TypeError(f"ring_scale must have a floating-point dtype, got {ring_scale.dtype}")
        if ring_scale.shape != (rings,):
            raise ValueError(f"ring_scale must have shape ({rings},), one factor a ring, got {tuple(ring_scale.shape)}")
        if ring_scale.device != weight.device:
            raise RuntimeError(f"ring_scale is on {ring_scale.device}, but weight is on {weight.device}")


def widen_radius(radius: Tensor) -> Tensor:
    """Return the radius as contiguous int64, with its meaning kept."""
    wide = radius.long().contiguous()
    if radius.dtype == torch.uint64:  # The upper half of its range has wrapped around.
        return torch.where(wide < 0, torch.iinfo(torch.int64).max, wide)
    return wide
