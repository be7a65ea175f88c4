"""Faster ways than `F.conv2d` to run a large depthwise kernel in plain PyTorch: an FFT, and a Toeplitz matrix.

Both work at stride 1, with padding that keeps the size. Their gradients are written by hand, since
autograd's own repeat transforms and scatter tap by tap.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A convolution layer's `_conv_forward`: input, weight, bias.
Convolution = Callable[[Tensor, Tensor, Tensor | None], Tensor]
# With fewer taps a direct convolution wins: a 5x5 kernel has 25, and a Conformer's has 31.
MIN_TAPS = 26
# A channel's Toeplitz matrix has the square of this many elements.
MAX_TOEPLITZ_PIXELS = 256


def alternatives(layer: Any, sizes: Sequence[int]) -> dict[str, Convolution]:
    """Name the ways in which this layer could run on maps of these sizes, besides torch's convolution."""
    kernel = layer.kernel_size
    plain = set(layer.stride + layer.dilation) == {1} and layer.padding_mode == "zeros"
    keeps_size = all(2 * padding + 1 == size for padding, size in zip(layer.padding, kernel, strict=True))
    depthwise = layer.groups == layer.in_channels == layer.out_channels
    if not (plain and keeps_size and depthwise and math.prod(kernel) >= MIN_TAPS):
        return {}
    # A transform must be long enough that no tap wraps round onto the map's other side.
    least = [size + min(taps // 2, size - 1) for size, taps in zip(sizes, kernel, strict=True)]
    found: dict[str, Convolution] = {}
    for factors in ((2, 3, 5, 7), (2, 3), (2,)):
        lengths = tuple(_smooth_length(length, factors) for length in least)
        if not found or math.prod(lengths) <= 2 * math.prod(least):
            found["fft " + "x".join(map(str, lengths))] = functools.partial(_convolve, _Fourier.apply, lengths)
    if math.prod(sizes) <= MAX_TOEPLITZ_PIXELS and len(sizes) <= 2:
        found["toeplitz"] = functools.partial(_convolve, _Toeplitz.apply, tuple(2 * size - 1 for size in sizes))
    return found


def _smooth_length(least: int, factors: Sequence[int]) -> int:
    """Return the first even length from ``least`` on that has no other prime factors."""
    return next(n for n in range(least + least % 2, 2 * least + 2, 2) if math.prod(factors) ** n.bit_length() % n == 0)


def _convolve(function: Any, lengths: tuple[int, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    # Taps further from the centre than the map is wide meet only padding.
    reach = [min(taps // 2, size - 1) for taps, size in zip(weight.shape[2:], x.shape[2:], strict=True)]
    y = function(x, _centred(weight[:, 0], [2 * far + 1 for far in reach]), lengths)
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * len(lengths))


def _centred(kernel: Tensor, sizes: Sequence[int]) -> Tensor:
    """Crop the last axes to their middle, or surround them with zeros."""
    margins = [(size - now) // 2 for size, now in zip(sizes[::-1], kernel.shape[::-1], strict=False)]
    return F.pad(kernel, [side for margin in margins for side in (margin, margin)]) if any(margins) else kernel


def _transform(maps: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """Go axis by axis, which leaves out the rows of padding and beats `rfftn`. torch has no 16-bit FFT of any size."""
    spectrum = torch.fft.rfft(maps.to(torch.promote_types(maps.dtype, torch.float32)), lengths[-1])
    for axis in range(-2, -len(lengths) - 1, -1):
        spectrum = torch.fft.fft(spectrum, lengths[axis], axis)
    return spectrum


def _invert(spectrum: Tensor, lengths: tuple[int, ...], starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Undo `_transform`, and keep one window of the result."""
    for axis in range(-len(lengths), -1):
        spectrum = torch.fft.ifft(spectrum, dim=axis).narrow(axis, starts[axis], sizes[axis])
    return torch.fft.irfft(spectrum, lengths[-1]).narrow(-1, starts[-1], sizes[-1])


class _Fourier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, lengths: tuple[int, ...]) -> Tensor:
        axes, reach = list(range(-len(lengths), 0)), [taps // 2 for taps in kernel.shape[1:]]
        # With its centre tap at the origin, the kernel shifts nothing.
        padding = [side for axis in axes[::-1] for side in (0, lengths[axis] - kernel.shape[axis])]
        taps = _transform(F.pad(kernel, padding).roll([-far for far in reach], axes), lengths)
        maps = _transform(x, lengths)
        ctx.save_for_backward(maps, taps)
        ctx.lengths, ctx.reach = lengths, reach
        return torch.empty_like(x).copy_(_invert(maps * taps.conj(), lengths, [0] * len(axes), x.shape[2:]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (maps, taps), lengths, dy = ctx.saved_tensors, ctx.lengths, grads[0]
        spectrum, origin, dx, dk = _transform(dy, lengths), [0] * len(lengths), None, None
        if ctx.needs_input_grad[0]:
            dx = torch.empty_like(dy).copy_(_invert(spectrum * taps, lengths, origin, dy.shape[2:]))
        if ctx.needs_input_grad[1]:
            whole = _invert(spectrum.conj_physical_().mul_(maps).sum(0), lengths, origin, lengths)
            dk = whole.roll(ctx.reach, list(range(-len(lengths), 0)))
            dk = dk[(slice(None), *(slice(2 * far + 1) for far in ctx.reach))]
        return dx, dk, None


class _Toeplitz(torch.autograd.Function):
    """One matrix a channel, from every input pixel to every output pixel.

    With the outputs in reverse order, the matrix's row for output (i, j) is the kernel's window that starts at (i, j).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, lengths: tuple[int, ...]) -> Tensor:
        height, width = (1, *x.shape[2:])[-2:]
        whole = _centred(kernel.to(x.dtype), lengths).reshape(-1, 2 * height - 1, 2 * width - 1)
        # Two copies, one for each axis, move longer runs than one copy would.
        columns = whole.unfold(2, width, 1).transpose(1, 2).flatten(2)
        matrix = columns.unfold(2, height * width, width).transpose(1, 2).flatten(1, 2).contiguous()
        pixels = x.contiguous().flatten(2).transpose(0, 1)
        ctx.save_for_backward(pixels, matrix)
        ctx.lengths, ctx.taps = lengths, kernel.shape[1:]
        return torch.empty_like(x).copy_((pixels @ matrix.mT).flip(2).transpose(0, 1).unflatten(2, x.shape[2:]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (pixels, matrix), dy = ctx.saved_tensors, grads[0]
        reverse, dx, dk = dy.contiguous().flatten(2).flip(2).transpose(0, 1), None, None
        if ctx.needs_input_grad[0]:
            dx = torch.empty_like(dy).copy_((reverse @ matrix).transpose(0, 1).unflatten(2, dy.shape[2:]))
        if ctx.needs_input_grad[1]:
            height, width = (1, *dy.shape[2:])[-2:]
            windows = (reverse.mT @ pixels).view(-1, height, width, height, width)
            dk = _add_windows(_add_windows(windows, 2), 2).view(-1, *ctx.lengths)
            dk = _centred(dk, ctx.taps)
        return dx, dk, None


def _add_windows(windows: Tensor, axis: int) -> Tensor:
    """Add up the windows that dimension 1 counts, each one step further along ``axis`` of the result."""
    count = windows.shape[1]
    shape = [windows.shape[0], *windows.shape[2:]]
    shape[axis] = 2 * count - 1
    if count > 32:  # So long a sum would lose too much in 16 bits.
        windows = windows.to(torch.promote_types(windows.dtype, torch.float32))
    if windows.is_cuda:  # One launch. On a CPU the loop is four times as fast.
        return torch.ops.aten.unfold_backward(windows.movedim(axis + 1, -1).movedim(1, axis), shape, axis, count, 1)
    total = windows.new_zeros(shape)
    for start in range(count):
        total.narrow(axis, start, count).add_(windows[:, start])
    return total
