"""The pre-activation ResNet of the paper: three stages, each twice as wide and half as large as the last."""

import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """The identities are places for regularisers."""

    def __init__(self, inputs: int, outputs: int, stride: int, project: bool) -> None:
        super().__init__()
        self.activation1 = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.pool: nn.Module = nn.Identity()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.drop1: nn.Module = nn.Identity()
        self.activation2 = nn.Sequential(nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.drop2: nn.Module = nn.Identity()
        self.projection = nn.Conv2d(inputs, outputs, 1, bias=False) if project else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.pool(self.activation1(x))
        hidden = self.activation2(self.drop1(self.conv1(active)))
        return self.drop2(self.conv2(hidden)) + self.shortcut(x, active)

    def shortcut(self, x: Tensor, active: Tensor) -> Tensor:
        if self.projection is None:
            return x
        # Not a strided 1x1 convolution: torch 2.14's CPU backward for that crashes on narrow channels-last input.
        # Nor a slice, whose gradient is not channels-last and so slows every layer before it.
        stride = self.conv1.stride[0]
        return self.projection(active if stride == 1 else F.avg_pool2d(active, 1, stride))


class ResNet(nn.Module):
    def __init__(self, depth: int, width: int, classes: int) -> None:
        super().__init__()
        self.drop: nn.Module = nn.Identity()
        self.stem = nn.Conv2d(3, width, 3, padding=1, bias=False)
        blocks, inputs = [], width
        for stage in range(3):
            for index in range(depth // 6):
                blocks.append(Block(inputs, width << stage, 2 if stage and not index else 1, project=not index))
                inputs = width << stage
        self.blocks = nn.Sequential(*blocks)
        self.activation = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.classifier = nn.Linear(inputs, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.activation(self.blocks(self.stem(self.drop(x)))))

    def head(self, active: Tensor) -> Tensor:
        return self.classifier(F.avg_pool2d(active, active.shape[2:]).flatten(1))

    def residual_blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def later_blocks(self) -> list[Block]:
        """The last two stages, which the paper regularises."""
        return self.residual_blocks()[len(self.blocks) // 3 :]
