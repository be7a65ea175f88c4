"""Derivatives, once for all backends.

The convolution y(x, w) and its gradients dx(dy, w) and dw(dy, x) are bilinear and are each other's derivatives,
so higher orders and forward mode need no further kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from sdc_fast._compat import direct_apply, in_forward_mode, never_compiled
from sdc_fast._core.levels import RingTable
from sdc_fast._core.passes import NO_GRADIENTS, Passes, passes_for, plain_backward, plain_forward
from sdc_fast._core.watchers import is_traced, needs_plain_ops
from sdc_fast.backends.base import Forward, Gradients, Needs, bias_gradient

# All of a call that is not differentiated. Levels and tables are the package's own and never change, so they need not
# be saved as tensors are, and no saved-tensor hook can alter them.
Call = tuple[Passes, Tensor, RingTable]


def differentiable(passes: Passes) -> Forward:
    """Return the forward pass, recorded if anything may differentiate it."""
    records = any(passes.needs)

    @never_compiled
    def convolve(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        if not (records or in_forward_mode()):
            return passes.forward(x, w, bias, levels, rings)
        if rings.volatile:  # The backward pass may be a later graph.
            rings = rings.snapshot()
        return _record_convolution(x, w, bias, (passes, levels, rings))

    return convolve


def gradients_wanted(x: Tensor, w: Tensor, bias: Tensor | None) -> Needs:
    if not torch.is_grad_enabled():
        return NO_GRADIENTS
    return x.requires_grad, w.requires_grad, bias is not None and bias.requires_grad


def _output(call: Call, x: Tensor, w: Tensor) -> Tensor:
    """y(x, w) without the bias, itself differentiable."""
    passes, levels, rings = call
    problem = passes.problem._replace(bias=False)
    if needs_plain_ops(passes.backend, x, w):
        return plain_forward(problem, x, w, None, levels, rings)
    unbiased = passes_for(passes.backend, problem, gradients_wanted(x, w, None), levels, rings)
    return differentiable(unbiased)(x, w, None, levels, rings)


def _gradients(call: Call, dy: Tensor, x: Tensor, w: Tensor, needs: Needs) -> Gradients:
    """The gradients, themselves differentiable."""
    passes, levels, rings = call
    if needs_plain_ops(passes.backend, dy, x, w):
        return plain_backward(passes.problem, needs, dy, x, w, levels, rings)
    dx = _Gradient.apply(dy, x.detach(), w, call, 0) if needs[0] else None
    dw = _Gradient.apply(dy, x, w.detach(), call, 1) if needs[1] else None
    return dx, dw, bias_gradient(dy) if needs[2] else None


class _Convolution(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        passes, levels, rings = ctx.call = call
        ctx.save_for_backward(x, w)
        if in_forward_mode():
            ctx.save_for_forward(x, w)
        return passes.forward(x, w, bias, levels, rings)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, w = ctx.saved_tensors
        passes, levels, rings = ctx.call
        if torch.is_grad_enabled() or in_forward_mode() or is_traced():
            return *_gradients(ctx.call, grads[0], x, w, passes.needs), None
        return *passes.backward(grads[0], x, w, levels, rings), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x, w = ctx.saved_tensors
        x_dot, w_dot, bias_dot = tangents[:3]
        y_dot = _output(ctx.call, x_dot, w) + _output(ctx.call, x, w_dot)
        return y_dot if bias_dot is None else y_dot + bias_dot.view(-1, *[1] * (w.dim() - 2))


_record_convolution = direct_apply(_Convolution)


class _Gradient(Function):
    """dx(dy, w) if ``which`` is 0, dw(dy, x) if it is 1. The other operand only lends its shape."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, call: Call, which: int) -> Tensor | None:
        passes, levels, rings = ctx.call = call
        ctx.which, ctx.needs = which, (which == 0, which == 1, False)
        ctx.save_for_backward(dy, x, w)
        ctx.save_for_forward(dy, x, w)
        alone = passes_for(passes.backend, passes.problem, ctx.needs, levels, rings)
        return alone.backward(dy, x, w, levels, rings)[which]

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        dy, x, w = ctx.saved_tensors
        x, w = (grads[0], w) if ctx.which == 0 else (x, grads[0])
        needs_dy, needs_x, needs_w = ctx.needs_input_grad[:3]
        d_dy = _output(ctx.call, x, w) if needs_dy else None
        dx, dw, _ = _gradients(ctx.call, dy, x, w, (needs_x, needs_w, False))
        return d_dy, dx, dw, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        dy, x, w = ctx.saved_tensors
        dy_dot, x_dot, w_dot = tangents[:3]
        first: Any = _gradients(ctx.call, dy_dot, x, w, ctx.needs)[ctx.which]
        return first + _gradients(ctx.call, dy, x_dot, w_dot, ctx.needs)[ctx.which]
