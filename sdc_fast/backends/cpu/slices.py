"""The rule for 3-D problems: whether 2-D kernels on slices beat torch's own 3-D convolution.

It builds on the 2-D estimates. Its constants come from timing both ways on some 800 random 3-D layers, on two cores.
"""

import math

from sdc_fast._core.problem import Problem
from sdc_fast.backends import aten
from sdc_fast.backends.base import Needs
from sdc_fast.backends.cpu import rule

# The lead that our estimate must have, for a forward pass alone and for a training step.
LEADS = (1.2, 1.0)
# For one small volume torch does not use oneDNN, and has no cost of calling it, but works this many times as long.
SMALL_VOLUME_SLOWDOWN = 2.2


def pays(problem: Problem, planar: Problem, needs: Needs) -> bool:
    p, taps, training = problem, problem.kernel_size[0], needs[0] or needs[1]
    depthwise = p.group_channels == 1 < p.groups
    ours = rule.costs(problem, needs)[0]
    # torch sums over the depth taps as it does over channels, and trains a depthwise layer as it does a grouped one.
    theirs = rule.costs(planar._replace(in_channels=max(taps, 1 + depthwise) * p.in_channels), needs)[1]
    small = p.batch == p.groups == 1 and p.in_channels * math.prod(p.in_size[:2]) <= aten.SMALL_IMAGE
    if small and min(p.kernel_size[1:]) <= 3:
        theirs = (theirs - _cost_of_calling(planar, needs)) * (SMALL_VOLUME_SLOWDOWN if max(p.stride) == 1 else 1)
    elif not depthwise:
        theirs *= _share_inside(p)
    return ours * LEADS[training] < theirs


def _cost_of_calling(planar: Problem, needs: Needs) -> float:
    """Return the part of the 2-D estimate that even a problem with no work has."""
    least = planar._replace(batch=min(planar.batch, 2), in_channels=1, out_channels=1, in_size=(1, 1), out_size=(1, 1))
    return rule.costs(least, needs)[1]


def _share_inside(p: Problem) -> float:
    """Return about what share of the slices that depth taps read are no padding. oneDNN skips the others."""
    reach = p.padding[0] / p.dilation[0]
    return max(1 - reach * (p.padding[0] + 1) / (p.kernel_size[0] * p.out_size[0] * p.stride[0]), 1 / p.kernel_size[0])
