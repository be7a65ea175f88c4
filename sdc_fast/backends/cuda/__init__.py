"""The kernels of csrc/cuda, compiled by NVRTC at first use.

The forward pass and the input gradient are one launch each. The weight and bias gradients together are two.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Backward, Forward, Gradients, Needs, Pass, Picks, allocator, conform, partial_sums
from sdc_fast.backends.cuda import plans
from sdc_fast.backends.cuda.program import ELEMENT_TYPES, Program

if TYPE_CHECKING:
    from sdc_fast.backends.cuda.driver import Device

# Channels and taps are counted in 32 bits, with room for a block to overhang.
MAX_COUNT = 2**30


def refusal(problem: Problem) -> str | None:
    device = _device(problem.device)
    if isinstance(device, str):
        return device
    if problem.per != "filter":
        return "it takes one radius for each filter, and no radii that vary by sample or by connection"
    if problem.dtype not in ELEMENT_TYPES or (problem.dtype != torch.float32 and problem.group_channels > 1):
        return f"it takes float32, and float16 and bfloat16 in depthwise layers only; got {problem.dtype}"
    if max(problem.in_channels, problem.out_channels, problem.taps) > MAX_COUNT:
        return f"it takes at most {MAX_COUNT} channels, filters or taps"
    return None


def variants(problem: Problem, which: Pass) -> Sequence[str]:
    return plans.variants(problem, which, _usable_device(problem).multiprocessors)


def any_size_variant(problem: Problem, which: Pass) -> str:
    """Name the variant that needs no new program for another batch, and only a few for all image sizes."""
    return plans.any_size_variant(problem, which)


def plan_forward(problem: Problem, variant: str) -> Forward:
    device, layout = _usable_device(problem), problem.memory_format
    (convolve,) = map(device.kernel, plans.launches(problem, Pass.FORWARD, variant, device.multiprocessors))
    new_y = allocator(problem, problem.output_shape)

    def forward(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        y = new_y()
        bias = None if bias is None else bias.contiguous()
        convolve(conform(x, layout), conform(w, layout), levels, rings.values, bias, y)
        return y

    return forward


def plan_backward(problem: Problem, picks: Picks, needs: Needs) -> Backward:
    device, layout = _usable_device(problem), problem.memory_format
    needs_dx, needs_dw, needs_db = needs
    if needs_dx:
        (convolve,) = map(device.kernel, plans.launches(problem, Pass.INPUT_GRADIENT, picks[0], device.multiprocessors))
        new_dx = allocator(problem, problem.input_shape)
    if needs_dw:
        launches = plans.launches(problem, Pass.WEIGHT_GRADIENT, picks[1], device.multiprocessors)
        accumulate, finish = map(device.kernel, launches)
        new_partials = allocator(problem, (launches[0].splits * partial_sums(problem),), torch.float32)
        new_dw, new_db = allocator(problem, problem.weight_shape), allocator(problem, (problem.out_channels,))

    def backward(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        dy, table = conform(dy, layout), rings.values
        dx = dw = db = None
        if needs_dx:
            dx = new_dx()
            convolve(dy, conform(w, layout), levels, table, None, dx)
        if needs_dw:
            partials, dw, db = new_partials(), new_dw(), new_db() if needs_db else None
            accumulate(conform(x, layout), dy, levels, table, db, partials)
            finish(dy, partials, levels, table, db, dw)
        return dx, dw, db

    return backward


def compilers() -> str:
    """Identify what turns the source into running code."""
    from sdc_fast.backends.cuda import driver

    return driver.versions()


def programs(problem: Problem, which: Pass, variant: str) -> Sequence[tuple[Program, int]]:
    """Return each program that the pass launches, with the architecture to compile it for."""
    device = _usable_device(problem)
    launches = plans.launches(problem, which, variant, device.multiprocessors)
    return [(launch.program, device.architecture) for launch in launches]


def precompile(program: tuple[Program, int]) -> None:
    """Compile one of `programs` into the disk cache. It needs no GPU, and other threads run meanwhile."""
    from sdc_fast.backends.cuda import nvrtc

    nvrtc.cubin(*program)


def _usable_device(problem: Problem) -> "Device":
    device = _device(problem.device)
    if isinstance(device, str):
        raise RuntimeError(f"backend='cuda' cannot run this convolution: {device}")
    return device


@functools.cache
def _device(device: torch.device) -> "Device | str":
    """Return the driver's view of a torch device, or the reason that there is none."""
    if device.type != "cuda" or torch.version.hip:
        return f"it needs tensors on an NVIDIA GPU, got {device}"
    try:
        from sdc_fast.backends.cuda.driver import Device

        return Device(device.index)
    except ImportError as error:
        major = str(torch.version.cuda).partition(".")[0]
        return f"it needs cuda-bindings: pip install 'cuda-bindings=={major}.*' ({error})"
    except RuntimeError as error:  # Also how cuda-bindings reports a library that it cannot find.
        return str(error)
