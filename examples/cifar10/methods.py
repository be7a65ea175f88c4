"""Builds the network for a variant, and moves its rates along the schedule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import drop_block2d

import sdc_fast
from examples.cifar10 import rivals
from examples.cifar10.model import Block, ResNet
from examples.cifar10.settings import Recipe, Variant

RATE_EPOCHS = (40, 70, 100, 150, 200)  # Where the piece-wise schedule rises. The linear one ends with it.


def layer_rate(recipe: Recipe, variant: Variant) -> float:
    """The final rate of each regulariser: two together get half each."""
    return recipe.rate / 2 if variant.method == "combined" else recipe.rate


def build(recipe: Recipe, variant: Variant, classes: int, backend: str, device: torch.device) -> ResNet:
    """Return the network. From one seed, every variant starts with the same weights."""
    model = ResNet(recipe.depth, recipe.width, classes)
    if variant.method == "cutout":
        model.drop = rivals.Cutout()
    for block in model.later_blocks():
        _regularise(block, variant, layer_rate(recipe, variant), backend)
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _regularise(block: Block, variant: Variant, rate: float, backend: str) -> None:
    method = variant.method
    drop_block = functools.partial(drop_block2d, block_size=variant.block_size)
    drops: dict[str, Callable[[Tensor, float], Tensor]] = {
        "dropout": F.dropout,
        "spatial": F.dropout2d,
        "dropblock": drop_block,
        "combined": drop_block,
    }
    convs: dict[str, Callable[[torch.nn.Conv2d], rivals.ScheduledConv2d]] = {
        "dropconnect": rivals.DropConnect,
        "dropfilterplus": rivals.DropFilterPlus,
        "literal": functools.partial(rivals.Literal, per=variant.per, backend=backend),
    }
    if method in drops:
        block.drop1, block.drop2 = rivals.Drop(drops[method]), rivals.Drop(drops[method])
    if method in convs:
        block.conv1, block.conv2 = convs[method](block.conv1), convs[method](block.conv2)
    if method in ("sdc", "combined"):
        sdc_fast.convert(block, rate, include=["conv1", "conv2"], per=variant.per, backend=backend)
    if method == "pooling" and block.projection is not None:
        # The network has no pooling to replace, so pooling takes over from the strides.
        block.pool = rivals.StochasticPool()
        block.conv1.stride = (1, 1)


def schedule(recipe: Recipe, variant: Variant, steps: int) -> Callable[[int], float]:
    """Return the variant's factor on the rate, as a function of the step."""
    milestones = recipe.milestones(RATE_EPOCHS, steps)
    return {
        "linear": sdc_fast.schedules.linear(milestones[-1]),
        "piecewise": sdc_fast.schedules.piecewise(milestones),
        "exponential": sdc_fast.schedules.exponential(steps),
        "constant": lambda step: 1.0,
    }[variant.schedule]


class Rates:
    """A `RateScheduler` for every method: the rivals follow the same schedule as the package's layers."""

    def __init__(self, model: ResNet, recipe: Recipe, variant: Variant, steps: int) -> None:
        self.rate, self.schedule = layer_rate(recipe, variant), schedule(recipe, variant, steps)
        self.rivals = [module for module in model.modules() if isinstance(module, rivals.Scheduled)]
        converted = any(isinstance(module, sdc_fast.SDConv2d) for module in model.modules())
        self.schedulers = [sdc_fast.RateScheduler(model, self.schedule)] if converted else []
        self._move_rivals(0)

    def step(self) -> None:
        self._move_rivals(self.steps + 1)
        for scheduler in self.schedulers:
            scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._move_rivals(state["steps"])
        for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)

    def _move_rivals(self, steps: int) -> None:
        self.steps = steps
        for rival in self.rivals:
            rival.current_rate = self.rate * self.schedule(steps)
