"""`convert`, `accelerate` and `revert`, which change a model's convolutions in place."""

import warnings
from typing import TypeVar

from torch import nn

from sdc_fast.backends import check_name
from sdc_fast.nn.base import check_model
from sdc_fast.nn.classes import adopt, class_for, own_class, restore
from sdc_fast.nn.fastconv import FastConv, label
from sdc_fast.nn.sdconv import set_rate
from sdc_fast.nn.selection import Choice, choose
from sdc_fast.nn.state import check_factor, check_per, state_of
from sdc_fast.rings import check_rate

Model = TypeVar("Model", bound=nn.Module)

_OPTION_CHECKS = {"per": check_per, "backend": check_name}


def convert(
    model: Model, rate: float = 0.1, *, include: Choice = None, exclude: Choice = None, **layer_options: str
) -> Model:
    """Have a model's convolutions draw their radii in training, as `SDConv2d` does. Return the model.

    By default it leaves alone kernels of size 1, patch embeddings, stems, and layers that are complex or have at most
    four filters. Layers that are already converted get the new rate and options. Subclasses keep their own behaviour.

    Args:
        include: Replaces the default rule: glob patterns for the names in ``model.named_modules()``, or a function
            of a convolution's name and module.
        exclude: Like ``include``, and applied last.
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
    layers = choose(model, include, exclude, drawing=True)
    for state in filter(None, map(state_of, layers)):
        check_factor(rate, state.factor)
    for layer, name in layers.items():
        vars(adopt(layer, class_for(layer, drawing=True), name)).update(layer_options)
        set_rate(layer, rate)
    return model


def accelerate(model: Model, *, include: Choice = None, exclude: Choice = None, backend: str | None = None) -> Model:
    """Run a model's convolutions on this package's kernels, in training and in evaluation. Return the model.

    The model computes the same function, has the same ``state_dict`` and draws no random number. By default every
    convolution with a kernel above 1 is taken, but for transposed and complex ones.

    Args:
        include: Replaces the default rule, as in `convert`.
        exclude: Like ``include``, and applied last.
        backend: As in `sdc_fast.conv2d`. None keeps each layer's, which is ``"auto"`` at first.

    Raises:
        ValueError: If a chosen layer is lazy, or there is nothing to accelerate. The model is then unchanged.

    Example:
        >>> accelerate(nn.Conv2d(8, 8, 7, groups=8))
        Conv2d(8, 8, kernel_size=(7, 7), stride=(1, 1), groups=8, accelerated=True)
    """
    if backend is not None:
        check_name(backend)
    for layer, name in choose(model, include, exclude, drawing=False).items():
        state = adopt(layer, class_for(layer, drawing=False), name)
        state.accelerated, state.backend = True, backend or state.backend
    return model


def revert(model: Model) -> Model:
    """Undo `convert` and `accelerate`, and turn `SDConv2d` and its kin into torch's layers. Return the model.

    Example:
        >>> revert(sdc_fast.SDConv2d(8, 8, 3))
        Conv2d(8, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    layers = {layer: name for name, layer in check_model(model).named_modules() if isinstance(layer, FastConv)}
    subclasses = {layer: label(layer, name) for layer, name in layers.items() if issubclass(own_class(layer), FastConv)}
    if subclasses:
        names = ", ".join(subclasses.values())
        warnings.warn(f"these layers' classes derive from sdc_fast's, so they keep their rates: {names}", stacklevel=2)
    for layer in layers:
        if layer in subclasses:
            layer._sdc_fast.accelerated = False
        else:
            restore(layer)
    return model
