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
# A shorter step is timed straight after an untimed call, which fills the caches. A longer one gains nothing from that.
LONG_SECONDS = 0.05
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


def estimate(step: Step) -> float:
    """Return rough seconds for a step that is warm."""
    seconds = time_once(step)
    return seconds if seconds > LONG_SECONDS else min(seconds, time_once(step), time_once(step))


def in_turns(
    steps: Mapping[str, Step],
    seconds: float = 1.0,
    min_rounds: int = 3,
    estimates: Mapping[str, float] | None = None,
    max_rounds: int = 31,
) -> dict[str, Timing]:
    """Time each step once a round, for about ``seconds`` and at least ``min_rounds`` (2 or more).

    ``estimates`` gives rough seconds for steps that are warm already. Without it, each is first called twice.
    """
    keep_pages()
    rough = dict(estimates or {})
    for name, step in steps.items():
        if name not in rough:
            step()
            rough[name] = time_once(step)
    repeats = {name: math.ceil(SAMPLE_SECONDS / rough[name]) for name in steps}
    warm_ups = {name: int(rough[name] <= LONG_SECONDS) for name in steps}
    cost = sum(rough[name] * (repeats[name] + warm_ups[name]) for name in steps)
    order, rounds = list(steps), max(min_rounds, min(max_rounds, int(seconds / cost)))
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name in order:
            if warm_ups[name]:
                steps[name]()
            samples[name].append(time_once(steps[name], repeats[name]))
        order.reverse()  # No step is always first, or always behind the same one.
    quartiles = {name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()}
    return {name: Timing(median, lower, upper, rounds) for name, (lower, median, upper) in quartiles.items()}
