"""torch's own convolution on masked weights, in one to three dimensions.

Every step is a plain, differentiable operation, so the forward pass may be traced, or recorded by autograd. It also
takes an empty batch, and a weight that autocast has not yet narrowed.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdc_fast import _compat
from sdc_fast._core.levels import RingTable, level_shape, rings_of_taps
from sdc_fast._core.problem import Problem, Sizes
from sdc_fast._core.watchers import is_traced
from sdc_fast.backends import aten
from sdc_fast.backends.base import Backward, Forward, Gradients, Needs, Pass, Picks
from sdc_fast.rings import live_window, scale_dtype

CONVOLUTIONS: tuple[Callable[..., Tensor], ...] = (torch.conv1d, torch.conv2d, torch.conv3d)

# ReLU's backward pass keeps its first argument where the second is above the third. Unlike `torch.where` it needs no
# tensor of zeros, which on a GPU is a launch in each direction, and on a CPU it is vectorised.
_keep_above = torch.ops.aten.threshold_backward.default
_JUST_BELOW_ZERO = -torch.finfo(torch.float32).tiny

# (w, levels, rings) -> the masked weight in the problem's dtype
Mask = Callable[[Tensor, Tensor, RingTable], Tensor]


def refusal(problem: Problem) -> str | None:
    return None


def variants(problem: Problem, which: Pass) -> Sequence[str]:
    """Per-sample radii have no single masked weight: fold the batch into groups, or convolve ring by ring."""
    if problem.per in ("filter", "connection") or problem.batch == 0:
        return ("shared",)
    if problem.per == "both":
        return ("grouped",)
    # Folding copies the weight for each sample, which pays while a filter is small beside its output map.
    folds = problem.group_channels * problem.taps <= 4 * math.prod(problem.out_size) or problem.group_channels == 1
    # It also copies channels-last maps twice, which is more than one ring costs.
    folds = folds and not (problem.channels_last and problem.outer_ring == 0)
    return ("grouped", "rings") if folds else ("rings", "grouped")


def plan_forward(problem: Problem, variant: str, faster_mask: Mask | None = None) -> Forward:
    """``faster_mask`` may take the place of `mask_plainly`. Autograd may record the plan only if it is enabled now."""
    awkward = aten.needs_float32(problem) or aten.is_faulty(problem, aten.recordable()) or problem.batch == 0
    if variant != "shared" or awkward or problem.device.type not in ("cpu", "cuda") or is_traced():
        return functools.partial(forward, problem, variant)
    convolve = CONVOLUTIONS[problem.rank - 1]
    options = (problem.stride, problem.padding, problem.dilation, problem.groups)
    dtype, memory_format, whole = problem.dtype, problem.memory_format, problem.whole
    mask = faster_mask or functools.partial(mask_plainly, problem.kernel_size, dtype)
    may_overflow = dtype == torch.float16 and not whole

    def shared(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        """`forward` for the usual case, in as few operations as will do."""
        if not (whole or rings.keeps_all):
            w = mask(w, levels, rings)
        elif w.dtype != dtype:
            w = w.to(dtype)
        if not (may_overflow and x.requires_grad and torch.is_grad_enabled()):
            return convolve(x, w, bias, *options).contiguous(memory_format=memory_format)
        # A hook does in the backward pass alone what `_without_empty_filters` would do in both.
        y, kept = convolve(x, w, None, *options), _has_taps(problem, levels, rings)
        assert y.grad_fn is not None
        y.grad_fn.register_prehook(lambda dys: None if dys[0] is None else (_keep_above(dys[0], kept, 0),))
        return (y if bias is None else y.add_(_per_map(problem, bias))).contiguous(memory_format=memory_format)

    return shared


def mask_plainly(kernel_size: Sizes, dtype: torch.dtype, w: Tensor, levels: Tensor, rings: RingTable) -> Tensor:
    cutoffs, factors = rings.by_tap(kernel_size)
    w = _keep_above(w * factors if rings.scaled else w, levels - cutoffs, _JUST_BELOW_ZERO)
    return w if w.dtype == dtype else w.to(dtype)


def plan_backward(problem: Problem, picks: Picks, needs: Needs) -> Backward:
    if picks[0] == picks[1] or not (needs[0] and needs[1]):
        return functools.partial(backward, problem, picks[0 if needs[0] else 1], needs)
    for_input = plan_backward(problem, picks, (True, False, False))
    for_weight = plan_backward(problem, picks, (False, True, False))
    return lambda *operands: (for_input(*operands)[0], for_weight(*operands)[1], None)


def forward(
    problem: Problem, variant: str, x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable
) -> Tensor:
    if aten.needs_float32(problem):
        x, w, bias = x.float(), w.to(problem.dtype).float(), None if bias is None else bias.float()
    levels, cutoffs, factors = _per_tap(problem, levels, rings)
    if variant == "rings":
        parts = [
            _keep(_convolve_ring(problem, ring, x, _select(w, live, factors, x.dtype)), kept)
            for ring, (live, kept) in enumerate(_ring_by_ring(problem, levels, rings))
        ]
        # torch adds two 16-bit numbers in float32 and rounds once. More need a wider sum.
        terms = len(parts) + (bias is not None)
        y = sum(parts[1:], parts[0].to(scale_dtype(problem.dtype)) if terms > 2 else parts[0])
    else:
        kernel = w.to(x.dtype) if problem.whole else _select(w, levels >= cutoffs, factors, x.dtype)
        guarded = problem.dtype == torch.float16 and torch.is_grad_enabled() and not problem.whole
        fused, bias = (None, bias) if guarded else (bias, None)
        if variant == "shared":
            y = aten.convolve(problem, x, kernel, fused)
        else:
            fused = None if fused is None else fused.repeat(problem.batch)
            y = _unfold(aten.convolve(problem, _fold(x), kernel.flatten(0, 1), fused), problem.output_shape)
        if guarded:
            y = _without_empty_filters(problem, y, levels, rings)
    return _formatted(problem, y if bias is None else y + _per_map(problem, bias))


def backward(
    problem: Problem, variant: str, needs: Needs, dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable
) -> Gradients:
    if aten.needs_float32(problem):
        dy, x, w = dy.float(), x.float(), w.float()
    if problem.whole:
        dx_whole, dw_whole = aten.gradients(problem, dy, x, w, needs)
        return (
            _formatted(problem, dx_whole) if needs[0] else None,
            _formatted(problem, dw_whole) if needs[1] else None,
            None,
        )
    levels, cutoffs, factors = _per_tap(problem, levels, rings)

    def select(kernel: Tensor, live: Tensor) -> Tensor:
        return _select(kernel, live, factors, x.dtype)

    terms: Iterable[tuple[Tensor, Tensor]]
    if variant == "rings":
        terms = ((live, _keep(dy, kept)) for live, kept in _ring_by_ring(problem, levels, rings))
    else:
        used = _without_empty_filters(problem, dy, levels, rings) if problem.dtype == torch.float16 else dy
        terms = [(levels >= cutoffs, used)]
    dx = dw = None
    for live, used in terms:
        if variant == "grouped":
            kernels = select(w, live)
            folded = kernels.reshape(-1, *kernels.shape[2:])
            dx_part, dw_part = aten.gradients(problem, _fold(used), _fold(x), folded, needs)
            dx = dx_part.reshape(problem.input_shape) if needs[0] else None
            dw = select(dw_part.reshape(kernels.shape), live).sum(0) if needs[1] else None
            continue
        # Without an input gradient only the kernel's shape is read.
        dx_part, dw_part = aten.gradients(problem, used, x, select(w, live) if needs[0] else w, needs)
        if needs[0]:
            dx = dx_part if dx is None else dx.to(scale_dtype(problem.dtype)) + dx_part
        if needs[1]:
            dw = select(dw_part, live) if dw is None else dw + select(dw_part, live)
    return None if dx is None else _formatted(problem, dx), None if dw is None else _formatted(problem, dw), None


def _per_tap(problem: Problem, levels: Tensor, rings: RingTable) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return levels, cutoffs and factors that broadcast over the weight, or over one weight a sample if not shared."""
    if problem.batch == 0:
        levels = levels.new_zeros(level_shape("filter", 0, problem.weight_shape))
    cutoffs, factors = rings.by_tap(problem.kernel_size)
    return levels, cutoffs, factors if rings.scaled else None


def _ring_by_ring(problem: Problem, levels: Tensor, rings: RingTable) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each ring, its taps that are live in some sample and the outputs that keep it."""
    ring_of_tap = rings_of_taps(problem.kernel_size, problem.device)
    for ring in range(problem.outer_ring + 1):
        kept = levels >= rings.values[0, ring]
        yield (ring_of_tap == ring) & kept.any(0), kept[:, :, 0]


def _convolve_ring(problem: Problem, ring: int, x: Tensor, kernel: Tensor) -> Tensor:
    """Leave out the zeros around the ring, as far as the padding can shrink with the kernel."""
    axes = list(zip(problem.kernel_size, problem.padding, problem.dilation, strict=True))
    margins = [min(live_window(size, ring).start, padding // gap) for size, padding, gap in axes]
    window: list[Any] = [slice(margin, size - margin) for margin, (size, _, _) in zip(margins, axes, strict=True)]
    kernel = kernel[(..., *window)] if max(margins) else kernel
    padding = tuple(padding - margin * gap for margin, (_, padding, gap) in zip(margins, axes, strict=True))
    return aten.convolve(problem._replace(kernel_size=tuple(kernel.shape[2:]), padding=padding), x, kernel, None)


def _keep(values: Tensor, kept: Tensor) -> Tensor:
    """Exporters and other devices may not know ReLU's backward pass."""
    if is_traced() or values.device.type not in ("cpu", "cuda"):
        return torch.where(kept, values, 0)
    return _keep_above(values, kept.to(values.dtype), 0)


def _select(w: Tensor, live: Tensor, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _keep((w if factors is None else w * factors).to(dtype), live)


def _without_empty_filters(problem: Problem, maps: Tensor, levels: Tensor, rings: RingTable) -> Tensor:
    """Zero the maps of filters with no taps: in float16 their gradient overflows, and zero times that is NaN."""
    return torch.where(_has_taps(problem, levels, rings), maps, 0)


def _has_taps(problem: Problem, levels: Tensor, rings: RingTable) -> Tensor:
    """Say it for each filter, in a shape that broadcasts over the output."""
    kept, connections = levels >= rings.values[0, 0], -1 - problem.rank
    return kept.squeeze(connections) if kept.shape[connections] == 1 else kept.any(connections)


def _per_map(problem: Problem, bias: Tensor) -> Tensor:
    return bias.view(-1, *[1] * problem.rank)


def _fold(maps: Tensor) -> Tensor:
    return maps.reshape(1, -1, *maps.shape[2:])


def _unfold(maps: Tensor, shape: Sequence[int]) -> Tensor:
    """A result may be no view, and `_formatted` would copy one."""
    return maps.reshape(shape) if is_traced() else _compat.view_of_temporary(maps.contiguous(), shape)


def _formatted(problem: Problem, result: Tensor) -> Tensor:
    result = result.to(problem.dtype)
    if not torch.compiler.is_dynamo_compiling():
        if _compat.is_batched_gradient(result):  # Batched gradients know no memory format.
            return result
        if _compat.is_view(result):
            return result.clone(memory_format=problem.memory_format)
    return result.contiguous(memory_format=problem.memory_format)
