"""A plan behind its gates. Eager autograd and the compiled operators both reach the kernels through it."""

import torch
from torch import Tensor

from sdc_fast._core import memo
from sdc_fast._core.arguments import with_flags
from sdc_fast._core.gate import Closed, Gate
from sdc_fast._core.levels import RingTable, level_shape
from sdc_fast._core.problem import Problem
from sdc_fast._core.watchers import needs_plain_ops
from sdc_fast._dispatch import select
from sdc_fast._dispatch.plan import Plan, bind_backward, first_choices
from sdc_fast.backends import masked
from sdc_fast.backends.base import Gradients, Needs, Pass
from sdc_fast.rings import scale_dtype

NO_GRADIENTS = (False, False, False)


def radius_gates(problem: Problem) -> tuple[Gate, Gate]:
    """Return the gates of the levels and of the ring table's values."""
    shape, device = level_shape(problem.per, problem.batch, problem.weight_shape), problem.device
    table = Gate("ring table", (2, problem.outer_ring + 1), scale_dtype(problem.dtype), device)
    return Gate("radii", shape, torch.float32, device), table


class Passes:
    """The forward pass of a problem, and the gradients in ``needs``.

    Levels and ring tables are the package's own tensors. Whoever hands them in has put them through `radius_gates`.
    """

    def __init__(self, backend: str, problem: Problem, needs: Needs, plan: Plan) -> None:
        self.backend, self.problem, self.needs, self.plan = backend, problem, needs, plan
        self._forward, self._backward = plan.forward, plan.backward
        self._x = Gate("input", problem.input_shape, problem.dtype, problem.device)
        self._w = Gate("weight", problem.weight_shape, problem.dtype, problem.device)
        self._bias = Gate("bias", (problem.out_channels,), problem.dtype, problem.device)
        self._dy = Gate("output gradient", problem.output_shape, problem.dtype, problem.device)

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        try:
            return self._forward(self._x(x), self._w(w), None if bias is None else self._bias(bias), levels, rings)
        except Closed:
            needs_plain_ops(self.backend, x, w, bias)
        return plain_forward(self.problem, x, w, bias, levels, rings)

    def backward(self, dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        try:
            return self._backward(self._dy(dy), self._x(x), self._w(w), levels, rings)
        except Closed:
            needs_plain_ops(self.backend, dy, x, w)
        return plain_backward(self.problem, self.needs, dy, x, w, levels, rings)


def passes_for(backend: str, problem: Problem, needs: Needs, levels: Tensor, rings: RingTable) -> Passes:
    """Look up or make the passes of a problem that is described already."""
    key = (backend, problem, needs, memo.flags(levels))
    if entries := memo.find(key):
        return entries[0][1]()
    problem = with_flags(problem)
    passes = Passes(backend, problem, needs, select.select(backend, problem, needs, (levels, rings)))
    return memo.keep(key, lambda: True, lambda: passes, passes.plan.lasts)()


def plain_forward(
    problem: Problem, x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable
) -> Tensor:
    return masked.forward(problem, masked.variants(problem, Pass.FORWARD)[0], x, w, bias, levels, rings)


def plain_backward(
    problem: Problem, needs: Needs, dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable
) -> Gradients:
    return bind_backward(problem, first_choices("masked", problem), needs)(dy, x, w, levels, rings)
