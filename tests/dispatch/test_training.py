"""A layer's first steps on a real GPU, where tuning meets autocast, the compiler and its graphs."""

import pytest
import torch

import sdc_fast
from sdc_fast.backends import select
from tests import harness

STEPS = 5  # Compiled graphs warm up in the first step, record in the second and replay from then on.


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton", "cuda"])
@pytest.mark.parametrize("mode", ["eager", "reduce-overhead"])
def test_each_step_uses_one_new_draw_at_the_scheduled_rate(backend, device, mode, monkeypatch, tmp_path):
    if device.type != "cuda" or (mode != "eager" and torch.cuda.get_device_capability() < (7, 0)):
        pytest.skip("needs a newer card")
    monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path))
    select.cache_clear()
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
