"""The kernels of csrc/cuda, compiled by NVRTC for each problem at first use.

The forward pass and the input gradient are one launch each. The weight and bias gradients together are two.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem
from sdc_fast.backends import _unported
from sdc_fast.backends.base import Gradients, Needs, Pass, Picks
from sdc_fast.backends.cuda import plans
from sdc_fast.backends.cuda.program import ELEMENT_TYPES

if TYPE_CHECKING:
    from sdc_fast.backends.cuda.driver import Card, Kernel

# Kernels read maps in vectors of up to this many bytes.
ALIGNMENT = 16
# Channels and taps are counted in 32 bits, with room for a block to overhang.
MOST_COUNT = 2**30


def refusal(problem: Problem) -> str | None:
    card = _card(problem.device)
    if isinstance(card, str):
        return card
    if problem.per != "filter":
        return "it takes one radius for each filter, and no radii that vary by sample or by connection"
    if problem.dtype not in ELEMENT_TYPES or (problem.dtype != torch.float32 and problem.group_channels > 1):
        return f"it takes float32, and float16 and bfloat16 in depthwise layers only; got {problem.dtype}"
    if max(problem.in_channels, problem.out_channels, problem.kernel_size[0] * problem.kernel_size[1]) > MOST_COUNT:
        return f"it takes at most {MOST_COUNT} channels, filters or taps"
    return None


def variants(problem: Problem, which: Pass) -> Sequence[str]:
    return tuple(plans.tilings(problem, which))


def forward(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    variant: str | None = None,
) -> Tensor:
    layout = problem.memory_format
    y = problem.empty(problem.output_shape)
    (convolve,), _ = load_kernels(problem, Pass.FORWARD, variant)
    bias = None if bias is None else bias.contiguous()
    convolve(_maps(x, layout), w.contiguous(memory_format=layout), radius, scale, bias, y)
    return y


def backward(
    problem: Problem,
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    scale: Tensor | None,
    needs: Needs,
    picks: Picks = (None, None),
) -> Gradients:
    layout = problem.memory_format
    dx = dw = db = None
    if needs[0] or needs[1]:
        dy = _maps(dy, layout)
    if needs[0]:
        dx = problem.empty(problem.input_shape)
        (convolve,), _ = load_kernels(problem, Pass.INPUT_GRADIENT, picks[0])
        convolve(dy, w.contiguous(memory_format=layout), radius, scale, None, dx)
    if needs[1]:
        dw = problem.empty(problem.weight_shape)
        (accumulate, finish), splits = load_kernels(problem, Pass.WEIGHT_GRADIENT, picks[1])
        partials = torch.empty(splits * plans.partial_floats(problem), dtype=torch.float32, device=problem.device)
        db = torch.empty(problem.out_channels, dtype=problem.dtype, device=problem.device) if needs[2] else None
        accumulate(_maps(x, layout), dy, radius, None, db, partials)
        finish(dy, partials, radius, scale, db, dw)
    elif needs[2]:
        db = dy.sum((0, 2, 3))
    return dx, dw, db


def _maps(maps: Tensor, layout: torch.memory_format) -> Tensor:
    maps = maps.contiguous(memory_format=layout)
    return maps.clone(memory_format=layout) if maps.data_ptr() % ALIGNMENT else maps


@functools.lru_cache(maxsize=4096)
def load_kernels(problem: Problem, which: Pass, variant: str | None) -> tuple[tuple["Kernel", ...], int]:
    """Return a pass's kernels, ready to launch, and its number of splits. Any thread may call this ahead of time."""
    card = _card(problem.device)
    if isinstance(card, str):
        raise RuntimeError(f"backend='cuda' cannot run this convolution: {card}")
    launches = plans.launches(problem, which, variant, card.multiprocessors)
    return tuple(map(card.kernel, launches)), launches[0].splits


@functools.cache
def _card(device: torch.device) -> "Card | str":
    """Return the device's card, or the reason that there is none."""
    if device.type != "cuda" or torch.version.hip:
        return f"it needs tensors on an NVIDIA GPU, got {device}"
    try:
        from sdc_fast.backends.cuda.driver import Card

        return Card(device.index)
    except ImportError as error:
        major = str(torch.version.cuda).partition(".")[0]
        return f"it needs cuda-bindings: pip install 'cuda-bindings=={major}.*' ({error})"
    except RuntimeError as error:  # Also how cuda-bindings reports a library that it cannot find.
        return str(error)


plan_forward, plan_backward = _unported.plans(forward, backward)
