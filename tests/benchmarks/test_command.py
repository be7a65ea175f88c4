"""`python -m benchmarks`, with pytest run in this process so that faults can be planted."""

import json
import math
import sys
import time

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import results
from benchmarks.report import plots
from benchmarks.run import machine, measure


@pytest.fixture
def bench(monkeypatch, tmp_path):
    path = tmp_path / "results.json"
    monkeypatch.chdir(machine.ROOT)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would switch itself off.
    monkeypatch.setattr(command, "call", lambda words, end: pytest.main([*words[3:], "-p", "no:cacheprovider"]))
    monkeypatch.setattr(machine, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(machine, "get_cpu_info", lambda: {"brand_raw": "Abacus"})
    monkeypatch.setattr(machine, "peaks", lambda device: {"bytes": 1e10, "flops": {}})
    monkeypatch.setattr(plots.Figure, "savefig", lambda self, path, dpi: path.touch())

    def bench(words):
        status = command.main([*words.split(), "--tiny", "--output", str(path)])
        cases = results.load(path)["cases"].values() if path.exists() else []
        return status, {(case["row"], case["mode"]): case for case in cases}

    return bench


def test_a_failing_case_loses_nothing_and_later_runs_add_to_the_file(bench, monkeypatch, tmp_path, capfd):
    real = measure.work

    def fails_on_dense(case):
        if case.row == "dense":
            saved = results.load(tmp_path / "results.json")["cases"].values()
            raise RuntimeError(f"planted after {[entry['status'] for entry in saved]}")
        return real(case)

    monkeypatch.setattr(measure, "work", fails_on_dense)
    status, first = bench("quick --rows resnet32 dense mixconv --modes eager graph")
    assert status == 1
    assert first["dense", "eager"]["reason"] == "RuntimeError: planted after ['measured', 'skipped', 'failed']"
    assert first["mixconv", "eager"]["status"] == "measured"
    shown = capfd.readouterr().out
    assert "[5/6" in shown and "| MixConv2d against timm" in shown and "Skipped: CUDA graphs need a GPU" in shown
    assert "results-speedups.png" in (tmp_path / "results.md").read_text(encoding="utf-8")

    monkeypatch.setattr(measure, "work", real)
    status, second = bench("quick --rows resnet32 dense per-sample --resume")
    assert status == 0
    assert second["dense", "eager"]["status"] == second["per-sample", "eager"]["status"] == "measured"
    assert all(second[row, "eager"] == first[row, "eager"] for row in ("resnet32", "mixconv"))

    _, late = bench("quick --rows resnet32 convnext --minutes 1e-9")
    assert late["resnet32", "eager"] == first["resnet32", "eager"]
    assert "out of time" in late["convnext", "eager"]["reason"]


def test_a_bad_row_writes_nothing(bench, capfd):
    assert bench("quick --rows resnet18") == (pytest.ExitCode.USAGE_ERROR, {})
    assert "the quick run has the rows" in capfd.readouterr().err


def test_a_run_carries_on_after_its_process_dies_but_not_for_ever(tmp_path):
    path = tmp_path / "results.json"
    script = """
import json, os, sys
found = json.load(open(sys.argv[1]))
if len(found["cases"]) < 3:
    found["cases"][str(len(found["cases"]))] = {"run": "r"}
    json.dump(found, open(sys.argv[1], "w"))
os._exit(70)
"""
    path.write_text(json.dumps({"format": 1, "cases": {}}))
    assert command.run_cases([sys.executable, "-c", script, str(path)], path, "r", math.inf) == 1
    assert len(results.load(path)["cases"]) == 3


def test_a_command_that_overruns_is_stopped():
    assert command.call([sys.executable, "-c", "import time; time.sleep(100)"], time.time() + 0.1) is None


def test_failed_tests_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    tests = "import pytest\ndef test_good(): pass\ndef test_bad(): 1 / 0\ndef test_away(): pytest.skip()\n"
    (tmp_path / "test_few.py").write_text(tests)
    assert command.run_tests([[f"--rootdir={tmp_path}", str(tmp_path)]], math.inf) == (
        "1 passed; FAILED: test_bad",
        False,
    )
    assert command.run_tests([[str(tmp_path)]], 0) == ("0 passed; the rest ran out of time", True)
