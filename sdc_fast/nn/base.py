"""What all layers share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast._core.arguments import settle

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def check_model(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return model


def any_parameter(layer: Any) -> Tensor:
    """Return a tensor with the weight's device and dtype, without running a parametrization, which may keep state."""
    parameter = next(layer.parameters(), None)
    return layer.weight if parameter is None else parameter


def become_fx_leaf(layer: nn.Module) -> None:
    """Have `torch.fx` keep the layer whole, so that it follows its mode and its rate in a traced graph."""
    # The tracer looks for this prefix on the instance. The class keeps its real module.
    layer.__module__ = nn.Conv2d.__module__


def is_torchs_own(method: Callable[..., Any]) -> bool:
    """Say whether a convolution's method is the one that torch defines, and no override or wrapper."""
    return getattr(method, "__globals__", None) is vars(torch.nn.modules.conv)


def pad_by_mode(layer: Any, input: Tensor) -> tuple[Tensor, Any]:
    """Apply a padding mode other than zeros. Return the input, and the padding that is left to the convolution."""
    if layer.padding_mode == "zeros":
        return input, layer.padding
    return F.pad(input, layer._reversed_padding_repeated_twice, layer.padding_mode), 0


def settings_of(
    rank: int, stride: Any, padding: Any, dilation: Any, groups: int, backend: str, tuning_rate: float | None = None
) -> tuple[Any, ...]:
    """Return a call's settings as `convolve` takes them. Layers read theirs at each call, since surgery edits them."""
    if type(stride) is tuple and len(stride) == rank and type(padding) is not list and type(dilation) is not list:
        return stride, padding, dilation, groups, backend, tuning_rate
    return settle(rank, stride, padding, dilation, groups, backend, tuning_rate)
