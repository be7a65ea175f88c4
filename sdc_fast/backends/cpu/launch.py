"""Loads the extension for this processor, and binds its plans. The integers passed are those of csrc/cpu/call.h."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Backward, Forward, Gradients, Needs, Picks, allocator
from sdc_fast.backends.cpu import overflow, volumes

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PERS = ("filter", "sample", "connection")
LANES = {"avx512": 16, "avx2": 8, "portable": 4}

# Waking the threads costs about as much as this many multiplications.
_WORK_FOR_THREADS = 150_000
_NO_AXIS = (1, 1, 1, 1, 0, 1)


@functools.cache
def instruction_set() -> str:
    """Name the build that runs here. It follows torch's choice, and so `ATEN_CPU_CAPABILITY` too."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in LANES else "portable"


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module(f"sdc_fast.backends.cpu._{instruction_set()}")


def thread_counter(problem: Problem) -> Callable[[], int]:
    """Use all of torch's threads or one: a team of another size would make OpenMP end threads and start them anew."""
    # Moving an output or a weight counts as 16 multiplications.
    outputs, depth = problem.batch * math.prod(problem.out_size), problem.group_channels * problem.taps
    work = problem.out_channels * (outputs + 16) * (depth + 16)
    return torch.get_num_threads if work >= _WORK_FOR_THREADS else lambda: 1


def plan_forward(problem: Problem, variant: str) -> Forward:
    def mend(y: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, *radii: Any) -> None:
        def redo(exact: str, factor: float) -> Sequence[Tensor]:
            return [_bind_forward(problem, exact)(x * factor, w, None if bias is None else bias * factor, *radii)]

        overflow.mend([y], variant, redo)

    forward = _bind_forward(problem, variant, mend)
    if volumes.fold(problem) is problem:
        return forward
    return lambda x, *rest: forward(x.flatten(3), *rest)


def plan_backward(problem: Problem, picks: Picks, needs: Needs) -> Backward:
    """One algorithm makes all the gradients: the one picked for the weight gradient, if that is needed."""
    variant = picks[1] if needs[1] else picks[0]

    def mend(gradients: Gradients, dy: Tensor, *rest: Any) -> None:
        overflow.mend(
            gradients, variant, lambda exact, factor: _bind_backward(problem, exact, needs)(dy * factor, *rest)
        )

    backward = _bind_backward(problem, variant, needs, mend)
    if volumes.fold(problem) is problem:
        return backward
    return lambda dy, x, *rest: backward(dy.flatten(3), x.flatten(3), *rest)


def _bind_forward(problem: Problem, variant: str, mend: Callable[..., None] | None = None) -> Forward:
    """``mend`` gets the result and the operands if the arithmetic overflowed."""
    launch, threads = functools.partial(extension().forward, _plan(problem, variant)), thread_counter(problem)
    new_y, usual = allocator(problem, problem.output_shape), usual_strides(problem)

    def forward(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        y, w_strides = new_y(), w.stride()
        if w_strides not in usual:
            w, w_strides = _evenly_spaced(w)
        overflowed = launch(
            threads(),
            levels.data_ptr(),
            rings.values.data_ptr(),
            x.data_ptr(),
            x.stride(),
            w.data_ptr(),
            w_strides,
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else bias.stride()[0],
            y.data_ptr(),
        )
        if overflowed and mend:
            mend(y, x, w, bias, levels, rings)
        return y

    return forward


def _bind_backward(problem: Problem, variant: str, needs: Needs, mend: Callable[..., None] | None = None) -> Backward:
    launch, threads = functools.partial(extension().backward, _plan(problem, variant)), thread_counter(problem)
    sums_bias = volumes.fold(problem).rank < 3 or variant == volumes.DEPTHWISE
    new_dx = allocator(problem, problem.input_shape) if needs[0] else None
    new_dw = allocator(problem, problem.weight_shape) if needs[1] else None
    new_db = allocator(problem, (problem.out_channels,)) if needs[2] and sums_bias else None
    usual = usual_strides(problem)

    def backward(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        dx, dw, db = new_dx() if new_dx else None, new_dw() if new_dw else None, new_db() if new_db else None
        w_strides = w.stride()
        if w_strides not in usual:
            w, w_strides = _evenly_spaced(w)
        overflowed = launch(
            threads(),
            levels.data_ptr(),
            rings.values.data_ptr(),
            x.data_ptr(),
            x.stride(),
            w.data_ptr(),
            w_strides,
            dy.data_ptr(),
            dy.stride(),
            0 if dx is None else dx.data_ptr(),
            0 if dw is None else dw.data_ptr(),
            0 if db is None else db.data_ptr(),
        )
        if overflowed and mend:
            mend((dx, dw, db), dy, x, w, levels, rings)
        return dx, dw, db

    return backward


def _plan(problem: Problem, variant: str) -> object:
    p = volumes.fold(problem)
    axes = list(zip(p.in_size, p.out_size, p.kernel_size, p.stride, p.padding, p.dilation, strict=True))
    deep, down, across = [_NO_AXIS] * (3 - p.rank) + axes
    kinds = (DTYPES.index(p.dtype), PERS.index(p.per), p.whole, p.channels_last)
    sizes = (p.batch, p.groups, p.group_channels, p.group_filters)
    return extension().plan(volumes.algorithm(p, variant), *kinds, *sizes, *down, *across, *deep)


def usual_strides(problem: Problem) -> list[tuple[int, ...]]:
    """Return a weight's strides channels-first and channels-last. Both have a kernel's taps one stride apart."""
    kernel, channels = problem.kernel_size, problem.group_channels
    steps = [math.prod(kernel[axis + 1 :]) for axis in range(problem.rank)]
    return [
        (channels * problem.taps, problem.taps, *steps),
        (channels * problem.taps, 1, *(channels * step for step in steps)),
    ]


def _evenly_spaced(w: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return the weight with all the taps of a kernel its last stride apart."""
    strides, shape = w.stride(), w.shape
    if any(shape[i] > 1 and strides[i] != strides[-1] * math.prod(shape[i + 1 :]) for i in range(2, len(shape) - 1)):
        w = w.clone(memory_format=torch.contiguous_format)
    return w, w.stride()
