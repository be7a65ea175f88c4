"""Run random problems against the reference, and print each failure as a line to paste into a test.

python -m tests.stress --count 20000 --seed 1 --backend cpu
"""

import argparse
import random
import sys

from tqdm import tqdm

from sdc_fast import backends
from sdc_fast.backends.base import Pass
from tests import harness


def draw(backend, seed, device):
    """Return the case for a seed, and half the time one of the backend's variants for it."""
    rng = random.Random(seed)
    case = harness.acceptable(backend, harness.random_case(rng, harness.simulated(backend)), device)
    if backend == "auto" or rng.random() < 0.5:
        return case, None
    variants = backends.load(backend).variants(harness.problem_of(case, device), rng.choice(list(Pass)))
    return case, rng.choice(variants)


def stress(backend, seeds, verbose):
    """Return the number of failures."""
    failures = 0
    with harness.rig(backend) as device, harness.precision(tf32=False):
        for seed in tqdm(seeds, backend, disable=None):
            line = f"# seed {seed}"
            try:
                case, variant = draw(backend, seed, device)
                line = f"check({backend!r}, {case!r}, {variant!r})  {line}"
                if verbose:
                    print(line, flush=True)
                harness.check(backend, case, variant, device=device)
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
    options = parser.parse_args(arguments)
    if options.count < 1:
        parser.error("--count must be at least 1")
    seeds = range(options.seed, options.seed + options.count)
    return int(sum(stress(backend, seeds, options.verbose) for backend in options.backend) > 0)


if __name__ == "__main__":
    sys.exit(main())
