"""The whole models, untrained. Those that neither torchvision nor timm has are written here from their papers."""

from typing import Any

import timm
import torchvision
from torch import Tensor, nn

from benchmarks.cases.workloads import Network
from examples.cifar10.model import ResNet


def build(network: Network) -> nn.Module:
    """Return a model that gives scores for at least ten classes."""
    if network.name == "resnet32":
        return ResNet(32, 16, 10)
    if network.name == "replknet_31b":
        return _replknet()
    if network.name == "conformer":
        return _ConformerBlock(network.channels)
    return timm.create_model("mixnet_m") if network.name == "mixnet_m" else torchvision.models.get_model(network.name)


class _Sum(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return self[0](x) + self[1](x)


def _residual(*layers: nn.Module) -> nn.Module:
    return _Sum([nn.Identity(), nn.Sequential(*layers)])


def _normed(channels: int, filters: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters))


def _replknet() -> nn.Module:
    """RepLKNet-31B (Ding et al., 2022), with the 5x5 branch that it trains beside each large kernel."""
    stem = (_normed(3, 128, 3, 2), _normed(128, 128, 3, 1, 128), _normed(128, 128), _normed(128, 128, 3, 2, 128))
    layers: list[Any] = [module for layer in stem for module in (layer, nn.ReLU())]
    for width, blocks, kernel in ((128, 2, 31), (256, 2, 29), (512, 18, 27), (1024, 2, 13)):
        if width > 128:
            layers += [_normed(width // 2, width), nn.ReLU(), _normed(width, width, 3, 2, width), nn.ReLU()]
        for _ in range(blocks):
            spatial = _Sum(_normed(width, width, size, 1, width) for size in (kernel, 5))
            mixing = (_normed(width, width), nn.ReLU(), spatial, nn.ReLU(), _normed(width, width))
            layers.append(_residual(nn.BatchNorm2d(width), *mixing))
            widening = (_normed(width, 4 * width), nn.GELU(), _normed(4 * width, width))
            layers.append(_residual(nn.BatchNorm2d(width), *widening))
    return nn.Sequential(*layers, nn.BatchNorm2d(1024), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 1000))


class _ConformerBlock(nn.Module):
    """One block of a Conformer (Gulati et al., 2020), with no positional encoding. Its scores are its mean frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
            for _ in range(2)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.convolution = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(1),
            nn.Conv1d(width, width, 31, padding=15, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )

    def forward(self, input: Tensor) -> Tensor:
        x = input.transpose(1, 2).contiguous()
        x = x + self.first(x) / 2
        query = self.norms[0](x)
        x = x + self.attention(query, query, query, need_weights=False)[0]
        x = x + self.convolution(self.norms[1](x).transpose(1, 2)).transpose(1, 2)
        return self.norms[2](x + self.last(x) / 2).mean(1)
