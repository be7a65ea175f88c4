"""One layer made in each way that is compared, all with the weights of one plain layer."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import MixedConv2d, StdConv2d
from torch import Tensor, nn

import sdc_fast
from benchmarks.cases.baselines import CONVOLUTIONS, MASKING, PLAIN
from benchmarks.cases.suites import Case
from benchmarks.cases.workloads import Layer
from sdc_fast.rings import drop_probabilities, outer_ring, tap_rings

Results = dict[str, Tensor]


def plain(shape: Layer, via: str) -> nn.Module:
    """Return the layer as a model would have it without this package."""
    sizes = (shape.channels, shape.filters)
    if len(shape.kernels) > 1:
        return MixedConv2d(*sizes, list(shape.kernels), shape.stride, depthwise=True, bias=shape.bias)
    options: Any = {name: getattr(shape, name) for name in ("stride", "dilation", "groups", "bias")}
    if via == "subclass":
        return StdConv2d(*sizes, shape.kernels[0], **options)
    padding = shape.dilation * (shape.kernels[0] // 2)
    return PLAIN[shape.rank](*sizes, shape.kernel, padding=padding, padding_mode=shape.padding_mode, **options)


def baseline(layer: Any, case: Case, way: str) -> nn.Module:
    """Return a copy that does the case's work in plain PyTorch. ``way`` is a key of `MASKING`, or "plain"."""
    if way == "plain":
        return copy.deepcopy(layer)
    if case.via in ("functional", "radius"):
        return _ChosenRadii(layer, case.rate, None, scaled=case.via == "functional")
    return _like(layer, MASKING[way][len(layer.kernel_size)], rate=case.rate, per=case.per)


def ours(layer: Any, case: Case, backend: str) -> nn.Module:
    """Return a copy that does the case's work on this package."""
    if isinstance(layer, MixedConv2d):
        mixed = sdc_fast.MixConv2d.from_convs(layer.values())
        mixed.backend = backend
        return mixed
    if case.via in ("accelerate", "subclass"):
        return sdc_fast.accelerate(copy.deepcopy(layer), backend=backend)
    if case.via == "functional":
        return _ChosenRadii(layer, case.rate, backend, scaled=True)
    if case.via == "radius":
        return _like(layer, sdc_fast.RadiusConv2d, radius=_radii(layer, case.rate), backend=backend)
    kind = getattr(sdc_fast, f"SDConv{len(layer.kernel_size)}d")
    return _like(layer, kind, rate=case.rate, per=case.per, backend=backend)


def _like(layer: Any, kind: Any, **options: Any) -> nn.Module:
    sizes = (layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    rest = (layer.groups, layer.bias is not None, layer.padding_mode, layer.weight.device, layer.weight.dtype)
    other = kind(*sizes, *rest, **options)
    other.load_state_dict(layer.state_dict(), strict=False)
    return other


def _radii(layer: Any, rate: float) -> Tensor:
    generator = torch.Generator(layer.weight.device).manual_seed(0)
    return sdc_fast.sample_radius(layer.out_channels, layer.kernel_size, rate, generator=generator)


class _ChosenRadii(nn.Module):
    """`sdc_fast.conv2d` and its kin on radii that the caller already has, or their mask if there is no backend."""

    def __init__(self, layer: Any, rate: float, backend: str | None, scaled: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.backend = copy.deepcopy(layer.weight), copy.deepcopy(layer.bias), backend
        self.options = (layer.stride, layer.padding, layer.dilation, layer.groups)
        device, kernel = self.weight.device, layer.kernel_size
        self.radius = _radii(layer, rate)
        self.scale = 1 / (1 - torch.tensor(drop_probabilities(rate * scaled, outer_ring(kernel)), device=device))
        rings = tap_rings(kernel, device)
        self.mask = ((rings <= self.radius.view(-1, 1, *[1] * len(kernel))) * self.scale[rings]).to(self.weight.dtype)
        self.convolve = getattr(sdc_fast, f"conv{len(kernel)}d") if backend else CONVOLUTIONS[len(kernel)]

    def forward(self, x: Tensor) -> Tensor:
        if self.backend is None:
            return self.convolve(x, self.weight * self.mask, self.bias, *self.options)
        return self.convolve(
            x, self.weight, self.radius, self.bias, *self.options, ring_scale=self.scale, backend=self.backend
        )


def joined(found: Results) -> Iterator[tuple[str, Tensor]]:
    """Turn timm's gradients, such as ``0.weight gradient`` and ``1.weight gradient``, into `MixConv2d`'s."""
    for name in dict.fromkeys(key.split(".")[-1] for key in found):
        parts = [tensor for key, tensor in found.items() if key.endswith(name)]
        if name == "weight gradient":
            largest = max(part.shape[-1] for part in parts)
            parts = [F.pad(part, [(largest - part.shape[-1]) // 2] * 4) for part in parts]
        yield name, torch.cat(parts)
