"""The one encoding of radii below the public functions: a level for each filter, and a cutoff for each ring.

    ring d of a filter is live  <=>  level >= cutoffs[d]

A layer's levels are its uniform random numbers, and its cutoffs the rings' drop probabilities, so the draw goes to the
kernel as it comes. Chosen radii are their own levels, with cutoffs 0, 1, ..., R. Cutoffs never fall, so a filter's
radius is the number of cutoffs that its level reaches, less one.

Levels are contiguous float32, and nobody writes to them. Their shape broadcasts against the weight, with one more
dimension in front if they vary by sample: see `level_shape`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdc_fast._core.problem import Per
from sdc_fast._core.watchers import is_traced
from sdc_fast.rings import drop_probabilities, outer_ring, scale_dtype, send, tap_rings


class RingTable:
    """The cutoff and the factor of each ring.

    Attributes:
        values: Contiguous, of shape ``(2, R + 1)``: cutoffs, then factors. float64 for a float64 weight, and otherwise
            float32. Every cutoff is a float32 number.
        scaled: False if every factor is known to be 1.
        volatile: True if ``values`` is overwritten between replays of a CUDA graph. No other table is written to.
        keeps_all: True if every level is known to reach every cutoff, and nothing is scaled: a draw at rate 0.
    """

    def __init__(self, values: Tensor, scaled: bool = True, volatile: bool = False, keeps_all: bool = False) -> None:
        self.values, self.scaled, self.volatile, self.keeps_all = values, scaled, volatile, keeps_all
        self._by_tap: dict[tuple[int, ...], tuple[Tensor, ...]] = {}

    def snapshot(self) -> "RingTable":
        """Return a volatile table's present values, for a backward pass to keep."""
        return RingTable(self.values.clone())

    def by_tap(self, kernel_size: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Return each tap's cutoff and each tap's factor."""
        if is_traced() or self.volatile:
            return self._spread(kernel_size)
        found = self._by_tap.get(kernel_size)
        if found is None:
            with torch.inference_mode(False):  # Inference tensors cannot be saved for backward.
                found = self._spread(kernel_size)
            if not is_capturing(self.values.device):
                self._by_tap[kernel_size] = found
        return found

    def _spread(self, kernel_size: tuple[int, ...]) -> tuple[Tensor, ...]:
        rings = rings_of_taps(kernel_size, self.values.device)
        return self.values.index_select(1, rings.view(-1)).view(2, *kernel_size).unbind()


def level_shape(per: Per, batch: int, weight_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the levels. One sample's radii do not vary by sample."""
    shape = (weight_shape[0], weight_shape[1] if per in ("connection", "both") else 1, *[1] * (len(weight_shape) - 2))
    return (batch, *shape) if per in ("sample", "both") and batch != 1 else shape


def rate_table(rate: float, outer: int, dtype: torch.dtype, device: torch.device) -> RingTable:
    """Return the table for levels drawn at ``rate``: each ring is divided by its probability of being live."""
    drops = drop_probabilities(rate, outer)
    values = torch.tensor([drops, [1 / (1 - drop) for drop in drops]], dtype=scale_dtype(dtype), device="cpu")
    if dtype == torch.float64:
        values[0] = values[0].float()
    return RingTable(send(values, device), keeps_all=not is_traced() and rate == 0)


def radius_table(outer: int, dtype: torch.dtype, device: torch.device, scale: Tensor | None = None) -> RingTable:
    """Return the table for levels that are radii, with ``scale`` for factors or none."""
    dtype = scale_dtype(dtype)
    unscaled = _constant(_unscaled_table, device, outer, dtype)
    return unscaled if scale is None else RingTable(torch.stack((unscaled.values[0], scale.to(dtype))))


def whole_kernel(
    filters: int, kernel_size: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, RingTable]:
    """Return the levels and the table under which every tap is live."""
    outer = outer_ring(kernel_size)
    return _constant(_full_levels, device, filters, len(kernel_size), outer), radius_table(outer, dtype, device)


def rings_of_taps(kernel_size: tuple[int, ...], device: torch.device, keep: bool = False) -> Tensor:
    """`tap_rings`, which takes longer to build than a small convolution takes to run.

    Never ``keep`` it from inside a registered operator, whose memory may belong to a CUDA graph.
    """
    return _constant(_tap_rings, device, kernel_size, keep=keep)


def _unscaled_table(device: torch.device, outer: int, dtype: torch.dtype) -> RingTable:
    cutoffs = torch.arange(outer + 1, dtype=dtype, device=device)
    return RingTable(torch.stack((cutoffs, torch.ones_like(cutoffs))), scaled=False)


def _full_levels(device: torch.device, filters: int, rank: int, outer: int) -> Tensor:
    return torch.full((filters, 1, *[1] * rank), outer, dtype=torch.float32, device=device)


def _tap_rings(device: torch.device, kernel_size: tuple[int, ...]) -> Tensor:
    return tap_rings(kernel_size, device)


# None is ever dropped, because a captured graph may hold its address.
_CONSTANTS: dict[tuple[Any, ...], Any] = {}


def _constant(make: Callable[..., Any], device: torch.device, *arguments: Any, keep: bool = True) -> Any:
    """Return ``make(device, *arguments)``, which is made only once if it is a real tensor with its values in place."""
    if is_traced():
        return make(device, *arguments)
    key = (make, device, arguments)
    found = _CONSTANTS.get(key)
    if found is not None:
        return found
    if not keep or is_capturing(device):
        return make(device, *arguments)
    with torch.inference_mode(False):
        found = make(device, *arguments)
    if device.type == "cuda":  # Any stream may read it from now on.
        torch.cuda.current_stream(device).synchronize()
    return _CONSTANTS.setdefault(key, found)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
