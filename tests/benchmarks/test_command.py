"""`python -m benchmarks`, measuring in this process unless a test is about processes, so that faults can be planted."""

import argparse
import contextlib
import json
import math
import os
import time
from unittest import mock

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import options, results
from benchmarks.report import plots
from benchmarks.run import gpu_tests, machine, measure, programs, session
from benchmarks.run.session import Session


@pytest.fixture
def path(monkeypatch, tmp_path):
    """The result file, on a machine that is quick to describe."""
    monkeypatch.setattr(machine, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(machine, "get_cpu_info", lambda: {"brand_raw": "Abacus"})
    monkeypatch.setattr(machine, "peaks", lambda device: {"bytes": 1e10, "flops": {}})
    monkeypatch.setattr(plots.Figure, "savefig", lambda self, path, dpi: path.touch())
    return tmp_path / "new folder" / "results.json"


@pytest.fixture
def bench(monkeypatch, path):
    monkeypatch.setattr(Session, "_in_new_process", Session.run_here)

    def bench(words):
        status = command.main([*words.split(), "--tiny", "--output", str(path)])
        return status, {(case["row"], key.split(", ")[-2]): case for key, case in results.load(path)["cases"].items()}

    return bench


def test_a_failing_case_loses_nothing_and_later_runs_add_to_the_file(bench, path, monkeypatch, capfd):
    real = measure.work

    def fails_on_dense(case):
        if case.row == "dense":
            raise RuntimeError(f"planted after {[entry['status'] for entry in results.load(path)['cases'].values()]}")
        return real(case)

    monkeypatch.setattr(measure, "work", fails_on_dense)
    status, first = bench("quick --rows resnet32 dense mixconv --modes eager graph")
    assert status == 1
    assert first["dense", "eager"]["reason"] == "RuntimeError: planted after ['measured', 'failed']"
    assert first["mixconv", "eager"]["status"] == "measured"
    shown, report = capfd.readouterr().out, path.with_suffix(".md").read_text(encoding="utf-8")
    assert "[5/6" in shown and "| mixconv" in shown and "Skipped: CUDA graphs need a GPU (cases: 3)" in shown
    assert "results-speedups.png" in report and "in fails_on_dense" in report

    monkeypatch.setattr(measure, "work", real)
    status, second = bench("quick --rows resnet32 dense per-sample --resume")
    assert status == 0
    assert second["dense", "eager"]["status"] == second["per-sample", "eager"]["status"] == "measured"
    assert all(second[row, "eager"] == first[row, "eager"] for row in ("resnet32", "mixconv"))

    status, late = bench("quick --rows resnet32 convnext --minutes 1e-9")
    assert status == 0 and late["resnet32", "eager"] == first["resnet32", "eager"]
    assert "out of time" in late["convnext", "eager"]["reason"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quick --rows resnet18", "the quick run has the rows"),
        ("quick --seconds 0", "must be positive"),
        ("quick --minutes nan", "must be positive"),
        ("quick --output results.md", "must name a .json file"),
        ("surface --modes graph", "has no case"),
        ("host --resume", "host takes only"),
    ],
)
def test_a_bad_option_writes_nothing(path, capfd, words, message):
    with pytest.raises(SystemExit, match="2"):
        command.main(["--output", str(path), *words.split()])
    assert message in capfd.readouterr().err and not path.parent.exists()


def test_the_gpu_run_compiles_then_tests_then_measures_the_essential_cases_first(bench, path, monkeypatch):
    events = []

    def tests(end):
        events.append("tests")
        return "1 failed", {"test_a": "its traceback"}

    def start(self, *arguments):
        real(self, *arguments)
        self.device = torch.device("cuda")

    real = Session.__init__
    monkeypatch.setattr(Session, "__init__", start)
    monkeypatch.setattr(machine, "lacks", lambda *_: None)
    monkeypatch.setattr(machine, "software", lambda device: {})
    monkeypatch.setattr(programs, "jobs", lambda cases, device, end: cases)
    monkeypatch.setattr(programs, "compile_all", lambda jobs, end: events.append(f"compile {len(jobs)}") or "all")
    monkeypatch.setattr(gpu_tests, "run", tests)
    monkeypatch.setattr(Session, "run", lambda self, cases: events.append({case.mode for case in cases}) or True)
    assert bench("gpu")[0] == 1
    assert [str(event).split()[0] for event in events[:2] + events[3:4]] == ["compile", "tests", "compile"]
    assert events[2] == {"eager", "graph"} and "compiled" in events[4]
    (run,) = results.load(path)["runs"].values()
    assert (run["tests"], run["compiled"]) == ("1 failed", "all; then all")
    assert "its traceback" in path.with_suffix(".md").read_text(encoding="utf-8")


def tiny_session(path, deadline=math.inf):
    parser = argparse.ArgumentParser()
    options.add_options(parser.add_argument)
    words = ["--tiny", "--output", str(path), "--rows", "resnet32", "dense5", "convnext"]
    return Session(parser.parse_args(words, argparse.Namespace(size="quick")), deadline)


def outcomes(path):
    return [case.get("reason", "measured") for case in results.load(path)["cases"].values()]


def test_a_lost_gpu_gets_a_new_process(path, monkeypatch):
    def loses_the_gpu(case, *arguments):
        if case.row == "dense5":
            raise RuntimeError("illegal access")
        return measure.measure(case, *arguments)

    processes = []
    monkeypatch.setattr(session, "measure", loses_the_gpu)
    monkeypatch.setattr(machine, "gpu_is_lost", lambda: True)
    monkeypatch.setattr(Session, "_in_new_process", lambda self, cases: processes.append(cases) or self.run_here(cases))
    run = tiny_session(path)
    assert not run.run(run.cases)
    assert outcomes(path) == ["measured", "RuntimeError: illegal access", "measured"]
    assert processes == [run.cases, run.cases[2:]]


def test_a_process_that_reaches_no_case_is_not_started_for_ever(path, monkeypatch):
    monkeypatch.setattr(Session, "_in_new_process", lambda self, cases: None)
    run = tiny_session(path)
    assert not run.run(run.cases)


def test_an_interrupted_case_keeps_its_earlier_figures(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run = tiny_session(path)
    run.run_case(run.cases[0])
    monkeypatch.setattr(session, "measure", interrupt)
    for case in run.cases[:2]:
        with contextlib.suppress(KeyboardInterrupt):
            run.run_case(case)
    assert outcomes(path) == ["measured", "interrupted"]


@pytest.mark.exhaustive
def test_real_processes_that_crash_and_hang(path, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time, torch\n"
        "real = torch.manual_seed\n"
        "def seed(value):\n"
        "    case = sys._getframe(1).f_locals.get('case')\n"
        "    {'resnet32': os.abort, 'convnext': lambda: time.sleep(999)}.get(getattr(case, 'row', None), list)()\n"
        "    return real(value)\n"
        "torch.manual_seed = seed\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join((str(tmp_path), str(machine.ROOT))))
    monkeypatch.setattr(session, "GRACE_SECONDS", 0)
    run = tiny_session(path, time.time() + 90)
    assert not run.run(run.cases)
    assert outcomes(path) == ["the process ended during this case", "measured", "out of time; run again with --resume"]


def test_a_gpu_case_under_a_deadline_is_watched_for_hangs(path, monkeypatch):
    watcher = mock.Mock()
    monkeypatch.setattr(session, "faulthandler", watcher)
    monkeypatch.setattr(machine, "lacks", lambda *_: None)
    monkeypatch.setattr(Session, "run_case", lambda self, case: watcher.case() and {"status": "measured"})
    run = tiny_session(path, time.time() + 600)
    run.device = torch.device("cuda")
    run.run_here(run.cases[:1])
    assert [call[0] for call in watcher.method_calls] == ["dump_traceback_later", "case", "cancel_dump_traceback_later"]


def test_the_cases_are_pytest_benchmark_tests(path, monkeypatch, tmp_path):
    monkeypatch.chdir(machine.ROOT)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would switch itself off.
    words = ["benchmarks", "--size", "full", "--rows", "dense5", "--tiny", "--benchmark-max-time=0.001"]
    assert pytest.main([*words, f"--output={path}", f"--benchmark-json={tmp_path / 'own.json'}"]) == 0
    (own,) = json.loads((tmp_path / "own.json").read_bytes())["benchmarks"]
    assert own["group"] == "dense5" and own["stats"]["median"] > 0
    assert outcomes(path) == ["measured"]
