"""What a backend is, and what the plans of all backends share.

A backend plans a pass once, and returns a function that only allocates and launches. That function's operands have
passed `sdc_fast._core.gate`: they have the problem's shapes, dtype and device, and any strides and alignment. The batch
is not empty, and the bias is None exactly if the problem has none. `sdc_fast._core.levels` describes the last two
operands. Results are fresh tensors (no views) with the strides of `Problem.empty`. No operand is written to, nothing
derived from one outlives the call, and several threads may run one plan at once.
"""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from sdc_fast import _compat
from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem

# Both are in the order input, weight, bias.
Needs = tuple[bool, bool, bool]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
# The variants for the input gradient and the weight gradient. One that is not needed is ignored.
Picks = tuple[str, str]
# (x, w, bias, levels, rings) -> y
Forward = Callable[[Tensor, Tensor, Tensor | None, Tensor, RingTable], Tensor]
# (dy, x, w, levels, rings) -> the gradients that are needed, and None for the others
Backward = Callable[[Tensor, Tensor, Tensor, Tensor, RingTable], Gradients]

# GPU kernels read memory in vectors of up to this many bytes.
ALIGNMENT = 16


class Pass(enum.IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2


class Backend(Protocol):
    """A module with these functions."""

    def refusal(self, problem: Problem) -> str | None:
        """Say why this backend cannot take the problem, or return None if it can."""

    def variants(self, problem: Problem, which: Pass) -> Sequence[str]:
        """Name each way to run this pass, the likeliest to win first. Names are stable across processes."""

    def plan_forward(self, problem: Problem, variant: str) -> Forward: ...

    def plan_backward(self, problem: Problem, picks: Picks, needs: Needs) -> Backward:
        """Plan the input gradient, the weight gradient or both.

        The bias gradient is asked for only beside the weight gradient. A backend that has no faster way than
        `bias_gradient` may return None for it.
        """


class GpuBackend(Backend, Protocol):
    """What the tuner needs of a backend beyond that, so that it can compile in parallel and know when to."""

    def compilers(self) -> str:
        """Identify the compilers' versions. A check holds only for these."""

    def programs(self, problem: Problem, which: Pass, variant: str) -> Sequence[Hashable]:
        """Name the compilations that a pass needs, without compiling. They can be pickled, and equal ones are one."""

    def precompile(self, program: Any) -> None:
        """Compile a program into the cache on disk. Any thread or process may call this."""

    def any_size_variant(self, problem: Problem, which: Pass) -> str | None:
        """Name the variant whose programs serve every batch and image size, if there is one."""


def bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum((0, *range(2, dy.dim())))


def allocator(problem: Problem, shape: Sequence[int], dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
    """Return a function that allocates a tensor on the problem's device. Maps and weights have the problem's layout."""
    layout = problem.memory_format if len(shape) == problem.rank + 2 else torch.contiguous_format
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    dtype = dtype or problem.dtype
    if problem.device.type == "cpu":
        return functools.partial(_compat.empty_on_cpu, tuple(shape), strides, dtype)
    return functools.partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=problem.device)


def conform(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Return the tensor in the one layout and alignment that a GPU kernel is compiled for."""
    if tensor.is_contiguous(memory_format=memory_format) and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=memory_format)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def stride_phases(stride: int, dilation: int) -> tuple[int, int]:
    """Return (period, hop): every period-th tap reaches a given input, each from ``hop`` outputs before the last."""
    common = math.gcd(stride, dilation)
    return stride // common, dilation // common


def partial_sums(problem: Problem) -> int:
    """Return how many sums one split of the weight gradient holds: the weight's, then the bias's."""
    return math.prod(problem.weight_shape) + problem.out_channels


def needs_wide_offsets(problem: Problem) -> bool:
    """Say whether offsets could overflow 32 bits, counting those that an overhanging tile works out and never uses."""
    axes = zip(problem.in_size, problem.padding, problem.stride, problem.dilation, strict=True)
    area = math.prod(size + 2 * padding + stride + dilation for size, padding, stride, dilation in axes)
    maps = max(problem.in_channels, problem.out_channels) * ((problem.batch + 1) * area + 256)
    return 4 * max(maps, partial_sums(problem)) >= 2**31
