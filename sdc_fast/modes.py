"""Who is watching a call: the compiler, a transform, a dispatch mode or a tensor subclass."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_ORDINARY = (Tensor, torch.nn.Parameter)


def never_compiled(function: Function) -> Function:
    """Keep the compiler out of a function and all that it calls, since it cannot follow raw pointers.

    Eager code can run inside a compiled region, which then compiles each new frame. `torch.compiler.disable` would
    prevent that too, but it loads the compiler and adds to every call.
    """
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def is_exporting() -> bool:
    # In torch 2.11, torch.compiler.is_exporting() is true under torch.compile as well.
    return torch.compiler._is_exporting_flag


def is_traced() -> bool:
    """Say whether sizes and new tensors may be stand-ins, which no cache may keep."""
    return torch.compiler.is_compiling() or _eager_watcher() is not None


def needs_plain_ops(backend: str, *tensors: Tensor | None) -> bool:
    """Say whether something must see each operation, which raw pointers would bypass. A named backend refuses."""
    compiling = torch.compiler.is_compiling()
    reason = _compiled_watcher() if compiling else _eager_watcher()
    if reason is None:
        for tensor in tensors:
            if tensor is None:
                continue
            if type(tensor) not in _ORDINARY:
                reason = "on a tensor subclass"
            elif not compiling and is_legacy_batchedtensor(tensor):
                reason = "on batched gradients"
    if reason is not None and backend not in ("auto", "masked"):
        raise RuntimeError(f"backend={backend!r} cannot run {reason}; use backend='auto' or 'masked'")
    return reason is not None


def _eager_watcher() -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "under a torch.func transform"
    if torch._C._len_torch_dispatch_stack():
        return "under a dispatch mode"
    return "under torch.jit.trace" if torch._C._is_tracing() else None


def _compiled_watcher() -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "under a torch.func transform"
    if is_exporting():
        return "under torch.export"
    return "in compiled forward-mode differentiation" if forward_ad._current_level >= 0 else None
