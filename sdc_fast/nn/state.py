"""A layer's options, and its current rate as the table that the kernels read.

A rate can change at any moment, and two kinds of reader want opposite things. A pending backward pass must keep the
old values, so eager calls get tables that are never written to, and that all layers share. A compiled or captured graph
must see the new values, so each layer also has a table of its own, which on a GPU stays at one address.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sdc_fast._compat import copy_each, is_exporting, never_compiled
from sdc_fast._core.levels import RingTable, is_capturing, rate_table
from sdc_fast._core.problem import Per
from sdc_fast._core.watchers import is_traced
from sdc_fast.nn import recompute
from sdc_fast.nn.base import any_parameter
from sdc_fast.rings import outer_ring, scale_dtype

PERS = ("filter", "sample", "connection")

# What a table is made for: the outermost ring, the dtype of the factors, and the device.
Kind = tuple[int, torch.dtype, torch.device]


def check_per(per: Any) -> Per:
    if per not in PERS:
        raise ValueError(f"per must be one of {PERS}, got {per!r}")
    return per


def check_factor(rate: float, factor: float) -> float:
    """Return a schedule's ``factor`` as a float, or raise if it makes no rate of ``rate``."""
    if not (factor >= 0 and rate * factor < 1):
        raise ValueError(f"rate times the schedule's factor must be at least 0 and below 1, got {rate} * {factor!r}")
    return float(factor)


def tuning_class(rate: float) -> float:
    """Round a rate to one at which a GPU's kernels are timed. Sorting starts to pay between the first two."""
    return 0.1 if rate < 0.2 else 0.3 if rate < 0.4 else 0.5


class Block:
    """One `sampling` block."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled


class State:
    """All that a converted or accelerated layer holds, as its one attribute ``_sdc_fast``.

    The tables are no buffers, because buffers are rounded by ``half()``, scrambled by ``to_empty`` and averaged by EMA.
    """

    # What copies and pickles keep. The rest is rebuilt, or belongs to the running program.
    STORED = ("draws", "accelerated", "rate", "factor", "per", "backend", "custom", "name")

    def __init__(self, **stored: Any) -> None:
        self.draws = self.accelerated = False
        self.rate, self.factor, self.backend = 0.0, 1.0, "auto"
        self.per: Per = "filter"
        self.custom = False  # Whether the layer's class has a forward pass of its own.
        self.name = ""  # In the model, for messages.
        vars(self).update(stored)
        self.current_rate, self.tuning_rate = self.rate * self.factor, tuning_class(self.rate)
        self.blocks: list[Block] = []  # Those that are open. The last decides.
        self.warned = False
        self.history = recompute.History()
        self.token: Any = None  # Names this state inside a compiled graph, which other layers may share.
        self.kind: Any = None
        self.for_graphs: Any = None
        self.settled: Any = None  # The same values, in a tensor that is never written to.
        self.fixed_address = False
        self.shortcut: Any = None  # See `sdc_fast.nn.shortcut`.

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.STORED}

    def __deepcopy__(self, memo: Any) -> "State":
        """A parametrized layer is copied attribute by attribute, and not through `stored`."""
        twin = State(**self.stored())
        if self.kind is not None:
            twin._move(self.kind)
        return twin

    def set_rate(self, rate: float) -> None:
        check_factor(rate, self.factor)
        self.draws, self.rate, self.tuning_rate = True, rate, tuning_class(rate)
        set_factor([self], self.factor)

    def follow(self, layer: Any) -> None:
        """Keep the graphs' table beside the layer's parameters."""
        if self.draws:
            like = any_parameter(layer)
            self._move((outer_ring(layer.kernel_size), scale_dtype(like.dtype), like.device))

    def _move(self, kind: Kind) -> None:
        if kind != self.kind:
            self.settled = _table(self.current_rate, kind).values
            with torch.inference_mode(False):  # Inference tensors cannot be saved for backward.
                self.for_graphs = RingTable(self.settled.clone(), volatile=True)
                self.token, _BY_TOKEN[id(self)] = torch.tensor(id(self), device="cpu"), self
            self.kind, self.fixed_address = kind, _replays_graphs(kind[2])

    def would_draw(self, training: bool) -> bool:
        last = self.blocks[-1:]  # In one step, since another thread may end its block.
        return self.draws and (last[0].enabled if last else training)

    def rings(self, training: bool, weight: Tensor) -> RingTable | None:
        """Return the table for the draw of the call that is being made, or None if it draws nothing."""
        if not self.draws:
            return None
        draws = self.would_draw(training)
        if not torch.compiler.is_compiling():
            return self._eager_rings(draws, weight)
        if self.token is not None and not is_exporting() and recompute.involved:
            torch.ops.sdc_fast.check_recomputation.default(self.token, draws)
        if not draws:
            return None
        kind = kind_of(weight)
        # An exported program keeps the rate that it was made with.
        return self.for_graphs if kind == self.kind and not is_exporting() else rate_table(self.current_rate, *kind)

    @never_compiled
    def _eager_rings(self, draws: bool, weight: Tensor) -> RingTable | None:
        rate = self.current_rate if draws else None
        if recompute.is_involved() and not is_capturing(weight.device):
            rate = self.history.settle(rate, weight.device, self.name)
        if rate is None:
            return None
        kind = kind_of(weight)
        if is_capturing(weight.device) and kind == self.kind:
            return self.for_graphs
        if is_traced():
            return rate_table(rate, *kind)
        if kind != self.kind:  # Sharding and offloading swap or move a weight without the module's knowledge.
            self._move(kind)
        return shared_table(rate, kind)


_BY_TOKEN: weakref.WeakValueDictionary[int, State] = weakref.WeakValueDictionary()


@never_compiled
def _check_recomputation(token: Tensor, draws: bool) -> None:
    state = _BY_TOKEN[int(token)]
    state.history.check_compiled(state.current_rate if draws else None, state.name)


torch.library.define("sdc_fast::check_recomputation", "(Tensor token, bool draws) -> ()")
torch.library.impl("sdc_fast::check_recomputation", "default", _check_recomputation)
torch.library.register_fake("sdc_fast::check_recomputation", lambda token, draws: None)
torch.fx.node.has_side_effect(torch.ops.sdc_fast.check_recomputation.default)


def state_of(layer: nn.Module) -> Any:
    """Return a layer's `State`, or None if it is neither converted nor accelerated."""
    return layer.__dict__.get("_sdc_fast")


def drawing_states(models: Iterable[nn.Module]) -> list[State]:
    """Return the state of each layer that draws. A shared layer may come more than once."""
    # The scheduler does this at every step, and `modules()` takes several times as long.
    modules: list[Any] = list(models)
    states = []
    for module in modules:
        if module is not None:
            attributes = module.__dict__
            if children := attributes.get("_modules"):  # A traced module has none here, and no layer of ours.
                modules += children.values()
            if "_sdc_fast" in attributes and attributes["_sdc_fast"].draws:
                states.append(attributes["_sdc_fast"])
    return states


def set_factor(states: Iterable[State], factor: float) -> None:
    """Give layers a new factor, and bring their graphs' tables up to date, on a GPU with one launch for all."""
    targets, sources, last = [], [], None
    with torch.inference_mode(False):
        for state in states:
            state.factor, rate = factor, state.rate * factor
            if rate == state.current_rate:
                continue
            state.current_rate, table = rate, state.for_graphs
            if table is None:
                continue
            if last != (rate, state.kind):
                last, values = (rate, state.kind), _table(rate, state.kind).values
            if state.fixed_address:
                # The address passes to a new tensor. A compiled backward pass that saved the old one keeps its values.
                saved, table.values = table.values, table.values.data
                saved.data, state.settled = state.settled, values
                targets.append(table.values)
                sources.append(values)
            else:
                table.values = values.data  # The compiler would specialise on which layers hold the same tensor.
        if targets:
            copy_each(targets, sources)


def kind_of(weight: Tensor) -> Kind:
    return outer_ring(tuple(weight.shape)[2:]), scale_dtype(weight.dtype), weight.device


def _table(rate: float, kind: Kind) -> RingTable:
    return rate_table(rate, *kind) if is_traced() else shared_table(rate, kind)


@functools.lru_cache(maxsize=1024)
def shared_table(rate: float, kind: Kind) -> RingTable:
    with torch.inference_mode(False):
        return rate_table(rate, *kind)


def _replays_graphs(device: torch.device) -> bool:
    return device.type == "cuda"
