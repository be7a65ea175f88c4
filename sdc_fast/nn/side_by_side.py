"""Reads the settings of depthwise convolutions that sit side by side, for `MixConv2d.from_convs`."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast._core.arguments import resolve_padding, settle
from sdc_fast._core.problem import Settings, Sizes
from sdc_fast.nn.base import is_torchs_own
from sdc_fast.nn.state import state_of


def same_padding(input: Tensor, size: int, stride: list[int], dilation: list[int]) -> list[int]:
    """Return TensorFlow's "same" padding for a square kernel, in the order of `F.pad`. The far side gets more."""
    amounts: list[int] = []
    for axis in (-1, -2):
        total = dilation[axis] * (size - 1) - (input.shape[axis] - 1) % stride[axis]
        if dilation[axis] * (size - 1) < stride[axis] - 1:  # Only then can it be negative.
            total = max(total, 0)
        amounts += [total // 2, total - total // 2]
    return amounts


def describe(layers: Iterable[Any]) -> tuple[list[nn.Conv2d], dict[str, Any]]:
    """Check the layers. Return them, and the stride, dilation and padding of the `MixConv2d` that equals them."""
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be an iterable of nn.Conv2d, got {type(layers).__name__}")
    convs = list(layers)
    if not convs:
        raise ValueError("layers must hold at least one convolution")
    for index, conv in enumerate(convs):
        _check(conv, f"layers[{index}]")
    largest = max(conv.kernel_size[0] for conv in convs)
    settings = [settle(2, conv.stride, conv.padding, conv.dilation, conv.groups, "auto") for conv in convs]
    facts: dict[str, list[Any]] = {
        "stride": [each.stride for each in settings],
        "dilation": [each.dilation for each in settings],
        "dtype": [conv.weight.dtype for conv in convs],
        "device": [conv.weight.device for conv in convs],
    }
    for name, values in facts.items():
        if len(set(values)) > 1:
            raise ValueError(f"layers must have one {name}, got {values}")
    paddings = [_padding(conv, settings[index], largest, f"layers[{index}]") for index, conv in enumerate(convs)]
    if "same" in paddings:  # That never pads a 1x1 kernel, so timm makes a plain layer of one.
        unpadded = [conv.kernel_size == (1, 1) and conv.padding in ((0, 0), "valid") for conv in convs]
        paddings = ["same" if fits else padding for fits, padding in zip(unpadded, paddings, strict=True)]
    if len(set(paddings)) > 1:
        written = [conv.padding if found != "same" else found for conv, found in zip(convs, paddings, strict=True)]
        raise ValueError(f"layers must have padding that centres their kernels on the same pixels, got {written}")
    return convs, {"stride": settings[0].stride, "dilation": settings[0].dilation, "padding": paddings[0]}


def _check(conv: Any, name: str) -> None:
    if not isinstance(conv, nn.Conv2d):
        hint = "; pass a ModuleDict's values()" * isinstance(conv, str)
        raise TypeError(f"{name} must be an nn.Conv2d, got {type(conv).__name__}{hint}")
    if not conv.groups == conv.in_channels == conv.out_channels:
        raise ValueError(f"{name} must be depthwise, with one filter a channel, got {conv}")
    if conv.kernel_size[0] != conv.kernel_size[1] or conv.kernel_size[0] % 2 == 0:
        raise ValueError(f"{name} must have a square kernel of odd size, got {conv.kernel_size}")
    if conv.padding_mode != "zeros":
        raise ValueError(f"{name} must pad with zeros, got padding_mode={conv.padding_mode!r}")


def _padding(conv: nn.Conv2d, settings: Settings, largest: int, name: str) -> Sizes | str:
    """Return the padding that a kernel of size ``largest`` needs to be centred as this layer's is."""
    size, stride, dilation = conv.kernel_size[0], settings.stride, settings.dilation
    padding = resolve_padding(settings, conv.kernel_size)[0]
    plain = is_torchs_own(conv.forward) and is_torchs_own(conv._conv_forward)
    # What a subclass does shows only in its results: timm's Conv2dSame reports a padding of 0.
    if not plain and not _acts_as(conv, settings, lambda x: [padding[1], padding[1], padding[0], padding[0]]):
        if not _acts_as(conv, settings, lambda x: same_padding(x, size, list(stride), list(dilation))):
            raise ValueError(f"{name} is a {type(conv).__name__}, whose forward pass is no plain convolution")
        if max(stride) > 1:
            return "same"
        padding = tuple(gap * (size // 2) for gap in dilation)
    return tuple(amount + gap * (largest - size) // 2 for amount, gap in zip(padding, dilation, strict=True))


def _acts_as(conv: nn.Conv2d, settings: Settings, padding_for: Any) -> bool:
    """Try copies of the layer on an input of each size modulo the stride, against a convolution with this padding."""
    generator = torch.Generator().manual_seed(0)
    smallest = max(settings.dilation) * conv.kernel_size[0]
    for side in range(smallest, smallest + max(settings.stride)):
        twin = copy.deepcopy(conv).eval()  # A layer may remember the padding of its first input.
        twin = (twin.to_empty(device="cpu") if conv.weight.is_meta else twin.cpu()).double()
        if state := state_of(twin):
            state.backend = "auto"  # A named one may refuse float64.
        x = torch.randn(1, conv.in_channels, side, side + 1, generator=generator, dtype=torch.float64, device="cpu")
        with torch.no_grad():
            for parameter in twin.parameters():
                parameter.normal_(generator=generator)
            found = twin.forward(x)
            padded = F.pad(x, padding_for(x))
            wanted = F.conv2d(padded, twin.weight, twin.bias, settings.stride, 0, settings.dilation, settings.groups)
        if found.shape != wanted.shape or not torch.allclose(found, wanted):
            return False
    return True
