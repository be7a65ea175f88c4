"""One run: its cases, and the result file that is saved before and after each of them."""

import argparse
import datetime
import faulthandler
import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks import options, results
from benchmarks.cases import suites
from benchmarks.cases.suites import Case
from benchmarks.cases.workloads import Layer
from benchmarks.report import review
from benchmarks.results import Record
from benchmarks.run import machine
from benchmarks.run.measure import measure
from benchmarks.run.timing import Step

# How long a case that is in progress at the deadline may still take.
GRACE_SECONDS = 30
# In a run with a deadline, a GPU case that takes this long has hung, and must not use up the others' time.
HUNG_SECONDS = 100
_UNFINISHED, _LATE = "the process ended during this case", "out of time; run again with --resume"


class Session:
    """Holds plain data only, so that it can be sent to the process that measures."""

    def __init__(self, chosen: argparse.Namespace, deadline: float) -> None:
        self.device, self.deadline, self.started = machine.default_device(), deadline, time.time()
        gpu, threads = self.device.type == "cuda", torch.get_num_threads()
        self.seconds = chosen.seconds or (0.0 if chosen.tiny else suites.SECONDS[chosen.size])
        self.path = options.output_path(chosen.output, chosen.size, chosen.tiny)
        self.size, self.hardware = options.size_name(chosen.size, chosen.tiny), machine.hardware(self.device)
        self.name = datetime.datetime.now(datetime.timezone.utc).isoformat()
        cases = suites.plan(chosen.size, gpu, threads, chosen.rows, chosen.modes, chosen.precisions, chosen.tiny)
        earlier = self.load()["cases"]
        self.cases = [c for c in cases if not (chosen.resume and earlier.get(str(c), {}).get("status") == "measured")]

    def load(self) -> Record:
        return results.extend(self.path, self.size, self.hardware)

    def note(self, **facts: Any) -> None:
        """Add to what the result file says about this run."""
        found = self.load()
        self._own_record(found).update(facts)
        results.save(self.path, found)

    def _own_record(self, found: Record) -> Record:
        if self.name not in found["runs"]:
            found["runs"][self.name] = {"commit": machine.commit(), "software": machine.software(self.device)}
        return found["runs"][self.name]

    def obstacle(self, case: Case) -> str | None:
        """Say why the case cannot start, if it cannot."""
        late = _LATE if time.time() > self.deadline else None
        return machine.lacks(self.device, case.mode, case.precision) or late

    def skip(self, cases: Sequence[Case]) -> None:
        """List the cases that cannot start, unless an earlier run has figures or a failure for them."""
        found = self.load()
        self._own_record(found)
        for case in cases:
            reason = self.obstacle(case)
            if reason and found["cases"].get(str(case), {"status": "skipped"})["status"] == "skipped":
                found["cases"][str(case)] = {"row": case.row, "run": self.name, "status": "skipped", "reason": reason}
        results.save(self.path, found)

    def run_case(self, case: Case, then: Callable[[Step], object] | None = None) -> Record:
        """Measure a case, save it, and return its record. See `measure` for ``then``."""
        place = f"{self.cases.index(case) + 1}/{len(self.cases)}, {time.time() - self.started:.0f} s"
        print(f"[{place}] {case}: ", end="", flush=True)
        found = self.load()
        run = self._own_record(found)
        entry = found["cases"].get(str(case)) or self._entry(case, status="skipped", reason="interrupted")
        found["cases"][str(case)] = self._entry(case, status="failed", reason=_UNFINISHED)
        results.save(self.path, found)
        try:
            if "peaks" not in run:
                run["peaks"] = machine.peaks(self.device)
            metrics = measure(case, self.device, self.seconds, then)
            reason = "; ".join(error.splitlines()[0] for error in metrics["errors"])
            outcome = {"status": "failed", "reason": reason} if reason else {"status": "measured"}
            entry = self._entry(case, **metrics, **outcome)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            entry = self._entry(case, status="failed", reason=reason, errors=[traceback.format_exc()])
        finally:
            found["cases"][str(case)] = entry
            results.save(self.path, found)
        print(review.progress(entry), flush=True)
        return entry

    def _entry(self, case: Case, **outcome: Any) -> Record:
        entry = {**vars(case), "shape": str(case.shape), "label": case.label, "run": self.name, **outcome}
        if isinstance(case.shape, Layer):
            entry |= {"kernel": case.shape.kernel, "layer": [case.shape.channels, case.shape.groups]}
        return entry

    def run_here(self, cases: Sequence[Case]) -> None:
        """Measure the cases until the time is up, or until one has left the GPU unusable."""
        for case in cases:
            if self.obstacle(case):
                continue
            with _watchdog(self.device.type == "cuda" and self.deadline < math.inf and case.mode != "compiled"):
                if self.run_case(case)["status"] == "failed" and machine.gpu_is_lost():
                    return

    def run(self, cases: Sequence[Case]) -> bool:
        """Measure the cases in another process, and in a new one whenever a case takes its process down.

        Return whether all that started were measured.
        """
        todo, stuck = list(cases), False
        while (todo := [case for case in todo if not self.obstacle(case)]) and not stuck:
            self._in_new_process(todo)
            reached = {key for key, entry in self.load()["cases"].items() if entry["run"] == self.name}
            left = [case for case in todo if str(case) not in reached]
            todo, stuck = left, left == todo and not self.obstacle(left[0])
        self.skip(cases)
        entries = self.load()["cases"].values()
        return not stuck and not any(entry["run"] == self.name and entry["status"] == "failed" for entry in entries)

    def _in_new_process(self, cases: Sequence[Case]) -> None:
        process = multiprocessing.get_context("spawn").Process(target=_work, args=(self, cases))
        process.start()
        try:
            process.join(None if self.deadline == math.inf else max(self.deadline + GRACE_SECONDS - time.time(), 0))
            overran = process.is_alive()
        except KeyboardInterrupt:  # The terminal has interrupted the other process too. Let it save.
            process.join(GRACE_SECONDS)
            raise
        finally:
            process.kill()
            process.join()
        if overran:
            found = self.load()
            for entry in (found["cases"].get(str(case), {}) for case in cases):
                if (entry.get("run"), entry.get("reason")) == (self.name, _UNFINISHED):
                    entry.update(status="skipped", reason=_LATE)
            results.save(self.path, found)
        if process.exitcode:
            print(f"\n{_LATE if overran else f'the process ended with status {process.exitcode}'}", flush=True)


@contextmanager
def _watchdog(armed: bool) -> Iterator[None]:
    """End the process, with a traceback of each thread, if the block takes `HUNG_SECONDS`."""
    if armed:
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
    try:
        yield
    finally:
        if armed:
            faulthandler.cancel_dump_traceback_later()


def _work(session: Session, cases: Sequence[Case]) -> None:
    faulthandler.enable()  # A crash then says where it happened.
    try:
        session.run_here(cases)
    except KeyboardInterrupt:
        sys.exit()
