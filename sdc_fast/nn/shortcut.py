"""Repeats a layer's last eager call while nothing that decided it has changed.

A convolution pushes the interpreter out of the processor's caches, so the usual way to a plan takes some 20 us. That is
more than a small layer's kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdc_fast._compat import any_autocast, matcher, never_compiled
from sdc_fast._core import memo
from sdc_fast._core.arguments import autocast_dtype
from sdc_fast._core.call import Bound, lookup
from sdc_fast._core.draw import uniform
from sdc_fast._core.levels import RingTable
from sdc_fast.nn import recompute
from sdc_fast.nn.state import Kind, State, kind_of, shared_table


class Shortcut(NamedTuple):
    conditions: tuple[Any, ...]
    matches: Callable[..., bool]
    bound: Bound
    # The shape of the levels and the kind of their table, or None if the call drew nothing.
    draw: tuple[tuple[int, ...], Kind] | None


def _conditions(layer: Any, state: State, input: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """Return all that decides a plan but the kind of each tensor. The rate itself does not."""
    return (
        state.would_draw(layer.training),
        state.accelerated,
        state.per,
        state.backend,
        state.tuning_rate,
        layer.stride,
        layer.padding,
        layer.dilation,
        layer.groups,
        layer.padding_mode,
        bias is None,
        torch.is_grad_enabled(),
        any_autocast() and autocast_dtype(input.device.type),
        memo.flags(input),
        memo.generation,
    )


@never_compiled
def repeat(layer: Any, state: State, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return the layer's output, or None if this call is not like its last."""
    conditions, matches, bound, draw = state.shortcut
    if conditions != _conditions(layer, state, input, bias) or (state.draws and recompute.is_involved()):
        return None
    if not (matches(input, weight) if bias is None else matches(input, weight, bias)):
        return None
    if draw is None:
        return bound(input, weight, bias, None, None)
    shape, kind = draw
    return bound(input, weight, bias, uniform(shape, kind[2]), shared_table(state.current_rate, kind))


@never_compiled
def convolve_and_remember(
    layer: Any,
    state: State,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    levels: Tensor | None,
    rings: RingTable | None,
    settings: tuple[Any, ...],
) -> Tensor:
    """`sdc_fast._core.call.convolve` for an eager call with the layer's own settings."""
    bound, conditions = lookup(input, weight, bias, levels, rings, settings), _conditions(layer, state, input, bias)
    # A checkpoint may ask for an earlier setting, a captured graph has its own table, and a list can be edited unseen.
    usual = conditions[0] == (rings is not None) and not (rings and rings.volatile)
    if usual and list not in map(type, conditions):
        tensors = (input, weight) if bias is None else (input, weight, bias)
        draw = None if levels is None else (tuple(levels.shape), kind_of(weight))
        state.shortcut = Shortcut(conditions, matcher(*tensors), bound, draw)
    return bound(input, weight, bias, levels, rings)
