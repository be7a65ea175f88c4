"""`conv2d`: turns `F.conv2d`'s arguments into one `Problem` and hands it on."""

import functools
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast import autograd, ops
from sdc_fast.backends import check_name, masked
from sdc_fast.operands import check_floats, check_operands, widen_radius
from sdc_fast.problem import Pair, Problem, Settings, describe, looks_channels_last
from sdc_fast.rings import scale_dtype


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
        >>> conv2d(torch.ones(1, 3, 3), torch.ones(3, 1, 3, 3), torch.tensor([1, 0, -1])).flatten()
        tensor([9., 1., 0.])
    """
    check_operands(input, weight, radius, bias, ring_scale)
    check_name(backend)
    dilation = pair("dilation", dilation)
    stride = pair("stride", stride)
    if isinstance(padding, str):
        input, padding = pad_by_name(input, padding, weight.shape[2:], stride, dilation)
    settings = Settings(stride, pair("padding", padding), dilation, integer("groups", groups))
    scale = None if ring_scale is None else ring_scale.detach().contiguous()
    return convolve(input, weight, widen_radius(radius), bias, scale, settings, backend)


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
    if input.dim() != 4:
        if input.dim() != 3:
            raise RuntimeError(f"input must be 3-D (unbatched) or 4-D, got shape {tuple(input.shape)}")
        return convolve(input[None], weight, radius, bias, scale, settings, backend)[0]
    device = input.device
    if not input.is_meta and torch.is_autocast_enabled(device.type):
        low = torch.get_autocast_dtype(device.type)
        input, weight, bias = _cast(input, low), _cast(weight, low), None if bias is None else _cast(bias, low)
    check_floats(input, weight, bias)
    dtype = input.dtype
    if scale is not None and scale.dtype != scale_dtype(dtype):
        scale = scale.to(scale_dtype(dtype))
    compiling = torch.compiler.is_compiling()
    problem = (_describe if compiling else _describe_cached)(
        input.shape, input.stride(), weight.shape, weight.stride(), radius.shape, settings, dtype, device
    )
    if autograd.needs_plain_ops(backend, input, weight, radius, bias, scale):
        return masked.forward(problem, input, weight, radius, bias, scale)
    if compiling:
        return ops.convolve(problem, backend, input, weight, radius, bias, scale)
    return autograd.convolve(problem, backend, input, weight, radius, bias, scale)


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


_describe_cached = functools.lru_cache(maxsize=1024)(_describe)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def integer(name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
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
