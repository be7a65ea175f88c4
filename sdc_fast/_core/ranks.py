"""1-D and 3-D convolutions on the 2-D kernels.

1-D is 2-D with a height of 1. 3-D is a sum over the depth taps of 2-D convolutions, with all slices as one batch.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Forward
from sdc_fast.rings import outer_ring, scale_dtype


def planar(problem: Problem) -> Problem:
    """Return the 2-D problem that kernels run for this one."""
    p = problem
    if p.rank == 1:
        return p._replace(
            in_size=(1, *p.in_size),
            out_size=(1, *p.out_size),
            kernel_size=(1, *p.kernel_size),
            stride=(1, *p.stride),
            padding=(0, *p.padding),
            dilation=(1, *p.dilation),
        )
    if p.rank == 3:
        return p._replace(
            batch=p.batch * p.out_size[0],
            in_size=p.in_size[1:],
            out_size=p.out_size[1:],
            kernel_size=p.kernel_size[1:],
            stride=p.stride[1:],
            padding=p.padding[1:],
            dilation=p.dilation[1:],
            bias=False,
        )
    return p


def lift(problem: Problem, convolve: Forward) -> Forward:
    """Turn a differentiable convolution for `planar`'s problem into one for this problem."""
    if problem.rank == 2:
        return convolve
    return (
        functools.partial(_as_one_row, convolve)
        if problem.rank == 1
        else functools.partial(_by_slices, problem, convolve)
    )


def _as_one_row(
    convolve: Forward, x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable
) -> Tensor:
    return convolve(x.unsqueeze(2), w.unsqueeze(2), bias, levels.unsqueeze(-1), rings).squeeze(2)


def _by_slices(
    problem: Problem, convolve: Forward, x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable
) -> Tensor:
    depth, taps, stride, padding, dilation = (
        sizes[0] for sizes in (problem.out_size, problem.kernel_size, problem.stride, problem.padding, problem.dilation)
    )
    slices = F.pad(x.permute(2, 0, 1, 3, 4), (0, 0, 0, 0, 0, 0, 0, 0, padding, padding))
    levels = levels[..., 0]
    if problem.per in ("sample", "both"):
        levels = levels.repeat(depth, 1, 1, 1, 1)
    planar_rings = torch.arange(outer_ring(problem.kernel_size[1:]) + 1, device=problem.device)
    total = None
    for tap in range(taps):
        # A tap's ring is the larger of its ring in the slice and the slice's own.
        table = RingTable(
            rings.values[:, planar_rings.clamp(min=abs(2 * tap - taps + 1) // 2)].contiguous(), rings.scaled
        )
        inputs = slices[tap * dilation : tap * dilation + (depth - 1) * stride + 1 : stride].flatten(0, 1)
        part = convolve(inputs, w[:, :, tap], None, levels, table)
        total = part.to(scale_dtype(problem.dtype)) if total is None else total + part
    assert total is not None
    if bias is not None:
        total = total + bias[:, None, None]
    y = total.unflatten(0, (depth, problem.batch)).permute(1, 2, 0, 3, 4)
    return y.to(problem.dtype, memory_format=problem.memory_format, copy=True)
