"""Run random problems against the reference, and print each failure as a line to paste into a test.

python -m tests.stress --count 20000 --seed 1 --backend cpu

On `cpu`, half of the problems have sparse or wide-ranging data: see tests/extremes.py. With --large they have the
widths, maps and batches of real layers, and each runs on a random number of threads.
"""

import argparse
import functools
import random
import sys

import torch
from tqdm import tqdm

from sdc_fast import backends
from sdc_fast.backends.base import Pass
from tests import extremes, harness

THREADS = (1, 2, 2, 3, 4, 8, 16)


def draw(backend, seed, device, large):
    """Return the call that checks a seed, and that call as text. Half the time it names a variant."""
    rng = random.Random(seed)
    extreme = backend == "cpu" and rng.random() < 0.5
    rank = rng.choice((1, 2, 2, 3)) if backend in ("cpu", "masked", "auto") else 2  # A GPU's kernels are 2-D.
    case = extremes.random_case(rng, rank) if extreme else harness.random_case(rng, harness.simulated(backend), rank)
    if large:
        case = harness.large_case(rng, case)
    case, variant = harness.acceptable(backend, case, device), None
    if backend != "auto" and rng.random() < 0.5:
        variant = rng.choice(backends.load(backend).variants(harness.problem_of(case, device), rng.choice(list(Pass))))
    if extreme:
        arguments = (backend, case, *extremes.random_data(rng), variant)
        return functools.partial(extremes.check, *arguments), f"extremes.check{arguments!r}"
    return functools.partial(harness.check, backend, case, variant, device=device), f"check{(backend, case, variant)!r}"


def stress(backend, seeds, verbose, large):
    """Return the number of failures."""
    failures = 0
    with harness.fixture(backend) as device, harness.precision(tf32=False):
        for seed in tqdm(seeds, backend, disable=None):
            line = f"# seed {seed}"
            try:
                check, text = draw(backend, seed, device, large)
                if large:
                    torch.set_num_threads(threads := random.Random(f"threads {seed}").choice(THREADS))
                    text = f"torch.set_num_threads({threads}); {text}"
                line = f"{text}  {line}"
                if verbose:
                    print(line, flush=True)
                check()
            except Exception as error:
                failures += 1
                tqdm.write(f"{line}: {error!r}")
    print(f"{backend}: {failures} of {len(seeds)} failed")
    return failures


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000, help="problems for each backend")
    parser.add_argument("--seed", type=int, default=0, help="the first problem's seed; each next one adds 1")
    parser.add_argument("--backend", nargs="+", choices=harness.BACKENDS, default=harness.BACKENDS)
    parser.add_argument("--verbose", action="store_true", help="print each problem before it runs, to find a crash")
    parser.add_argument("--large", action="store_true", help="layers of real sizes; too slow for a simulated GPU")
    options = parser.parse_args(arguments)
    if options.count < 1:
        parser.error("--count must be at least 1")
    seeds = range(options.seed, options.seed + options.count)
    return int(sum(stress(backend, seeds, options.verbose, options.large) for backend in options.backend) > 0)


if __name__ == "__main__":
    sys.exit(main())
