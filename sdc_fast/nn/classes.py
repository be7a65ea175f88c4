"""The classes that `convert` and `accelerate` give to layers, each a subclass of the layer's own class.

A layer's class is changed in place. Unlike replacing the module, that keeps hooks, tied weights, parametrizations and
the parameters that an optimizer already holds.
"""

import copy
import functools
import inspect
import types
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from sdc_fast.nn.base import CONVOLUTIONS, become_fx_leaf, is_torchs_own
from sdc_fast.nn.fastconv import FastConv, attach, detach, run_rerouted
from sdc_fast.nn.sdconv import SDConv1d, SDConv2d, SDConv3d, SDConvNd
from sdc_fast.nn.state import State, state_of

DRAWING = dict(zip(CONVOLUTIONS, (SDConv1d, SDConv2d, SDConv3d), strict=True))
# The public attributes that a layer gains, unless it uses the name already.
OPTIONS = ("rate", "current_rate", "per", "backend")


def own_class(layer: nn.Module) -> type:
    """Return the class that a layer had before it was converted, accelerated or parametrized."""
    current: Any = parametrize.type_before_parametrizations(layer)
    if "_sdc_fast_recipe" in vars(current):
        return current._sdc_fast_recipe[0]
    return next((plain for plain, drawing in DRAWING.items() if current is drawing), current)


def class_for(layer: nn.Module, drawing: bool) -> type:
    """Return the class that lets a layer be accelerated, or draw as well. It may be the one that the layer has."""
    current = parametrize.type_before_parametrizations(layer)
    if isinstance(layer, SDConvNd if drawing else FastConv):
        return current
    own: Any = own_class(layer)
    if issubclass(own, FastConv):
        raise TypeError("it was wrapped after accelerate")
    members = (layer.__dict__, layer._parameters, layer._buffers, layer._modules)
    taken = tuple(name for name in OPTIONS if hasattr(own, name) or any(name in names for names in members))
    return generated_class(own, drawing, taken)


def adopt(layer: Any, new: type, name: str) -> State:
    """Give a layer the class from `class_for`, and return its state."""
    state = state_of(layer) or State()
    state.name = name
    _change_class(layer, new)
    attach(layer, state)
    return state


def restore(layer: Any) -> None:
    """Return a layer to its own class."""
    own = own_class(layer)
    detach(layer, own)
    _change_class(layer, own)


@functools.cache
def generated_class(own: Any, drawing: bool, taken: tuple[str, ...]) -> type:
    """Return a subclass of ``own`` whose call goes to this package, and which leaves the names in ``taken`` to it."""
    base = next(DRAWING[plain] for plain in CONVOLUTIONS if issubclass(own, plain)) if drawing else FastConv
    members = {name: inspect.getattr_static(own, name, _LeftToTheLayer(name)) for name in taken}
    members |= {"_sdc_fast_recipe": (own, drawing, taken), "__doc__": own.__doc__, "__reduce_ex__": _reduce}
    members["__init__"] = _constructor(own, drawing)
    if not is_torchs_own(own.forward):
        members["forward"] = _rerouted_forward(own)
    if drawing:
        name, members["__module__"] = f"SD{own.__name__}", base.__module__
    else:
        # Tools that go by a class's name or module, such as torch.fx, then treat the layer as they did before.
        name, members["__module__"] = own.__name__, own.__module__
        members["__prepare_scriptable__"] = _plain_copy
    return types.new_class(name, (base, own), exec_body=lambda namespace: namespace.update(members))


def blank_layer(*recipe: Any) -> nn.Module:
    """Return a layer for a pickle to fill. Pickles name this function."""
    generated: Any = generated_class(*recipe)
    return generated.__new__(generated)


class _LeftToTheLayer:
    """Hides an inherited property, so that the layer's own attribute, buffer or child of that name is found."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: Any = None) -> Any:
        return self if layer is None else nn.Module.__getattr__(layer, self.name)


def _constructor(own: Any, drawing: bool) -> Any:
    """Libraries build new layers as ``type(layer)(...)``, such as LoRA's factors. Those must not draw unasked."""
    takes_options = drawing and own in CONVOLUTIONS

    @functools.wraps(own.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs and takes_options}
        state = self.__dict__["_sdc_fast"] = State()
        own.__init__(self, *args, **kwargs)
        attach(self, state)
        if drawing:
            become_fx_leaf(self)
        else:
            state.accelerated = max(self.kernel_size) > 1
        for name, value in options.items():
            setattr(self, name, value)

    return __init__


def _rerouted_forward(own: Any) -> Any:
    @functools.wraps(own.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run_rerouted(self, own.forward, self, *args, **kwargs)

    return forward


def _reduce(layer: Any, protocol: int) -> Any:
    """A generated class cannot be imported, so a pickle holds what it is made from."""
    if "_sdc_fast_recipe" not in vars(type(layer)):
        return object.__reduce_ex__(layer, protocol)
    return blank_layer, layer._sdc_fast_recipe, layer.__getstate__()


def _plain_copy(layer: Any) -> nn.Module:
    """Give TorchScript a layer of the original class that shares the parameters."""
    plain = copy.copy(layer)
    restore(plain)
    return plain


def _change_class(layer: nn.Module, new: type) -> None:
    if new is parametrize.type_before_parametrizations(layer):
        return
    if parametrize.is_parametrized(layer):
        # Its generated class holds the parametrized properties. Deep copies share that class, so it is not edited.
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(layer))))
    layer.__class__ = new
