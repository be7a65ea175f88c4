"""First steps on a real GPU, where tuning meets the allocator, autograd's threads, the compiler and CUDA graphs."""

import importlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sdc_fast
from sdc_fast._dispatch import autotune, candidates
from tests import harness
from tests.harness import Case

STEPS = 5  # Compiled graphs warm up in the first step, record in the second and replay from then on.


@pytest.fixture(autouse=True)
def untuned(monkeypatch, tmp_path):
    monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path))
    autotune.forget()
    yield
    autotune.forget()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton", "cuda"])
@pytest.mark.parametrize("mode", ["eager", "reduce-overhead"])
def test_each_step_uses_one_new_draw_at_the_scheduled_rate(backend, device, mode):
    if device.type != "cuda" or (mode != "eager" and torch.cuda.get_device_capability() < (7, 0)):
        pytest.skip("needs a newer card")
    torch.compiler.reset()
    torch.manual_seed(0)
    layer = sdc_fast.SDConv2d(128, 128, 3, groups=128, bias=False, rate=0.8, backend=backend, device=device)
    scheduler = sdc_fast.RateScheduler(layer, sdc_fast.schedules.linear(STEPS - 2))
    model = layer if mode == "eager" else torch.compile(layer, mode=mode, fullgraph=True)
    x, draws = 1 + torch.rand(4, 128, 8, 8, device=device), set()
    for _ in range(STEPS):
        with torch.autocast(device.type, torch.float16):
            y = model(x)
        (dw,) = torch.autograd.grad(y, layer.weight, torch.ones_like(y))
        # The input is positive, so the gradient shows which rings were live.
        radius = (dw[:, 0, 0, 0] != 0).long() + (dw[:, 0, 1, 1] != 0).long() - 1
        scale = 1 / (1 - layer.current_rate * x.new_tensor([0.5, 1.0]))
        wanted = sdc_fast.reference.conv2d(x.double(), layer.weight.double(), radius, groups=128, ring_scale=scale)
        harness.assert_close(y, wanted, harness.TOLERANCES[torch.float16])
        draws.add(tuple(radius.tolist()))
        scheduler.step()
    assert len(draws) == STEPS


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:sdc_fast")
@pytest.mark.parametrize(
    "case",
    [
        Case(channels=32, filters=32, size=16, batch=8),
        Case(channels=32, filters=32, size=16, batch=8, dtype=torch.float16, layout="channels_last"),
        Case(channels=16, filters=16, groups=16, kernel=13, padding=6, size=14),
    ],
    ids=str,
)
def test_a_whole_search_finds_every_variant_right_and_leaves_no_memory_behind(case, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_VARIANTS", 8)
    tensors = harness.operands(case, "cuda")
    with harness.precision(tf32=False):
        harness.run("masked", case, tensors)
        before = torch.cuda.memory_allocated()
        found = sdc_fast.explain(*tensors[:4], **case.options)
        assert torch.cuda.memory_allocated() <= before + 4096  # The tables of a few constants.
        harness.assert_results(case, harness.run("auto", case, tensors), harness.expected(case, tensors))
    if found.forward.reason == "the only candidate":
        pytest.skip("no kernel of ours takes this case on this card")
    assert all("us to run" in verdict.reason for verdict in found)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_kernel_that_writes_nothing_is_caught_on_the_cards_own_allocator(backend, device, monkeypatch):
    case = Case(channels=16, filters=32, size=12, needs=(False,) * 3)
    harness.check(backend, case, device=device)  # Freed memory now holds the right results.
    autotune.forget()
    module = importlib.import_module(f"sdc_fast.backends.{backend}")
    monkeypatch.setattr(module, "plan_forward", lambda p, variant: lambda *_: p.empty(p.output_shape))
    with pytest.raises(RuntimeError, match="is wrong"):
        harness.run(backend, case, harness.operands(case, device))


@pytest.mark.gpu
def test_a_first_call_in_autograds_own_thread_tunes_without_waiting_for_it():
    layer = sdc_fast.SDConv2d(16, 32, 3, rate=0, device="cuda")
    x = torch.randn(2, 16, 12, 12, device="cuda", requires_grad=True)
    with harness.precision(tf32=False):
        checkpoint(layer, x, use_reentrant=True).sum().backward()
    wide = x.detach().double().requires_grad_()
    torch.nn.functional.conv2d(wide, layer.weight.detach().double()).sum().backward()
    harness.assert_close(x.grad, wide.grad, harness.TOLERANCES[torch.float32])


@pytest.mark.gpu
def test_capture_after_one_step_works_with_cudnns_benchmark_mode(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    case = Case(channels=16, filters=32, size=13, tf32=True)
    tensors = harness.operands(case, "cuda")
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with harness.precision(tf32=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            harness.run("auto", case, tensors)
        with torch.cuda.graph(graph):
            actual = harness.run("auto", case, tensors)
    graph.replay()
    harness.assert_results(case, actual, harness.expected(case, tensors))
