"""The fixed rule: which algorithm takes a problem, and whether it beats torch's own convolution.

Each way of running a training step has a cost that is linear in a few counts of vector operations. The prices are
nanoseconds on two Zen 3 cores, fitted by non-negative least squares, on relative error, to the times from
``python -m benchmarks.sweep --seed 0 --count 300 --variants``. Only their ratios matter.
"""

import functools
import math

import torch

from sdc_fast._core.problem import Problem
from sdc_fast.backends import aten
from sdc_fast.backends.base import Needs, Pass
from sdc_fast.backends.cpu import depthwise
from sdc_fast.backends.cpu.launch import LANES, instruction_set

PRICES = {
    "direct": {"product": 0.055, "run": 0.069, "move": 7.1, "weight": 3.4, "pixel": 2.0, "group": 3100, "call": 41e3},
    "winograd": {"product": 2.8, "move": 170, "weight": 63, "call": 46e3},
    **depthwise.PRICES,
    "masked": {"product": 0.089, "run": 0.7, "move": 3.4, "weight": 14, "call": 1.2e6},  # On channels-last maps.
}
PRICES["direct-by-sample"] = PRICES["direct"]
# The estimates are rough, and `masked` is never far from the baseline, so a doubtful case needs a lead. It needs more
# on the dense kernels with at most FEW_CHANNELS, for which oneDNN has special ones. These, and the price of a masked
# call, left the least shortfall below the floor on some 600 doubtful shapes.
LEAD, FEW_CHANNELS_LEAD, FEW_CHANNELS = 1.7, 3.5, 4
# Winograd's 6x6 points give a tile of this side for each kernel size.
TILES = {
    (3, 3): (4, 4),
    (5, 5): (4, 4),
    (7, 7): (3, 3),
    (1, 3): (1, 6),
    (1, 5): (1, 4),
    (1, 7): (1, 2),
    (3, 1): (6, 1),
    (5, 1): (4, 1),
    (7, 1): (2, 1),
}


def counts(problem: Problem) -> dict[str, dict[str, float]]:
    """Count the work of each algorithm that can take the problem, and of torch's convolution."""
    p, lanes = problem, LANES[instruction_set()]

    def vectors(count: int) -> int:
        return math.ceil(count / lanes)

    channels, filters, taps = p.group_channels, p.group_filters, math.prod(p.kernel_size)
    inputs, outputs = p.batch * math.prod(p.in_size), p.batch * math.prod(p.out_size)
    # Two passes have filters in the lanes, and the input gradient has channels there.
    products = p.groups * (2 * channels * vectors(filters) + filters * vectors(channels))
    dense: dict[str, float] = {
        "product": outputs * taps * products,
        "run": outputs * taps * p.groups * (vectors(channels) + vectors(filters)),
        "move": p.groups * (inputs * vectors(channels) + outputs * vectors(filters)),
        "weight": taps * products,
        "call": 1,
    }
    found = {"direct": {**dense, "pixel": p.groups * (inputs + outputs), "group": p.groups}}
    if p.per == "sample":
        found["direct-by-sample"] = {**found["direct"], "weight": dense["weight"] * p.batch}
    side = TILES.get(p.kernel_size)
    # Per-sample radii add a second pass to Winograd's result, which a narrower dtype would round twice.
    if (
        side
        and p.stride == (1, 1)
        and all(k == 1 or a % d == 0 for k, a, d in zip(p.kernel_size, p.padding, p.dilation, strict=True))
        and (p.per != "sample" or p.dtype == torch.float32)
    ):
        tiles = p.batch * math.ceil(p.out_size[0] / side[0]) * math.ceil(p.out_size[1] / side[1])
        transforms = tiles * p.groups * (vectors(channels) + vectors(filters))
        found["winograd"] = {"product": tiles * products, "move": transforms, "weight": products, "call": 1}
    found |= depthwise.counts(p, lanes)
    share = vectors(p.groups) / p.groups if channels == 1 else 1  # oneDNN too puts depthwise groups in the lanes.
    found["masked"] = {**{kind: count * share for kind, count in dense.items()}, "call": 1}
    return found


@functools.lru_cache(maxsize=1024)
def costs(problem: Problem) -> dict[str, float]:
    return {
        name: sum(PRICES[name][kind] * count for kind, count in work.items()) for name, work in counts(problem).items()
    }


@functools.lru_cache(maxsize=3072)
def variants(problem: Problem, which: Pass) -> tuple[str, ...]:
    estimates = costs(problem)
    return tuple(sorted(estimates.keys() - {"masked"}, key=lambda name: (estimates[name], name)))


def pays(problem: Problem, needs: Needs) -> bool:
    best, estimates = variants(problem, Pass.FORWARD)[0], costs(problem)
    if problem.dtype != torch.float32 and aten.uses_onednn(problem.dtype):
        return best in depthwise.ALGORITHMS  # oneDNN has instructions for dense products in this dtype.
    return problem.per == "sample" or _lead(problem, best) * estimates[best] < estimates["masked"]


def _lead(problem: Problem, algorithm: str) -> float:
    """oneDNN can keep up where we reuse little of what we copy or fill few lanes, above all on channels-last maps."""
    p, taps = problem, math.prod(problem.kernel_size)
    little_reuse = taps <= 4 or taps <= math.prod(p.stride)
    few_channels = algorithm not in depthwise.ALGORITHMS and min(p.group_channels, p.group_filters) <= FEW_CHANNELS
    if p.channels_last:
        doubtful = little_reuse or not _fills_lanes(p)
    elif algorithm in depthwise.ALGORITHMS:
        doubtful = little_reuse and p.group_channels > 1
    else:
        doubtful = p.group_channels <= FEW_CHANNELS and taps >= 25
    return 0 if not doubtful else FEW_CHANNELS_LEAD if few_channels else LEAD


def _fills_lanes(problem: Problem) -> bool:
    lanes = LANES[instruction_set()]
    if problem.group_channels == 1:
        return problem.groups >= lanes
    widths = (problem.group_channels, problem.group_filters)
    return all(width >= 2 * lanes and width >= 0.85 * lanes * math.ceil(width / lanes) for width in widths)
