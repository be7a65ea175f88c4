import contextlib
import warnings
from unittest import mock

import pytest
import torch

from benchmarks.cases.implementations import implementations
from benchmarks.cases.suites import Case, plan
from benchmarks.cases.workloads import Layer, Network, depthwise
from benchmarks.report import metrics
from benchmarks.run import machine
from benchmarks.run import measure as measuring
from benchmarks.run.measure import check, measure, work
from sdc_fast._core import memo
from sdc_fast._dispatch import autotune
from sdc_fast._dispatch.candidates import Candidate
from sdc_fast.backends import cpu
from sdc_fast.backends.base import Pass

CPU = torch.device("cpu")
SMALL = Layer(8, 16, 6, 3, bias=True)


def run(case, device=CPU):
    return measure(case, device, 0)


def roles(found):
    return {(side["role"], side["name"], side["layout"]) for side in found["sides"]}


@pytest.fixture(autouse=True)
def on_kernels(monkeypatch):
    """Make `auto` choose our kernels for every layer, and keep planted faults out of later tests' plans."""
    monkeypatch.setattr(cpu, "pays", lambda problem, needs: True)
    memo.forget()
    yield
    memo.forget()


@pytest.fixture
def through_masks(monkeypatch, on_kernels):
    monkeypatch.setattr(cpu, "pays", lambda problem, needs: False)


def test_a_row_has_every_implementation_pass_and_metric():
    found = run(Case("dense", SMALL, 2, rate=0.5))
    ways = (("ours", "auto"), ("baseline", "mask"))
    assert {(*way, layout) for way in ways for layout in ("NCHW", "NHWC")} <= roles(found)
    assert {"plain", "control", "usual rate"} <= {role for role, *_ in roles(found)}
    for role in ("ours", "baseline"):
        assert list(metrics.best(found, role)["passes"]) == ["forward", "input gradient", "weight gradient"]
        assert "peak_bytes" in metrics.best(found, role)
    assert list(metrics.best(found, "ours")["backends"].values()) == [{"cpu": 1}] * 3
    assert not metrics.best(found, "kernel")


def test_a_large_depthwise_kernel_meets_the_fft_and_the_toeplitz_matrix():
    found = run(Case("replknet", depthwise(4, 7, 13), 2))
    names = {name for role, name, _ in roles(found) if role == "baseline"}
    assert names == {"mask", "fft 14x14", "fft 16x16", "toeplitz"} and not found["errors"]


def test_only_a_baseline_that_is_far_behind_leaves_the_rounds(monkeypatch):
    estimates = iter([1.0, 1.9, 2.1, 5.0, 9.0])
    monkeypatch.setattr(measuring, "estimate", lambda step: next(estimates))
    found = run(Case("large", depthwise(4, 300, 31, rank=1), 2))
    assert [(side["name"], side["rounds"]) for side in found["sides"]] == [
        ("mask", 3),
        ("fft 320", 3),
        ("fft 324", 1),
        ("fft 512", 1),
        ("auto", 3),
    ]


def test_evaluation_is_timed_beside_onnx_runtime():
    pytest.importorskip("onnxruntime")
    found = run(Case("resnet32-eval", SMALL, 1, via="accelerate", training=False, gradients=False))
    assert {("baseline", "plain", "NHWC"), ("peer", "onnxruntime", "NCHW")} <= roles(found)
    assert metrics.best(found, "ours")["backends"] == {"forward": {"cpu": 1}}


def test_a_figure_through_masks_has_the_kernels_beside_it(through_masks):
    found = run(Case("rate", SMALL, 2))
    assert metrics.backends(metrics.best(found, "ours")) == ["masked"]
    assert list(metrics.kernel_speedups(found)) == ["cpu"]


def test_a_kernel_that_declines_says_why():
    found = run(Case("rate", SMALL, 2, precision="float64"))
    assert "float64" in found["declined"]["cpu"]
    assert not found["errors"]


def test_a_wrong_kernel_is_listed_and_not_timed(through_masks, monkeypatch):
    real = cpu.plan_forward
    monkeypatch.setattr(cpu, "plan_forward", lambda *plan: lambda *operands: real(*plan)(*operands) * 1.001)
    found = run(Case("rate", SMALL, 2))
    assert len(found["errors"]) == 2 and "the output is off by" in found["errors"][0]
    assert not metrics.best(found, "kernel")


def test_a_kernel_that_the_tuner_leaves_out_is_an_error(monkeypatch):
    def warns(case):
        autotune._warn_of_faults({(Candidate(Pass.FORWARD, "triton", "planted"),): "is wrong"})
        warnings.warn("something else", stacklevel=1)
        return {}

    monkeypatch.setattr(measuring, "work", warns)
    (error,) = run(Case("small", SMALL, 2))["errors"]
    autotune.forget()
    assert "triton (planted)" in error


@pytest.mark.parametrize("shape", [SMALL, Network("resnet32", 8, (2, 2))], ids=str)
def test_a_wrong_gradient_stops_the_case(monkeypatch, shape):
    real = cpu.plan_backward

    def ignoring_radii(*plan):
        backward = real(*plan)

        def wrong(dy, x, w, levels, rings):
            dx, _, db = backward(dy, x, w, levels, rings)
            return dx, backward(dy, x, w, levels + 9, rings)[1], db

        return wrong

    monkeypatch.setattr(cpu, "plan_backward", ignoring_radii)
    with pytest.raises(AssertionError, match=r"ours auto NCHW: the weight gradient.* is off"):
        run(Case("rate", shape, 2, rate=0.5))


def test_nan_fails_the_check():
    with pytest.raises(AssertionError, match="off by nan"):
        check("ours", {"output": torch.tensor([1, torch.nan])}, {"output": torch.ones(2)}, "bfloat16")


def test_every_eager_call_of_the_surface_matches_its_baseline():
    for case in plan("surface", False, 1, rows=["small"], modes=["eager"], tiny=True):
        assert run(case)["errors"] == [], case


@pytest.mark.parametrize(
    "name",
    [
        "conformer",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("resnet18", "mixnet")),
    ],
)
def test_accelerated_models_match_their_baselines(name):
    cases = plan("full", False, 1, rows=["accelerated-steps", "accelerated-eval"], tiny=True)
    for case in [case for case in cases if case.shape.name.startswith(name) and case.batch > 1]:
        found = run(case)
        assert not found["errors"] and metrics.backends(metrics.best(found, "ours")) == ["cpu"], case


def test_a_models_baseline_takes_each_layers_fastest_way():
    ways = implementations(Case("accelerated-steps", Network("conformer", 20, (2, 2), 8, 1), 2, via="accelerate"), CPU)
    with mock.patch("benchmarks.cases.implementations.estimate", side_effect=[3, 2, 4, 1]):
        assert ways.baseline_names("NCHW") == ["plain", "fastest"]
    layer = ways.baseline("fastest", "NCHW").convolution[2]
    assert "Toeplitz" in str(layer(torch.ones(2, 8, 20)).grad_fn.next_functions)


def test_each_pass_computes_its_own_gradient_only(monkeypatch):
    ways, asked, real = implementations(Case("dense", SMALL, 2), CPU), [], cpu.plan_backward
    monkeypatch.setattr(cpu, "plan_backward", lambda *plan: lambda *args: asked.append(plan[2]) or real(*plan)(*args))
    for step in ways.passes(ways.ours("cpu", "NHWC"), "NHWC").values():
        step()
    assert asked == [(True, False, False), (False, True, True)]


def test_a_step_of_resnet32_runs_every_3x3_layer_on_our_kernels():
    found = run(Case("resnet32-step", Network("resnet32", 8, (2, 2)), 2))
    assert list(metrics.best(found, "ours")["backends"].values()) == [{"cpu": 31}, {"cpu": 30}, {"cpu": 31}]


def test_work():
    found = work(Case("dense", Layer(2, 4, 6, 3, stride=2), 10, rate=0.5))
    live = 0.75 + 8 * 0.5
    assert found["flops"] == 3 * 2 * 10 * 9 * 8 * live
    assert found["bytes"] == 3 * 4 * (10 * (2 * 36 + 4 * 9) + 72)
    assert found["ceiling"] == 9 / live
    assert work(Case("mixconv", depthwise(4, 6, (3, 5)), 1))["ceiling"] == 1
    evaluation = Case("unet3d", Layer(2, 4, 6, 3, rank=3), 1, via="accelerate", training=False, gradients=False)
    assert work(evaluation)["flops"] == 2 * 27 * 8 * 216


def test_a_graph_is_warmed_up_and_traced_during_its_capture():
    events = []

    @contextlib.contextmanager
    def noting(name):
        events.append(name)
        yield name
        events.append("end")

    graph = mock.Mock(replay=lambda: events.append("replay"))
    stand_ins = {"CUDAGraph": lambda: graph, "current_stream": mock.Mock(), "graph": lambda *_: noting("capture")}
    with mock.patch.multiple(torch.cuda, stream=lambda _: noting("stream"), **stand_ins):
        replay, trace = measuring._captured(lambda: events.append("step") or 7, noting("trace"), mock.Mock(), None)
    assert (replay(), trace) == (7, "trace")
    assert " ".join(events) == "stream step step step end trace capture step end end replay"


@pytest.mark.parametrize("per", ["filter", "sample"])
@pytest.mark.parametrize(
    "mode", [pytest.param("graph", marks=pytest.mark.gpu), pytest.param("compiled", marks=pytest.mark.exhaustive)]
)
def test_implementations_draw_alike_in_other_modes(mode, per):
    case = Case("small", depthwise(8, 6, 7), 2, rate=0.5, per=per, mode=mode)
    assert run(case, machine.default_device())["errors"] == []
