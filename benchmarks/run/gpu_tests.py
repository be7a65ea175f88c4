"""The part of the test suite that uses a GPU, run in parallel. This module is also the pytest plugin that picks it.

python -m pytest -p benchmarks.run.gpu_tests tests
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.results import Record
from benchmarks.run import machine

# Each worker has its own CUDA context and its own cuDNN workspace.
GPU_BYTES_PER_WORKER = 2 * 2**30
# A test that takes this long has hung. Its worker prints where, and is replaced.
HUNG_SECONDS = 100
# Tracebacks are kept for this many failures, and only their ends.
MAX_TRACEBACKS, MAX_CHARACTERS = 200, 6000


def run(end: float, paths: Sequence[str] = ("tests",)) -> tuple[str, dict[str, str]]:
    """Run the tests until the time ``end``. Return a summary, and each failed test's traceback."""
    workers, began = machine.cores(), time.time()
    if torch.cuda.is_available():
        workers = min(workers, max(torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_WORKER, 1))
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "outcomes.jsonl")
        log.touch()
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", __name__, f"--outcomes={log}"]
        command += [f"--numprocesses={workers}", "--dist=worksteal", "--max-worker-restart=1000", "--no-summary"]
        command += ["-o", f"faulthandler_timeout={HUNG_SECONDS}", "-o", "faulthandler_exit_on_timeout=true"]
        status = _call([*command, "-p", "no:benchmark", "--continue-on-collection-errors", *paths], end)
        records = [json.loads(line) for line in log.read_text(encoding="utf-8").split("\n")[:-1]]
    failures: dict[str, str] = {}
    for record in records:
        if record["outcome"] == "failed":  # A test that has lost the GPU is reported again when its worker ends.
            failures.setdefault(record["test"], record["text"] * (len(failures) < MAX_TRACEBACKS))
    if status and not failures:
        failures["pytest"] = f"pytest ended with status {status}"
    passed, skipped = (
        {each["test"] for each in records if each["outcome"] == outcome} - failures.keys()
        for outcome in ("passed", "skipped")
    )
    summary = f"{len(passed)} passed, {len(failures)} failed and {len(skipped)} skipped in {time.time() - began:.0f} s"
    if status is None:
        total = max((record["count"] for record in records if record["outcome"] == "collected"), default="all")
        summary += f"; the time ran out before the rest of {total}"
    return summary, failures


def _call(command: Sequence[str], end: float) -> int | None:
    """Return the command's exit status, or None if it had to be stopped. None of its workers is left on the GPU."""
    # The tests start programs in other folders too, and the checkout need not be installed.
    search_path = os.pathsep.join(filter(None, (str(machine.ROOT), os.environ.get("PYTHONPATH"))))
    settings = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONPATH": search_path}
    with subprocess.Popen(command, cwd=machine.ROOT, env=os.environ | settings, start_new_session=True) as process:
        try:
            return process.wait(max(end - time.time(), 0))
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_wanted(path: str, backend: str | None, markers: set[str], has_triton: bool) -> bool:
    """Say whether a test uses the GPU, given its file, its ``backend`` parameter and its markers."""
    folder, name = Path(path).parent.name, Path(path).name
    if "exhaustive" in markers or backend == "cpu" or (not has_triton and "triton" in (backend, folder)):
        return False
    tests_kernels = folder in ("triton", "cuda", "fft") and name.startswith("test_kernels")
    return "gpu" in markers or backend is not None or tests_kernels


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="a file that gains a line of JSON as each test ends")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(_Worker())
    elif config.option.outcomes:
        config.pluginmanager.register(_Log(config.option.outcomes))


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    # Before Ampere the tests would put Triton's kernels through its interpreter.
    has_triton = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0)
    kept: list[Any] = []
    others: list[Any] = []
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        markers = {marker.name for marker in item.iter_markers()}
        (kept if is_wanted(str(item.path), backend, markers, has_triton) else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept


class _Worker:
    """After an illegal access every CUDA call in a process fails. So the worker ends, and xdist starts another."""

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A launch's error can come to light after its test has passed, so every test is asked.
        if report.when == "teardown" and machine.gpu_is_lost():
            os._exit(1)


class _Log:
    """Writes outcomes as they come, so that none is lost if the run is stopped."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _write(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._write({"outcome": "collected", "count": len(ids)})

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            text = report.longreprtext[-MAX_CHARACTERS:] * report.failed
            self._write({"test": report.nodeid, "outcome": report.outcome, "text": text})
