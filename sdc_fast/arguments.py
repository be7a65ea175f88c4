"""From `F.conv2d`'s arguments to one `Problem`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast import ring_tables
from sdc_fast.modes import is_traced
from sdc_fast.operands import check_floats, check_operands, widen_radius
from sdc_fast.problem import Pair, Problem, Settings, describe, looks_channels_last
from sdc_fast.rings import scale_dtype


def settle(
    input: Tensor,
    weight: Tensor,
    radius: Tensor,
    bias: Tensor | None,
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    groups: int,
    ring_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, Settings]:
    """Check a user's arguments. Return the input, radius, scale and settings in the one form that layers use."""
    check_operands(input, weight, radius, bias, ring_scale)
    stride, dilation = pair("stride", stride), pair("dilation", dilation)
    if isinstance(padding, str):
        input, padding = pad_by_name(input, padding, weight.shape[2:], stride, dilation)
    settings = Settings(stride, pair("padding", padding), dilation, integer("groups", groups))
    return input, widen_radius(radius), None if ring_scale is None else ring_scale.detach().contiguous(), settings


def prepare(
    input: Tensor, weight: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None, settings: Settings
) -> tuple[Problem, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Batch the input and apply autocast. Return the problem, and the input, weight, bias and scale that it takes."""
    if input.dim() != 4:
        if input.dim() != 3:
            raise RuntimeError(f"input must be 3-D (unbatched) or 4-D, got shape {tuple(input.shape)}")
        input = input[None]
    device = input.device
    kind = "cpu" if input.is_cpu else "cuda" if input.is_cuda else device.type  # Reading device.type is slow.
    if kind != "meta" and torch.is_autocast_enabled(kind):
        low = torch.get_autocast_dtype(kind)
        input, weight, bias = _cast(input, low), _cast(weight, low), None if bias is None else _cast(bias, low)
    check_floats(input, weight, bias)
    dtype = input.dtype
    if scale is not None and scale.dtype != scale_dtype(dtype):
        scale = scale.to(scale_dtype(dtype))
    problem = (_describe if is_traced() else _describe_cached)(
        input.shape, input.stride(), weight.shape, weight.stride(), radius.shape, settings, dtype, device
    )
    return problem, input, weight, bias, scale


def pad_by_name(
    input: Tensor, padding: str, kernel_size: Sequence[int], stride: Pair, dilation: Pair
) -> tuple[Tensor, Pair]:
    """Resolve ``"valid"`` or ``"same"`` to even padding, adding an uneven remainder to the input."""
    if padding == "valid":
        return input, (0, 0)
    if padding != "same":
        raise RuntimeError(f"padding must be 'valid', 'same' or integers, got {padding!r}")
    if stride != (1, 1):
        raise RuntimeError(f"padding='same' is not supported for strided convolutions, got stride {stride}")
    rows, columns = (d * (k - 1) for d, k in zip(dilation, kernel_size, strict=True))
    if rows % 2 or columns % 2:
        input = F.pad(input, (0, columns % 2, 0, rows % 2))
    return input, (rows // 2, columns // 2)


def _describe(
    input_shape: Sequence[int],
    input_strides: Sequence[int],
    weight_shape: Sequence[int],
    weight_strides: Sequence[int],
    radius_shape: Sequence[int],
    settings: Settings,
    dtype: torch.dtype,
    device: torch.device,
) -> Problem:
    channels_last = looks_channels_last(input_shape, input_strides) or looks_channels_last(weight_shape, weight_strides)
    return describe(input_shape, weight_shape, radius_shape, settings, channels_last, dtype, device)


@functools.lru_cache(maxsize=1024)
def _describe_cached(*arguments: Any) -> Problem:
    problem = _describe(*arguments)
    ring_tables.keep(problem)
    return problem


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def integer(name: str, value: int) -> int:
    if not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be made of integers, got {value!r}")
    return operator.index(value)


def pair(name: str, value: int | Sequence[int]) -> Pair:
    if isinstance(value, int):
        return value, value
    if type(value) is tuple and len(value) == 2 and type(value[0]) is int and type(value[1]) is int:
        return value
    values = value if isinstance(value, (tuple, list)) else (value,)
    if not 1 <= len(values) <= 2:
        raise RuntimeError(f"{name} must be one or two integers, got {value!r}")
    return integer(name, values[0]), integer(name, values[-1])
