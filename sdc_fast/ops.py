"""The registered operators through which `torch.compile` reaches the backends."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdc_fast import backends
from sdc_fast.problem import Problem, Settings, describe

_describe_cached = functools.lru_cache(maxsize=1024)(describe)


def convolve(
    problem: Problem, backend: str, x: Tensor, w: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None
) -> Tensor:
    """Put the forward operator into the graph."""
    return forward_op(x, w, bias, radius, scale, *pack(problem), backend)


def pack(problem: Problem) -> tuple[list[int], float | None, bool]:
    """Flatten what the operands' shapes do not say, since an operator takes no nested arguments."""
    integers = [*problem.stride, *problem.padding, *problem.dilation, problem.groups, problem.radius_offset]
    return integers, problem.tuning_rate, problem.channels_last


def _unpack(
    x: Tensor, w: Tensor, radius: Tensor, packed: Sequence[int], tuning_rate: float | None, channels_last: bool
) -> tuple[Any, ...]:
    sh, sw, ph, pw, dh, dw, groups, radius_offset = packed
    settings = Settings((sh, sw), (ph, pw), (dh, dw), groups, radius_offset, tuning_rate)
    return x.shape, w.shape, radius.shape, settings, channels_last, x.dtype, x.device


@torch.library.custom_op("sdc_fast::conv2d", mutates_args=())
def forward_op(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    radius: Tensor,
    scale: Tensor | None,
    packed: Sequence[int],
    tuning_rate: float | None,
    channels_last: bool,
    backend: str,
) -> Tensor:
    problem = _describe_cached(*_unpack(x, w, radius, packed, tuning_rate, channels_last))
    return backends.select(backend, problem).forward(problem, x, w, radius, bias, scale)


@torch.library.custom_op("sdc_fast::conv2d_backward", mutates_args=())
def backward_op(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    scale: Tensor | None,
    needs: Sequence[bool],
    packed: Sequence[int],
    tuning_rate: float | None,
    channels_last: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three gradients, with an empty tensor for each that is not needed."""
    problem = _describe_cached(*_unpack(x, w, radius, packed, tuning_rate, channels_last))
    wanted = (needs[0], needs[1], needs[2])
    found = backends.select(backend, problem).backward(problem, dy, x, w, radius, scale, wanted)
    dx, dw, db = (dy.new_empty(0) if gradient is None else gradient for gradient in found)
    return dx, dw, db


@forward_op.register_fake
def _forward_shape(x: Tensor, w: Tensor, bias: Any, radius: Tensor, scale: Any, *options: Any) -> Tensor:
    problem = describe(*_unpack(x, w, radius, *options[:3]))
    return problem.empty(problem.output_shape)


@backward_op.register_fake
def _backward_shapes(
    dy: Tensor, x: Tensor, w: Tensor, radius: Tensor, scale: Any, needs: Sequence[bool], *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    problem = describe(*_unpack(x, w, radius, *options[:3]))
    return (
        problem.empty(x.shape) if needs[0] else dy.new_empty(0),
        problem.empty(w.shape) if needs[1] else dy.new_empty(0),
        dy.new_empty(problem.out_channels if needs[2] else 0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, radius, scale, *ctx.options = inputs
    ctx.save_for_backward(x, w, radius, scale)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:3]
    found = backward_op(dy, *ctx.saved_tensors, needs, *ctx.options)
    return *(gradient if needed else None for gradient, needed in zip(found, needs, strict=True)), *[None] * 6


forward_op.register_autograd(_differentiate, setup_context=_save)
