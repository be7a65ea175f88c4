"""The fastest ways to give each filter a radius with masks in plain PyTorch.

Each layer takes torch's arguments and uses the same random numbers as ours, so that after the same
seed both compute the same thing. Whatever does not depend on the draw is computed once, at construction.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast.rings import drop_probabilities, outer_ring, tap_rings

PLAIN: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
CONVOLUTIONS: dict[int, Any] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class _MaskedConv(nn.modules.conv._ConvNd):
    """``conv(x, w * mask)``, with one draw for each filter or for each connection."""

    def __init__(self, *args: Any, rate: float = 0.1, per: str = "filter", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        connections = self.weight.shape[1] if per == "connection" else 1
        self.draw_shape = (self.out_channels, connections, *[1] * len(self.kernel_size))
        self.drops = drop_probabilities(rate, outer_ring(self.kernel_size))
        self.rings = tap_rings(self.kernel_size, self.weight.device)
        # Not buffers: the draw stays in float32 whatever the weight's dtype.
        self.tap_drop = torch.tensor(self.drops, dtype=torch.float32, device=self.weight.device)[self.rings]
        self.tap_scale = self.weight.new_tensor([1 / (1 - drop) for drop in self.drops])[self.rings]

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float32, device=self.weight.device)

    def masked_weight(self, uniform: Tensor) -> Tensor:
        return self.weight * ((uniform >= self.tap_drop) * self.tap_scale)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.masked_weight(self.uniform(*self.draw_shape)), self.bias)


class _GroupedConv(_MaskedConv):
    """A draw for each sample: one masked weight each, with the batch folded into the groups. Pads with zeros."""

    def forward(self, input: Tensor) -> Tensor:
        batch, convolve = input.shape[0], CONVOLUTIONS[len(self.kernel_size)]
        weights = self.masked_weight(self.uniform(batch, *self.draw_shape)).flatten(0, 1)
        bias = None if self.bias is None else self.bias.repeat(batch)
        folded = input.reshape(1, -1, *input.shape[2:])
        output = convolve(folded, weights, bias, self.stride, self.padding, self.dilation, batch * self.groups)
        return output.reshape(batch, self.out_channels, *output.shape[2:])


class _RingByRingConv(_MaskedConv):
    """A draw for each sample: one convolution a ring, kept or dropped in the output. Pads with zeros."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.windows: list[Any] = []
        for ring in range(len(self.drops)):
            # An inner ring needs only its own window of the kernel, as far as the padding can shrink with it.
            window, padding = [], []
            for size, pad, dilation in zip(self.kernel_size, map(int, self.padding), self.dilation, strict=True):
                trim = min(max((size - 1) // 2 - ring, 0), pad // dilation)
                window.append(slice(trim, size - trim))
                padding.append(pad - trim * dilation)
            mask = ((self.rings == ring) * self.tap_scale)[tuple(window)]
            self.windows.append(((..., *window), padding, mask))

    def forward(self, input: Tensor) -> Tensor:
        ones, convolve = self.draw_shape[2:], CONVOLUTIONS[len(self.kernel_size)]
        uniform = self.uniform(input.shape[0], self.out_channels, *ones)
        output: Any = None if self.bias is None else self.bias.view(-1, *ones)
        for drop, (window, padding, mask) in zip(self.drops, self.windows, strict=True):
            part = convolve(input, self.weight[window] * mask, None, self.stride, padding, self.dilation, self.groups)
            kept = (uniform >= drop).to(part.dtype)
            output = part * kept if output is None else torch.addcmul(output, part, kept)
        return output


# The class for each way of masking and each number of axes.
MASKING: dict[str, dict[int, Any]] = {
    way: {rank: type(f"{kind.__name__[1:]}{rank}d", (kind, plain), {}) for rank, plain in PLAIN.items()}
    for way, kind in (("mask", _MaskedConv), ("grouped", _GroupedConv), ("rings", _RingByRingConv))
}
