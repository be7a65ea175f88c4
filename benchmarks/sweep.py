"""Random CPU layers under `auto` against the masked baseline: the check on the rule in backends/cpu/rule.py.

python -m benchmarks.sweep --seed 1               # whole steps; exits with 1 if a shape is below the floor
python -m benchmarks.sweep --seed 0 --variants    # each pass of each algorithm too, to fit the rule to
"""

import argparse
import datetime
import functools
import math
import random
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

import sdc_fast
from benchmarks import results
from benchmarks.cases.baselines import MaskedConv2d
from benchmarks.run import machine
from benchmarks.run.timing import Step, holds_floor, in_turns
from sdc_fast._core.problem import Problem, Settings, describe
from sdc_fast.backends import cpu, masked
from sdc_fast.backends.base import Pass

# Larger layers only repeat the same work, and would slow the sweep down.
MOST_MULTIPLICATIONS, MOST_ELEMENTS = 6e8, 6e6
SECONDS = 0.03
RETIME_SECONDS = 0.5


class Shape(NamedTuple):
    batch: int
    channels: int
    filters: int
    size: tuple[int, int]
    kernel: tuple[int, int]
    stride: int
    padding: tuple[int, int]
    dilation: int
    groups: int
    channels_last: bool
    rate: float

    def problem(self) -> Problem:
        settings = Settings((self.stride,) * 2, self.padding, (self.dilation,) * 2, self.groups)
        shapes = (self.batch, self.channels, *self.size), (self.filters, self.channels // self.groups, *self.kernel)
        return describe(*shapes, (self.filters,), settings, self.channels_last, torch.float32, torch.device("cpu"))


def random_shape(rng: random.Random) -> Shape:
    """Draw a layer: odd channel counts, maps from 1 to 700 pixels a side, and batches from 1 to 256."""

    def spread(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def width(high: int) -> int:
        return spread(1, high) if rng.random() < 0.4 else 8 * spread(1, max(high // 8, 1))

    kind = rng.choice(("dense", "dense", "dense", "depthwise", "depthwise", "grouped"))
    while True:
        if kind == "dense":
            groups, channels, filters = 1, width(768), width(768)
        elif kind == "depthwise":
            groups, channels, filters = width(1536), 1, rng.choice((1, 1, 1, 1, 2))
        else:
            groups, channels = spread(2, 64), spread(2, 64)
            filters = rng.choice((channels, channels, spread(1, 64)))
        side = rng.choice((3, 3, 3, 3, 3, 5, 5, 7, 1, 2, 4, *((9, 13) if kind == "depthwise" else ())))
        kernel = (side, side) if rng.random() < 0.9 else rng.choice(((1, side), (side, 1)))
        stride, dilation = rng.choice((1, 1, 1, 1, 1, 2, 2, side)), rng.choice((1,) * 9 + (2, 2, 6))
        reach = [dilation * (k - 1) for k in kernel]
        padding = (reach[0] // 2, reach[1] // 2) if rng.random() < 0.85 else (0, 0)
        height = spread(1, 700)
        size = (height, height if rng.random() < 0.7 else spread(1, 700))
        if any(s + 2 * p <= r for s, p, r in zip(size, padding, reach, strict=True)):
            continue
        layer = (spread(1, 256), groups * channels, groups * filters, size, kernel, stride, padding, dilation, groups)
        shape = Shape(*layer, rng.random() < 0.5, rng.choice((0.1, 0.1, 0.1, 0.5, 0.0)))
        p = shape.problem()
        outputs = math.prod(p.output_shape)
        if outputs * math.prod(p.weight_shape[1:]) <= MOST_MULTIPLICATIONS and (
            outputs + math.prod(p.input_shape) + math.prod(p.weight_shape) <= MOST_ELEMENTS
        ):
            return shape


def time_step(shape: Shape, x: Tensor, dy: Tensor) -> dict[str, float]:
    p = shape.problem()
    arguments = (p.in_channels, p.out_channels, p.kernel_size, p.stride, p.padding, p.dilation, p.groups, False)
    ours, baseline = sdc_fast.SDConv2d(*arguments, rate=shape.rate), MaskedConv2d(*arguments, rate=shape.rate)
    baseline.weight = ours.weight = nn.Parameter(ours.weight.detach().to(memory_format=p.memory_format))

    def step(layer: nn.Conv2d) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x), (x, layer.weight), dy)

    def seeded(layer: nn.Conv2d) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        return step(layer)

    for found, wanted in zip(seeded(ours), seeded(baseline), strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3 * wanted.abs().max().item())
    steps: dict[str, Step] = {"auto": lambda: step(ours), "baseline": lambda: step(baseline)}
    times = in_turns(steps, SECONDS)
    if not holds_floor(times["auto"].median, 0.9 * times["baseline"].median):  # Too close for so few rounds.
        times = in_turns(steps, RETIME_SECONDS, min_rounds=7)
    return {name: timing.median for name, timing in times.items()}


def time_variants(shape: Shape, x: Tensor, dy: Tensor) -> dict[str, float]:
    p = shape.problem()
    operands = (
        x.detach(),
        p.empty(p.weight_shape).normal_(),
        sdc_fast.sample_radius(p.out_channels, p.kernel_size, shape.rate),
    )
    scale = torch.ones(p.outer_ring + 1)
    steps: dict[str, Step] = {}
    backend: Any
    for backend in (cpu, masked):
        for name in backend.variants(p, Pass.FORWARD):
            steps[f"{name} 0"] = functools.partial(backend.forward, p, *operands, None, scale, name)
            for which in (1, 2):
                needs = (which == 1, which == 2, False)
                steps[f"{name} {which}"] = functools.partial(
                    backend.backward, p, dy, *operands, scale, needs, (name, name)
                )
    return {name: timing.lower for name, timing in in_turns(steps, SECONDS, min_rounds=2).items()}


def crashes_baseline(shape: Shape) -> bool:
    """oneDNN's backward pass crashes on these (see backends/aten.py), so there is nothing to compare with."""
    return shape.channels_last and shape.kernel == (1, 1) and shape.stride > 1 and shape.channels // shape.groups < 16


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--variants", action="store_true", help="also time each pass of each algorithm")
    parser.add_argument("--output", type=Path, default=Path("runs/sweep.json"))
    options = parser.parse_args(arguments)
    device, rng = torch.device("cpu"), random.Random(options.seed)
    found = results.extend(options.output, f"sweep {options.seed}", machine.hardware(device))
    run = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    found["runs"][run] = {"software": machine.software(device), "commit": machine.commit()}
    shapes = (shape for shape in iter(lambda: random_shape(rng), None) if not crashes_baseline(shape))
    ratios, below = [], []
    for _, shape in zip(tqdm(range(options.count), unit="shape"), shapes, strict=False):
        p = shape.problem()
        x, dy = p.empty(p.input_shape).uniform_(-1, 1).requires_grad_(), p.empty(p.output_shape).uniform_(-1, 1)
        times = time_step(shape, x, dy) | (time_variants(shape, x, dy) if options.variants else {})
        found["cases"][repr(shape)] = {"run": run, "seconds": {name: float(f"{t:.4g}") for name, t in times.items()}}
        results.save(options.output, found)
        ratios.append(times["baseline"] / times["auto"])
        if not holds_floor(times["auto"], times["baseline"]):
            below.append(f"{ratios[-1]:.2f}x of {times['baseline'] * 1e3:.3f} ms: {shape}")
    print(f"{len(ratios)} shapes: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    print(f"{len(below)} below the floor", *below, sep="\n")
    return 1 if below else 0


if __name__ == "__main__":
    sys.exit(main())
