"""The fixed rule: which algorithm takes a problem, and whether it beats torch's own convolution.

The time of each pass is estimated as a sum of counts of work, each at its price. The prices, in the folder beside this
file, are nanoseconds on two cores; only their ratios matter. ``python -m benchmarks.sweep.fit`` measures and fits them,
and then, from whole calls on the layers where the two are close, the lead that our estimate needs over `masked`'s.
"""

import functools
import json
from pathlib import Path
from typing import TypedDict

import torch

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Needs, Pass
from sdc_fast.backends.cpu import dense, depthwise, onednn, volumes
from sdc_fast.backends.cpu.launch import LANES, instruction_set
from sdc_fast.backends.cpu.work import Counts, measure
from sdc_fast.backends.ranks import planar

# For each pass.
Times = tuple[float, ...]
# Matrix units multiply 16-bit numbers up to this many times as fast as the processor that the prices come from.
_UNMEASURED_GAIN = 8


class Table(TypedDict):
    # For each algorithm and each kind of `masked`, and each of its kinds of work, a price in each pass.
    prices: dict[str, dict[str, list[float]]]
    # For each kind of `masked`, the lead if it needs a mask, and if the kernel is whole.
    leads: dict[str, list[float]]
    # What the mask's small operations cost beyond the passes, with cold caches: in a forward pass, and in a step.
    overheads: list[float]


def table_path() -> Path:
    """The portable build has no prices of its own."""
    return Path(__file__).with_name("prices") / ("avx512.json" if instruction_set() == "avx512" else "avx2.json")


@functools.cache
def table() -> Table:
    return json.loads(table_path().read_bytes())


def counts(problem: Problem) -> Counts:
    """Count the work of each algorithm that can take the problem, and last that of its kind of `masked`."""
    lanes = LANES[instruction_set()]
    p = planar(problem) if problem.rank == 1 else problem
    work = measure(p, lanes)
    ours = volumes.counts(p, lanes) if p.rank == 3 else dense.counts(p, work) | depthwise.counts(p, lanes)
    return ours | {onednn.kind(p): onednn.counts(p, work, lanes)}


def estimate(prices: dict[str, list[float]], work: dict[str, float]) -> Times:
    """Work that has no price is free."""
    priced = [(count, prices[kind]) for kind, count in work.items() if kind in prices]
    return tuple(sum(count * price[which] for count, price in priced) for which in Pass)


def ranking(times: dict[str, Times], which: Pass) -> tuple[str, ...]:
    """One algorithm makes both gradients, so those two passes are ranked by their sum."""
    passes = slice(1) if which == Pass.FORWARD else slice(1, None)
    return tuple(sorted(times, key=lambda name: (sum(times[name][passes]), name)))


@functools.lru_cache(maxsize=1024)
def our_times(problem: Problem) -> dict[str, Times]:
    *ours, _ = counts(problem).items()
    return {name: estimate(table()["prices"][name], work) for name, work in ours}


def variants(problem: Problem, which: Pass) -> tuple[str, ...]:
    return ranking(our_times(problem), which)


def compare(problem: Problem, needs: Needs) -> tuple[float, float, str]:
    """Estimate the nanoseconds of a forward pass and these gradients: ours, those of `masked`, and its prices' name."""
    passes = [which for which, needed in zip(Pass, (True, *needs), strict=False) if needed]
    ours = sum(our_times(problem)[variants(problem, which)[0]][which] for which in passes)
    kind, work = counts(problem).popitem()
    gain = _UNMEASURED_GAIN if _outruns_prices(problem, kind) else 1
    if kind not in table()["prices"]:
        kind = onednn.kind(problem._replace(dtype=torch.float32))
    masked = estimate(table()["prices"][kind], work)
    return ours, sum(masked[which] for which in passes) / gain, kind


def pays(problem: Problem, needs: Needs) -> bool:
    ours, masked, kind = compare(problem, needs)
    overhead = 0 if problem.whole else table()["overheads"][any(needs)]
    return ours * table()["leads"][kind][problem.whole] < masked + overhead


def _outruns_prices(problem: Problem, kind: str) -> bool:
    """Say whether oneDNN has instructions for these products that the prices know nothing of."""
    if not onednn.has_narrow_products(problem) or problem.group_channels == 1:
        return False
    return kind not in table()["prices"] or bool(torch.cpu.get_capabilities().get("amx_tile"))
