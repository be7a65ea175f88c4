import pytest
import torch

import sdc_fast
from benchmarks.cases.baselines import MASKING


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 5, "padding": 1, "stride": 2, "groups": 2, "bias": False},
        {"kernel_size": (4, 7), "padding": (2, 6), "dilation": (1, 2)},
    ],
)
@pytest.mark.parametrize(
    ("kind", "per"),
    [("mask", "filter"), ("mask", "connection"), ("grouped", "sample"), ("rings", "sample")],
)
def test_baseline_equals_the_reference_on_the_same_draw(kind, per, settings):
    torch.manual_seed(0)
    layer = MASKING[kind][2](4, 12, **settings, dtype=torch.float64, rate=0.6, per=per)
    x = torch.randn(3, 4, 8, 9, dtype=torch.float64, requires_grad=True)
    shape = {"filter": (12,), "connection": (1, 12, 4 // layer.groups), "sample": (3, 12, 1)}[per]
    rings = (max(layer.kernel_size) + 1) // 2
    scale = 1 / (1 - 0.6 * torch.arange(1, rings + 1, dtype=torch.float64) / rings)
    torch.manual_seed(1)
    radius = sdc_fast.sample_radius(shape, layer.kernel_size, 0.6)
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    expected = sdc_fast.reference.conv2d(x, layer.weight, radius, layer.bias, *geometry, ring_scale=scale)
    torch.manual_seed(1)
    found, leaves, dy = layer(x), [x, *layer.parameters()], torch.randn_like(expected)
    assert len(radius.unique()) > 1
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, dy), torch.autograd.grad(expected, leaves, dy))
