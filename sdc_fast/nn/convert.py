"""Turning a model's `nn.Conv2d` layers into `SDConv2d` and back.

Each layer's class is changed in place. Unlike replacing the module, that keeps hooks, tied weights, parametrizations
and the parameters that an optimizer already holds.
"""

import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from sdc_fast._core.checks import sizes as per_axis
from sdc_fast.backends import check_name
from sdc_fast.nn.mixconv import MixConv2d
from sdc_fast.nn.sdconv import SDConv2d, check_factor, check_per
from sdc_fast.rings import check_rate

Model = TypeVar("Model", bound=nn.Module)
Include = str | Iterable[str] | Callable[[str, nn.Conv2d], bool] | None

# Grey, RGB and RGBA images. A stem has few filters, and every later feature depends on them.
STEM_CHANNELS = 4

_OPTION_CHECKS = {"per": check_per, "backend": check_name}
_OTHER_CONVOLUTIONS = (nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def convert(model: Model, rate: float = 0.1, *, include: Include = None, **layer_options: str) -> Model:
    """Turn `nn.Conv2d` layers into `SDConv2d`, in place, and return the model.

    By default 1x1 convolutions, patch embeddings and stems are left alone. Layers that are already converted get the
    new rate and options. Subclasses of `nn.Conv2d` are left as they are, with a warning.

    Args:
        include: Replaces the default rule: glob patterns for the names in ``model.named_modules()``, or a function
            of a convolution's name and module.
        layer_options: ``per`` and ``backend``, as in `SDConv2d`.

    Raises:
        ValueError: If a chosen layer is lazy, or there is nothing to convert. The model is then unchanged.

    Example:
        >>> model = convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)), rate=0.2)
        >>> [type(layer).__name__ for layer in model]
        ['Conv2d', 'SDConv2d']
    """
    rate = check_rate(rate)
    for option, value in layer_options.items():
        if option not in _OPTION_CHECKS:
            raise TypeError(f"convert got an unknown option {option!r}; the layer options are per and backend")
        _OPTION_CHECKS[option](value)
    layers, subclasses = [], []
    for layer, name in _choose(model, include).items():
        if isinstance(layer, LazyModuleMixin):
            raise ValueError(f"{_label(name, layer)} is lazy: run one forward pass before convert")
        if isinstance(layer, SDConv2d):
            check_factor(rate, layer._factor)
        elif _own_class(layer) is not nn.Conv2d:
            subclasses.append(_label(name, layer))
            continue
        layers.append(layer)
    left = f"these subclasses of nn.Conv2d may have their own forward, and were left alone: {', '.join(subclasses)}"
    if not layers:
        rule = "see sdc_fast.summary(model), or choose layers with include=" if include is None else f"{include=}"
        raise ValueError(f"found no nn.Conv2d to convert; {left if subclasses else rule}")
    if subclasses:
        warnings.warn(left, stacklevel=2)
    for layer in layers:
        _convert_layer(layer, rate, layer_options)
    return model


def revert(model: Model) -> Model:
    """Turn every `SDConv2d` back into an `nn.Conv2d`, in place, and return the model.

    Example:
        >>> revert(SDConv2d(8, 8, 3))
        Conv2d(8, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    layers = {name: layer for name, layer in _checked(model).named_modules() if isinstance(layer, SDConv2d)}
    subclasses = [_label(name, layer) for name, layer in layers.items() if _own_class(layer) is not SDConv2d]
    if subclasses:
        warnings.warn(f"these subclasses of SDConv2d were left alone: {', '.join(subclasses)}", stacklevel=2)
    for layer in layers.values():
        if _own_class(layer) is SDConv2d:
            for name in SDConv2d._STATE:
                delattr(layer, name)
            _change_class(layer, nn.Conv2d)
    return model


def summary(model: nn.Module) -> str:
    """Return a table of the model's convolutions, with each one's rate or the reason that it has none.

    Example:
        >>> print(summary(convert(nn.Sequential(nn.Conv2d(3, 8, 7), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 4, 1)))))
        layer  channels  kernel  state
        0      3 -> 8    7x7     left alone: stem
        1      8 -> 8    3x3     rate 0.1 per filter
        2      8 -> 4    1x1     left alone: 1x1 kernel
    """
    rows = [("layer", "channels", "kernel", "state")]
    for name, layer in _checked(model).named_modules():
        name = name or "(model)"
        if isinstance(layer, MixConv2d):
            sizes = ",".join(map(str, layer.kernel_sizes))
            rows.append((name, f"{layer.channels} -> {layer.channels}", sizes, "MixConv2d: fixed radii"))
        elif isinstance(layer, (nn.Conv2d, *_OTHER_CONVOLUTIONS)):
            kernel = "x".join(map(str, layer.kernel_size))
            rows.append((name, f"{layer.in_channels} -> {layer.out_channels}", kernel, _state(layer)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def drawing_layers(model: nn.Module) -> list[SDConv2d]:
    """Return the model's `SDConv2d` layers, each once."""
    return [layer for layer in _checked(model).modules() if isinstance(layer, SDConv2d)]


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return model


def _choose(model: nn.Module, include: Include) -> dict[nn.Conv2d, str]:
    """Return the chosen convolutions and their names. A shared layer can be chosen by any of its names."""
    modules = _checked(model).named_modules(remove_duplicate=False)
    named = [(name, layer) for name, layer in modules if isinstance(layer, nn.Conv2d)]
    if include is None:
        return {
            layer: name
            for name, layer in named
            if isinstance(layer, (SDConv2d, LazyModuleMixin)) or _reason_to_skip(layer) is None
        }
    if callable(include) and not isinstance(include, type):
        return {layer: name for name, layer in named if include(name, layer)}
    patterns: list[Any] = list(include) if isinstance(include, Iterable) and not isinstance(include, str) else [include]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"include must be glob patterns or a function of (name, module), got {include!r}")
    matches = {pattern: {layer: name for name, layer in named if fnmatchcase(name, pattern)} for pattern in patterns}
    unused = [pattern for pattern, found in matches.items() if not found]
    if 0 < len(unused) < len(matches):
        warnings.warn(f"these patterns in include match no nn.Conv2d: {unused}", stacklevel=3)
    return {layer: name for found in matches.values() for layer, name in found.items()}


def _reason_to_skip(layer: nn.Conv2d) -> str | None:
    """Apply the default rule."""
    if max(layer.kernel_size) == 1:
        return "1x1 kernel"
    strides, sizes = per_axis("stride", layer.stride, 2), per_axis("kernel_size", layer.kernel_size, 2)
    if strides[0] >= sizes[0] and strides[1] >= sizes[1]:
        return "patch embedding"
    return "stem" if layer.in_channels <= STEM_CHANNELS else None


def _state(layer: nn.Module) -> str:
    if isinstance(layer, SDConv2d):
        now = f" (now {layer.current_rate:g})" if layer.current_rate != layer.rate else ""
        return f"rate {layer.rate:g}{now} per {layer.per}"
    if not isinstance(layer, nn.Conv2d):
        return f"left alone: {_own_class(layer).__name__}"
    if isinstance(layer, LazyModuleMixin):
        return "left alone: lazy"
    if _own_class(layer) is not nn.Conv2d:
        return f"left alone: subclass {_own_class(layer).__name__}"
    return f"left alone: {_reason_to_skip(layer) or 'not included in a convert call'}"


def _convert_layer(layer: Any, rate: float, options: dict[str, str]) -> None:
    if isinstance(layer, SDConv2d):
        for name, value in {"rate": rate, **options}.items():
            setattr(layer, name, value)
    else:
        _change_class(layer, SDConv2d)
        layer._set_up(rate, **options)


def _own_class(layer: nn.Module) -> type:
    return parametrize.type_before_parametrizations(layer)


def _change_class(layer: nn.Module, new: type) -> None:
    if parametrize.is_parametrized(layer):
        # Its generated class holds the parametrized properties. Deep copies share that class, so it is not edited.
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(layer))))
    layer.__class__ = new


def _label(name: str, layer: nn.Module) -> str:
    return f"{name or 'the model'} ({_own_class(layer).__name__})"
