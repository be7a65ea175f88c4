"""`tap_rings`, kept for each kernel size and device: building one takes longer than a small convolution."""

import torch
from torch import Tensor

from sdc_fast.modes import is_traced
from sdc_fast.problem import Problem
from sdc_fast.rings import tap_rings

# None is ever dropped, because a captured graph may hold its address.
_TABLES: dict[tuple[tuple[int, int], torch.device], Tensor] = {}


def keep(problem: Problem) -> None:
    """Store the problem's table. Never call this from an operator, whose memory may belong to a CUDA graph."""
    key = problem.kernel_size, problem.device
    if key in _TABLES or (problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return
    with torch.inference_mode(False):  # The copy blocks, so any stream may then read it.
        _TABLES.setdefault(key, tap_rings(problem.kernel_size, "cpu").to(problem.device))


def table(problem: Problem) -> Tensor:
    """Return each tap's ring. The result may be shared: do not write to it."""
    kept = None if is_traced() else _TABLES.get((problem.kernel_size, problem.device))
    return tap_rings(problem.kernel_size, problem.device) if kept is None else kept
