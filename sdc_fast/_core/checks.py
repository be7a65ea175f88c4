"""Checks on a user's arguments, shared by the convolutions and their references."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from sdc_fast._core.problem import Per, Sizes
from sdc_fast.rings import outer_ring

Radius = Tensor | int | None

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_floats(input: Tensor, weight: Tensor, bias: Tensor | None, autocast: torch.dtype | None) -> torch.dtype:
    """Check that the differentiable operands agree in device and, after autocast, in dtype. Return that dtype."""

    def cast(tensor: Tensor) -> torch.dtype:
        return autocast if autocast is not None and tensor.dtype in _FLOATS[:3] else tensor.dtype

    dtype, device = cast(input), input.device
    if dtype not in _FLOATS:
        raise RuntimeError(f"input must be float16, bfloat16, float32 or float64, got {dtype}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and (cast(tensor) != dtype or tensor.device != device):
            raise RuntimeError(f"{name} is {cast(tensor)} on {tensor.device}, but input is {dtype} on {device}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"bias must have shape ({weight.shape[0]},), got {tuple(bias.shape)}")
    return dtype


def check_ranks(rank: int, input: Tensor, weight: Tensor) -> None:
    if weight.dim() != rank + 2:
        raise RuntimeError(f"weight must be {rank + 2}-D, got shape {tuple(weight.shape)}")
    if input.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(f"input must be {rank + 1}-D (unbatched) or {rank + 2}-D, got shape {tuple(input.shape)}")


def check_operands(
    rank: int, input: Tensor, weight: Tensor, radius: Radius, bias: Tensor | None, ring_scale: Tensor | None
) -> None:
    """Check each operand's type and rank, and all about the radius and the scale but the radius's shape."""
    _check_dense("input", input)
    _check_dense("weight", weight)
    if bias is not None:
        _check_dense("bias", bias)
    check_ranks(rank, input, weight)
    if isinstance(radius, Tensor):
        _check_dense("radius", radius)
        if radius.is_floating_point() or radius.is_complex() or radius.dtype == torch.bool:
            raise TypeError(f"radius must have an integer dtype, got {radius.dtype}")
        if radius.device != weight.device:
            raise RuntimeError(f"radius is on {radius.device}, but weight is on {weight.device}")
    elif radius is not None and (isinstance(radius, bool) or not hasattr(radius, "__index__")):
        raise TypeError(f"radius must be a tensor, an integer or None, got {type(radius).__name__}")
    if ring_scale is not None:
        _check_dense("ring_scale", ring_scale)
        rings = outer_ring(weight.shape[2:]) + 1
        if not ring_scale.is_floating_point():
            raise TypeError(f"ring_scale must have a floating-point dtype, got {ring_scale.dtype}")
        if ring_scale.shape != (rings,):
            raise ValueError(f"ring_scale must have shape ({rings},), one factor a ring, got {tuple(ring_scale.shape)}")
        if ring_scale.device != weight.device:
            raise RuntimeError(f"ring_scale is on {ring_scale.device}, but weight is on {weight.device}")


def _check_dense(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise RuntimeError(f"{name} must be a dense tensor, got layout {value.layout}")


def radius_kind(radius_shape: Sequence[int], batch: int, weight_shape: Sequence[int]) -> Per:
    """Say what a radius of this shape varies by, or raise if the shape is not allowed."""
    filters, channels = weight_shape[0], weight_shape[1]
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


def integer(name: str, value: int) -> int:
    if not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be made of integers, got {value!r}")
    return operator.index(value)


def sizes(name: str, value: int | Sequence[int], rank: int) -> Sizes:
    """Return one integer for each axis."""
    if isinstance(value, int):
        return (value,) * rank
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must be one integer, or one for each of {rank} axes, got {value!r}")
    return tuple([each if type(each) is int else integer(name, each) for each in values]) * (rank // len(values))
