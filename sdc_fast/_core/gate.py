"""The one gate before raw pointers: past it, a tensor's memory is its value, and is what the plan expects.

| How memory and value can differ                                         | What happens                   |
| ----------------------------------------------------------------------- | ------------------------------ |
| A lazy negation, or autograd's zero tensor, which has no memory         | The value is written to a copy |
| A subclass, a wrapper of a transform, or any other kind that torch adds | `Closed`: use plain operations |
| Shape, dtype or device changed through ``.data`` or a saved-tensor hook | RuntimeError                   |
| A storage that was freed or shrunk                                      | RuntimeError                   |

Strides, offsets and alignment pass as they are: `backends.base.conform` serves the kernels that need one layout.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sdc_fast._compat import dispatch_key_names, matcher

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
# Dispatch keys that leave memory alone, apart from the device's own. An unknown key closes the gate.
_HARMLESS_KEYS = ("Autograd", "Autocast", "ADInplaceOrView")
_LAZY_KEYS = {"Negative", "ZeroTensor"}
# A gate remembers this many kinds of tensor. Slices of ever new tensors could otherwise grow it without end.
_MAX_KINDS = 8


class Closed(Exception):
    """A tensor's value can be reached through torch's operations only."""


def why_closed(tensor: Tensor) -> str | None:
    """Say why no kernel may read the tensor, or return None if one may."""
    if type(tensor) not in _ORDINARY_TYPES:
        return "on a tensor subclass"
    if torch.compiler.is_dynamo_compiling():  # The compiled operator meets the real tensor, and asks again.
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
        # For each kind of tensor that has passed, the latest first: its test, and how many elements it spans.
        self._kinds: list[tuple[Callable[..., bool], int]] = []

    def __call__(self, tensor: Tensor) -> Tensor:
        for matches, span in self._kinds:
            if matches(tensor):
                return self._within_storage(tensor, span)
        return self._inspect(tensor)

    def _inspect(self, tensor: Tensor) -> Tensor:
        """Meet a new kind of tensor. Return it, or a copy whose memory holds its value."""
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
        self._kinds = [(matcher(tensor), span), *self._kinds][:_MAX_KINDS]
        return self._within_storage(tensor, span)

    def _within_storage(self, tensor: Tensor, span: int) -> Tensor:
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * self._element_bytes:
            raise RuntimeError(f"the storage of the convolution's {self._name} has been freed or shrunk")
        return tensor
