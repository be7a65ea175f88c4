import pytest
import torch

from benchmarks.cases.implementations import Sides
from benchmarks.cases.suites import Case, plan
from benchmarks.cases.workloads import Layer, Network, depthwise
from benchmarks.report import metrics
from benchmarks.run import machine
from benchmarks.run.measure import check, measure, work
from sdc_fast import backends
from sdc_fast.backends import cpu, masked, registry

CPU = torch.device("cpu")
SMALL = Layer(8, 16, 6, 3, bias=True)


def run(case, device=CPU):
    return measure(case, device, 0, lambda turns, rounds, ours: [turns.round() for _ in range(2)])


@pytest.fixture
def through_masks(monkeypatch):
    """Make `auto` choose masks."""
    select = backends.select
    monkeypatch.setattr(backends, "select", lambda name, problem: select(name.replace("auto", "masked"), problem))


def test_a_row_has_every_side_pass_and_figure():
    found = run(Case("dense", SMALL, 2, rate=0.5))
    sides = [(side["role"], side["layout"]) for side in found["sides"]]
    assert {(role, layout) for role in ("ours", "baseline") for layout in ("NCHW", "NHWC")} <= set(sides)
    assert {"plain", "control", "usual rate"} <= {role for role, _ in sides}
    for role in ("ours", "baseline"):
        assert list(metrics.best(found, role)["passes"]) == ["forward", "input gradient", "weight gradient"]
        assert "peak_bytes" in metrics.best(found, role)


def test_a_figure_through_masks_has_the_kernels_beside_it(through_masks):
    found = run(Case("rate", SMALL, 2))
    assert metrics.backends(metrics.best(found, "ours")) == ["masked"]
    assert list(metrics.kernel_speedups(found)) == ["cpu"]


def test_a_kernel_that_ran_is_named(monkeypatch):
    monkeypatch.setattr(backends, "select", lambda name, problem: registry.load("cpu"))
    found = run(Case("rate", SMALL, 2))
    assert list(metrics.best(found, "ours")["backends"].values()) == [{"cpu": 1}] * 3
    assert not metrics.best(found, "kernel")


def test_a_kernel_that_declines_says_why():
    found = run(Case("rate", SMALL, 2, precision="float64"))
    assert "float64" in found["declined"]["cpu"]
    assert not found["errors"]


def test_a_wrong_kernel_is_listed_and_not_timed(through_masks, monkeypatch):
    monkeypatch.setattr(registry.load("cpu"), "forward", lambda *args: masked.forward(*args[:6]) * 1.001)
    found = run(Case("rate", SMALL, 2))
    assert len(found["errors"]) == 2 and "the output is off by" in found["errors"][0]
    assert not metrics.best(found, "kernel")


@pytest.mark.parametrize("shape", [SMALL, Network("resnet32", 8, (2, 2))], ids=str)
def test_a_wrong_gradient_stops_the_case(monkeypatch, shape):
    real = cpu.backward

    def ignores_radii(problem, dy, x, w, radius, *rest):
        dx, _, db = real(problem, dy, x, w, radius, *rest)
        return dx, real(problem, dy, x, w, radius + 9, *rest)[1], db

    monkeypatch.setattr(cpu, "backward", ignores_radii)
    with pytest.raises(AssertionError, match=r"ours auto NCHW: the weight gradient.* is off"):
        run(Case("rate", shape, 2, rate=0.5))


def test_nan_fails_the_check():
    with pytest.raises(AssertionError, match="off by nan"):
        check("ours", {"output": torch.tensor([1, torch.nan])}, {"output": torch.ones(2)}, "bfloat16")


def test_every_eager_call_of_the_surface_runs():
    for case in plan("surface", False, 1, rows=["small"], modes=["eager"], tiny=True):
        assert metrics.speedup(run(case)) > 0, case


def test_each_pass_computes_its_own_gradient_only(monkeypatch):
    builder, asked = Sides(Case("dense", SMALL, 2), CPU), []
    passes = builder.passes(builder.build("cpu", "NHWC"), "NHWC")
    real = cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda *args: asked.append(tuple(args[6])) or real(*args))
    for step in passes.values():
        step()
    assert asked == [(True, False, False), (False, True, True)]


def test_a_network_step_fuses_every_3x3_layer_and_trains():
    builder = Sides(Case("resnet32-step", Network("resnet32", 8, (2, 2)), 2), CPU)
    side = builder.build("auto", "NHWC")
    assert [sum(counts.values()) for counts in side.routes.values()] == [31, 30, 31]
    assert not torch.equal(side.module.stem.weight, builder.plain.stem.weight)


def test_work():
    found = work(Case("dense", Layer(2, 4, 6, 3, stride=2), 10, rate=0.5))
    live = 0.75 + 8 * 0.5
    assert found["flops"] == 3 * 2 * 10 * 9 * 8 * live
    assert found["bytes"] == 3 * 4 * (10 * (2 * 36 + 4 * 9) + 72)
    assert found["ceiling"] == 9 / live
    assert work(Case("mixconv", depthwise(4, 6, (3, 5)), 1))["ceiling"] == 1


@pytest.mark.parametrize("per", ["filter", "sample"])
@pytest.mark.parametrize(
    "mode", [pytest.param("graph", marks=pytest.mark.gpu), pytest.param("compiled", marks=pytest.mark.exhaustive)]
)
def test_sides_draw_alike_in_other_modes(mode, per):
    found = run(Case("small", SMALL, 2, rate=0.5, per=per, mode=mode), machine.default_device())
    assert metrics.speedup(found) > 0
