"""Benchmark sdc_fast against the fastest ways in plain PyTorch, on the GPU if there is one and on the CPU otherwise.

sizes:
  quick    one shape of each workload
  full     every shape, whole models, then speed against rate and kernel size, threads and memory
  surface  every way of calling the layers, ranked by ratio to the baseline
  gpu      the GPU tests, then as much of `full` as fits in the time, in every mode and precision
  host     the Python around the kernels, on tiny tensors; it uses no GPU
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import options, results

if TYPE_CHECKING:
    from benchmarks.run.session import Session

# The GPU run stays under ten minutes: no case starts after this, and the report takes a few seconds more.
GPU_MINUTES = 9
# The most that compiling, and then the tests, may take of the time that is left when they start.
COMPILE_SHARE, TEST_SHARE = 0.3, 0.45
# With no limit on the run, a compiler that hangs still has one.
MAX_STAGE_SECONDS = 3600


def main(arguments: Sequence[str] | None = None) -> int:
    began = time.time()
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, formatter_class=formatter)
    parser.add_argument("size", choices=(*options.SIZES, "host"))
    options.add_options(parser.add_argument)
    parser.add_argument("--minutes", type=options.positive, help=f"start no case after this long (gpu: {GPU_MINUTES})")
    chosen = parser.parse_args(arguments)
    path = options.output_path(chosen.output, chosen.size, chosen.tiny)
    if path.suffix == ".md" or path.is_dir():  # The report takes the same name, with .md.
        parser.error(f"--output must name a .json file, got {path}")
    if chosen.size == "host" and any((chosen.rows, chosen.modes, chosen.precisions, chosen.resume, chosen.minutes)):
        parser.error("host takes only --seconds, --output and --tiny")
    # These load torch, which `--help` should not wait for.
    from benchmarks.run import host
    from benchmarks.run.session import Session

    passed = True
    try:
        if chosen.size == "host":
            host.run(path, options.size_name("host", chosen.tiny), chosen.seconds or (0 if chosen.tiny else 4))
        else:
            minutes = chosen.minutes or (GPU_MINUTES if chosen.size == "gpu" else math.inf)
            session = Session(chosen, began + 60 * minutes)
            session.note()  # A file that cannot be written stops the run now.
            passed = _run(session, staged=chosen.size == "gpu", with_tests=not (chosen.resume or chosen.rows))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    _show(path)
    return int(not passed)


def _run(session: "Session", staged: bool, with_tests: bool) -> bool:
    """Compile, test and measure. A ``staged`` run finishes the essential cases before it compiles for the others."""
    from benchmarks.cases.suites import is_essential
    from benchmarks.run import gpu_tests, programs

    def end_of(share: float) -> float:
        return time.time() + min(share * (session.deadline - time.time()), MAX_STAGE_SECONDS)

    stages = [[case for case in session.cases if not staged or is_essential(case) == first] for first in (True, False)]
    passed, compiled = True, []
    for index, cases in enumerate(stages[: 1 + staged]):
        possible = [case for case in cases if not session.obstacle(case)]
        if possible and session.device.type == "cuda":
            print(f"Compiling for {len(possible)} cases.", flush=True)
            end = end_of(COMPILE_SHARE)
            compiled.append(programs.compile_all(programs.jobs(possible, session.device, end_of(0.1)), end))
            print(f"Compiled {compiled[-1]}.", flush=True)
            session.note(compiled="; then ".join(compiled))
        if staged and with_tests and index == 0:
            summary, failures = gpu_tests.run(end_of(TEST_SHARE))
            summary += " (no GPU: the kernels were simulated)" * (session.device.type == "cpu")
            print(f"\nTests: {summary}.", flush=True)
            session.note(tests=summary, failures=failures)
            passed = not failures
        passed &= session.run(cases)
    return passed


def _show(path: Path) -> None:
    from benchmarks.report import pages, tables

    found = results.load(path)
    # The verdict comes last, where it is seen even if only the end of the output is.
    for name in ("threads", "memory", "surface", "host", "targets", "problems", "machine"):
        if text := tables.TABLES[name](found):
            print(f"\n{text}")
    print(f"\nResults: {path}", flush=True)
    print(f"Every table, plot and traceback: {pages.write_report(path)}")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished cases are saved, and --resume carries on.")
