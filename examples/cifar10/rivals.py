"""The regularisers that the paper discusses, and its own in the literal, unscaled form.

Their rate is a tensor on the device, because a CUDA graph would keep a Python number at the value that it had during
capture. That rules out `F.dropout` and torchvision's `drop_block2d`, which take only numbers.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sdc_fast


class Scheduled(nn.Module):
    """A layer whose rate, a tensor with one value, the training loop overwrites before each step."""

    current_rate: Tensor


def dropout(x: Tensor, rate: Tensor) -> Tensor:
    return x * ((torch.rand_like(x) >= rate) / (1 - rate))


def spatial_dropout(x: Tensor, rate: Tensor) -> Tensor:
    return x * dropout(x.new_ones(*x.shape[:2], 1, 1), rate)


def drop_block(x: Tensor, rate: Tensor, block_size: int) -> Tensor:
    """Zero squares of a square map, which lie wholly inside it, and scale the rest up by the share that was lost."""
    count, channels, side, _ = x.shape
    corners = side - block_size + 1  # The places along an axis at which a square can start.
    starts = torch.rand(count, corners, corners, channels, device=x.device) < rate * (side / block_size / corners) ** 2
    # covers[i, j] says whether a square that starts at j covers i. Two products with it count the squares on each
    # pixel, which is several times faster than max pooling.
    covers = x.new_ones(side, corners).tril().triu(1 - block_size)
    rows = torch.bmm(covers.expand(count, -1, -1), starts.flatten(2).to(x.dtype))
    squares = torch.bmm(covers.expand(count * side, -1, -1), rows.view(-1, corners, channels))
    kept = (1 - squares).clamp_min(0).view(count, side, side, channels).permute(0, 3, 1, 2)
    return x * (kept * (kept.numel() / kept.sum().clamp_min(1)))


class Drop(Scheduled):
    """Applies ``function(x, rate)`` in training: Dropout, SpatialDropout or DropBlock."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.current_rate) if self.training else x


class ScheduledConv2d(Scheduled, nn.Conv2d):
    """Takes over an ungrouped, bias-free convolution, drawing no new weights."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, conv.stride[0], 1, bias=False, device="meta")
        self.weight = conv.weight

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight, None, self.stride, self.padding)


class DropConnect(ScheduledConv2d):
    """Drops single weights, with one mask a step. Also known as DropFilter."""

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, dropout(self.weight, self.current_rate) if self.training else self.weight)


class DropFilterPlus(ScheduledConv2d):
    """DropConnect with a mask for each output position, shared by the batch."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.convolve(x, self.weight)
        patches = F.unfold(x, self.kernel_size, padding=1, stride=self.stride)
        weights = dropout(self.weight.flatten(1).expand(patches.shape[2], -1, -1), self.current_rate)
        rows = (x.shape[2] - 1) // self.stride[0] + 1
        return torch.einsum("ntp,pft->nfp", patches, weights).unflatten(2, (rows, -1))


class Literal(ScheduledConv2d):
    """The paper's own form: train unscaled, and evaluate with the expected weight of its Eq. 3."""

    def __init__(self, conv: nn.Conv2d, per: str, backend: str) -> None:
        super().__init__(conv)
        self.per, self.backend = per, backend

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.convolve(x, sdc_fast.expected_weight(self.weight, self.current_rate.item()))
        shapes = {
            "filter": (self.out_channels,),
            "sample": (len(x), self.out_channels, 1),
            "connection": (1, self.out_channels, self.in_channels),
        }
        # What `sdc_fast.sample_radius` draws for a 3x3 kernel: no taps or the centre, each with half of the rate.
        level = torch.rand(shapes[self.per], device=x.device)
        radius = (level >= self.current_rate).long() - (level < self.current_rate / 2).long()
        return sdc_fast.conv2d(x, self.weight, radius, None, self.stride, self.padding, backend=self.backend)


class Cutout(nn.Module):
    """Zeroes a square, half the image's side, at each image's own random centre. It may overhang the edge.

    torchvision's RandomErasing would erase the same square from the whole batch.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        side = x.shape[-1]
        offset = torch.arange(side, device=x.device) - torch.randint(side, (2, len(x), 1), device=x.device)
        rows, columns = (offset >= -(side // 4)) & (offset < side // 4)
        return x * ~(rows[:, None, :, None] & columns[:, None, None, :])


class StochasticPool(nn.Module):
    """Picks one of each 2x2 window's non-negative values, in proportion to its size. Evaluates to that pick's mean."""

    def forward(self, x: Tensor) -> Tensor:
        windows = torch.stack([x[:, :, row::2, column::2] for row in range(2) for column in range(2)])
        tiny = torch.finfo(x.dtype).tiny
        if not self.training:
            return windows.square().sum(0) / windows.sum(0).clamp_min(tiny)
        # Of exponential clocks that run at these speeds, each rings first in proportion to its speed.
        clocks = torch.empty_like(windows).exponential_().clamp_min(tiny)
        return windows.gather(0, (windows.detach() / clocks).max(0, keepdim=True).indices)[0]
