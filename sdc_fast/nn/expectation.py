"""`expected_activation`: the mean of an activation over the draw, where evaluation takes the activation of the mean."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast._core.problem import Settings, Sizes
from sdc_fast.backends.masked import CONVOLUTIONS
from sdc_fast.nn.base import pad_by_mode
from sdc_fast.nn.fastconv import is_custom, label
from sdc_fast.nn.reroute import Reroute, watch_children
from sdc_fast.nn.sampling import sampling
from sdc_fast.nn.sdconv import SDConvNd
from sdc_fast.nn.state import State
from sdc_fast.nn.windows import convolve_window, with_even_padding
from sdc_fast.rings import drop_probabilities, live_window, outer_ring, scale_dtype

Activation = Callable[[Tensor], Tensor]

# A Gaussian mean with no closed form is a trapezoid sum over these standard scores. That converges exponentially
# for a smooth activation; a kink like ReLU's costs at most 0.21% of the standard deviation.
SCORES = tuple(step / 4 for step in range(-20, 21))
# Beyond this many standard deviations the normal distribution's tail is below float64's resolution.
TAIL = 10


def expected_activation(layer: SDConvNd, input: Tensor, activation: Activation, *, method: str = "exact") -> Tensor:
    """Return the mean of ``activation(layer(input))`` over the layer's draw, at its current rate and in either mode.

    Args:
        activation: A function that treats each channel apart, and for ``"moments"`` each element. It is called
            several times, so a BatchNorm in it belongs in evaluation mode. What a subclass does after its
            convolution counts as a part of it.
        method: ``"exact"`` weighs the activation at each radius by its probability. ``"moments"`` takes each output
            for a Gaussian with its true mean and variance, as DropConnect does; it serves ``per="connection"`` too.

    Example:
        >>> layer = sdc_fast.SDConv2d(1, 1, 1, rate=0.5)
        >>> _ = nn.init.constant_(layer.weight, 1), nn.init.constant_(layer.bias, -1)
        >>> expected_activation(layer, torch.ones(1, 1, 1), torch.relu).item()  # relu(0 - 1) or relu(2 - 1)
        0.5
    """
    if not isinstance(layer, SDConvNd):
        raise TypeError(f"layer must be an SDConv1d, SDConv2d or SDConv3d, got {type(layer).__name__}")
    if not callable(activation):
        raise TypeError(f"activation must be callable, got {activation!r}")
    if method not in ("exact", "moments"):
        raise ValueError(f"method must be 'exact' or 'moments', got {method!r}")
    state = layer._sdc_fast
    if method == "exact" and state.per == "connection":
        raise ValueError("method='exact' needs one radius a filter; use method='moments' for per='connection'")
    if is_custom(layer):
        return _of_custom_layer(layer, input, activation, method)
    weight, rank = layer.weight, len(layer.kernel_size)
    if input.dim() - rank not in (1, 2) or input.shape[-1 - rank] != weight.shape[1] * layer.groups:
        axes = ("L", "H, W", "D, H, W")[rank - 1]
        raise RuntimeError(f"input must have shape ([N,] {layer.in_channels}, {axes}), got {tuple(input.shape)}")
    input, padding = pad_by_mode(layer, input)
    options = (layer.stride, padding, layer.dilation, layer.groups)
    return _of_convolution(state, activation, method, input, weight, layer.bias, *options)


def _of_custom_layer(layer: SDConvNd, input: Tensor, activation: Activation, method: str) -> Tensor:
    """Find the convolution in a forward pass that is not ours, and count what follows it as part of the activation."""
    name, calls = label(layer, layer._sdc_fast.name), []

    def forward(replacement: Callable[..., Tensor]) -> Tensor:
        with sampling(layer, False):
            return Reroute(layer, replacement).run(layer.forward, input)

    def record(mode: Reroute, plain: Callable[..., Tensor], *arguments: Any) -> Tensor:
        calls.append((arguments, plain(*arguments)))
        return calls[-1][1].clone()

    def rest_of_forward(convolved: Tensor) -> Tensor:
        return forward(lambda *_: convolved)

    watch_children(layer)
    output = forward(record)
    if not calls:
        return activation(output)
    if len(calls) > 1:
        raise RuntimeError(f"{name} convolves twice with a weight of its own shape, and only one call can draw")
    arguments, convolved = calls[0]
    if _is_identity(rest_of_forward, convolved):
        return _of_convolution(layer._sdc_fast, activation, method, *arguments)
    if _mixes_channels(rest_of_forward, convolved, -1 - len(layer.kernel_size)):
        raise ValueError(f"{name} mixes its filters' outputs, so their mean cannot be taken apart; use sampling")
    return _of_convolution(layer._sdc_fast, lambda y: activation(rest_of_forward(y)), method, *arguments)


@torch.no_grad()
def _is_identity(function: Activation, like: Tensor) -> bool:
    """Say whether a function returns the very tensor that it is given, and leaves even extreme values as they are."""
    largest = torch.finfo(like.dtype).max
    for values in (like, torch.full_like(like, largest), torch.full_like(like, -largest)):
        probe = values.clone()
        if function(probe) is not probe or not torch.equal(probe, values):
            return False
    return True


@torch.no_grad()
def _mixes_channels(function: Activation, like: Tensor, axis: int) -> bool:
    """Say whether a change to the first channel shows in any other."""
    changed = like.clone()
    changed.select(axis, 0).mul_(-2).add_(1)
    before, after = function(like.clone()), function(changed)
    if before.dim() != like.dim() or before.shape[axis] != like.shape[axis]:
        return True
    before, after = (result.narrow(axis, 1, like.shape[axis] - 1) for result in (before, after))
    return not torch.allclose(before, after, equal_nan=True)


def _of_convolution(
    state: State, activation: Activation, method: str, input: Tensor, weight: Tensor, bias: Any, *options: Any
) -> Tensor:
    rank = weight.dim() - 2
    if state.current_rate == 0:
        return activation(CONVOLUTIONS[rank - 1](input, weight, bias, *options))
    drops = drop_probabilities(state.current_rate, outer_ring(weight.shape[2:]))
    chances = [above - below for below, above in zip([0.0, *drops], [*drops, 1.0], strict=True)]
    padded, settings = with_even_padding(input, weight.shape[2:], *options)
    if method == "exact":
        return _weighted_sum(chances, map(activation, _outputs_by_radius(padded, weight, bias, drops, settings)))

    mean = CONVOLUTIONS[rank - 1](input, weight, bias, *options)
    # Connections are drawn independently, so their variances add.
    channels, samples = weight.shape[1] if state.per == "connection" else 1, [slice(None)] * (input.dim() - rank - 1)
    picks = (slice(first, None, channels) for first in range(channels))
    parts = ((padded[(*samples, pick)], weight[:, pick]) for pick in picks)
    variances = (_variance(chances, list(_outputs_by_radius(x, w, None, drops, settings))) for x, w in parts)
    return _gaussian_mean(activation, mean, sum(variances, next(variances)))


def _outputs_by_radius(
    x: Tensor, w: Tensor, bias: Tensor | None, drops: Sequence[float], settings: Settings
) -> Iterator[Tensor]:
    """Yield the training output at each radius from -1 up, as running sums that use each tap once.

    Each is yielded after the next was made from it, so that an activation may work in place.
    """
    total, kernel_size = None, tuple(w.shape[2:])
    for ring, drop in enumerate(drops):
        for size, step in _ring_parts(ring, kernel_size):
            part = convolve_window(x, w, None, settings, kernel_size, size, step)
            if total is None:
                offset = 0 if bias is None else bias.to(part.dtype).view(-1, *[1] * len(size))
                total = before = torch.zeros_like(part) + offset
            total = torch.add(total, part, alpha=1 / (1 - drop))
        assert total is not None
        yield before
        before = total
    yield before


def _ring_parts(ring: int, kernel_size: Sizes) -> Iterator[tuple[Sizes, Sizes]]:
    """Cover a ring by centred grids of taps, each given by the size that it spans and its step.

    In 2-D they are its top and bottom rows, and then what is left of its side columns.
    """
    outer, inner = (tuple(len(live_window(k, radius)) for k in kernel_size) for radius in (ring, ring - 1))
    ones = (1,) * len(kernel_size)
    if ring == 0:
        yield outer, ones
        return
    for axis, (side, inner_side) in enumerate(zip(outer, inner, strict=True)):
        if side > inner_side:
            yield (*inner[:axis], *outer[axis:]), (*ones[:axis], side - 1, *ones[axis + 1 :])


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
