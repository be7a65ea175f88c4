"""The bound plans of this process, each under a key that names all it was made from."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from sdc_fast._compat import gpu_flags, onednn_enabled

# A model with ever new image sizes would otherwise grow the table without end. The oldest entry goes first.
MAX_ENTRIES = 4096

_entries: dict[Hashable, Callable[..., Any]] = {}
find = _entries.get
forget = _entries.clear


def flags(tensor: Tensor) -> Hashable:
    """Return those of torch's flags that change which plan is right or fastest on the tensor's device."""
    return gpu_flags() if tensor.is_cuda else onednn_enabled()


def keep(key: Hashable, function: Callable[..., Any], lasts: int | None = None) -> Callable[..., Any]:
    """Store a function for good, or until it has been called ``lasts`` times. Return what `find` will."""
    if len(_entries) >= MAX_ENTRIES:
        for oldest in list(_entries)[: MAX_ENTRIES // 4]:
            _entries.pop(oldest, None)
    calls = itertools.count(1)

    def counted(*arguments: Any) -> Any:
        if next(calls) == lasts:
            _entries.pop(key, None)
        return function(*arguments)

    _entries[key] = kept = function if lasts is None else counted
    return kept
