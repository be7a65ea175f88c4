"""The algorithms of csrc/cpu/depthwise, and the work that each does."""

import math

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import ceil_div

ALGORITHMS = ("depthwise",)
PRICES = {"depthwise": {"product": 0.19, "move": 3.6, "weight": 21, "scatter": 4.9, "row": 6.4, "call": 42e3}}


def counts(problem: Problem, lanes: int) -> dict[str, dict[str, float]]:
    """Count the work of each algorithm that can take the problem, on vectors of ``lanes`` numbers."""
    p, channels, filters = problem, problem.group_channels, problem.group_filters
    if p.groups == 1 or min(channels, filters) >= 2 * lanes:
        return {}
    blocks = ceil_div(p.groups, lanes)
    inputs, outputs = p.batch * math.prod(p.in_size), p.batch * math.prod(p.out_size)
    moves = blocks * (inputs * channels + outputs * filters)
    scattered = p.channels_last and (channels * filters > 1 or p.groups < lanes)
    return {
        "depthwise": {
            "product": blocks * outputs * p.taps * channels * filters,
            "move": moves,
            "weight": blocks * p.taps * channels * filters,
            "scatter": moves * scattered,
            "row": blocks * p.batch * p.out_size[0] * p.kernel_size[0] * channels * filters,
            "call": 1,
        }
    }
