"""Time random CPU layers under `auto` against the baseline, and exit with 1 if one is below the floor.

python -m benchmarks.sweep --seed 1               # training steps and forward passes
python -m benchmarks.sweep --seed 0 --variants    # each pass of each algorithm too
"""

import argparse
import datetime
import statistics
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import results
from benchmarks.run import machine
from benchmarks.run.timing import holds_floor
from benchmarks.sweep.passes import time_passes
from benchmarks.sweep.shapes import shapes
from benchmarks.sweep.steps import time_step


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
