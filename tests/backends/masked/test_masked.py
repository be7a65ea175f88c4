"""What is particular to `masked`: its few operations, and the faults of torch that it avoids."""

import pytest
import torch

import sdc_fast
from tests import harness
from tests.harness import Case


def test_a_step_does_not_rebuild_the_table_of_rings():
    layer, x = sdc_fast.SDConv2d(4, 4, 3, backend="masked"), torch.randn(2, 4, 5, 5)
    layer(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    assert "aten::convolution" in names
    assert len(names) <= 8, names


@pytest.mark.parametrize("channels", [2, 4, 7, 15])
def test_a_strided_pointwise_kernel_on_few_channels_does_not_crash(channels):
    case = Case(channels=channels, filters=8, size=32, kernel=1, stride=2, padding=0, layout="channels_last")
    harness.check("masked", case, device=torch.device("cpu"))
