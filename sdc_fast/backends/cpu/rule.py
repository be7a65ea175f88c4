"""The fixed rule: which algorithm takes a problem, and whether it beats torch's own convolution.

The time of each pass is estimated as a sum of counts of work, each at its price. The prices, in the folder beside this
file, are nanoseconds on two cores; only their ratios matter. Estimates err, and more so for some layers than for
others, so ours needs a lead over `masked`'s that depends on the layer's traits. ``python -m benchmarks.sweep.fit``
measures and fits both.
"""

import functools
import json
import math
from pathlib import Path
from typing import TypedDict

import torch

from sdc_fast._core.problem import Problem
from sdc_fast.backends import aten
from sdc_fast.backends.base import Needs, Pass
from sdc_fast.backends.cpu import onednn, volumes
from sdc_fast.backends.cpu.launch import LANES, instruction_set
from sdc_fast.backends.cpu.work import CACHED_MAPS, Counts, is_ragged, widths
from sdc_fast.backends.ranks import planar

# For each pass.
Times = tuple[float, ...]
# Matrix units multiply 16-bit numbers up to this many times as fast as the processor that the prices come from.
_UNMEASURED_GAIN = 8


class Table(TypedDict):
    # For each algorithm and each kind of `masked`, and each of its kinds of work, a price in each pass.
    prices: dict[str, dict[str, list[float]]]
    # The lead that a layer needs is the product of those of its `traits`.
    leads: dict[str, float]
    # What a call costs beyond its passes, in a forward pass alone and in a step: with our kernels, and with `masked`.
    overheads: dict[str, list[float]]


def table_path() -> Path:
    """The portable build has no prices of its own."""
    return Path(__file__).with_name("prices") / ("avx512.json" if instruction_set() == "avx512" else "avx2.json")


@functools.cache
def table() -> Table:
    return json.loads(table_path().read_bytes())


def our_counts(problem: Problem) -> Counts:
    """Count the work of each algorithm that can take the problem."""
    return volumes.counts(_with_rows(problem), LANES[instruction_set()])


def masked_counts(problem: Problem) -> tuple[str, dict[str, float]]:
    """Return the problem's kind of `masked`, and count its work."""
    p = _with_rows(problem)
    return onednn.kind(p), onednn.counts(p, LANES[instruction_set()])


def _with_rows(problem: Problem) -> Problem:
    return planar(problem) if problem.rank == 1 else problem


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
    return {name: estimate(table()["prices"][name], work) for name, work in our_counts(problem).items()}


def variants(problem: Problem, which: Pass) -> tuple[str, ...]:
    return ranking(our_times(problem), which)


def compare(problem: Problem, needs: Needs) -> tuple[float, float]:
    """Estimate the nanoseconds of a forward pass and these gradients: ours, and those of `masked`."""
    passes = [which for which, needed in zip(Pass, (True, *needs), strict=False) if needed]
    ours = sum(our_times(problem)[variants(problem, which)[0]][which] for which in passes)
    kind, work = masked_counts(problem)
    gain = _UNMEASURED_GAIN if _outruns_prices(problem, kind) else 1
    if kind not in table()["prices"]:
        kind = onednn.kind(problem._replace(dtype=torch.float32))
    masked = estimate(table()["prices"][kind], work)
    return ours, sum(masked[which] for which in passes) / gain


def oddities(problem: Problem) -> list[str]:
    """Name what sets a layer apart from those of usual networks, for which the estimates are best."""
    p, lanes = problem, LANES[instruction_set()]
    found = {
        "narrow": min(widths(p)) < lanes,
        "ragged": is_ragged(p, 8),  # Mobile networks round their widths to 8.
        "pointwise": p.taps == 1,
        "oblong kernel": len(set(p.kernel_size)) > 1,
        "long stride": max(p.stride) > 2,
        "dilated": max(p.dilation) > 1 and p.taps > 1,
        "short rows": p.out_size[-1] < 7 and p.in_size[-1] < 14,
    }
    return [name for name, holds in found.items() if holds]


def is_image_stem(problem: Problem) -> bool:
    """Say whether the layer is a usual first one, on colour images. It is narrow, but most networks have one."""
    p = problem
    if (p.rank, p.in_channels, p.groups, p.per, p.dtype) != (2, 3, 1, "filter", torch.float32):
        return False
    usual_filters = p.out_channels % 8 == 0 and p.out_channels >= 16 and max(p.kernel_size) <= 7
    return usual_filters and set(oddities(p)) <= {"narrow", "ragged", "long stride"}


def traits(problem: Problem, needs: Needs) -> list[str]:
    """Name what has a bearing on how far the estimates for this call can be trusted, the broadest first."""
    p, odd = problem, oddities(problem)
    algorithm = variants(p, Pass.WEIGHT_GRADIENT if any(needs) else Pass.FORWARD)[0]
    found = {
        f"{p.rank}-D": p.rank != 2,
        "whole": p.whole,
        "16-bit": p.dtype.itemsize == 2,
        "partial vector": not odd and is_ragged(p, LANES[instruction_set()]),
        "strided": max(p.stride) > 1,
        "large kernel": max(p.kernel_size) > 3,
        "large maps": math.prod(p.input_shape) + math.prod(p.output_shape) > CACHED_MAPS,
    }
    names = [onednn.kind(p), *(name for name, holds in found.items() if holds)]
    call = "step" if any(needs) else "forward pass"
    if is_image_stem(p):
        return [f"stem {call}", *(f"stem {call}, {name}" for name in names)]
    if odd:
        return [f"odd, {name}" for name in (call, *names, algorithm)] + [f"{algorithm}, {name}" for name in odd]
    # Memory bounds small kernels and arithmetic large ones, so a trait may bear on the one and not on the other.
    side = min(max(*p.kernel_size, 3) | 1, 7)
    groups = (f"usual {algorithm} {call}", f"usual {algorithm} {side} {call}")
    return [f"usual {call}", *(f"{group}, {name}" for group in groups for name in ("any", *names))]


def pays(problem: Problem, needs: Needs) -> bool:
    # `masked` has more to do for these, and is ahead on too few of them for the estimates to find.
    awkward = problem.per == "sample" or aten.is_faulty(problem, needs)
    if awkward and not _outruns_prices(problem, onednn.kind(problem)):
        return True
    (ours, masked), overheads = compare(problem, needs), table()["overheads"]
    # Each trait's lead is fitted to many layers, but their product to few, so it never counts in our favour.
    lead = max(math.prod(table()["leads"].get(trait, 1) for trait in traits(problem, needs)), 1)
    if aten.needs_float32(problem):
        lead = 1  # `masked` widens the operands, so it is not torch's own call, and no safer a choice than ours.
    return (ours + overheads["cpu"][any(needs)]) * lead < masked + overheads["masked"][any(needs)]


def _outruns_prices(problem: Problem, kind: str) -> bool:
    """Say whether oneDNN has instructions for these products that the prices know nothing of."""
    if not onednn.has_narrow_products(problem) or problem.group_channels == 1:
        return False
    return kind not in table()["prices"] or bool(torch.cpu.get_capabilities().get("amx_tile"))
