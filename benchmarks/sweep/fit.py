"""Fit the prices of the CPU rule to this machine, and write them into the package for the build that runs here.

python -m benchmarks.sweep.fit
ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 python -m benchmarks.sweep.fit --times runs/fit-avx2

The prices come from each pass of each algorithm. The leads come from whole calls, on further shapes whose estimates are
close. The timings are kept: a later run times only the shapes that they lack, and fits to them all.
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from benchmarks.run.timing import FLOOR_RATIO, FLOOR_SECONDS
from benchmarks.sweep.passes import time_passes
from benchmarks.sweep.shapes import Shape, shapes
from benchmarks.sweep.steps import time_choices
from sdc_fast._core.problem import Problem
from sdc_fast.backends import cpu
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cpu import onednn, rule
from sdc_fast.backends.cpu.work import Counts

# Errors in the logarithm of a time count in proportion beyond this size, so that outliers do not decide the fit.
OUTLIER = 0.15
# An estimate that errs in our favour counts this much more. oneDNN has slow paths that no count foresees, and the rule
# must beat its fast ones.
MASKED_TOO_HIGH_WEIGHT, OURS_TOO_LOW_WEIGHT = 2.5, 1.5
# An algorithm matters only where it is near the best. Elsewhere it counts this much.
CONTENDER, FAR_BEHIND_WEIGHT = 2.0, 0.1
# Most layers that people run are usual ones, and most random ones are not.
USUAL_WEIGHT = 4.0
# The choice is in doubt unless `masked` is estimated to take this many times as long.
CLOSE = 2.0
# A shape below the floor is as bad as giving up a factor of e on this many, and worse the further below it is. Timings
# are noisy, so that cost sets in gradually, between these shares of the floor's allowance.
PENALTY, DEPTH_WEIGHT, RAMP = 18.0, 16.0, (0.5, 1.7)
# A trait of few close shapes keeps its lead near 1, and the overheads keep near their start.
PULL = 150.0
# For each kind of `masked`, the most shapes whose passes are timed: with a close forward pass, and with another.
MAX_NEAR, MAX_FAR = 250, 80
LARGE_ELEMENTS = 8e6
ROUNDS = 30


class Sample(NamedTuple):
    shape: Shape
    kind: str  # Of `masked`.
    counts: Counts
    # Nanoseconds for each pass, under the names of `counts`.
    times: dict[str, list[float]]


def sample_of(shape: Shape, seconds: dict[str, list[float]]) -> Sample:
    counts = rule.counts(shape.problem())
    kind = list(counts)[-1]
    times = {kind if name == "masked" else name: [1e9 * t for t in passes] for name, passes in seconds.items()}
    return Sample(shape, kind, {name: work for name, work in counts.items() if name in times}, times)


def importance_of(shape: Shape) -> float:
    return 1 if rule.oddities(shape.problem()) else USUAL_WEIGHT


def _least_squares(matrix: Tensor, target: Tensor, start: Tensor) -> Tensor:
    """Solve with no negative unknown, by coordinate descent on the normal equations."""
    gram, wanted, solution = (matrix.T @ matrix).tolist(), (matrix.T @ target).tolist(), start.tolist()
    for _ in range(40):
        for i, row in enumerate(gram):
            if row[i] > 0:
                missing = wanted[i] - sum(a * b for a, b in zip(row, solution, strict=True))
                solution[i] = max(solution[i] + missing / row[i], 0.0)
    return torch.tensor(solution, dtype=torch.float64)


def fit_pass(work: Tensor, times: Tensor, weights: Tensor, too_high_weight: float) -> Tensor:
    """Return the prices that bring the logarithms of the estimates nearest to those of the times."""
    prices, estimates = torch.zeros(work.shape[1], dtype=torch.float64), times
    for _ in range(ROUNDS):
        # Each round solves the problem with the logarithm replaced by its tangent at the last estimates.
        errors = (estimates / times).log()
        scale = (weights * torch.where(errors > 0, too_high_weight, 1) / errors.abs().clamp(min=OUTLIER)).sqrt()
        better = _least_squares(work * (scale / estimates)[:, None], scale * (1 - errors).clamp(min=0.1), prices)
        prices = (prices + better) / 2 if prices.any() else better
        estimates = torch.maximum(work @ prices, times / 100)
    return prices


def fit_prices(samples: Sequence[Sample], name: str) -> dict[str, list[float]]:
    samples = [sample for sample in samples if name in sample.counts]
    kinds, is_masked = list(samples[0].counts[name]), name.startswith("masked")
    work = torch.tensor([[float(s.counts[name].get(kind, 0)) for kind in kinds] for s in samples], dtype=torch.float64)
    importance = torch.tensor([importance_of(sample.shape) for sample in samples])
    columns = []
    for which in Pass:
        times = torch.tensor([s.times[name][which] for s in samples], dtype=torch.float64)
        bests = torch.tensor([min(passes[which] for passes in s.times.values()) for s in samples], dtype=torch.float64)
        weights = importance * torch.where(times < CONTENDER * bests, 1, FAR_BEHIND_WEIGHT)
        columns.append(
            fit_pass(work, times, weights, MASKED_TOO_HIGH_WEIGHT if is_masked else 1 / OURS_TOO_LOW_WEIGHT).tolist()
        )
    rows = zip(kinds, zip(*columns, strict=True), strict=True)
    return {
        kind: [float(f"{price:.3g}") if price > 1e-6 else 0 for price in prices]
        for kind, prices in rows
        if max(prices) > 1e-6
    }


class Race(NamedTuple):
    """A close shape: the estimates, in nanoseconds, and how much more our kernels were worth than `masked`."""

    traits: list[str]
    training: bool
    ours: float
    masked: float
    advantage: float


def worth(seconds: float, baseline: float, importance: float = 1) -> float:
    """A gain counts by the layer's ``importance``, and a time below the floor is as bad on any layer."""
    allowance = max(baseline / FLOOR_RATIO - baseline, FLOOR_SECONDS)
    below = ((seconds - baseline) / allowance - RAMP[0]) / (RAMP[1] - RAMP[0])
    gain = math.log(baseline / seconds)
    return importance * gain - PENALTY * min(max(below, 0), 1) * (1 - DEPTH_WEIGHT * gain)


def compare(shape: Shape) -> tuple[float, float]:
    return rule.compare(shape.problem(), (shape.training,) * 3)


def is_close(shape: Shape) -> bool:
    ours, masked = compare(shape)
    return masked < CLOSE * ours and cpu.refusal(shape.problem()) is None


def race_of(shape: Shape, seconds: dict[str, float]) -> Race:
    baseline = seconds["baseline"]
    ours, masked = (worth(seconds.get(name, baseline), baseline, importance_of(shape)) for name in ("cpu", "masked"))
    return Race(rule.traits(shape.problem(), (shape.training,) * 3), shape.training, *compare(shape), ours - masked)


def fit_leads(races: Sequence[Race]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Return each trait's lead and each choice's overheads, by a logistic regression weighted by what is at stake."""
    names = sorted({trait for race in races for trait in race.traits})
    has = torch.tensor([[name in race.traits for name in names] for race in races], dtype=torch.float64)
    estimates = torch.tensor([(race.ours, race.masked) for race in races], dtype=torch.float64)
    advantage = torch.tensor([race.advantage for race in races], dtype=torch.float64)
    training = torch.tensor([int(race.training) for race in races])
    # All are logarithms. The overheads start at 10 us.
    leads, overheads, slope = unknowns = [
        torch.full(size, start, dtype=torch.float64, requires_grad=True)
        for size, start in (((len(names),), 0), ((2, 2), math.log(1e4)), ((), 2))
    ]
    optimiser = torch.optim.LBFGS(unknowns, max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        ours, masked = (estimates + overheads.exp()[training]).log().unbind(1)
        margins = (masked - ours - has @ leads) * slope.exp() * advantage.sign()
        doubts = PULL * (leads.square().sum() + (overheads - math.log(1e4)).square().sum())
        total = doubts + (advantage.abs() * F.softplus(-margins)).sum()
        total.backward()
        return total

    optimiser.step(loss)
    nanoseconds = overheads.exp().round(decimals=-2).T.tolist()
    return (
        {name: lead for name, lead in zip(names, leads.exp().round(decimals=2).tolist(), strict=True) if lead != 1},
        dict(zip(("cpu", "masked"), nanoseconds, strict=True)),
    )


def dumps(table: rule.Table) -> str:
    """Write one price, or one lead, on each line."""

    def block(entries: dict[str, Any], depth: int) -> str:
        values = (block(v, depth + 1) if isinstance(v, dict) else json.dumps(v) for v in entries.values())
        lines = (f'{"  " * (depth + 1)}"{key}": {value}' for key, value in zip(entries, values, strict=True))
        return "{\n" + ",\n".join(lines) + f"\n{'  ' * depth}}}"

    return block(dict(table), 0) + "\n"


def informative(drawn: Iterable[Shape]) -> Iterator[Shape]:
    """Favour the rare kinds of layer, and those on which `masked` is not far behind."""
    seen: Counter[tuple[str, bool]] = Counter()
    for shape in drawn:
        ours, masked = compare(shape._replace(training=False))
        group = (onednn.kind(shape.problem()), masked < CLOSE * ours)
        seen[group] += 1
        if seen[group] <= (MAX_NEAR if group[1] else MAX_FAR):
            yield shape


def is_usual(p: Problem) -> bool:
    return (p.per, p.dtype) == ("filter", torch.float32) and p.taps <= 49 and not rule.oddities(p)


def with_evaluation(drawn: Iterable[Shape]) -> Iterator[Shape]:
    """Add the forward pass alone of usual layers, where oneDNN is at its closest."""
    for shape in drawn:
        yield shape
        if is_usual(shape.problem()):
            yield shape._replace(rate=None, training=False)


def with_other_batches(drawn: Iterable[Shape]) -> Iterator[Shape]:
    """Add what inference and memory make special: usual layers on one sample, and depthwise ones beyond the caches."""
    for shape in drawn:
        yield shape
        p = shape.problem()
        if not is_usual(p):
            continue
        yield shape._replace(batch=1)
        elements = math.prod(p.input_shape)
        if p.groups == p.out_channels == p.in_channels and elements > 3e5:
            yield shape._replace(batch=shape.batch * math.ceil(LARGE_ELEMENTS / elements))


def timed(path: Path, wanted: Iterable[Shape], timer: Callable[[Shape], Any]) -> dict[Shape, Any]:
    """Return the timings in the file, a shape on each line, after adding those of the wanted shapes that it lacks."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    found = {Shape._make(tuple(f) if isinstance(f, list) else f for f in fields): times for fields, times in records}
    with path.open("a") as file:
        for shape in tqdm([shape for shape in dict.fromkeys(wanted) if shape not in found], path.stem, disable=None):
            found[shape] = timer(shape)
            print(json.dumps([shape, found[shape]]), file=file, flush=True)
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=30_000, help="shapes among which some have their passes timed")
    parser.add_argument("--calls", type=int, default=12_000, help="shapes among which close ones are timed as calls")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--times", type=Path, default=Path("runs/fit"), help="the folder that keeps the timings")
    parser.add_argument("--output", type=Path, default=rule.table_path())
    options = parser.parse_args(arguments)
    options.times.mkdir(parents=True, exist_ok=True)
    wanted = with_other_batches(informative(shapes(options.seed, options.count)))
    passes = timed(options.times / "passes.jsonl", wanted, time_passes)
    samples = [sample_of(shape, seconds) for shape, seconds in passes.items()]
    # What the shapes did not reach keeps its price.
    prices = rule.table()["prices"] | {
        name: fit_prices(samples, name) for name in {n for s in samples for n in s.counts}
    }
    table = rule.table()
    table["prices"] = dict(sorted(prices.items()))  # The calls below run under the new prices.
    rule.our_times.cache_clear()
    close = filter(is_close, with_evaluation(with_other_batches(shapes(options.seed + 1, options.calls))))
    races = [race_of(*item) for item in timed(options.times / "calls.jsonl", close, time_choices).items()]
    table["leads"], table["overheads"] = fit_leads(races)
    options.output.write_text(dumps(table))
    print(f"Fitted {options.output} to the passes of {len(samples)} shapes and the calls of {len(races)}")


if __name__ == "__main__":
    main()
