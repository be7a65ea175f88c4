"""Fits a price to each kind of work, from the times of single passes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.sweep.shapes import Shape
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cpu import rule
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
ROUNDS = 30


class Sample(NamedTuple):
    shape: Shape
    kind: str  # Of `masked`.
    counts: Counts
    # Nanoseconds for each pass, under the names of `counts`.
    times: dict[str, list[float]]


def sample_of(shape: Shape, seconds: dict[str, list[float]]) -> Sample:
    kind, masked = rule.masked_counts(shape.problem())
    counts = rule.our_counts(shape.problem()) | {kind: masked}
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
    # Layers of one or three axes do kinds of work that others do not.
    kinds, is_masked = list({kind: 0 for s in samples for kind in s.counts[name]}), name.startswith("masked")
    work = torch.tensor([[float(s.counts[name].get(kind, 0)) for kind in kinds] for s in samples], dtype=torch.float64)
    importance = torch.tensor([1 if rule.oddities(s.shape.problem()) else USUAL_WEIGHT for s in samples])
    columns = []
    for which in Pass:
        times = torch.tensor([s.times[name][which] for s in samples], dtype=torch.float64)
        bests = torch.tensor([min(passes[which] for passes in s.times.values()) for s in samples], dtype=torch.float64)
        weights = importance * torch.where(times < CONTENDER * bests, 1, FAR_BEHIND_WEIGHT)
        columns.append(
            fit_pass(work, times, weights, MASKED_TOO_HIGH_WEIGHT if is_masked else 1 / OURS_TOO_LOW_WEIGHT).tolist()
        )
    rows = zip(kinds, zip(*columns, strict=True), strict=True)
    return {kind: [float(f"{price:.3g}") if price > 1e-6 else 0 for price in prices] for kind, prices in rows}
