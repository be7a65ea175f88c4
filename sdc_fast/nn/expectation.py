"""`expected_activation`: the mean of an activation over the draw, where evaluation takes the activation of the mean."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast import functional
from sdc_fast._core.problem import Settings, Sizes
from sdc_fast.nn.sdconv import SDConv2d
from sdc_fast.rings import drop_probabilities, outer_ring, scale_dtype

Activation = Callable[[Tensor], Tensor]

# A Gaussian mean with no closed form is a trapezoid sum over these standard scores. That converges exponentially
# for a smooth activation; a kink like ReLU's costs at most 0.21% of the standard deviation.
SCORES = tuple(step / 4 for step in range(-20, 21))
# Beyond this many standard deviations the normal distribution's tail is below float64's resolution.
TAIL = 10


def expected_activation(layer: SDConv2d, input: Tensor, activation: Activation, *, method: str = "exact") -> Tensor:
    """Return the mean of ``activation(layer(input))`` over the layer's draw, at its current rate and in either mode.

    Args:
        activation: A function that treats each channel apart, and for ``"moments"`` each element. It is called
            several times, so a BatchNorm in it belongs in evaluation mode.
        method: ``"exact"`` weighs the activation at each radius by its probability. ``"moments"`` takes each output
            for a Gaussian with its true mean and variance, as DropConnect does; it serves ``per="connection"`` too.

    Example:
        >>> layer = SDConv2d(1, 1, 1, rate=0.5)
        >>> _ = nn.init.constant_(layer.weight, 1), nn.init.constant_(layer.bias, -1)
        >>> expected_activation(layer, torch.ones(1, 1, 1), torch.relu).item()  # relu(0 - 1) or relu(2 - 1)
        0.5
    """
    if not isinstance(layer, SDConv2d):
        raise TypeError(f"layer must be an SDConv2d, got {type(layer).__name__}")
    if not callable(activation):
        raise TypeError(f"activation must be callable, got {activation!r}")
    if method not in ("exact", "moments"):
        raise ValueError(f"method must be 'exact' or 'moments', got {method!r}")
    if method == "exact" and layer.per == "connection":
        raise ValueError("method='exact' needs one radius a filter; use method='moments' for per='connection'")
    weight, bias = layer.weight, layer.bias
    if input.dim() not in (3, 4) or input.shape[-3] != weight.shape[1] * layer.groups:
        raise RuntimeError(f"input must have shape ([N,] {layer.in_channels}, H, W), got {tuple(input.shape)}")
    if layer.current_rate == 0:
        return activation(layer._conv_forward(input, weight, bias))
    drops = drop_probabilities(layer.current_rate, outer_ring(weight.shape[2:]))
    chances = [above - below for below, above in zip([0.0, *drops], [*drops, 1.0], strict=True)]
    padded, settings = layer._pad(input, weight)
    if method == "exact":
        return _weighted_sum(chances, map(activation, _outputs_by_radius(padded, weight, bias, drops, settings)))

    mean = layer._conv_forward(input, weight, bias)
    # Connections are drawn independently, so their variances add.
    channels = weight.shape[1] if layer.per == "connection" else 1
    parts = ((padded[..., first::channels, :, :], weight[:, first::channels]) for first in range(channels))
    variances = (_variance(chances, list(_outputs_by_radius(x, w, None, drops, settings))) for x, w in parts)
    return _gaussian_mean(activation, mean, sum(variances, next(variances)))


def _outputs_by_radius(
    x: Tensor, w: Tensor, bias: Tensor | None, drops: Sequence[float], settings: Settings
) -> Iterator[Tensor]:
    """Yield the training output at each radius from -1 up, as running sums that use each tap once.

    Each is yielded after the next was made from it, so that an activation may work in place.
    """
    total = None
    for ring, drop in enumerate(drops):
        for size, step in _ring_parts(ring, w.shape[2], w.shape[3]):
            part = _convolve_part(x, w, size, step, settings)
            if total is None:
                total = before = torch.zeros_like(part) + (0 if bias is None else bias.to(part.dtype)[:, None, None])
            total = torch.add(total, part, alpha=1 / (1 - drop))
        assert total is not None
        yield before
        before = total
    yield before


def _ring_parts(ring: int, height: int, width: int) -> Iterator[tuple[Sizes, Sizes]]:
    """Cover a ring by centred grids of taps, each given by the size that it spans and its step.

    They are its top and bottom rows, and what is left of its side columns.
    """
    rows, columns = (min(k, 2 * ring + 2 - k % 2) for k in (height, width))
    if ring == 0:
        yield (rows, columns), (1, 1)
        return
    inner_rows, inner_columns = (min(k, 2 * ring - k % 2) for k in (height, width))
    if rows > inner_rows:
        yield (rows, columns), (rows - 1, 1)
    if columns > inner_columns:
        yield (inner_rows, columns), (1, columns - 1)


def _convolve_part(x: Tensor, w: Tensor, size: Sizes, step: Sizes, settings: Settings) -> Tensor:
    """Convolve with one grid of taps: a smaller kernel, with more dilation and less padding."""
    top, left = ((k - n) // 2 for k, n in zip(w.shape[2:], size, strict=True))
    kernel = w[:, :, top : top + size[0] : step[0], left : left + size[1] : step[1]]
    rows, columns = settings.padding[0] - top * settings.dilation[0], settings.padding[1] - left * settings.dilation[1]
    if min(rows, columns) < 0:
        x, rows, columns = F.pad(x, (columns, columns, rows, rows)), 0, 0
    dilation = (settings.dilation[0] * step[0], settings.dilation[1] * step[1])
    # Plain operations: a GPU would otherwise tune kernels for each of these shapes.
    return functional.conv2d(
        x, kernel, None, None, settings.stride, (rows, columns), dilation, settings.groups, backend="masked"
    )


def _weighted_sum(weights: Iterable[float], terms: Iterable[Tensor]) -> Tensor:
    pairs = zip(weights, terms, strict=True)
    weight, first = next(pairs)
    total = first.to(scale_dtype(first.dtype)) * weight
    for weight, term in pairs:
        total = total.add_(term, alpha=weight)
    return total.to(first.dtype) if first.is_floating_point() else total


def _variance(chances: Sequence[float], outputs: Sequence[Tensor]) -> Tensor:
    outputs = [output.to(scale_dtype(output.dtype)) for output in outputs]
    mean = _weighted_sum(chances, outputs)
    return _weighted_sum(chances, ((output - mean).square() for output in outputs))


def _gaussian_mean(activation: Activation, mean: Tensor, variance: Tensor) -> Tensor:
    # The floor keeps the root's derivative finite where the variance is zero.
    deviation = variance.clamp_min(torch.finfo(variance.dtype).tiny).sqrt()
    if activation in (torch.relu, F.relu) or type(activation) is nn.ReLU:
        score = mean.to(deviation.dtype).clamp(-TAIL * deviation, TAIL * deviation) / deviation
        density = torch.exp(-score.square() / 2) / math.sqrt(2 * math.pi)
        return (mean * torch.special.ndtr(score) + deviation * density).to(mean.dtype)
    densities = [math.exp(-score * score / 2) for score in SCORES]
    points = (activation(torch.add(mean, deviation, alpha=score).to(mean.dtype)) for score in SCORES)
    return _weighted_sum((density / sum(densities) for density in densities), points)
