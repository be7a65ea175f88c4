"""Timing several steps in turns, so that whatever the machine does meanwhile falls on all of them alike."""

import ctypes
import math
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Step = Callable[[], object]

# A sample repeats its step until it lasts this long, which hides the clock and a GPU's final wait.
SAMPLE_SECONDS = 2e-3
MAX_ROUNDS = 31
# The floor: at least this share of the baseline's speed, or at most this much longer.
FLOOR_RATIO, FLOOR_SECONDS = 0.95, 25e-6
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


class Timing(NamedTuple):
    """Seconds a step: the median and the quartiles over the rounds."""

    median: float
    lower: float
    upper: float
    rounds: int


def holds_floor(ours: float, baseline: float) -> bool:
    """Say whether a step of ``ours`` seconds is level with one of ``baseline`` seconds, or faster."""
    return baseline >= FLOOR_RATIO * ours or ours - baseline <= FLOOR_SECONDS


def keep_pages() -> None:
    """Stop glibc from returning freed memory, or one side pays page faults for what the other freed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def clock() -> float:
    """Read the time once the GPU, if one is in use, has finished its queue."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_once(step: Step, repeats: int = 1) -> float:
    """Return the mean seconds of ``repeats`` calls."""
    start = clock()
    for _ in range(repeats):
        step()
    return (clock() - start) / repeats


class Turns:
    """Rounds in which every step is timed once, straight after an untimed call of its own.

    ``estimates`` gives rough seconds for steps that are warm already. The others are called twice here.
    """

    def __init__(self, steps: Mapping[str, Step], estimates: Mapping[str, float] | None = None) -> None:
        keep_pages()
        self.steps = dict(steps)
        self.estimates = dict(estimates or {})
        for name, step in steps.items():
            if name not in self.estimates:
                step()
                self.estimates[name] = time_once(step)
        self.repeats = {name: math.ceil(SAMPLE_SECONDS / self.estimates[name]) for name in steps}
        self.samples: dict[str, list[float]] = {name: [] for name in steps}
        self._order = list(steps)

    def rounds_within(self, seconds: float, min_rounds: int) -> int:
        cost = sum(self.estimates[name] * (repeats + 1) for name, repeats in self.repeats.items())
        return max(min_rounds, min(MAX_ROUNDS, int(seconds / cost)))

    def round(self) -> None:
        for name in self._order:
            self.steps[name]()
            self.samples[name].append(time_once(self.steps[name], self.repeats[name]))
        self._order.reverse()  # No step is always first, or always behind the same one.

    def timings(self) -> dict[str, Timing]:
        quartiles = {name: statistics.quantiles(times, method="inclusive") for name, times in self.samples.items()}
        return {name: Timing(q[1], q[0], q[2], len(self.samples[name])) for name, q in quartiles.items()}


def in_turns(steps: Mapping[str, Step], seconds: float = 1.0, min_rounds: int = 3) -> dict[str, Timing]:
    """Warm the steps up, then time them in turns for about ``seconds`` and at least ``min_rounds`` (2 or more)."""
    turns = Turns(steps)
    for _ in range(turns.rounds_within(seconds, min_rounds)):
        turns.round()
    return turns.timings()
