"""Finds the convolution inside a layer's own forward pass, and sends it elsewhere.

A subclass or a patched layer may pad its input or standardise its weight before it calls torch's convolution. Its
forward pass runs as written, under a `TorchFunctionMode` that replaces that one call.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sdc_fast._compat import allowing_side_effects, function_modes
from sdc_fast.backends.masked import CONVOLUTIONS

# Takes the mode, torch's function, and that function's seven arguments.
Replacement = Callable[..., Any]


class Reroute(TorchFunctionMode):
    """Give ``replacement`` the layer's own convolutions: those outside its children whose weight has its shape."""

    def __init__(self, layer: Any, replacement: Replacement) -> None:
        super().__init__()
        self.layer, self.replacement = layer, replacement
        self.convolution = CONVOLUTIONS[len(layer.kernel_size) - 1]
        self.calls = 0
        self.children_running = 0
        self.region: Any = None  # The `recompute.region` in which the forward pass was entered, if eagerly.

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the layer's forward pass under this mode."""
        if not torch.compiler.is_dynamo_compiling():
            return self._run_entered(forward, args, kwargs)
        # Inside a checkpoint the compiler takes entering a mode for a side effect, though it is undone at once.
        return allowing_side_effects(self._run_entered, forward, args, kwargs)

    def _run_entered(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is self.convolution and not self.children_running:
            arguments = _in_order(*args, **kwargs)
            if self._is_own(arguments[1]):
                self.calls += 1
                return self.replacement(self, func, *arguments)
        return func(*args, **kwargs)

    def _is_own(self, weight: Any) -> bool:
        layer = self.layer
        if not isinstance(weight, Tensor):  # A proxy of torch.fx, which has no shape to go by.
            return True
        if "parametrizations" in layer._modules:  # Reading the weight would run them again, and they may keep state.
            shape = (layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size)
        else:
            shape = layer.weight.shape
        if weight.shape != shape:
            return False
        if not layer._modules or weight is layer._parameters.get("weight"):
            return True
        # A child whose `forward` is called directly runs no hooks.
        return not any(weight is child._parameters.get("weight") for child in _descendants(layer))


def active_mode(layer: nn.Module) -> Reroute | None:
    """Return the mode that is already watching this layer, if its forward pass is being entered through a wrapper."""
    for mode in function_modes():
        if isinstance(mode, Reroute) and mode.layer is layer:
            return mode
    return None


def watch_children(layer: nn.Module) -> None:
    """Add the hooks by which a `Reroute` knows that a child module is running. Pickles name them."""
    for child in _descendants(layer):
        if _child_begins not in child._forward_pre_hooks.values():
            child.register_forward_pre_hook(_child_begins, prepend=True)
            child.register_forward_hook(_child_ends)


def unwatch_children(layer: nn.Module) -> None:
    for child in _descendants(layer):
        for hooks in (child._forward_pre_hooks, child._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_child_begins, _child_ends)]:
                del hooks[key]


def _descendants(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer._modules.values():
        if child is not None and not isinstance(child, torch.jit.ScriptModule):  # No mode sees inside a script.
            yield child
            yield from _descendants(child)


def _child_begins(child: nn.Module, args: Any) -> None:
    _count_children(1)


def _child_ends(child: nn.Module, args: Any, output: Any) -> None:
    _count_children(-1)


def _count_children(change: int) -> None:
    for mode in function_modes():
        if isinstance(mode, Reroute):
            mode.children_running += change


def _in_order(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> tuple[Any, ...]:
    return input, weight, bias, stride, padding, dilation, groups
