"""The one gate before raw pointers: past it, a tensor's memory is its value, and is what the plan expects.

| How memory and value can differ                                         | What happens                   |
| ----------------------------------------------------------------------- | ------------------------------ |
| A lazy negation, or autograd's zero tensor, which has no memory         | The value is written to a copy |
| A subclass, a wrapper of a transform, or any other kind that torch adds | `Closed`: use plain operations |
| Shape, dtype or device changed through ``.data`` or a saved-tensor hook | RuntimeError                   |
| A storage that was freed or shrunk                                      | RuntimeError                   |

Strides, offsets and alignment pass as they are: `backends.base.conform` serves the kernels that need one layout.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdc_fast._compat import dispatch_key_names, dispatch_keys

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
# Dispatch keys that leave memory alone, apart from the device's own. An unknown key closes the gate.
_HARMLESS_KEYS = ("Autograd", "Autocast", "ADInplaceOrView")
_LAZY_KEYS = {"Negative", "ZeroTensor"}
# A gate remembers this many layouts. Slices of ever new tensors could otherwise grow it without end.
_MAX_SIGNATURES = 64


class Closed(Exception):
    """A tensor's value can be reached through torch's operations only."""


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """Return all that the gate and a plan depend on, but for where the tensor lies in its storage."""
    return type(tensor), dispatch_keys(tensor).raw_repr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def why_closed(tensor: Tensor) -> str | None:
    """Say why no kernel may read the tensor, or return None if one may."""
    if type(tensor) not in _ORDINARY_TYPES:
        return "on a tensor subclass"
    if torch.compiler.is_compiling():  # The compiled operator meets the real tensor, and asks again.
        return None
    keys = dispatch_key_names(tensor) - _LAZY_KEYS
    unknown = sorted(key for key in keys if not key.startswith(_HARMLESS_KEYS) and key.lower() != tensor.device.type)
    if not unknown:
        return None
    return "on batched gradients" if "Batched" in unknown else f"on a tensor of kind {', '.join(unknown)}"


class Gate:
    """Admits one operand of one problem. Call it with the tensor, and give the kernel what it returns."""

    def __init__(self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self._name, self._expected, self._element_bytes = name, (tuple(shape), dtype, device), dtype.itemsize
        # For each signature that has passed, how many elements of storage such a tensor spans.
        self._spans: dict[tuple[Any, ...], int] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        span = self._spans.get(signature(tensor))
        return self._inspect(tensor) if span is None else self._within_storage(tensor, span)

    def _inspect(self, tensor: Tensor) -> Tensor:
        """Meet a new signature. Return the tensor, or a copy whose memory holds its value."""
        if reason := why_closed(tensor):
            raise Closed(reason)
        found = (tuple(tensor.shape), tensor.dtype, tensor.device)
        if found != self._expected:
            planned, now = ("{} in {} on {}".format(*facts) for facts in (self._expected, found))
            raise RuntimeError(f"the convolution's {self._name} should be {planned}, but is now {now}")
        if "ZeroTensor" in dispatch_key_names(tensor):
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.is_neg():
            return self._within_storage(tensor, span).resolve_neg()
        if len(self._spans) >= _MAX_SIGNATURES:
            self._spans.clear()
        self._spans[signature(tensor)] = span
        return self._within_storage(tensor, span)

    def _within_storage(self, tensor: Tensor, span: int) -> Tensor:
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * self._element_bytes:
            raise RuntimeError(f"the storage of the convolution's {self._name} has been freed or shrunk")
        return tensor
