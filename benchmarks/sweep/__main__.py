"""Time random CPU layers under `auto` against the baseline, and exit with 1 if one is below the floor.

python -m benchmarks.sweep --seed 1               # training steps and forward passes
python -m benchmarks.sweep --seed 0 --variants    # each pass of each algorithm too
"""

import argparse
import datetime
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import sdc_fast
from benchmarks import results
from benchmarks.cases.baselines import GroupedConv2d, MaskedConv2d, RingByRingConv2d
from benchmarks.run import machine
from benchmarks.run.timing import Step, holds_floor, in_turns
from benchmarks.sweep.passes import time_passes
from benchmarks.sweep.shapes import MAX_ELEMENTS, Shape, shapes

SECONDS = 0.03
# A shape within this share of the floor is timed again, for longer.
DOUBTFUL, RETIME_SECONDS = 0.92, 0.5
# Only a gross difference is looked for: the baseline rounds each mask, and each partial sum, to its dtype.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.2, "float16": 0.05}


def layers(shape: Shape) -> dict[str, nn.Module]:
    """Return our layer, as "auto", and each baseline. They share their parameters."""
    p = shape.problem()
    arguments: Any = (p.in_channels, p.out_channels, p.kernel_size, p.stride, p.padding, p.dilation, p.groups, p.bias)
    options: dict[str, Any] = {"rate": shape.rate, "dtype": p.dtype}
    found: dict[str, Any]
    if shape.rate is None:
        ours = sdc_fast.accelerate(nn.Sequential(nn.Conv2d(*arguments).to(p.dtype)))[0]
        found = {"auto": ours, "plain": nn.Conv2d(*arguments).to(p.dtype)}
    elif shape.per == "sample":
        found = {
            "auto": sdc_fast.SDConv2d(*arguments, per="sample", **options),
            "rings": RingByRingConv2d(*arguments, **options),
        }
        if p.batch * found["auto"].weight.numel() <= MAX_ELEMENTS:
            found["grouped"] = GroupedConv2d(*arguments, **options)
    else:
        options["per"] = shape.per
        found = {"auto": sdc_fast.SDConv2d(*arguments, **options), "mask": MaskedConv2d(*arguments, **options)}
    weight, bias = nn.Parameter(found["auto"].weight.detach().to(memory_format=p.memory_format)), found["auto"].bias
    for layer in found.values():
        layer.weight, layer.bias = weight, bias
    return found


def time_step(shape: Shape) -> dict[str, float]:
    """Return the seconds of a training step, or of a forward pass, for "auto" and for the fastest "baseline"."""
    p = shape.problem()
    x, dy = p.empty(p.input_shape).uniform_(-1, 1).requires_grad_(), p.empty(p.output_shape).uniform_(-1, 1)

    def step(layer: nn.Module, leaves: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x), leaves, dy) if shape.training else (layer(x),)

    def seeded(run: Any) -> Any:
        torch.manual_seed(0)
        return run()

    steps: dict[str, Step] = {
        name: functools.partial(step, layer, [x, *layer.parameters()]) for name, layer in layers(shape).items()
    }
    with torch.set_grad_enabled(shape.training):
        ours, baseline = (seeded(run) for run in list(steps.values())[:2])
        for found, wanted in zip(ours[:1] if shape.dtype != "float32" else ours[:2], baseline, strict=False):
            error = TOLERANCES[shape.dtype] * wanted.abs().max().item()
            torch.testing.assert_close(found, wanted, rtol=0, atol=error, msg=lambda text: f"{shape}: {text}")
        times = _medians(steps, SECONDS, 2)
        if not holds_floor(times["auto"], DOUBTFUL * times["baseline"]):
            times = _medians(steps, RETIME_SECONDS, 7)
    return times


def _medians(steps: dict[str, Step], seconds: float, min_rounds: int) -> dict[str, float]:
    times = {name: timing.median for name, timing in in_turns(steps, seconds, min_rounds).items()}
    return {"auto": times.pop("auto"), "baseline": min(times.values())}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--variants", action="store_true", help="also time each pass of each algorithm")
    parser.add_argument("--output", type=Path, default=Path("runs/sweep.json"))
    parser.add_argument(
        "--retime", action="store_true", help="time only shapes that the file lacks or has below the floor"
    )
    options = parser.parse_args(arguments)
    if options.count < 1:
        parser.error("--count must be at least 1")
    device = torch.device("cpu")
    try:
        found = results.extend(options.output, f"sweep {options.seed}", machine.hardware(device))
    except ValueError as error:
        parser.error(str(error))
    run = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    found["runs"][run] = {"software": machine.software(device), "commit": machine.commit()}
    ratios, below = [], []
    for shape in tqdm(shapes(options.seed, options.count), total=options.count, unit="shape", disable=None):
        times = found["cases"].get(repr(shape), {}).get("seconds")
        if not (options.retime and times and holds_floor(times["auto"], times["baseline"])):
            times = time_step(shape)
            for name, passes in time_passes(shape).items() if options.variants else ():
                times |= {f"{name} {which}": seconds for which, seconds in enumerate(passes)}
            found["cases"][repr(shape)] = {"run": run, "seconds": times}
            results.save(options.output, found)
        ratios.append(times["baseline"] / times["auto"])
        if not holds_floor(times["auto"], times["baseline"]):
            below.append(f"{ratios[-1]:.2f}x of {times['baseline'] * 1e3:.3f} ms: {shape}")
    print(f"{len(ratios)} shapes: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    print(f"{len(below)} below the floor", *below, sep="\n")
    return 1 if below else 0


if __name__ == "__main__":
    sys.exit(main())
