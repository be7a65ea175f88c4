"""The variant for layers that `auto` leaves to oneDNN: one call of ours masks the weight, and torch convolves.

`masked` gives the same results from five small operations. After a convolution has emptied the caches, those cost more
than a plain mask does.
"""

import torch
from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
from sdc_fast.backends import aten
from sdc_fast.backends.base import Backward, Forward, Gradients, Needs
from sdc_fast.backends.cpu import launch

VARIANT = "onednn"


def fallback(problem: Problem) -> str | None:
    """Name the variant to run where our kernels do not pay, or return None if `masked` is better.

    It is where no single mask is needed, and where torch's convolution needs more help than a mask.
    """
    plain = problem.per == "sample" or problem.whole
    awkward = problem.dtype == torch.float16 or aten.needs_float32(problem) or aten.needs_channels_first(problem)
    return None if plain or awkward else VARIANT


def _options(problem: Problem) -> tuple[object, ...]:
    return (problem.stride, problem.padding, problem.dilation, False, (0, 0), problem.groups)


def plan_forward(problem: Problem) -> Forward:
    mask, memory_format = launch.plan_mask(problem), problem.memory_format
    convolve, options = torch.ops.aten.convolution.default, _options(problem)

    def forward(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        return convolve(x, mask(w, levels, rings), bias, *options).contiguous(memory_format=memory_format)

    return forward


def plan_backward(problem: Problem, needs: Needs) -> Backward:
    mask, memory_format = launch.plan_mask(problem), problem.memory_format
    differentiate = torch.ops.aten.convolution_backward.default
    options = ((problem.out_channels,) if needs[2] else None, *_options(problem), needs)

    def backward(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        # Without an input gradient only the kernel's shape is read.
        dx, dw, db = differentiate(dy, x, mask(w, levels, rings) if needs[0] else w, *options)
        return (
            dx.contiguous(memory_format=memory_format) if needs[0] else None,
            mask(dw, levels, rings) if needs[1] else None,
            db if needs[2] else None,
        )

    return backward
