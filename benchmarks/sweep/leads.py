"""Fits the lead that our estimate needs over `masked`'s, from whole calls on layers where the two are close."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.run.timing import FLOOR_RATIO, FLOOR_SECONDS
from benchmarks.sweep.shapes import Shape
from sdc_fast.backends import aten, cpu
from sdc_fast.backends.cpu import rule

# The choice is in doubt unless `masked` is estimated to take this many times as long.
CLOSE = 2.0
# A shape below the floor is as bad as giving up a factor of e on this many, and worse the further below it is. Timings
# are noisy, so that cost sets in gradually, between these shares of the floor's allowance.
PENALTY, DEPTH_WEIGHT, RAMP = 24.0, 16.0, (0.5, 1.7)
# What a gain counts on a usual layer, and on an odd one. Few people run those, and their estimates err most.
USUAL_GAIN, ODD_GAIN = 4.0, 0.4
# `masked` is level with the baseline, but for about this much Python, on cold caches, in a step that draws.
MASKED_HOST_SECONDS = 16e-6
# Few shapes fall below the floor, too few to say much of each trait. So leads keep near 1, but for that of the broadest
# trait, and the overheads keep near their start. Cross-validation finds more such shapes with a weaker pull.
PULL = 5000.0


class Race(NamedTuple):
    """A close shape: the estimates, in nanoseconds, and how much more our kernels were worth than `masked`."""

    traits: list[str]
    training: bool
    ours: float
    masked: float
    advantage: float


def worth(seconds: float, baseline: float, importance: float = 1) -> float:
    """A gain counts by the layer's ``importance``, and a time below the floor is as bad on any layer."""
    allowance = max(baseline / FLOOR_RATIO - baseline, FLOOR_SECONDS)
    below = ((seconds - baseline) / allowance - RAMP[0]) / (RAMP[1] - RAMP[0])
    gain = math.log(baseline / seconds)
    return importance * gain - PENALTY * min(max(below, 0), 1) * (1 - DEPTH_WEIGHT * gain)


def compare(shape: Shape) -> tuple[float, float]:
    return rule.compare(shape.problem(), (shape.training,) * 3)


def is_close(shape: Shape) -> bool:
    (ours, masked), p = compare(shape), shape.problem()
    needs_lead = p.per != "sample" and not aten.needs_float32(p)
    return needs_lead and masked < CLOSE * ours and cpu.refusal(p) is None


def race_of(shape: Shape, seconds: dict[str, float]) -> Race:
    p = shape.problem()
    importance = ODD_GAIN if rule.oddities(p) and not rule.is_image_stem(p) else USUAL_GAIN
    baseline = seconds["baseline"]
    masked = baseline + MASKED_HOST_SECONDS * (shape.training and shape.rate is not None)
    advantage = worth(seconds["cpu"], baseline, importance) - worth(masked, baseline, importance)
    return Race(rule.traits(p, (shape.training,) * 3), shape.training, *compare(shape), advantage)


def fit_leads(races: Sequence[Race]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Return each trait's lead and each choice's overheads, by a logistic regression weighted by what is at stake."""
    names = sorted({trait for race in races for trait in race.traits})
    has = torch.tensor([[name in race.traits for name in names] for race in races], dtype=torch.float64)
    estimates = torch.tensor([(race.ours, race.masked) for race in races], dtype=torch.float64)
    advantage = torch.tensor([race.advantage for race in races], dtype=torch.float64)
    training = torch.tensor([int(race.training) for race in races])
    bases = {race.traits[0] for race in races}
    pulled = torch.tensor([name not in bases for name in names])
    # All are logarithms. The overheads start at 10 us.
    leads, overheads, slope = unknowns = [
        torch.full(size, start, dtype=torch.float64, requires_grad=True)
        for size, start in (((len(names),), 0), ((2, 2), math.log(1e4)), ((), 2))
    ]

    def loss(cost: Callable[[Tensor], Tensor]) -> Tensor:
        leads.grad = overheads.grad = slope.grad = None
        ours, masked = (estimates + overheads.exp()[training]).log().unbind(1)
        margins = (masked - ours - has @ leads) * slope.exp() * advantage.sign()
        doubts = PULL * (leads[pulled].square().sum() + (overheads - math.log(1e4)).square().sum())
        total = doubts + (advantage.abs() * cost(-margins)).sum()
        total.backward()
        return total

    # The logistic loss finds the right region, but one slow layer that no lead avoids raises them all. A bounded cost
    # then undoes that; by itself it ends in poor local minima.
    for cost, free in ((F.softplus, unknowns), (lambda error: 2 * error.sigmoid(), [leads])):
        torch.optim.LBFGS(free, max_iter=500, line_search_fn="strong_wolfe").step(functools.partial(loss, cost))
    nanoseconds = overheads.exp().round(decimals=-2).T.tolist()
    return (
        {name: lead for name, lead in zip(names, leads.exp().round(decimals=2).tolist(), strict=True) if lead != 1},
        dict(zip(("cpu", "masked"), nanoseconds, strict=True)),
    )
