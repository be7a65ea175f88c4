"""Triton kernels for NVIDIA cards of compute capability 8.0 and up. Triton is imported at the first problem."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem
from sdc_fast.backends import _unported
from sdc_fast.backends.base import Gradients, Needs, Pass, Picks
from sdc_fast.backends.triton import device, tiles

if TYPE_CHECKING:
    from sdc_fast.backends.triton.plans import BackwardPlan, ForwardPlan


def refusal(problem: Problem) -> str | None:
    if problem.per == "both":
        return "its kernels take radii that vary by sample or by connection, but not by both"
    return device.refusal(problem.device, problem.dtype)


def variants(problem: Problem, which: Pass) -> Sequence[str]:
    return tuple(tiles.offers(problem, which, _uses_tf32(problem)))


def forward(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    variant: str | None = None,
) -> Tensor:
    plan = _forward_plan(problem, _uses_tf32(problem), variant, bias is None, scale is None)
    with torch.cuda.device_of(x):
        return plan(x, w, radius, bias, scale)


def backward(
    problem: Problem,
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    scale: Tensor | None,
    needs: Needs,
    picks: Picks = (None, None),
) -> Gradients:
    if not (needs[0] or needs[1]):
        return None, None, dy.sum((0, 2, 3)) if needs[2] else None
    plan = _backward_plan(problem, _uses_tf32(problem), picks, needs, scale is None)
    with torch.cuda.device_of(dy):
        return plan(dy, x, w, radius, scale)


def _uses_tf32(problem: Problem) -> bool:
    return problem.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


# A plan keeps the kernels that its first call compiled, so which operands are absent is part of its key.
@functools.lru_cache(maxsize=1024)
def _forward_plan(problem: Problem, tf32: bool, variant: str | None, *absent: bool) -> "ForwardPlan":
    from sdc_fast.backends.triton.plans import ForwardPlan

    return ForwardPlan(problem, tf32, variant)


@functools.lru_cache(maxsize=1024)
def _backward_plan(problem: Problem, tf32: bool, picks: Picks, needs: Needs, *absent: bool) -> "BackwardPlan":
    from sdc_fast.backends.triton.plans import BackwardPlan

    return BackwardPlan(problem, tf32, picks, needs)


plan_forward, plan_backward = _unported.plans(forward, backward)
