"""The registered operators through which `torch.compile` reaches the backends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdc_fast import backends
from sdc_fast.backends import masked
from sdc_fast.modes import never_compiled
from sdc_fast.problem import Problem, Settings, describe

_describe_cached = functools.lru_cache(maxsize=1024)(describe)


def convolve(
    problem: Problem, backend: str, x: Tensor, w: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None
) -> Tensor:
    """Put the forward operator into the graph."""
    return torch.ops.sdc_fast.conv2d.default(x, w, bias, radius, scale, *pack(problem), backend)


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


@never_compiled
def _forward(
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


@never_compiled
def _backward(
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


def _forward_shape(x: Tensor, w: Tensor, bias: Any, radius: Tensor, scale: Any, *options: Any) -> Tensor:
    problem = describe(*_unpack(x, w, radius, *options[:3]))
    return problem.empty(problem.output_shape)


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


@never_compiled
def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:3]
    x, w, radius, scale = ctx.saved_tensors
    if torch.is_grad_enabled():  # A second derivative may follow, which the backward operator lacks.
        found = masked.backward(describe(*_unpack(x, w, radius, *ctx.options[:3])), dy, x, w, radius, scale, needs)
    else:
        found = torch.ops.sdc_fast.conv2d_backward.default(dy, x, w, radius, scale, needs, *ctx.options)
    return *(gradient if needed else None for gradient, needed in zip(found, needs, strict=True)), *[None] * 6


def _register(name: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    """Do what `torch.library.custom_op` does, without the checks that it repeats at every call."""
    tags = (torch.Tag.pt2_compliant_tag,)
    torch.library.define(name, torch.library.infer_schema(kernel, mutates_args=()), tags=tags)
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, shapes)


_register("sdc_fast::conv2d", _forward, _forward_shape)
_register("sdc_fast::conv2d_backward", _backward, _backward_shapes)
torch.library.register_autograd("sdc_fast::conv2d", _differentiate, setup_context=_save)
