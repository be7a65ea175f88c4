"""The choice on the CPU, and `explain`."""

import warnings
from pathlib import Path

import pytest
import torch

import sdc_fast
from sdc_fast import backends
from sdc_fast._core import memo
from sdc_fast._dispatch import select
from sdc_fast.backends import masked
from sdc_fast.backends.cpu import launch
from tests import harness
from tests.dispatch import fakes
from tests.dispatch.steps import CASE, PLAIN, explained, served


@pytest.fixture
def cpu(monkeypatch):
    """A pretend cpu backend. Any GPU backend that is so much as loaded is a KeyError."""
    cpu = fakes.Device().add("cpu", direct=(1, 1))
    cpu.pays = lambda problem, needs: True
    monkeypatch.setattr(backends, "load", {"cpu": cpu, "masked": masked}.__getitem__)
    memo.forget()
    yield cpu
    memo.forget()


@pytest.mark.parametrize("pays", [False, True])
def test_a_step_runs_where_the_rule_says_and_explain_agrees(cpu, pays):
    cpu.pays = lambda problem, needs: pays
    assert served(cpu.device) == (["cpu.direct"] * 3 if pays else PLAIN)
    for verdict in explained():
        assert verdict[:3] == (*(("cpu", "direct") if pays else ("masked", "shared")), "the rule for the CPU")
        assert {verdict.backend, *verdict.declined} == set(backends.NAMES)


def test_the_rule_is_not_asked_about_a_refused_problem(cpu):
    cpu.refusal, cpu.pays = lambda problem: "it is too odd", None
    assert served(cpu.device) == PLAIN
    assert "not cpu: it is too odd" in str(explained())
    with pytest.raises(RuntimeError, match="backend='cpu' cannot run this convolution: it is too odd"):
        explained(backend="cpu")


@pytest.mark.parametrize(("case", "device"), [(CASE.but(batch=0), "cpu"), (CASE, "meta"), (CASE, "mps")], ids=str)
def test_an_empty_batch_and_other_devices_go_to_masked(cpu, case, device):
    assert select.select("auto", harness.problem_of(case, device), (True,) * 3).plain


def test_the_cpu_backend_can_be_disabled_and_a_misspelt_name_is_an_error(cpu, monkeypatch):
    monkeypatch.setenv("SDC_FAST_DISABLE", "cpu")
    assert served(cpu.device) == PLAIN
    monkeypatch.setenv("SDC_FAST_DISABLE", "cpu,trtion")
    with pytest.raises(ValueError, match=r"SDC_FAST_DISABLE takes names among .* got 'trtion'"):
        explained()


@pytest.mark.parametrize(("in_a_clone", "remedy"), [(True, "hides any installed copy"), (False, "Reinstall sdc_fast")])
def test_a_missing_extension_gets_one_warning(monkeypatch, tmp_path, in_a_clone, remedy):
    def missing():
        raise ModuleNotFoundError("No module named 'sdc_fast.backends.cpu._avx2'")

    monkeypatch.setattr(launch, "extension", missing)
    monkeypatch.setattr(select, "__file__", str(tmp_path / Path(*Path(select.__file__).parts[-3:])))
    if in_a_clone:
        (tmp_path / "csrc" / "cpu").mkdir(parents=True)
    select._warn_of_a_missing_extension.cache_clear()
    memo.forget()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for side in (8, 9):
            sdc_fast.SDConv2d(16, 16, 3)(torch.ones(2, 16, side, side))
    memo.forget()
    (warning,) = caught
    assert "C++ extension is missing (No module named" in str(warning.message)
    assert remedy in str(warning.message)


def test_a_refusal_for_another_reason_gets_none():
    select._warn_of_a_missing_extension.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "float64" in explained(CASE.but(dtype=torch.float64)).forward.declined["cpu"]


def test_explain_sees_the_problem_that_conv2d_does(cpu):
    seen = []
    cpu.pays = lambda problem, needs: seen.append((problem, needs))
    case = CASE.but(batch=None, kernel=(2, 3), padding="same")
    with torch.autocast("cpu", torch.bfloat16):
        explained(case)
        harness.run("auto", case, harness.operands(case.but(dtype=torch.bfloat16)))
    assert seen[0] == seen[1]
    assert seen[0][0].dtype == torch.bfloat16


@pytest.mark.parametrize(("radius", "whole"), [(None, True), (1, True), (0, False), (torch.tensor([1, 0]), False)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_explain_takes_every_rank_and_kind_of_radius(cpu, rank, radius, whole):
    seen = []
    cpu.pays = lambda problem, needs: seen.append((problem.rank, problem.stride, problem.whole)) or True
    found = sdc_fast.explain(torch.ones(2, 3, *[5] * rank), torch.ones(2, 3, *[3] * rank), radius, stride=2)
    assert found.forward.backend == "cpu"
    assert seen == [(rank, (2,) * rank, whole)]


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [(torch.ones(2, 3), RuntimeError, "3, 4 or 5 dimensions"), ([[1.0]], TypeError, "weight")],
)
def test_explain_names_a_bad_weight(weight, error, message):
    with pytest.raises(error, match=message):
        sdc_fast.explain(torch.ones(2, 3, 5, 5), weight, None)


def test_explain_prints_each_pass():
    lines = str(explained(backend="masked")).splitlines()
    assert lines[:2] == [
        "forward on masked (shared): the only candidate",
        "  not triton: backend='masked' was asked for",
    ]
    assert [line.split(" on ")[0] for line in lines[:: len(backends.NAMES)]] == ["forward", *harness.RESULTS[1:3]]
