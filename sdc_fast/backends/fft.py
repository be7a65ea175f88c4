"""Large depthwise layers as products of spectra, with `torch.fft`. It is a candidate of `auto` on a GPU.

Its cost does not grow with the kernel, so it can win where no tensor core helps: in float32, and on old GPUs. It skips
nothing. Each map is transformed alone, so a non-finite value reaches all of its own map and no other sample.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from types import EllipsisType

import torch
from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem, Sizes
from sdc_fast.backends.base import Backward, Forward, Gradients, Needs, Pass, Picks, allocator
from sdc_fast.rings import scale_dtype

# A pass moves about 100 bytes for each output. With fewer taps than this, a direct kernel is done long before.
MIN_TAPS = 13 * 13
# A pass holds a few copies of the padded maps, of up to this many elements each.
MAX_ELEMENTS = 2**27


def refusal(problem: Problem) -> str | None:
    if problem.group_channels != 1 or problem.group_filters != 1 or problem.per != "filter":
        return "it takes only depthwise layers with one filter a channel and one radius a filter"
    if max(*problem.stride, *problem.dilation) > 1:
        return "it takes no stride or dilation"
    if problem.taps < MIN_TAPS:
        return f"it is too slow for kernels of fewer than {MIN_TAPS} taps"
    if any(padding >= size for padding, size in zip(problem.padding, problem.kernel_size, strict=True)):
        return "it takes no padding as large as the kernel"
    if problem.batch * problem.in_channels * math.prod(transform_size(problem)) > MAX_ELEMENTS:
        return "its spectra would take too much memory"
    return None


def variants(problem: Problem, which: Pass) -> Sequence[str]:
    return ("spectra",)


def any_size_variant(problem: Problem, which: Pass) -> None:
    """There is none, since cuFFT plans each size anew."""


def compilers() -> str:
    return f"torch.fft {torch.__version__}"


def programs(problem: Problem, which: Pass, variant: str) -> Sequence[Hashable]:
    return ()


def precompile(program: Hashable) -> None:
    raise ValueError(f"the fft backend has no programs, got {program!r}")


def transform_size(problem: Problem) -> Sizes:
    """Return the size of the circular convolution. The padding is needed once: both ends of a map wrap into it."""
    axes = zip(problem.in_size, problem.padding, problem.kernel_size, strict=True)
    return tuple(_fast_length(max(size + padding, kernel)) for size, padding, kernel in axes)


def plan_forward(problem: Problem, variant: str) -> Forward:
    """y = x convolved with the flipped kernel, from position kernel - 1 - padding."""
    size, new_output = transform_size(problem), allocator(problem, problem.output_shape)
    start = [kernel - 1 - padding for kernel, padding in zip(problem.kernel_size, problem.padding, strict=True)]
    window = _window(start, problem.out_size)

    def run(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        kernels = _live_and_scaled(w, levels, rings).flip(2, 3)
        y = _convolved(_spectra(x, size), kernels, size)[window]
        return new_output().copy_(y) if bias is None else torch.add(y, bias[:, None, None], out=new_output())

    return run


def plan_backward(problem: Problem, picks: Picks, needs: Needs) -> Backward:
    """dx = dy convolved with the kernel, from position padding. dw = x correlated with dy, from lag -padding."""
    size, padding = transform_size(problem), problem.padding
    new_dx, new_dw = allocator(problem, problem.input_shape), allocator(problem, problem.weight_shape)
    input_window, weight_window = _window(padding, problem.in_size), _window((0, 0), problem.kernel_size)

    def run(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        if problem.dtype == torch.float16:  # The gradient at a filter with no taps may have overflowed.
            dy = torch.where(levels[:, 0] >= rings.values[0, 0], dy, 0)
        gradients, dx, dw = _spectra(dy, size), None, None
        if needs[1]:
            products = _spectra(x, size).mul_(gradients.conj()).sum(0)
            lags = torch.fft.irfft2(products, size).roll(padding, (1, 2))[weight_window]
            dw = new_dw().copy_(_live_and_scaled(lags[:, None], levels, rings))
        if needs[0]:
            dx = new_dx().copy_(_convolved(gradients, _live_and_scaled(w, levels, rings), size)[input_window])
        return dx, dw, None

    return run


def _live_and_scaled(w: Tensor, levels: Tensor, rings: RingTable) -> Tensor:
    cutoffs, factors = rings.by_tap(tuple(w.shape[2:]))
    return torch.where(levels >= cutoffs, w * factors, 0)


def _spectra(maps: Tensor, size: Sizes) -> Tensor:
    """Transform maps of any layout and dtype. One copy widens them, pads them and makes each contiguous."""
    padded = maps.new_zeros((*maps.shape[:2], *size), dtype=scale_dtype(maps.dtype))
    padded[_window((0, 0), maps.shape[2:])] = maps
    return torch.fft.rfft2(padded)


def _convolved(spectra: Tensor, kernels: Tensor, size: Sizes) -> Tensor:
    """Multiply the spectra, in place, by the kernels', and transform back. The kernels carry the normalisation."""
    return torch.fft.irfft2(spectra.mul_(torch.fft.rfft2(kernels[:, 0], size, norm="forward")), size, norm="forward")


def _window(start: Sequence[int], size: Sequence[int]) -> tuple[EllipsisType | slice, ...]:
    return ..., *(slice(first, first + count) for first, count in zip(start, size, strict=True))


def _fast_length(least: int) -> int:
    """Return the first length from ``least`` with no prime factor above 7.

    It is 1 or even: real rows of odd length can be transformed two at a time, which would mix neighbouring samples.
    """
    if least == 1:
        return 1
    # A number has only these factors exactly if it divides a high power of their product.
    return next(length for length in itertools.count(least + least % 2, 2) if pow(2 * 3 * 5 * 7, 64, length) == 0)
