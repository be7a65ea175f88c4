"""Builds the network for a variant, and moves its rates along the schedule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import sdc_fast
from examples.cifar10 import ExampleError, rivals
from examples.cifar10.model import Block, ResNet
from examples.cifar10.settings import Recipe, Variant, milestones

# Where the piece-wise schedule rises, in percent of the run. The linear one ends with it.
RISES_AT = (16, 28, 40, 60, 80)
CONVERTED = ("sdc", "combined")  # The methods that use the package's layers.


def layer_rate(recipe: Recipe, variant: Variant) -> float:
    """The final rate of each regulariser: two together get half each."""
    return recipe.rate / 2 if variant.method == "combined" else recipe.rate


def check_backend(backend: str, per: str, device: torch.device) -> None:
    """Raise, before any work is done, if a named backend cannot run layers like the network's."""
    if backend != "auto":
        layer = sdc_fast.SDConv2d(16, 16, 3, padding=1, bias=False, device=device, per=per, backend=backend)
        try:
            layer(torch.zeros(2, 16, 8, 8, device=device))
        except RuntimeError as error:
            raise ExampleError(f"{error}; choose another --backend") from error


def build(recipe: Recipe, variant: Variant, classes: int, backend: str, device: torch.device) -> ResNet:
    """Return the network. From one seed, every variant starts with the same weights."""
    model = ResNet(recipe.depth, recipe.width, classes)
    sdc_fast.accelerate(model.blocks, backend=backend)
    if variant.method == "cutout":
        model.drop = rivals.Cutout()
    for block in model.later_blocks():
        _regularise(block, variant, layer_rate(recipe, variant), backend)
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _regularise(block: Block, variant: Variant, rate: float, backend: str) -> None:
    method = variant.method
    drop_block = functools.partial(rivals.drop_block, block_size=variant.block_size)
    drops: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "dropout": rivals.dropout,
        "spatial": rivals.spatial_dropout,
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
    if method in CONVERTED:
        sdc_fast.convert(block, rate, include=["conv1", "conv2"], per=variant.per, backend=backend)
    if method == "pooling" and block.projection is not None:
        # The network has no pooling to replace, so pooling takes over from the strides.
        block.pool = rivals.StochasticPool()
        block.conv1.stride = (1, 1)


def schedule(variant: Variant, steps: int) -> Callable[[int], float]:
    """Return the variant's factor on the rate, as a function of the step."""
    rises = milestones(RISES_AT, steps)
    linear = sdc_fast.schedules.linear(rises[-1])
    return {
        "linear": linear,
        "cooled": sdc_fast.schedules.cool_down(linear, steps),
        "piecewise": sdc_fast.schedules.piecewise(rises),
        "exponential": sdc_fast.schedules.exponential(steps),
        "constant": lambda step: 1.0,
    }[variant.schedule]


class Rates:
    """A `RateScheduler` for every method: the rivals follow the same schedule as the package's layers."""

    def __init__(self, model: ResNet, recipe: Recipe, variant: Variant, steps: int) -> None:
        self.rate, self.schedule = layer_rate(recipe, variant), schedule(variant, steps)
        self.rivals_rate = model.stem.weight.new_zeros(())
        for module in model.modules():
            if isinstance(module, rivals.Scheduled):
                module.current_rate = self.rivals_rate
        self.schedulers = [sdc_fast.RateScheduler(model, self.schedule)] if variant.method in CONVERTED else []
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
        self.rivals_rate.fill_(self.rate * self.schedule(steps))
