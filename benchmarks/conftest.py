"""Connects the benchmarks to pytest: the options, one test a case, the result file and the progress lines."""

import datetime
import math
import time
from collections.abc import Generator
from typing import Any

import pytest
import torch

from benchmarks import options, results
from benchmarks.cases import suites
from benchmarks.cases.suites import Case
from benchmarks.cases.workloads import Layer
from benchmarks.report import tables
from benchmarks.results import Record
from benchmarks.run import machine


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sdc_fast benchmarks")
    group.addoption("--size", choices=options.SIZES, default="quick")
    options.add_options(group.addoption)
    group.addoption("--run", help="the name of a run to carry on after its process ended")
    group.addoption("--deadline", type=float, default=math.inf, help="the Unix time after which no case starts")


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.pluginmanager.register(Run(config))
    except ValueError as error:
        raise pytest.UsageError(error) from None


class Run:
    """One run of the benchmarks. It saves the result file before and after each case."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.device, option = config, machine.default_device(), config.option
        gpu, threads = self.device.type == "cuda", torch.get_num_threads()
        self.cases = suites.plan(option.size, gpu, threads, option.rows, option.modes, option.precisions, option.tiny)
        self.seconds = option.seconds or (0.0 if option.tiny else suites.SECONDS[option.size])
        self.path = options.output_path(option.output, option.size, option.tiny)
        size = options.size_name(option.size, option.tiny)
        self.results = results.extend(self.path, size, machine.hardware(self.device))
        self.name = option.run or datetime.datetime.now(datetime.timezone.utc).isoformat()
        self.started = time.monotonic()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "benchmark_run" in metafunc.fixturenames:
            metafunc.parametrize("case", [case for case in self.cases if not self._done(case)], ids=str)

    @pytest.fixture
    def benchmark_run(self) -> "Run":
        return self

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Leave out pytest's dots, which would break up the progress lines."""
        return (report.outcome, "", report.outcome.upper()) if report.when == "call" else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        if "benchmark_run" not in item.fixturenames:
            return (yield)
        case: Any = item.callspec.params["case"]
        entries, earlier = self.results["cases"], self.results["cases"].get(str(case))
        reason = machine.lacks(self.device, case.mode, case.precision)
        if time.time() > self.config.option.deadline:
            reason = reason or "out of time; run again with --resume"
        if reason:
            if earlier is None or earlier["status"] == "skipped":
                self.record(case, status="skipped", reason=reason)
            pytest.skip(reason)
        self._print(
            f"[{self.cases.index(case) + 1}/{len(self.cases)}, {time.monotonic() - self.started:.0f} s] {case}: "
        )
        self.record(case, status="failed", reason="the process ended during this case")
        results.save(self.path, self.results)
        try:
            return (yield)
        except KeyboardInterrupt:
            entries[str(case)] = earlier or self._entry(case, status="skipped", reason="interrupted")
            raise
        except Exception as error:
            if "sides" not in entries[str(case)]:
                self.record(case, status="failed", reason=f"{type(error).__name__}: {error}".splitlines()[0])
            raise
        finally:
            results.save(self.path, self.results)
            self._print(tables.progress(entries[str(case)]) + "\n")

    def pytest_sessionfinish(self) -> None:
        if self.name in self.results["runs"]:
            results.save(self.path, self.results)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and self.device.type == "cuda":
            try:
                torch.ones(1, device=self.device).uniform_().item()
            except RuntimeError:
                pytest.exit("the GPU is unusable in this process", options.RESTART)

    def record(self, case: Case, **outcome: Any) -> None:
        if self.name not in self.results["runs"]:
            described = {"commit": machine.commit(), "software": machine.software(self.device)}
            self.results["runs"][self.name] = described | {"peaks": machine.peaks(self.device)}
        self.results["cases"][str(case)] = self._entry(case, **outcome)

    def _entry(self, case: Case, **outcome: Any) -> Record:
        entry = {**vars(case), "shape": str(case.shape), "label": case.label, "run": self.name, **outcome}
        if isinstance(case.shape, Layer):
            entry |= {"kernel": case.shape.kernel, "layer": [case.shape.channels, case.shape.groups]}
        return entry

    def _done(self, case: Case) -> bool:
        entry = self.results["cases"].get(str(case), {})
        return entry.get("run") == self.name or (self.config.option.resume and entry.get("status") == "measured")

    def _print(self, text: str) -> None:
        plugins: Any = self.config.pluginmanager
        with plugins.get_plugin("capturemanager").global_and_fixture_disabled():
            print(text, end="", flush=True)
