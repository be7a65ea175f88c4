"""The bound plans of this process, each under a key that names what it was made from."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from sdc_fast._compat import gpu_flags, onednn_enabled, under_saved_tensor_hooks

# A model with ever new image sizes would otherwise grow the table without end. The oldest keys go first.
MAX_KEYS = 4096
MAX_ENTRIES_A_KEY = 16

# A test of the tensors, for what is slow to put into a key, and the function that serves those that pass.
Entry = tuple[Callable[..., bool], Callable[..., Any]]

_entries: dict[Hashable, list[Entry]] = {}
find = _entries.get
# Whoever holds on to a function from `find` must look it up again once this has changed.
generation = 0


def forget() -> None:
    global generation
    _entries.clear()
    generation += 1


def flags(tensor: Tensor) -> Hashable:
    """Return those of torch's flags that change which plan is right or fastest on the tensor's device."""
    return gpu_flags() if tensor.is_cuda else onednn_enabled()


def keep(key: Hashable, matches: Callable[..., bool], function: Callable[..., Any], lasts: int | None) -> Any:
    """Store a function for good, or until it has been called ``lasts`` times. Return what `find` will give for it."""
    if len(_entries) >= MAX_KEYS:
        for oldest in list(_entries)[: MAX_KEYS // 4]:
            _entries.pop(oldest, None)
    calls = itertools.count(1)

    def counted(*arguments: Any) -> Any:
        nonlocal lasts
        global generation
        # Checkpointing runs this call again later, and another plan might not save the same tensors.
        if under_saved_tensor_hooks():
            lasts = None
        if next(calls) == lasts:
            _entries[key] = [entry for entry in find(key, []) if entry[1] is not counted]
            generation += 1
        return function(*arguments)

    kept = function if lasts is None else counted
    _entries[key] = [(matches, kept), *find(key, [])][:MAX_ENTRIES_A_KEY]
    return kept
