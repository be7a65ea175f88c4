"""The fixed rule: which algorithm takes a pass, and whether it beats torch's own convolution."""

import functools

import torch

from sdc_fast.backends.cpu.launch import LANES, instruction_set
from sdc_fast.backends.protocol import Pass
from sdc_fast.problem import Problem


@functools.lru_cache(maxsize=3072)
def variants(problem: Problem, which: Pass) -> tuple[str, ...]:
    p = problem
    winograd = p.kernel_size in ((3, 3), (5, 5)) and p.stride == p.dilation == (1, 1)
    winograd &= p.per != "sample" or p.dtype == torch.float32
    dense = ("winograd", "direct") if winograd else ("direct",)
    if p.groups > 1 and min(p.group_channels, p.group_filters) < 2 * LANES[instruction_set()]:
        return ("depthwise", *dense)
    return dense


def pays(problem: Problem, which: Pass) -> bool:
    return True
