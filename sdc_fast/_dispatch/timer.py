"""Times a call on the current GPU stream: the host's time to launch it and the device's time to run it, apart."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

from sdc_fast import _compat

# A round repeats a short call up to this often and for about this long, which swamps the events' resolution.
MAX_REPEATS = 8
ROUND_SECONDS = 2e-3
# The best of a few rounds sheds interruptions. A call that alone takes longer than SLOW_SECONDS needs none.
ROUNDS = 3
SLOW_SECONDS = 0.05
# Above any card's clock, so that the stall outlasts the launches behind it.
STALL_CYCLES_PER_SECOND = 4e9


class Timing(NamedTuple):
    """Seconds a call."""

    host: float
    device: float

    @property
    def eager(self) -> float:
        """Launching overlaps with running, so the slower of the two sets the pace."""
        return max(self.host, self.device)


def now() -> float:
    return perf_counter()


def measure(call: Callable[[], object]) -> Timing:
    stream = torch.cuda.current_stream()
    call()  # Loads the kernels, lets cuDNN choose its own, and fills the allocator.
    stream.synchronize()
    began = now()
    call()
    launching = now() - began
    stream.synchronize()
    whole = now() - began
    if whole - launching > SLOW_SECONDS:
        return Timing(launching, whole)
    repeats = max(1, min(MAX_REPEATS, int(ROUND_SECONDS / whole)))
    rounds = [_round(call, repeats, launching) for _ in range(ROUNDS)]
    return Timing(min(each.host for each in rounds), min(each.device for each in rounds))


def _round(call: Callable[[], object], repeats: int, launching: float) -> Timing:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # With the stream stalled the launches queue up, and the events then see no gaps left by a slow host.
    _compat.stall_stream(int(launching * repeats * STALL_CYCLES_PER_SECOND))
    start.record()
    began = now()
    for _ in range(repeats):
        call()
    host = now() - began
    end.record()
    end.synchronize()
    return Timing(host / repeats, start.elapsed_time(end) * 1e-3 / repeats)
