"""Times a whole call of a layer, as a user makes it, beside the baseline."""

import functools
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

import sdc_fast
from benchmarks.cases.baselines import MASKING, PLAIN
from benchmarks.run.timing import Step, holds_floor, in_turns
from benchmarks.sweep.shapes import MAX_ELEMENTS, Shape

SECONDS = 0.03
# A shape within this share of the floor is timed again, for longer, and on several copies of its tensors: where they
# lie in memory moves a time by up to a tenth, even between two layers that run the same code.
DOUBTFUL, RETIME_SECONDS = 0.92, 0.1
# Copies are added until so many more lie on one side of the floor than on the other, or there are this many.
MAJORITY, MAX_COPIES = 5, 25
# Only a gross difference is looked for: the baseline rounds each mask, and each partial sum, to its dtype.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.2, "float16": 0.05}


def layers(shape: Shape, backend: str) -> dict[str, nn.Module]:
    """Return our layer on this backend, and then each baseline. They share their parameters."""
    p = shape.problem()
    arguments: Any = (p.in_channels, p.out_channels, p.kernel_size, p.stride, p.padding, p.dilation, p.groups, p.bias)
    plain, ours = PLAIN[p.rank], getattr(sdc_fast, f"SDConv{p.rank}d")
    found: dict[str, Any]
    if shape.rate is None:
        found = {backend: sdc_fast.accelerate(nn.Sequential(plain(*arguments)), backend=backend)[0]}
        found["plain"] = plain(*arguments)
    else:
        options: dict[str, Any] = {"rate": shape.rate, "dtype": p.dtype}
        found = {backend: ours(*arguments, per=shape.per, backend=backend, **options)}
        if shape.per != "sample":
            found["mask"] = MASKING["mask"][p.rank](*arguments, per=shape.per, **options)
        else:
            found["rings"] = MASKING["rings"][p.rank](*arguments, **options)
            if p.batch * found["rings"].weight.numel() <= MAX_ELEMENTS:
                found["grouped"] = MASKING["grouped"][p.rank](*arguments, **options)
    first = found[backend].to(p.dtype)
    weight, bias = nn.Parameter(first.weight.detach().to(memory_format=p.memory_format)), first.bias
    for layer in found.values():
        layer.weight, layer.bias = weight, bias
    return found


def _steps(shape: Shape, backend: str) -> dict[str, Step]:
    p = shape.problem()
    x, dy = p.empty(p.input_shape).uniform_(-1, 1).requires_grad_(), p.empty(p.output_shape).uniform_(-1, 1)

    def step(layer: nn.Module, leaves: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x), leaves, dy) if shape.training else (layer(x),)

    found = layers(shape, backend)
    return {name: functools.partial(step, layer, [x, *layer.parameters()]) for name, layer in found.items()}


def _medians(steps: dict[str, Step], backend: str, seconds: float, min_rounds: int) -> dict[str, float]:
    times = {name: timing.median for name, timing in in_turns(steps, seconds, min_rounds).items()}
    return {backend: times.pop(backend), "baseline": min(times.values())}


def _time(shape: Shape, backend: str, steps: dict[str, Step], min_rounds: int) -> dict[str, float]:
    """Of a doubtful shape's copies, the one with the median ratio counts."""
    times = _medians(steps, backend, SECONDS, min_rounds)
    if holds_floor(times[backend], DOUBTFUL * times["baseline"]):
        return times
    copies: deque[dict[str, Step]] = deque(maxlen=MAJORITY)  # While these live, a new copy lies elsewhere.
    trials: list[dict[str, float]] = []
    balance = 0
    while abs(balance) < MAJORITY and len(trials) < MAX_COPIES:
        copies.append(_steps(shape, backend))
        trials.append(_medians(copies[-1], backend, RETIME_SECONDS, 4))
        balance += 1 if holds_floor(trials[-1][backend], trials[-1]["baseline"]) else -1
    return sorted(trials, key=lambda trial: trial[backend] / trial["baseline"])[len(trials) // 2]


def time_step(shape: Shape) -> dict[str, float]:
    """Return the seconds of a training step, or of a forward pass, for "auto" and for the fastest "baseline"."""

    def seeded(step: Any) -> Any:
        torch.manual_seed(0)
        return step()

    steps = _steps(shape, "auto")
    with torch.set_grad_enabled(shape.training):
        ours, baseline = map(seeded, list(steps.values())[:2])
        for found, wanted in zip(ours[: 2 if shape.dtype == "float32" else 1], baseline, strict=False):
            error = TOLERANCES[shape.dtype] * wanted.abs().max().item()
            torch.testing.assert_close(found, wanted, rtol=0, atol=error, msg=lambda text: f"{shape}: {text}")
        return _time(shape, "auto", steps, 2)


def time_choices(shape: Shape) -> dict[str, float]:
    """The same for "cpu" and the "baseline"."""
    with torch.set_grad_enabled(shape.training):
        return _time(shape, "cpu", _steps(shape, "cpu"), 5)
