"""Benchmark sdc_fast against mask-based convolution, on the GPU if there is one and on the CPU otherwise.

sizes:
  quick    one shape of each workload
  full     every shape, then speed against rate and kernel size, threads and memory
  surface  every way of calling the layers, ranked by ratio to the baseline
  gpu      the GPU tests, then as much of `full` as fits in the time, in every mode and precision
"""

import argparse
import datetime
import math
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import options, results

ROOT = Path(__file__).parent.parent
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-o", "console_output_style=classic")
# The GPU run stays under ten minutes: no case starts after this, and one in progress gets the grace.
GPU_MINUTES, GRACE_SECONDS = 8.5, 45
STOP_SECONDS = 15
TEST_SHARE = 0.35
# The tests that need a GPU, then the common suite on the GPU's backends.
GPU_TESTS = (("-m", "gpu", "tests"), ("-k", "triton or cuda", "--ignore-glob=tests/*/*", "tests"))


def main(arguments: Sequence[str] | None = None) -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, formatter_class=formatter)
    parser.add_argument("size", choices=options.SIZES)
    options.add_options(parser.add_argument)
    parser.add_argument("--minutes", type=float, help=f"start no case after this long (gpu: {GPU_MINUTES})")
    chosen = parser.parse_args(arguments)
    for name, value in (("minutes", chosen.minutes), ("seconds", chosen.seconds)):
        if value is not None and not 0 < value < math.inf:
            parser.error(f"--{name} must be positive, got {value}")
    path = options.output_path(chosen.output, chosen.size, chosen.tiny)
    seconds = 60 * (chosen.minutes or (GPU_MINUTES if chosen.size == "gpu" else math.inf))
    deadline, run = time.time() + seconds, datetime.datetime.now(datetime.timezone.utc).isoformat()
    command = [*PYTEST, "benchmarks", "--benchmark-quiet", "--disable-warnings", f"--size={chosen.size}"]
    command += [f"--output={path}", f"--run={run}", f"--deadline={deadline}"]
    command += [f"--{flag}" for flag in ("resume", "tiny") if getattr(chosen, flag)]
    command += [f"--seconds={chosen.seconds}"] if chosen.seconds else []
    for name in ("rows", "modes", "precisions"):
        command += [f"--{name}", *getattr(chosen, name)] if getattr(chosen, name) else []

    tested, passed = "", True
    if chosen.size == "gpu" and not (chosen.resume or chosen.rows):
        tested, passed = run_tests(GPU_TESTS, time.time() + TEST_SHARE * seconds)
    status = run_cases(command, path, run, deadline)
    if status == pytest.ExitCode.USAGE_ERROR or not path.exists():
        return status or 1
    found = results.load(path)
    if tested and run in found["runs"]:
        simulated = " (no GPU: the kernels were simulated)" * (found["hardware"]["device"] == "cpu")
        found["runs"][run]["tests"] = tested + simulated
        results.save(path, found)
    _show(path)
    return int(status != 0 or not passed)


def call(command: Sequence[str], end: float) -> int | None:
    """Return the command's exit status, or None if it had to be stopped at the time ``end``."""
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            return process.wait(None if end == math.inf else end - time.time())
        except subprocess.TimeoutExpired:
            print("\nOut of time: stopping.", flush=True)
            process.send_signal(signal.SIGINT)  # pytest then reports what it has found so far.
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
    return None


def run_tests(selections: Sequence[Sequence[str]], end: float) -> tuple[str, bool]:
    """Run pytest on each selection until the time ``end``. Return a summary, and whether nothing failed."""
    ran, failed, finished = 0, [], True
    for selection in selections:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "tests.xml")
            status = call([*PYTEST, f"--junitxml={log}", *selection], end) if time.time() < end else None
            tests = ElementTree.parse(log).findall(".//testcase[@name]") if log.exists() else []
        faults = [test for test in tests if {"failure", "error"} & {outcome.tag for outcome in test}]
        ran += sum(test.find("skipped") is None and test not in faults for test in tests)
        failed += [test.attrib["name"] for test in faults] or [f"pytest's exit status {status}"] * bool(status)
        finished &= status is not None
    words = [
        f"{ran} passed",
        *[f"FAILED: {', '.join(failed)}"] * bool(failed),
        *["the rest ran out of time"] * (not finished),
    ]
    return "; ".join(words), not failed


def run_cases(command: Sequence[str], path: Path, run: str, deadline: float) -> int:
    """Run the cases, and carry on in a new process whenever one of them takes its process down."""
    reached, crashed = 0, False
    while True:
        status = call(command, deadline + GRACE_SECONDS)
        if status is None or 0 <= status <= pytest.ExitCode.NO_TESTS_COLLECTED:
            return status or int(crashed or status is None)
        before, crashed = reached, True
        reached = sum(case["run"] == run for case in results.load(path)["cases"].values()) if path.exists() else 0
        if reached == before:
            return 1
        print(f"\nThe process ended with status {status}. Carrying on with the next case.")


def _show(path: Path) -> None:
    from benchmarks.report import pages, tables

    found = results.load(path)
    for name in ("machine", "summary", "threads", "memory", "surface", "problems"):
        if text := tables.TABLES[name](found):
            print(f"\n{text}")
    print(f"\nResults: {path}\nEvery table and plot: {pages.write_report(path)}")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished cases are saved, and --resume carries on.")
