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
