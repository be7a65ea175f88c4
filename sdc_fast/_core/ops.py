"""The registered operators through which `torch.compile` reaches the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdc_fast._compat import never_compiled
from sdc_fast._core.gate import Gate
from sdc_fast._core.levels import RingTable
from sdc_fast._core.passes import passes_for, plain_backward, radius_gates
from sdc_fast._core.problem import Problem, describe
from sdc_fast.backends.base import Needs


def convolve(
    backend: str, problem: Problem, needs: Needs, x: Tensor, w: Tensor, bias: Any, levels: Tensor, rings: RingTable
) -> Tensor:
    """Put the forward operator into the graph."""
    return torch.ops.sdc_fast.conv2d.default(x, w, bias, levels, rings.values, *pack(backend, problem, needs))


def pack(backend: str, problem: Problem, needs: Needs) -> tuple[list[int], list[bool], str, float | None, str]:
    """Flatten what the operands' shapes do not say, since an operator takes no nested arguments."""
    integers = [*problem.stride, *problem.padding, *problem.dilation, problem.groups]
    switches = [bool(problem.channels_last), problem.bias, problem.whole, *needs]
    return integers, switches, problem.per, problem.tuning_rate, backend


def _unpack(
    x_shape: Any, w_shape: Any, dtype: torch.dtype, device: torch.device, integers: Any, switches: Any, *others: Any
) -> tuple[Problem, Needs]:
    rank = len(w_shape) - 2
    stride, padding, dilation = (tuple(integers[index * rank : (index + 1) * rank]) for index in range(3))
    channels_last, bias, whole, needs_x, needs_w, needs_bias = switches
    per, tuning_rate = others[:2]
    problem = describe(x_shape, w_shape, per, stride, padding, dilation, integers[-1], channels_last, dtype, device)
    return problem._replace(bias=bias, whole=whole, tuning_rate=tuning_rate), (needs_x, needs_w, needs_bias)


@functools.lru_cache(maxsize=1024)
def _unpack_with_gates(*arguments: Any) -> tuple[Problem, Needs, Gate, Gate]:
    """A graph saves levels and tables as it does any tensor, so here they too must pass a gate."""
    problem, needs = _unpack(*arguments)
    return problem, needs, *radius_gates(problem)


def _bind(x: Tensor, w: Tensor, levels: Tensor, table: Tensor, integers: Any, switches: Any, *others: Any) -> Any:
    problem, needs, admit_levels, admit_table = _unpack_with_gates(
        x.shape, w.shape, x.dtype, x.device, tuple(integers), tuple(switches), *others
    )
    levels, rings = admit_levels(levels).contiguous(), RingTable(admit_table(table).contiguous(), not problem.whole)
    return passes_for(others[2], problem, needs, levels, rings), levels, rings


@never_compiled
def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    levels: Tensor,
    table: Tensor,
    integers: Sequence[int],
    switches: Sequence[bool],
    per: str,
    tuning_rate: float | None,
    backend: str,
) -> Tensor:
    passes, levels, rings = _bind(x, w, levels, table, integers, switches, per, tuning_rate, backend)
    return passes.forward(x, w, bias, levels, rings)


@never_compiled
def _backward(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    levels: Tensor,
    table: Tensor,
    integers: Sequence[int],
    switches: Sequence[bool],
    per: str,
    tuning_rate: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three gradients, with an empty tensor for each that is not needed."""
    passes, levels, rings = _bind(x, w, levels, table, integers, switches, per, tuning_rate, backend)
    dx, dw, db = (dy.new_empty(0) if found is None else found for found in passes.backward(dy, x, w, levels, rings))
    return dx, dw, db


def _forward_shape(x: Tensor, w: Tensor, bias: Any, levels: Tensor, table: Tensor, *options: Any) -> Tensor:
    problem, _ = _unpack(x.shape, w.shape, x.dtype, x.device, *options)
    return problem.empty(problem.output_shape)


def _backward_shapes(
    dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, table: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    problem, needs = _unpack(x.shape, w.shape, x.dtype, x.device, *options)
    return (
        problem.empty(x.shape) if needs[0] else dy.new_empty(0),
        problem.empty(w.shape) if needs[1] else dy.new_empty(0),
        dy.new_empty(problem.out_channels if needs[2] else 0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, _, levels, table, *ctx.options = inputs
    ctx.save_for_backward(x, w, levels, table)


@never_compiled
def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:3]
    x, w, levels, table = ctx.saved_tensors
    integers, switches, *others = ctx.options
    if torch.is_grad_enabled():  # A second derivative may follow, which the backward operator lacks.
        problem, _ = _unpack(x.shape, w.shape, x.dtype, x.device, *ctx.options)
        found = plain_backward(problem, needs, dy, x, w, levels, RingTable(table))
    else:
        backward = torch.ops.sdc_fast.conv2d_backward.default
        found = backward(dy, x, w, levels, table, integers, [*switches[:3], *needs], *others)
    return *(gradient if needed else None for gradient, needed in zip(found, needs, strict=True)), *[None] * 7


def _register(name: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    """Do what `torch.library.custom_op` does, without the checks that it repeats at every call."""
    tags = (torch.Tag.pt2_compliant_tag,)
    torch.library.define(name, torch.library.infer_schema(kernel, mutates_args=()), tags=tags)
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, shapes)


_register("sdc_fast::conv2d", _forward, _forward_shape)
_register("sdc_fast::conv2d_backward", _backward, _backward_shapes)
torch.library.register_autograd("sdc_fast::conv2d", _differentiate, setup_context=_save)
