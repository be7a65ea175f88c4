"""Lets activation checkpointing repeat a layer's call at the rate, or with no draw, as it was first made.

Between a forward pass and its recomputation the scheduler may step, or a `sampling` block may end. A checkpoint tells a
layer nothing of which call it repeats, but it does restore the random generator, so the generator's state names the
call. Calls that found the generator in one state are told apart by their place in autograd's order of nodes.

A compiled graph inside an eager checkpoint cannot go back to an earlier setting, so there a change is an error.
"""

import ctypes
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from sdc_fast._compat import (
    backward_pass_id,
    in_autograd_function,
    in_backward_pass,
    next_node_number,
    pack_hook,
    running_node,
)

# How many generator states a layer remembers: those that await their recomputation, and those that may yet have one,
# as in a retained graph. Then how many calls it remembers for one state.
MAX_PENDING, MAX_POSSIBLE, MAX_TIES = 8192, 256, 256


def region() -> tuple[bool, Any]:
    """Return what may repeat the running code: a reentrant checkpoint is a function, and the other kind has a hook."""
    return in_autograd_function(), pack_hook()


def is_involved() -> bool:
    """Say whether an eager call that is made now may be repeated later, or may be the repetition."""
    return in_autograd_function() or pack_hook() is not None or in_backward_pass()


def __getattr__(name: str) -> bool:
    """Offer `is_involved` as the attribute ``involved``, for code that the compiler may trace.

    The compiler reads a module's attribute again before each run of a graph. So a graph that was made outside a
    checkpoint is not reused inside one.
    """
    if name != "involved":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return is_involved()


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
    """One layer's calls inside checkpoints."""

    def __init__(self) -> None:
        self._pending: OrderedDict[Hashable, list[Call]] = OrderedDict()
        self._possible: OrderedDict[Hashable, list[Call]] = OrderedDict()
        self._latest: Call | None = None
        self._compiled: deque[Call] = deque(maxlen=MAX_TIES)

    def settle(self, rate: float | None, device: torch.device, name: str) -> float | None:
        """Return the rate for an eager call that would have ``rate`` if it were new, and remember it if it is."""
        if device.type == "meta":
            return rate
        key = _generator_state(device)
        if not in_backward_pass():
            _trim(self._possible, MAX_POSSIBLE)
            self._remember(key, Call(rate))
            return rate
        calls = self._pending.pop(key, None) or self._possible.get(key)
        if calls:
            self._possible[key] = calls
            first = calls[0] if len({call.rate for call in calls}) == 1 else _being_repeated(calls)
            if first is None:
                raise _changed(name)
            rate = first.rate
        elif self._latest is not None and (rate or self._latest.rate):
            raise RuntimeError(
                f"a checkpoint is recomputing {name or 'a layer'} with other random numbers than in the forward pass, "
                "which would give wrong gradients; leave preserve_rng_state on"
            )
        if in_autograd_function():  # A reentrant checkpoint inside the one that is being recomputed.
            self._remember(key, Call(rate))
        return rate

    def check_compiled(self, rate: float | None, name: str) -> None:
        """Remember a call in a compiled graph, or raise if it repeats one that had another rate."""
        if in_backward_pass():
            first = _being_repeated(self._compiled)
            if first is not None and first.rate != rate:
                raise _changed(name)
        elif is_involved():
            call = Call(rate)
            call.number -= call.checkpoint is not None  # The graph's own node has been made already.
            self._compiled.append(call)

    def _remember(self, key: Hashable, call: Call) -> None:
        calls = self._pending.pop(key, None) or self._possible.pop(key, [])
        # Other hooks, such as those that offload activations, seldom belong to a checkpoint.
        awaited = any(each.in_function or each.checkpoint for each in (*calls[-1:], call))
        (self._pending if awaited else self._possible)[key] = [*calls[-MAX_TIES:], call]
        self._latest = call
        _trim(self._pending, MAX_PENDING)


def _generator_state(device: torch.device) -> Hashable:
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return device, hash(ctypes.string_at(state.data_ptr(), state.numel()))


def _is_checkpoints(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def _trim(calls: OrderedDict[Hashable, list[Call]], limit: int) -> None:
    while len(calls) > limit:
        calls.popitem(last=False)


def _being_repeated(calls: Iterable[Call]) -> Call | None:
    """Return the next of these calls that the running backward node repeats, or None if that cannot be told."""
    node = running_node()
    if not node or len({call.thread for call in calls}) != 1:  # Each thread numbers its own nodes.
        return None
    number = node._sequence_nr()
    if _is_checkpoints(pack_hook()):
        # The node that needs the recomputation was made inside the checkpoint, after the call.
        before = [call.checkpoint for call in calls if call.checkpoint is not None and call.number <= number]
        candidates = [call for call in calls if before and call.checkpoint is before[-1]]
    else:
        # A reentrant checkpoint's node was made just before its calls.
        candidates = [call for call in calls if call.in_function and call.number > number]
    for call in candidates:
        if call.repeated_by != (backward_pass_id(), number):
            call.repeated_by = (backward_pass_id(), number)
            return call
    return None


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"the rate or the sampling mode of {name or 'a layer'} has changed since the forward pass that a checkpoint is "
        "recomputing, and cannot be restored here; call backward before the change"
    )
