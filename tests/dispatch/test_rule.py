"""The choice on the CPU, and `explain`."""

import itertools

import pytest
import torch

from sdc_fast.backends import explain, masked, registry, select
from sdc_fast.backends.base import Pass
from tests import harness
from tests.dispatch import fakes
from tests.harness import Case

CASE = Case(scale=True)


@pytest.fixture
def cpu(monkeypatch):
    """A pretend cpu backend. Any GPU backend that is so much as loaded is a KeyError."""
    cpu = fakes.Backend(fakes.Card(), direct=(1, 1))
    monkeypatch.setattr(registry, "load", {"cpu": cpu, "masked": masked}.__getitem__)
    select.cache_clear()
    yield cpu
    select.cache_clear()


def explained(case, **keywords):
    x, w, radius, bias, scale, _ = harness.operands(case)
    return explain(x, w, radius, bias, **case.options, ring_scale=scale, **keywords)


@pytest.mark.parametrize("pays", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_pass_runs_where_the_rule_says_and_explain_agrees(cpu, pays):
    cpu.pays = lambda problem, which: pays[which]
    harness.check("auto", CASE, device="cpu")
    assert [which for which, _ in cpu.calls] == [which for which in Pass if pays[which]]
    for verdict, paid in zip(explained(CASE), pays, strict=True):
        assert (verdict.backend, verdict.variant) == (("cpu", "direct") if paid else ("masked", "shared"))
        assert {verdict.backend, *verdict.declined} == set(registry.NAMES)


@pytest.mark.parametrize("needs", [(True, False, False), (False, True, False), (False, False, True)], ids=str)
def test_a_mixed_plan_computes_only_the_needed_gradients(cpu, needs):
    cpu.pays = lambda problem, which: which == Pass.WEIGHT_GRADIENT
    harness.check("auto", CASE.but(needs=needs), device="cpu")
    assert len(cpu.calls) == needs[1]


@pytest.mark.parametrize("pays", [False, True])
def test_a_backend_that_takes_every_pass_is_returned_itself(cpu, pays):
    cpu.pays = lambda problem, which: pays
    assert select("auto", harness.problem_of(CASE)) is (cpu if pays else masked)


def test_the_rule_is_not_asked_about_a_refused_problem(cpu):
    cpu.reason, cpu.pays = "the extension is not built", None
    assert select("auto", harness.problem_of(CASE)) is masked
    assert "not cpu: the extension is not built" in str(explained(CASE))
    with pytest.raises(RuntimeError, match="the extension is not built"):
        explained(CASE, backend="cpu")


@pytest.mark.parametrize(("case", "device"), [(Case(batch=0), "cpu"), (CASE, "meta"), (CASE, "mps")], ids=str)
def test_an_empty_batch_and_other_devices_go_to_masked(cpu, case, device):
    cpu.pays = lambda problem, which: True
    assert select("auto", harness.problem_of(case, device)) is masked


def test_explain_sees_the_problem_that_conv2d_does(cpu):
    seen = []
    cpu.pays = lambda problem, which: seen.append(problem)
    case = Case(batch=None, kernel=(2, 3), padding="same")
    with torch.autocast("cpu", torch.bfloat16):
        explained(case)
        select.cache_clear()
        harness.run("auto", case.but(needs=(False,) * 3), harness.operands(case))
    assert [problem.dtype for problem in set(seen)] == [torch.bfloat16]


def test_explain_prints_each_pass():
    lines = str(explained(CASE, backend="masked")).splitlines()
    assert lines[:2] == [
        "forward on masked (shared): the only candidate",
        "  not triton: backend='masked' was asked for",
    ]
    assert [line.split(" on ")[0] for line in lines[:: len(registry.NAMES)]] == ["forward", *harness.RESULTS[1:3]]
