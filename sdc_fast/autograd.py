"""Derivatives, once for all backends.

The convolution y(x, w) and its gradients dx(dy, w) and dw(dy, x) are bilinear and are each other's derivatives,
so higher orders and forward mode need no further kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import Function

from sdc_fast import backends
from sdc_fast.backends import masked
from sdc_fast.backends.protocol import Gradients, Needs
from sdc_fast.modes import needs_plain_ops, never_compiled
from sdc_fast.problem import Problem


@never_compiled
def convolve(
    problem: Problem, backend: str, x: Tensor, w: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None
) -> Tensor:
    """Run the forward pass, recording it if anything may differentiate it."""
    runner = backends.select(backend, problem)
    # torch differentiates masked's operations itself, in less host time than a Python backward pass takes.
    if runner is not masked and _differentiating():
        return _Convolution.apply(x, w, bias, radius, scale, problem, backend)
    return runner.forward(problem, x, w, radius, bias, scale)


def _differentiating() -> bool:
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def _output(ctx: Any, x: Tensor, w: Tensor, radius: Tensor, scale: Tensor | None) -> Tensor:
    if needs_plain_ops(ctx.backend, x, w):
        return masked.forward(ctx.problem, x, w, radius, None, scale)
    return convolve(ctx.problem, ctx.backend, x, w, radius, None, scale)


def _gradients(
    ctx: Any, dy: Tensor, x: Tensor, w: Tensor, radius: Tensor, scale: Tensor | None, needs: Needs
) -> Gradients:
    problem = ctx.problem
    if needs_plain_ops(ctx.backend, dy, x, w):
        return masked.backward(problem, dy, x, w, radius, scale, needs)
    if not _differentiating():
        return backends.select(ctx.backend, problem).backward(problem, dy, x, w, radius, scale, needs)
    dx = _Gradient.apply(dy, x.detach(), w, radius, scale, problem, ctx.backend, 0) if needs[0] else None
    dw = _Gradient.apply(dy, x, w.detach(), radius, scale, problem, ctx.backend, 1) if needs[1] else None
    return dx, dw, dy.sum((0, 2, 3)) if needs[2] else None


def _remember(ctx: Any, problem: Problem, backend: str, *tensors: Tensor | None) -> None:
    ctx.problem, ctx.backend = problem, backend
    ctx.save_for_backward(*tensors)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors)


class _Convolution(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        radius: Tensor,
        scale: Tensor | None,
        problem: Problem,
        backend: str,
    ) -> Tensor:
        _remember(ctx, problem, backend, x, w, radius, scale)
        return backends.select(backend, problem).forward(problem, x, w, radius, bias, scale)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, w, radius, scale = ctx.saved_tensors
        return *_gradients(ctx, grads[0], x, w, radius, scale, ctx.needs_input_grad[:3]), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x, w, radius, scale = ctx.saved_tensors
        x_dot, w_dot, bias_dot = tangents[:3]
        y_dot = _output(ctx, x_dot, w, radius, scale) + _output(ctx, x, w_dot, radius, scale)
        return y_dot if bias_dot is None else y_dot + bias_dot[:, None, None]


class _Gradient(Function):
    """dx(dy, w) if ``which`` is 0, dw(dy, x) if it is 1. The other operand only lends its shape."""

    @staticmethod
    def forward(
        ctx: Any,
        dy: Tensor,
        x: Tensor,
        w: Tensor,
        radius: Tensor,
        scale: Tensor | None,
        problem: Problem,
        backend: str,
        which: int,
    ) -> Tensor | None:
        _remember(ctx, problem, backend, dy, x, w, radius, scale)
        ctx.which, ctx.needs = which, (which == 0, which == 1, False)
        return backends.select(backend, problem).backward(problem, dy, x, w, radius, scale, ctx.needs)[which]

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        dy, x, w, radius, scale = ctx.saved_tensors
        x, w = (grads[0], w) if ctx.which == 0 else (x, grads[0])
        needs_dy, needs_x, needs_w = ctx.needs_input_grad[:3]
        d_dy = _output(ctx, x, w, radius, scale) if needs_dy else None
        dx, dw, _ = _gradients(ctx, dy, x, w, radius, scale, (needs_x, needs_w, False))
        return d_dy, dx, dw, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        dy, x, w, radius, scale = ctx.saved_tensors
        dy_dot, x_dot, w_dot = tangents[:3]
        first: Any = _gradients(ctx, dy_dot, x, w, radius, scale, ctx.needs)[ctx.which]
        return first + _gradients(ctx, dy, x_dot, w_dot, radius, scale, ctx.needs)[ctx.which]
