"""Fit the prices of the CPU rule to this machine, and write them into the package for the build that runs here.

python -m benchmarks.sweep.fit
ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 python -m benchmarks.sweep.fit --times runs/passes-avx2.jsonl

The timings are kept, a shape on each line. A later run times only the shapes that they lack, and fits to them all.
"""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from benchmarks.run.timing import FLOOR_SECONDS
from benchmarks.sweep.passes import time_passes
from benchmarks.sweep.shapes import Shape, shapes
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cpu import rule
from sdc_fast.backends.cpu.work import Counts

# Errors in the logarithm of a time count in proportion beyond this size, so that outliers do not decide the fit.
OUTLIER = 0.15
# An estimate that errs in our favour counts this much more. oneDNN has slow paths that no count foresees, and the rule
# must beat its fast ones.
MASKED_TOO_HIGH_WEIGHT, OURS_TOO_LOW_WEIGHT = 4.0, 1.5
# An algorithm matters only where it is near the best. Elsewhere it counts this much.
CONTENDER, FAR_BEHIND_WEIGHT = 2.0, 0.1
# A lead is set as if our kernels were this much slower than measured, and each shape below the floor then cost as much
# as giving up a factor of e on this many shapes.
CAUTION, PENALTY = 1.03, 6.0
LEADS = [step / 50 for step in range(55, 200)]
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
    columns = []
    for which in Pass:
        times = torch.tensor([s.times[name][which] for s in samples], dtype=torch.float64)
        bests = torch.tensor([min(passes[which] for passes in s.times.values()) for s in samples], dtype=torch.float64)
        weights = torch.where(times < CONTENDER * bests, 1, FAR_BEHIND_WEIGHT)
        columns.append(
            fit_pass(work, times, weights, MASKED_TOO_HIGH_WEIGHT if is_masked else 1 / OURS_TOO_LOW_WEIGHT).tolist()
        )
    rows = zip(kinds, zip(*columns, strict=True), strict=True)
    return {
        kind: [float(f"{price:.3g}") if price > 1e-6 else 0 for price in prices]
        for kind, prices in rows
        if max(prices) > 1e-6
    }


class Outcome(NamedTuple):
    """What the rule foresees for one call, and what was measured."""

    estimated_gain: float
    ours: float
    masked: float


def outcome(sample: Sample, prices: dict[str, dict[str, list[float]]], training: bool) -> Outcome:
    estimates = {name: rule.estimate(prices[name], work) for name, work in sample.counts.items()}
    masked, passes = estimates.pop(sample.kind), list(Pass) if training else [Pass.FORWARD]
    picks = [(rule.ranking(estimates, which)[0], which) for which in passes]
    return Outcome(
        sum(masked[which] for which in passes) / sum(estimates[name][which] for name, which in picks),
        sum(sample.times[name][which] for name, which in picks),
        sum(sample.times[sample.kind][which] for which in passes),
    )


def loses(found: Outcome) -> bool:
    return CAUTION * found.ours > found.masked + 1e9 * FLOOR_SECONDS / 2


def fit_lead(outcomes: Sequence[Outcome]) -> float:
    def worth(lead: float) -> float:
        taken = [found for found in outcomes if found.estimated_gain > lead]
        return sum(min(math.log(found.masked / found.ours), 1) - PENALTY * loses(found) for found in taken)

    return max(LEADS, key=worth)


def fit(samples: Sequence[Sample]) -> rule.Table:
    prices = {name: fit_prices(samples, name) for name in sorted({name for s in samples for name in s.counts})}
    leads = {
        kind: [
            fit_lead([outcome(s, prices, training) for s in samples if s.kind == kind]) for training in (False, True)
        ]
        for kind in sorted({sample.kind for sample in samples})
    }
    return {"prices": prices, "leads": leads}


def summary(samples: Sequence[Sample], table: rule.Table, training: bool) -> str:
    gains, best_gains, losses = [], [], 0
    for sample in samples:
        found = outcome(sample, table["prices"], training)
        taken = found.estimated_gain > table["leads"][sample.kind][training]
        gains.append(found.masked / found.ours if taken else 1)
        best_gains.append(found.masked / min(sum(t[: 3 if training else 1]) for t in sample.times.values()))
        losses += taken and loses(found)
    mean, best = (statistics.geometric_mean(values) for values in (gains, best_gains))
    return f"{mean:.2f}x masked, of a possible {best:.2f}x; {losses} of {len(samples)} shapes are no faster"


def dumps(table: rule.Table) -> str:
    """Write one price, or one lead, on each line."""

    def block(entries: dict[str, Any], depth: int) -> str:
        values = (block(v, depth + 1) if isinstance(v, dict) else json.dumps(v) for v in entries.values())
        lines = (f'{"  " * (depth + 1)}"{key}": {value}' for key, value in zip(entries, values, strict=True))
        return "{\n" + ",\n".join(lines) + f"\n{'  ' * depth}}}"

    return block(dict(table), 0) + "\n"


def load(path: Path) -> dict[Shape, dict[str, list[float]]]:
    records = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {Shape._make(tuple(f) if isinstance(f, list) else f for f in fields): times for fields, times in records}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--times", type=Path, default=Path("runs/passes.jsonl"), help="where the timings are kept")
    parser.add_argument("--output", type=Path, default=rule.table_path())
    options = parser.parse_args(arguments)
    timed = load(options.times)
    options.times.parent.mkdir(parents=True, exist_ok=True)
    with options.times.open("a") as file:
        for shape in tqdm(
            [s for s in shapes(options.seed, options.count) if s not in timed], unit="shape", disable=None
        ):
            timed[shape] = time_passes(shape)
            print(json.dumps([shape, timed[shape]]), file=file, flush=True)
    samples = [sample_of(shape, seconds) for shape, seconds in timed.items()]
    table = fit(samples)
    options.output.write_text(dumps(table))
    print("Forward passes:", summary(samples, table, False))
    print("Training steps:", summary(samples, table, True))


if __name__ == "__main__":
    main()
