"""Fit the prices of the CPU rule to this machine, and write them into the package for the build that runs here.

python -m benchmarks.sweep.fit
ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 python -m benchmarks.sweep.fit --times runs/fit-avx2

The prices come from each pass of each algorithm. The leads come from whole calls, on further shapes and on networks'
layers, where the estimates are close. The timings are kept: a later run times only the shapes that they lack, and fits
to them all.
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.sweep.leads import CLOSE, compare, fit_leads, is_close, race_of
from benchmarks.sweep.networks import network_shapes
from benchmarks.sweep.passes import time_passes
from benchmarks.sweep.prices import fit_prices, sample_of
from benchmarks.sweep.shapes import Shape, shapes
from benchmarks.sweep.steps import time_choices
from sdc_fast._core.problem import Problem
from sdc_fast.backends.cpu import onednn, rule

# For each kind of `masked` and each rank, the most shapes whose passes are timed: with a close forward pass, and
# with another.
MAX_NEAR, MAX_FAR = 250, 80
LARGE_ELEMENTS = 8e6


def dumps(table: rule.Table) -> str:
    """Write one price, or one lead, on each line."""

    def block(entries: dict[str, Any], depth: int) -> str:
        values = (block(v, depth + 1) if isinstance(v, dict) else json.dumps(v) for v in entries.values())
        lines = (f'{"  " * (depth + 1)}"{key}": {value}' for key, value in zip(entries, values, strict=True))
        return "{\n" + ",\n".join(lines) + f"\n{'  ' * depth}}}"

    return block(dict(table), 0) + "\n"


def informative(drawn: Iterable[Shape]) -> Iterator[Shape]:
    """Favour the rare kinds of layer, and those on which `masked` is not far behind."""
    seen: Counter[tuple[str, bool, int]] = Counter()
    for shape in drawn:
        ours, masked = compare(shape._replace(training=False))
        group = (onednn.kind(shape.problem()), masked < CLOSE * ours, len(shape.size))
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
    parser.add_argument("--calls", type=int, default=24_000, help="shapes among which close ones are timed as calls")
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
    drawn = with_evaluation(with_other_batches(shapes(options.seed + 1, options.calls)))
    close = filter(is_close, [*drawn, *network_shapes(options.seed)])
    races = [race_of(*item) for item in timed(options.times / "calls.jsonl", close, time_choices).items()]
    table["leads"], table["overheads"] = fit_leads(races)
    options.output.write_text(dumps(table))
    print(f"Fitted {options.output} to the passes of {len(samples)} shapes and the calls of {len(races)}")


if __name__ == "__main__":
    main()
