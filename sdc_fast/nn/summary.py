"""`summary`: what has become of each of a model's convolutions."""

from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from sdc_fast.nn.base import CONVOLUTIONS, check_model
from sdc_fast.nn.classes import own_class
from sdc_fast.nn.mixconv import MixConv2d
from sdc_fast.nn.radiusconv import RadiusConv2d
from sdc_fast.nn.selection import kernel_text, obstacle, reason_to_skip
from sdc_fast.nn.state import state_of

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def summary(model: nn.Module) -> str:
    """Return a table of the model's convolutions: each one's rate and whether it is accelerated, or why neither.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 7), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 4, 1))
        >>> print(summary(sdc_fast.convert(model)))
        layer  channels  kernel  state
        0      3 -> 8    7x7     left alone: stem
        1      8 -> 8    3x3     rate 0.1 per filter
        2      8 -> 4    1x1     left alone: 1x1 kernel
    """
    rows = [("layer", "channels", "kernel", "state")]
    for name, layer in check_model(model).named_modules():
        name = name or "(model)"
        if isinstance(layer, MixConv2d):
            sizes = ",".join(map(str, layer.kernel_sizes))
            rows.append((name, f"{layer.channels} -> {layer.channels}", sizes, "MixConv2d: fixed radii"))
        elif isinstance(layer, (*CONVOLUTIONS, *_TRANSPOSED)):
            rows.append((name, f"{layer.in_channels} -> {layer.out_channels}", kernel_text(layer), _describe(layer)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _describe(layer: Any) -> str:
    if isinstance(layer, RadiusConv2d):
        return "RadiusConv2d: chosen radii"
    if isinstance(layer, _TRANSPOSED):
        return f"left alone: {own_class(layer).__name__}"
    if isinstance(layer, LazyModuleMixin):
        return "left alone: lazy"
    state, facts = state_of(layer), []
    if state is not None and state.draws:
        now = f" (now {state.current_rate:g})" if state.current_rate != state.rate else ""
        facts.append(f"rate {state.rate:g}{now} per {state.per}")
        if state.warned:
            facts.append("but no convolution of its own was found to draw in")
    if state is not None and state.accelerated:
        facts.append("accelerated")
    if facts:
        return ", ".join(facts)
    reason = obstacle(layer, drawing=True) or reason_to_skip(layer, drawing=True)
    return f"left alone: {reason or 'not included in a convert call'}"
