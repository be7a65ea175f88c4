"""Masks a weight for `masked` in one pass over it, and its gradient in one more.

Plain operations take two passes each way, and four for a 16-bit weight, which they widen and narrow again.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from sdc_fast._compat import direct_apply, empty_on_cpu, in_forward_mode, never_compiled
from sdc_fast._core.gate import Closed, Gate
from sdc_fast._core.levels import RingTable, rings_of_taps
from sdc_fast._core.problem import Problem
from sdc_fast._core.watchers import is_traced
from sdc_fast.backends import masked
from sdc_fast.backends.cpu.launch import DTYPES, extension, usual_strides

# torch shares an elementwise operation among its threads from this many elements on.
_WEIGHTS_FOR_THREADS = 2**15


def plan(problem: Problem, weight_dtype: torch.dtype) -> masked.Mask:
    """Plan for radii that all samples share. Under autocast the weight's dtype is not the problem's."""
    launches = (
        _bind("weight", problem, weight_dtype, problem.dtype),
        _bind("weight gradient", problem, problem.dtype, weight_dtype),
    )
    plans = (launches, problem, weight_dtype)

    @never_compiled
    def mask(w: Tensor, levels: Tensor, rings: RingTable) -> Tensor:
        return _record(w, (plans, levels, rings.snapshot() if rings.volatile else rings))

    return mask


def _bind(name: str, problem: Problem, source: torch.dtype, target: torch.dtype) -> masked.Mask:
    """Levels and tables must have passed their gates. A call runs on cold caches, where each further step counts."""
    shape, launch = problem.weight_shape, extension().mask
    admit = Gate(name, shape, source, problem.device)
    ring_of_tap = rings_of_taps(problem.kernel_size, problem.device)
    kinds = (DTYPES.index(source), DTYPES.index(target), problem.per == "connection")
    fixed = (*kinds, *shape[:2], problem.taps, problem.outer_ring)
    shared, (first, last) = math.prod(shape) >= _WEIGHTS_FOR_THREADS, usual_strides(problem)

    def run(tensor: Tensor, levels: Tensor, rings: RingTable) -> Tensor:
        tensor = admit(tensor)
        strides = tensor.stride()
        if strides != first and strides != last:
            tensor, strides = tensor.contiguous(), first
        result, threads = empty_on_cpu(shape, strides, target), torch.get_num_threads() if shared else 1
        radii = (levels.data_ptr(), rings.values.data_ptr(), ring_of_tap.data_ptr())
        launch(threads, *radii, tensor.data_ptr(), result.data_ptr(), strides != first, *fixed)
        return result

    return run


class _Mask(Function):
    """Masking is linear and its own adjoint. Plain operations serve where a derivative is itself watched."""

    @staticmethod
    def forward(ctx: Any, w: Tensor, call: Any) -> Tensor:
        (launches, _, _), levels, rings = ctx.call = call
        return launches[0](w, levels, rings)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (launches, problem, weight_dtype), levels, rings = ctx.call
        if not (torch.is_grad_enabled() or in_forward_mode() or is_traced()):
            try:
                return launches[1](grads[0], levels, rings), None
            except Closed:
                pass
        return masked.mask_plainly(problem.kernel_size, weight_dtype, grads[0], levels, rings), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (_, problem, _), levels, rings = ctx.call
        return masked.mask_plainly(problem.kernel_size, problem.dtype, tangents[0], levels, rings)


_record = direct_apply(_Mask)
