"""torch's own convolution on masked weights. Every step is a plain, differentiable PyTorch operation."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from sdc_fast import ring_tables
from sdc_fast.backends import aten
from sdc_fast.backends.protocol import Gradients, Needs, Pass, Picks
from sdc_fast.problem import Problem
from sdc_fast.rings import scale_dtype


def refusal(problem: Problem) -> str | None:
    return None


def variants(problem: Problem, which: Pass) -> Sequence[str]:
    """Per-sample radii have no single masked weight: fold the batch into groups, or convolve ring by ring."""
    if problem.per in ("filter", "connection") or problem.batch == 0:
        return ("shared",)
    if problem.per == "both":
        return ("grouped",)
    taps = problem.group_channels * problem.kernel_size[0] * problem.kernel_size[1]
    # Folding copies the weight for each sample, which pays while a filter is small beside its output map.
    folds = taps <= 4 * problem.out_size[0] * problem.out_size[1] or problem.group_channels == 1
    return ("grouped", "rings") if folds else ("rings", "grouped")


def forward(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    variant: str | None = None,
) -> Tensor:
    variant = variant or variants(problem, Pass.FORWARD)[0]
    rings, radius, factors = _per_tap(problem, radius, scale, variant)
    if aten.needs_float32(problem):
        x, w, bias = x.float(), w.float(), None if bias is None else bias.float()
    if variant == "rings":
        parts = [
            torch.where(kept, aten.convolve(problem, x, _select(w, live, factors), None), 0)
            for live, kept in _ring_by_ring(problem, rings, radius)
        ]
        y = sum(parts[1:], parts[0].to(scale_dtype(problem.dtype)))
    else:
        kernel = _select(w, _live(problem, rings, radius), factors)
        guarded = problem.dtype == torch.float16 and torch.is_grad_enabled()
        if variant == "shared" and not guarded:
            return _formatted(problem, aten.convolve(problem, x, kernel, bias))
        if variant == "shared":
            y = aten.convolve(problem, x, kernel, None)
        else:
            y = aten.convolve(problem, _fold(x), _fold_kernels(kernel), None).reshape(problem.output_shape)
        if guarded:
            y = _without_empty_filters(problem, y, radius)
    return _formatted(problem, y if bias is None else y + bias[:, None, None])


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
    if picks[0] != picks[1] and needs[0] and needs[1]:
        dx = backward(problem, dy, x, w, radius, scale, (True, False, False), picks)[0]
        return dx, *backward(problem, dy, x, w, radius, scale, (False, True, needs[2]), picks)[1:]
    db = dy.sum((0, 2, 3)) if needs[2] else None
    if not (needs[0] or needs[1]):
        return None, None, db
    variant = picks[0 if needs[0] else 1] or variants(problem, Pass.INPUT_GRADIENT)[0]
    rings, radius, factors = _per_tap(problem, radius, scale, variant)
    if aten.needs_float32(problem):
        dy, x, w = dy.float(), x.float(), w.float()
    terms: Iterable[tuple[Tensor, Tensor]]
    if variant == "rings":
        terms = ((live, torch.where(kept, dy, 0)) for live, kept in _ring_by_ring(problem, rings, radius))
    else:
        used = _without_empty_filters(problem, dy, radius) if problem.dtype == torch.float16 else dy
        terms = [(_live(problem, rings, radius), used)]
    dx = dw = None
    for live, used in terms:
        if variant == "grouped":
            kernels = _select(w, live, factors)
            dx_part, dw_part = aten.gradients(problem, _fold(used), _fold(x), _fold_kernels(kernels), needs)
            dx = dx_part.reshape(problem.input_shape) if needs[0] else None
            dw = _select(dw_part.reshape(kernels.shape), live, factors).sum(0) if needs[1] else None
            continue
        # Without an input gradient only the kernel's shape is read.
        dx_part, dw_part = aten.gradients(problem, used, x, _select(w, live, factors) if needs[0] else w, needs)
        if needs[0]:
            dx = dx_part if dx is None else dx.to(scale_dtype(problem.dtype)) + dx_part
        if needs[1]:
            dw_part = _select(dw_part, live, factors)
            dw = dw_part if dw is None else dw + dw_part
    return None if dx is None else _formatted(problem, dx), None if dw is None else _formatted(problem, dw), db


def _per_tap(
    problem: Problem, radius: Tensor, scale: Tensor | None, variant: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return rings, radii and factors that broadcast over the weight, or over one weight a sample if not shared."""
    samples = () if variant == "shared" else (problem.batch,)
    if problem.batch == 0:
        radius = radius.new_zeros(problem.out_channels)
    rings = ring_tables.table(problem)
    return rings, radius.view(*samples, problem.out_channels, -1, 1, 1), None if scale is None else scale.take(rings)


def _live(problem: Problem, rings: Tensor, radius: Tensor) -> Tensor:
    return rings < radius if problem.radius_offset else rings <= radius


def _ring_by_ring(problem: Problem, rings: Tensor, radius: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each ring, its taps that are live in some sample and the outputs that keep it."""
    for ring in range(problem.outer_ring + 1):
        kept = radius[:, :, 0] >= ring + problem.radius_offset
        yield (rings == ring) & kept.any(0)[..., None], kept


def _select(w: Tensor, live: Tensor, factors: Tensor | None) -> Tensor:
    kernel = torch.where(live, w, 0)
    if factors is None:
        return kernel
    return kernel * factors if factors.dtype == w.dtype else (kernel * factors).to(w.dtype)


def _without_empty_filters(problem: Problem, maps: Tensor, radius: Tensor) -> Tensor:
    """Zero the maps of filters with no taps: in float16 their gradient overflows, and zero times that is NaN."""
    return torch.where((radius >= problem.radius_offset).any(-3), maps, 0)


def _fold(maps: Tensor) -> Tensor:
    return maps.reshape(1, -1, *maps.shape[2:])


def _fold_kernels(kernels: Tensor) -> Tensor:
    return kernels.reshape(-1, *kernels.shape[2:])


def _formatted(problem: Problem, result: Tensor) -> Tensor:
    if result.dtype != problem.dtype:
        result = result.to(problem.dtype)
    if not torch.compiler.is_compiling():
        if is_legacy_batchedtensor(result):  # Batched gradients know no memory format.
            return result
        if result._is_view():
            return result.clone(memory_format=problem.memory_format)
    return result.contiguous(memory_format=problem.memory_format)
