"""What is particular to `masked`: its few operations, and the faults of torch that it avoids."""

import pytest
import torch

import sdc_fast
from sdc_fast._core.call import convolve
from sdc_fast._core.draw import draw_levels
from sdc_fast._core.levels import rate_table
from sdc_fast._core.problem import Settings
from tests import harness
from tests.harness import Case


def operations(step):
    """Name the operations that do work in a warm step, but for those that others call."""
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    ours = [event for event in profile.events() if event.name.startswith("aten::")]
    return [event.name.removeprefix("aten::") for event in ours if event.cpu_parent not in ours]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("groups", [1, 4])
def test_a_step_adds_only_the_selection_of_live_taps_to_a_bare_mask(layout, groups):
    """A bare mask draws, compares, scales, multiplies, and multiplies again in the backward pass."""
    x, w = (torch.randn(4, channels, 3, 3).contiguous(memory_format=layout) for channels in (4, 4 // groups))
    rings, settings = rate_table(0.5, 1, w.dtype, w.device), Settings((1, 1), (1, 1), (1, 1), groups, "masked")

    def step():
        y = convolve(x, w.requires_grad_(), None, draw_levels((4, 1, 1, 1), w.device), rings, settings)
        assert torch.autograd.grad(y, w, x)[0].is_contiguous(memory_format=layout)

    forward = ["rand", "mul", "sub", "threshold_backward", "conv2d"]
    assert operations(step) == [*forward, "convolution_backward", "threshold_backward", "mul"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_whole_kernel_is_torchs_convolution_alone(dtype):
    x, w = torch.randn(2, 4, 5, 5, dtype=dtype), torch.randn(4, 4, 3, 3, dtype=dtype)
    assert operations(lambda: sdc_fast.conv2d(x, w, None, backend="masked")) == ["conv2d"]


@pytest.mark.parametrize("channels", [2, 4, 7, 15])
def test_a_strided_pointwise_kernel_on_few_channels_does_not_crash(channels):
    case = Case(channels=channels, filters=8, size=32, kernel=1, stride=2, padding=0, layout="channels_last")
    harness.check("masked", case, device=torch.device("cpu"))
