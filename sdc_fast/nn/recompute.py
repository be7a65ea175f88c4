"""Lets activation checkpointing repeat a layer's call at the rate, or with no draw, as it was first made.

Between a forward pass and its recomputation the scheduler may step, or a `sampling` block may end. A checkpoint tells a
layer nothing of which call it repeats, but it does restore the random generator, so the generator's state names the
call. Calls that found the generator in one state are told apart by their place in autograd's order of nodes.
"""

import ctypes
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

from sdc_fast._compat import in_backward_pass

current_node = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr
forward_ad_enabled = torch._C._is_fwd_grad_enabled
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
backward_pass_id = torch._C._current_graph_task_id

# How many generator states a layer remembers: those that await their recomputation, and those that have had it and
# may belong to a retained graph. Then how many calls it remembers for one state.
MAX_PENDING, MAX_REPEATED, MAX_TIES = 8192, 64, 256


def region() -> tuple[bool, Any]:
    """Return what may repeat the running code: whether it is in an `autograd.Function`, and its saved-tensor hook."""
    # A reentrant checkpoint is such a function, and forward-mode differentiation is off inside one.
    hooks = saved_tensor_hooks(False)
    return not (forward_ad_enabled() or torch.is_inference_mode_enabled()), hooks and hooks[0]


def is_involved() -> bool:
    """Say whether a call that is made now may be repeated later, or may be the repetition."""
    return region() != (False, None) or in_backward_pass()


class Call:
    """One call of a layer that may be repeated. ``rate`` is None if it drew nothing."""

    __slots__ = ("checkpoint", "in_function", "number", "rate", "repeated_by", "thread")

    def __init__(self, rate: float | None) -> None:
        self.rate, self.number, self.thread = rate, next_node_number(), threading.get_ident()
        self.in_function, hook = region()
        # The hook of torch's non-reentrant checkpoint stands for it. It holds its inputs, and must not be kept alive.
        self.checkpoint = weakref.ref(hook) if _is_checkpoints(hook) else None
        self.repeated_by: tuple[int, int] | None = None


class History:
    """One layer's calls inside checkpoints, by the state of the generator."""

    def __init__(self) -> None:
        self._pending: OrderedDict[Hashable, list[Call]] = OrderedDict()
        self._repeated: OrderedDict[Hashable, list[Call]] = OrderedDict()
        self._last_rate: float | None = None
        self._is_empty = True

    def settle(self, rate: float | None, device: torch.device, name: str) -> float | None:
        """Return the rate for a call that would have ``rate`` if it were new, and remember it if it is."""
        if device.type == "meta":
            return rate
        key = _generator_state(device)
        if not in_backward_pass():
            _trim(self._repeated, MAX_REPEATED)
            self._remember(key, Call(rate))
            return rate
        calls = self._pending.pop(key, None) or self._repeated.get(key)
        if calls:
            self._repeated[key] = calls
            rate = _repeated_rate(calls, name)
        elif not self._is_empty and (rate or self._last_rate):
            raise RuntimeError(
                f"a checkpoint is recomputing {name or 'a layer'} with other random numbers than in the forward pass, "
                "which would give wrong gradients; leave preserve_rng_state on"
            )
        if region()[0]:  # A reentrant checkpoint inside the one that is being recomputed.
            self._remember(key, Call(rate))
        return rate

    def _remember(self, key: Hashable, call: Call) -> None:
        calls = self._pending.pop(key, None) or self._repeated.pop(key, [])
        del calls[:-MAX_TIES]
        self._pending[key] = [*calls, call]
        self._last_rate, self._is_empty = call.rate, False
        _trim(self._pending, MAX_PENDING)


def _generator_state(device: torch.device) -> Hashable:
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return device, hash(ctypes.string_at(state.data_ptr(), state.numel()))


def _is_checkpoints(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def _trim(calls: OrderedDict[Hashable, list[Call]], limit: int) -> None:
    while len(calls) > limit:
        calls.popitem(last=False)


def _repeated_rate(calls: list[Call], name: str) -> float | None:
    """Of the calls that found the generator in one state, pick the one that the running backward node repeats."""
    if len({call.rate for call in calls}) == 1:
        return calls[0].rate
    node = current_node()
    if node is not None and len({call.thread for call in calls}) == 1:  # Each thread numbers its own nodes.
        number = node._sequence_nr()
        if _is_checkpoints(region()[1]):
            # The node that needs the recomputation was made inside the checkpoint, after the call.
            before = [call.checkpoint for call in calls if call.checkpoint is not None and call.number <= number]
            candidates = [call for call in calls if before and call.checkpoint is before[-1]]
        else:
            # A reentrant checkpoint's node was made just before its calls.
            candidates = [call for call in calls if call.in_function and call.number > number]
        for call in candidates:
            if call.repeated_by != (backward_pass_id(), number):
                call.repeated_by = (backward_pass_id(), number)
                return call.rate
    raise RuntimeError(
        f"a checkpoint is recomputing {name or 'a layer'}, whose rate or sampling mode has changed, and the call that "
        "it repeats cannot be told from another; call backward before the change"
    )
