"""torch's own convolution on masked weights. Every step is a plain, differentiable PyTorch operation."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from sdc_fast.backends.protocol import Gradients, Needs, Pass, Picks
from sdc_fast.modes import is_traced
from sdc_fast.problem import Pair, Problem, looks_channels_last
from sdc_fast.rings import scale_dtype, tap_rings

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_ONEDNN_DTYPES = {
    torch.float32: _HAS_ONEDNN,
    torch.bfloat16: _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    torch.float64: False,
}
# Building a table takes some ten operations. Captured graphs point to these, so none is ever dropped.
_ring_tables: dict[tuple[Pair, int, torch.device], Tensor] = {}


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
    radius, x, w = _as_3d(problem, radius), _widened(problem, x), _widened(problem, w)
    bias = None if bias is None else _widened(problem, bias)
    if variant == "rings":
        parts = [
            torch.where(kept, _convolve(problem, x, _select(problem, w, live, scale), None), 0)
            for live, kept in _rings(problem, radius)
        ]
        y = sum(parts[1:], parts[0].to(scale_dtype(problem.dtype)))
    else:
        kernel = _select(problem, w, _live(problem, radius, variant), scale)
        guarded = problem.dtype == torch.float16 and torch.is_grad_enabled()
        if variant == "shared" and not guarded:
            return _formatted(problem, _convolve(problem, x, kernel, bias))
        if variant == "shared":
            y = _convolve(problem, x, kernel, None)
        else:
            y = _convolve(problem, _fold(x), _fold_kernels(kernel), None).reshape(problem.output_shape)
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
    variant = picks[0 if needs[0] else 1] or variants(problem, Pass.INPUT_GRADIENT)[0]
    radius = _as_3d(problem, radius)
    db = dy.sum((0, 2, 3)) if needs[2] else None
    if not (needs[0] or needs[1]):
        return None, None, db
    dy, x, w = (_widened(problem, t) for t in (dy, x, w))
    terms: Iterator[tuple[Tensor, Tensor]]
    if variant == "rings":
        terms = ((live, torch.where(kept, dy, 0)) for live, kept in _rings(problem, radius))
    else:
        used = _without_empty_filters(problem, dy, radius) if problem.dtype == torch.float16 else dy
        terms = iter([(_live(problem, radius, variant), used)])
    dx = dw = None
    for live, used in terms:
        # Without an input gradient only the kernel's shape is read.
        kernel = _select(problem, w, live, scale) if needs[0] or variant == "grouped" else w
        if variant == "grouped":
            dx_part, dw_part = _convolve_backward(problem, _fold(used), _fold(x), _fold_kernels(kernel), needs)
        else:
            dx_part, dw_part = _convolve_backward(problem, used, x, kernel, needs)
        if needs[0]:
            dx_part = dx_part.reshape(problem.input_shape) if variant == "grouped" else dx_part
            dx = dx_part if dx is None else dx.to(scale_dtype(problem.dtype)) + dx_part
        if needs[1]:
            dw_part = _select(problem, dw_part.reshape(kernel.shape), live, scale)
            dw_part = dw_part.sum(0) if variant == "grouped" else dw_part
            dw = dw_part if dw is None else dw + dw_part
    return None if dx is None else _formatted(problem, dx), None if dw is None else _formatted(problem, dw), db


def _as_3d(problem: Problem, radius: Tensor) -> Tensor:
    if problem.batch == 0:
        return radius.new_zeros(1, problem.out_channels, 1)
    return radius[None, :, None] if radius.dim() == 1 else radius


def _ring_table(problem: Problem, offset: int = 0) -> Tensor:
    key, traced = (problem.kernel_size, offset, problem.device), is_traced()
    if not traced and key in _ring_tables:
        return _ring_tables[key]
    if traced or (problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return tap_rings(problem.kernel_size, problem.device) + offset
    with torch.inference_mode(False):
        table = tap_rings(problem.kernel_size, problem.device) + offset
    if table.is_cuda:  # So that it is ready for every stream.
        torch.cuda.current_stream(problem.device).synchronize()
    return _ring_tables.setdefault(key, table)


def _live(problem: Problem, radius: Tensor, variant: str) -> Tensor:
    """Mark the live taps, with a leading batch dimension unless the weight is shared."""
    rings = _ring_table(problem, problem.radius_offset)
    return rings <= (radius[0] if variant == "shared" else radius)[..., None, None]


def _rings(problem: Problem, radius: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each ring, its taps that are live in some sample and the outputs that keep it."""
    rings = _ring_table(problem)
    for ring in range(problem.outer_ring + 1):
        kept = radius[..., None] >= ring + problem.radius_offset
        yield (rings == ring) & kept.any(0)[..., None], kept


def _select(problem: Problem, w: Tensor, live: Tensor, scale: Tensor | None) -> Tensor:
    kernel = torch.where(live, w, 0)
    if scale is None:
        return kernel
    return (kernel * scale[_ring_table(problem)]).to(w.dtype)


def _without_empty_filters(problem: Problem, maps: Tensor, radius: Tensor) -> Tensor:
    """Zero the maps of filters with no taps: in float16 their gradient overflows, and zero times that is NaN."""
    return torch.where((radius >= problem.radius_offset).any(2)[..., None, None], maps, 0)


def _fold(maps: Tensor) -> Tensor:
    return maps.reshape(1, -1, *maps.shape[2:])


def _fold_kernels(kernels: Tensor) -> Tensor:
    return kernels.reshape(-1, *kernels.shape[2:])


def _uses_onednn(dtype: torch.dtype) -> bool:
    return _ONEDNN_DTYPES[dtype] and torch.backends.mkldnn.enabled


def _widened(problem: Problem, operand: Tensor) -> Tensor:
    """Return float32 where torch's own CPU convolution would add in a narrower type, and slowly too."""
    if problem.device.type != "cpu" or problem.dtype not in (torch.float16, torch.bfloat16):
        return operand
    # torch keeps small single images from oneDNN.
    return operand if _uses_onednn(problem.dtype) and not _is_small_single_image(problem) else operand.float()


def _is_small_single_image(problem: Problem) -> bool:
    return problem.batch == 1 and problem.in_channels * problem.in_size[0] * problem.in_size[1] <= 20480


def _arguments(problem: Problem, x: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor, tuple]:
    groups = x.shape[1] // problem.group_channels
    if x.is_cpu and any(looks_channels_last(t.shape, t.stride()) for t in (x, kernel)):
        # Two faults of torch 2.14 on channels-last maps: its own weight gradient is wrong for one grouped sample,
        # and oneDNN's backward pass crashes on a strided 1x1 kernel with less than a vector of channels.
        wrong = groups > 1 and not _uses_onednn(x.dtype) and x.shape[0] == 1
        crashes = problem.kernel_size == (1, 1) and problem.stride != (1, 1) and problem.group_channels < 16
        if wrong or crashes:
            x, kernel = (t.clone(memory_format=torch.contiguous_format) for t in (x, kernel))
    return x, kernel, (problem.stride, problem.padding, problem.dilation, False, (0, 0), groups)


def _convolve(problem: Problem, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    x, kernel, options = _arguments(problem, x, kernel)
    return torch.convolution(x, kernel, bias, *options)


def _convolve_backward(problem: Problem, dy: Tensor, x: Tensor, kernel: Tensor, needs: Needs) -> tuple[Tensor, Tensor]:
    x, kernel, options = _arguments(problem, x, kernel)
    return torch.ops.aten.convolution_backward.default(dy, x, kernel, None, *options, (needs[0], needs[1], False))[:2]


def _formatted(problem: Problem, result: Tensor) -> Tensor:
    result = result.to(problem.dtype)
    if not torch.compiler.is_compiling():
        if is_legacy_batchedtensor(result):  # Batched gradients know no memory format.
            return result
        if result._is_view():
            return result.clone(memory_format=problem.memory_format)
    return result.contiguous(memory_format=problem.memory_format)
