"""Whether something must see each operation of a call, which kernels on raw pointers would bypass."""

import torch
from torch import Tensor

from sdc_fast import _compat
from sdc_fast._compat import MISSING, dispatch_modes, in_func_transform, in_jit_trace
from sdc_fast._core import gate


def is_traced() -> bool:
    """Say whether sizes and new tensors may be stand-ins, which no cache may keep.

    `torch.compiler.is_compiling` will not do: it is true in every thread while one of them compiles.
    """
    return bool(
        torch.compiler.is_dynamo_compiling() or in_func_transform() or dispatch_modes() or in_jit_trace() or MISSING
    )


def needs_plain_ops(backend: str, *tensors: Tensor | None) -> bool:
    """Say whether only plain operations will do for these operands, here and now. A named backend then refuses."""
    reason = _watcher()
    for tensor in tensors:
        if reason is None and tensor is not None:
            reason = gate.why_closed(tensor)
    if reason is not None and backend not in ("auto", "masked"):
        raise RuntimeError(f"backend={backend!r} cannot run {reason}; use backend='auto' or 'masked'")
    return reason is not None


def _watcher() -> str | None:
    if MISSING:
        return f"on this version of torch, which lacks {MISSING[0]}"
    if in_func_transform():
        return "under a torch.func transform"
    if torch.compiler.is_dynamo_compiling():
        if _compat.is_exporting():
            return "under torch.export"
        return "in compiled forward-mode differentiation" if _compat.in_forward_mode() else None
    if dispatch_modes():
        return "under torch.export" if _compat.is_exporting() else "under a dispatch mode"
    return "under torch.jit.trace" if in_jit_trace() else None
