"""Schedules for `RateScheduler`: functions from the step to a factor on each layer's rate. All can be pickled."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable

Schedule = Callable[[int], float]


def linear(steps: float) -> Schedule:
    """Rise from 0 to 1 over ``steps``, and stay there.

    Example:
        >>> [linear(4)(step) for step in (0, 1, 4, 9)]
        [0.0, 0.25, 1.0, 1.0]
    """
    return functools.partial(_linear, _check_steps(steps))


def piecewise(milestones: Iterable[float]) -> Schedule:
    """Rise from 0 to 1 in equal jumps, one at each milestone.

    Example:
        >>> [piecewise([10, 20])(step) for step in (9, 10, 20)]
        [0.0, 0.5, 1.0]
    """
    if not isinstance(milestones, Iterable):
        raise TypeError(f"milestones must be a list of steps, got {milestones!r}")
    ordered = tuple(sorted(milestones))
    if not ordered or not all(0 <= milestone < math.inf for milestone in ordered):
        raise ValueError(f"milestones must be one or more steps, none negative, got {list(ordered)}")
    return functools.partial(_piecewise, ordered)


def exponential(steps: float) -> Schedule:
    """Follow ``1 - exp(-10 * step / steps)``, as curriculum dropout does (Morerio et al., 2017).

    Example:
        >>> [round(exponential(100)(step), 3) for step in (0, 10, 100)]
        [0.0, 0.632, 1.0]
    """
    return functools.partial(_exponential, _check_steps(steps))


def cool_down(schedule: Schedule, steps: float, share: float = 0.05) -> Schedule:
    """Follow ``schedule``, but give 0 for the last ``share`` of a run of ``steps``, and after it.

    BatchNorm's running statistics then settle on the whole kernels that evaluation uses.

    Example:
        >>> [cool_down(linear(80), 100)(step) for step in (40, 94, 95, 100)]
        [0.5, 1.0, 0.0, 0.0]
    """
    if not 0 <= share <= 1:
        raise ValueError(f"share must be between 0 and 1, got {share!r}")
    # Without the rounding, (1 - 0.7) * 10 would lie just past step 3.
    start = round((1 - share) * _check_steps(steps), 6)
    return functools.partial(_cool_down, check_schedule(schedule), start)


def check_schedule(schedule: Schedule) -> Schedule:
    if not callable(schedule):
        raise TypeError(f"schedule must be a function of the step, such as schedules.linear(n), got {schedule!r}")
    return schedule


def _check_steps(steps: float) -> float:
    if not 0 < steps < math.inf:
        raise ValueError(f"steps must be positive and finite, got {steps!r}")
    return steps


def _linear(steps: float, step: int) -> float:
    return min(step / steps, 1.0)


def _piecewise(milestones: tuple[float, ...], step: int) -> float:
    return bisect.bisect_right(milestones, step) / len(milestones)


def _exponential(steps: float, step: int) -> float:
    return 1 - math.exp(-10 * step / steps)


def _cool_down(schedule: Schedule, start: float, step: int) -> float:
    return schedule(step) if step < start else 0.0
