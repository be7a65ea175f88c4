"""The generic layer: a torch convolution of any rank and any subclass, whose call goes to this package.

Its methods come before those of the layer's own class, so it adds no name that a subclass might use as well. What it
holds is in `State`, and what it does is in this module's functions.
"""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sdc_fast._compat import is_exporting
from sdc_fast._core.call import convolve
from sdc_fast._core.draw import draw_levels
from sdc_fast._core.levels import RingTable, level_shape
from sdc_fast._core.watchers import is_traced
from sdc_fast.backends import check_name
from sdc_fast.nn import recompute, shortcut
from sdc_fast.nn.base import is_torchs_own, pad_by_mode, settings_of
from sdc_fast.nn.reroute import Reroute, active_mode, unwatch_children, watch_children
from sdc_fast.nn.state import State, state_of

if TYPE_CHECKING:
    from torch.nn.modules.conv import _ConvNd as Convolution
else:
    Convolution = nn.Module


class FastConv(Convolution):
    """The base of every converted or accelerated layer. It comes before a torch convolution among a class's bases."""

    _sdc_fast: State

    @property
    def backend(self) -> str:
        """As in `sdc_fast.conv2d`."""
        return self._sdc_fast.backend

    @backend.setter
    def backend(self, backend: str) -> None:
        self._sdc_fast.backend = check_name(backend)

    def forward(self, input: Tensor) -> Tensor:
        attributes = self.__dict__
        if "_sdc_fast" not in attributes:  # Someone kept this method, and the layer has been reverted since.
            return type(self).forward(self, input)
        state = attributes["_sdc_fast"]
        if state.custom or "forward" in attributes or "_conv_forward" in attributes or not isinstance(input, Tensor):
            return run_rerouted(self, super().forward, input)
        weight, bias, eager = self.weight, self.bias, not is_traced()
        if eager and state.shortcut and (output := shortcut.repeat(self, state, input, weight, bias)) is not None:
            return output
        rings = state.rings(self.training, weight)
        if rings is None and not state.accelerated:
            return self._conv_forward(input, weight, bias)
        padded, padding = pad_by_mode(self, input)
        options = (self.stride, padding, self.dilation, self.groups)
        levels, settings = _draw(state, rings, len(self.kernel_size), padded, weight, *options)
        if eager and padded is input:
            return shortcut.convolve_and_remember(self, state, input, weight, bias, levels, rings, settings)
        return convolve(padded, weight, bias, levels, rings, settings)

    def extra_repr(self) -> str:
        state = self._sdc_fast
        options = (
            ("rate", state.rate, state.draws),
            ("current_rate", state.current_rate, state.current_rate != state.rate),
            ("per", state.per, state.per != "filter"),
            ("accelerated", True, state.accelerated),
            ("backend", state.backend, state.backend != "auto"),
        )
        return super().extra_repr() + "".join(f", {name}={value!r}" for name, value, shown in options if shown)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _wrap_patch(self, value) if name == "forward" else value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)
        self._sdc_fast.follow(self)
        return result

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._sdc_fast.follow(self)  # With assign=True the parameters may have changed device.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sdc_fast": self._sdc_fast.stored()}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        state = State(**attributes["_sdc_fast"])
        super().__setstate__(attributes | {"_sdc_fast": state})
        state.custom = _class_is_custom(self)
        state.follow(self)


def attach(layer: FastConv, state: State) -> None:
    """Give a layer its state, once it has its class, and see to it that a forward pass of its own is rerouted."""
    layer.__dict__["_sdc_fast"] = state
    state.custom = _class_is_custom(layer)
    if "forward" in layer.__dict__:
        layer.forward = layer.__dict__["forward"]  # type: ignore[method-assign]
    if is_custom(layer):
        watch_children(layer)


def detach(layer: FastConv, own: type[nn.Module]) -> None:
    """Undo `attach`, before the layer returns to its ``own`` class."""
    attributes = layer.__dict__
    del attributes["_sdc_fast"]
    attributes.pop("__module__", None)
    unwatch_children(layer)
    if "forward" in attributes:
        patch = attributes["forward"]
        if _is_wrapped(patch):
            attributes["forward"] = patch.args[1]
        elif _is_class_forward(layer, patch):
            attributes["forward"] = own.forward.__get__(layer)


def is_custom(layer: FastConv) -> bool:
    """Say whether the layer's class, or a patch on the layer itself, has changed its forward pass."""
    return layer._sdc_fast.custom or "forward" in layer.__dict__ or "_conv_forward" in layer.__dict__


def _class_is_custom(layer: FastConv) -> bool:
    return not (is_torchs_own(super(FastConv, layer).forward) and is_torchs_own(type(layer)._conv_forward))


def run_rerouted(layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a forward pass that is not ours, with its convolution drawn or accelerated. Pickles name this function."""
    state = state_of(layer)
    if state is None:
        return forward(*args, **kwargs)
    compiling = torch.compiler.is_compiling()
    region = None if compiling else recompute.region()
    mode = active_mode(layer)
    if mode is not None:
        outer, mode.region = mode.region, region
        try:
            return forward(*args, **kwargs)
        finally:
            mode.region = outer
    draws = state.would_draw(layer.training)
    accelerated = state.accelerated and not (is_exporting() or torch.jit.is_tracing())
    if not (draws or accelerated or (state.draws and not is_exporting() and recompute.involved)):
        return forward(*args, **kwargs)
    if layer._modules and not compiling:  # Children may have been added since.
        watch_children(layer)
    mode = Reroute(layer, _own_convolution)
    mode.region = region
    output = mode.run(forward, *args, **kwargs)
    if draws and not mode.calls:
        _warn_of_no_draw(layer)
    return output


def label(layer: nn.Module, name: str) -> str:
    return f"{name or 'the layer'} ({nn.utils.parametrize.type_before_parametrizations(layer).__name__})"


def _draw(
    state: State, rings: RingTable | None, rank: int, input: Tensor, weight: Tensor, *options: Any
) -> tuple[Tensor | None, tuple[Any, ...]]:
    """Return the levels, if there are ``rings``, and the settings for a stride, padding, dilation and groups."""
    levels = tuning_rate = None
    if rings is not None:
        batch = input.shape[0] if state.per == "sample" and input.dim() == rank + 2 else 1
        levels = draw_levels(level_shape(state.per, batch, weight.shape), weight.device)
        tuning_rate = state.tuning_rate if weight.is_cuda else None
    stride, padding, dilation, groups = options
    return levels, settings_of(rank, stride, padding, dilation, groups, state.backend, tuning_rate)


def _own_convolution(mode: Reroute, plain: Callable[..., Tensor], input: Any, weight: Tensor, *others: Any) -> Tensor:
    layer = mode.layer
    state = layer._sdc_fast
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        if state.would_draw(layer.training):
            raise RuntimeError(
                f"torch.fx cannot trace into {label(layer, state.name)} while it draws; trace its parent"
            )
        return plain(input, weight, *others)
    rings = state.rings(layer.training, weight)
    if rings is None:
        if not state.accelerated:
            return plain(input, weight, *others)
    elif mode.calls > 1:
        raise RuntimeError(
            f"{label(layer, state.name)} convolves twice with a weight of its own shape, and only one call can draw; "
            "leave it out with convert's exclude="
        )
    elif not torch.compiler.is_compiling() and mode.region not in (None, recompute.region()):
        raise RuntimeError(
            f"{label(layer, state.name)} convolves inside a checkpoint or an autograd.Function of its own, whose "
            "backward pass would not see the draw; leave it out with convert's exclude="
        )
    levels, settings = _draw(state, rings, len(layer.kernel_size), input, weight, *others[1:])
    return convolve(input, weight, others[0], levels, rings, settings)


def _warn_of_no_draw(layer: FastConv) -> None:
    state = layer._sdc_fast
    if state.warned:
        return
    message = (
        f"{state.name or 'the layer'} ({type(layer).__name__}) draws nothing: its forward pass made no convolution "
        "with a weight of its own shape"
    )
    if torch.compiler.is_dynamo_compiling():
        from sdc_fast._core import while_compiling

        while_compiling.call(_warn, message)
    else:
        state.warned = True
        _warn(message)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _wrap_patch(layer: FastConv, forward: Any) -> Any:
    """Reroute a ``forward`` that is set on the instance, which hides the class's."""
    if _is_wrapped(forward) or _is_class_forward(layer, forward) or not callable(forward):
        return forward
    wrapped = functools.partial(run_rerouted, layer, forward)
    wrapped.__wrapped__ = forward  # type: ignore[attr-defined]
    return wrapped


def _is_wrapped(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is run_rerouted


def _is_class_forward(layer: FastConv, forward: Any) -> bool:
    return getattr(forward, "__func__", None) is type(layer).forward and forward.__self__ is layer
