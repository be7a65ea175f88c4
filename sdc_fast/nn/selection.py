"""Which layers `convert` and `accelerate` take: the default rules, ``include`` and ``exclude``."""

import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from sdc_fast._core.checks import sizes
from sdc_fast.nn.base import CONVOLUTIONS, any_parameter, check_model
from sdc_fast.nn.classes import class_for
from sdc_fast.nn.fastconv import label
from sdc_fast.nn.radiusconv import RadiusConv2d
from sdc_fast.nn.state import state_of

Choice = str | Iterable[str] | Callable[[str, Any], bool] | None

# Grey, RGB and RGBA images. Every later feature depends on a stem, and a head's dropped filter is a lost colour.
IMAGE_CHANNELS = 4


def choose(model: nn.Module, include: Choice, exclude: Choice, drawing: bool) -> dict[Any, str]:
    """Return the layers to take, with their names. Warn of those that are chosen and cannot be taken."""
    modules = check_model(model).named_modules(remove_duplicate=False)
    named = [(name, m) for name, m in modules if isinstance(m, CONVOLUTIONS) and not isinstance(m, RadiusConv2d)]
    if include is None:
        chosen = {layer: name for name, layer in named if reason_to_skip(layer, drawing) is None}
    else:
        chosen = _matching(named, include, "include")
    if exclude is not None:
        excluded = _matching(named, exclude, "exclude")
        chosen = {layer: name for layer, name in chosen.items() if layer not in excluded}
    verb = "convert" if drawing else "accelerate"
    for layer, name in chosen.items():
        if isinstance(layer, LazyModuleMixin):
            raise ValueError(f"{label(layer, name)} is lazy: run one forward pass before {verb}")
    obstacles = {layer: reason for layer in chosen if (reason := obstacle(layer, drawing))}
    left = "; ".join(f"{label(layer, chosen[layer])}: {reason}" for layer, reason in obstacles.items())
    if len(obstacles) == len(chosen):
        rule = "see sdc_fast.summary(model), or choose layers with include=" if include is None else f"{include=}"
        raise ValueError(f"found no convolution to {verb}; {left or rule}" + f", {exclude=}" * (exclude is not None))
    if obstacles:
        warnings.warn(f"{verb} cannot take these layers, and left them alone: {left}", stacklevel=3)
    return {layer: name for layer, name in chosen.items() if layer not in obstacles}


def reason_to_skip(layer: Any, drawing: bool) -> str | None:
    """Apply the default rule of `convert`, or of `accelerate`."""
    state = state_of(layer)
    if drawing and state is not None and state.draws:
        return None
    if max(layer.kernel_size) == 1:
        return f"{kernel_text(layer)} kernel" if len(layer.kernel_size) > 1 else "kernel of 1"
    if any_parameter(layer).is_complex():
        return "complex"
    if not drawing:
        return None
    strides = sizes("stride", layer.stride, len(layer.kernel_size))
    if all(stride >= size for stride, size in zip(strides, layer.kernel_size, strict=True)):
        return "patch embedding"
    if layer.in_channels <= IMAGE_CHANNELS and not isinstance(layer, LazyModuleMixin):
        return "stem"
    return "few filters" if layer.out_channels <= IMAGE_CHANNELS else None


def obstacle(layer: nn.Module, drawing: bool) -> str | None:
    """Say why a layer cannot be taken even if it is chosen."""
    if any_parameter(layer).is_complex():
        return "complex"
    try:
        class_for(layer, drawing)
    except Exception as error:  # Making a subclass runs the class's own `__init_subclass__` and metaclass.
        return f"its class cannot be extended ({error})"
    return None


def kernel_text(layer: Any) -> str:
    return "x".join(map(str, layer.kernel_size))


def _matching(named: list[tuple[str, Any]], choice: Choice, argument: str) -> dict[Any, str]:
    """A shared layer answers to any of its names."""
    if callable(choice) and not isinstance(choice, (type, nn.Module)):
        return {layer: name for name, layer in named if choice(name, layer)}
    patterns: list[Any] = list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{argument} must be glob patterns or a function of (name, module), got {choice!r}")
    matches = {pattern: {layer: name for name, layer in named if fnmatchcase(name, pattern)} for pattern in patterns}
    unused = [pattern for pattern, found in matches.items() if not found]
    if unused and (argument == "exclude" or len(unused) < len(matches)):  # To include nothing at all is an error.
        warnings.warn(f"these patterns in {argument} match no convolution: {unused}", stacklevel=4)
    return {layer: name for found in matches.values() for layer, name in found.items()}
