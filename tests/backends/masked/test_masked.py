"""What is particular to `masked`: its few operations, and the faults of torch that it avoids."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sdc_fast
from sdc_fast._core import memo
from sdc_fast._core.call import convolve
from sdc_fast._core.draw import draw_levels
from sdc_fast._core.levels import rate_table
from sdc_fast._core.problem import Settings
from sdc_fast.backends import aten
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
@pytest.mark.parametrize(
    ("disabled", "rate", "before", "after"),
    [
        ("cpu", 0.5, ["mul", "sub", "threshold_backward"], ["threshold_backward", "mul"]),
        ("", 0.5, [], []),
        ("cpu", 0.0, [], []),
    ],
    ids=["plain operations", "the extension", "rate 0"],
)
def test_a_step_adds_at_most_the_selection_of_live_taps_to_a_bare_mask(
    disabled, rate, before, after, layout, groups, monkeypatch
):
    """A bare mask draws, compares, scales, multiplies, and multiplies again in the backward pass."""
    monkeypatch.setenv("SDC_FAST_DISABLE", disabled)
    memo.forget()
    x, w = (torch.randn(4, channels, 3, 3).contiguous(memory_format=layout) for channels in (4, 4 // groups))
    rings, settings = rate_table(rate, 1, w.dtype, w.device), Settings((1, 1), (1, 1), (1, 1), groups, "masked")

    def step():
        y = convolve(x, w.requires_grad_(), None, draw_levels((4, 1, 1, 1), w.device), rings, settings)
        assert torch.autograd.grad(y, w, x)[0].is_contiguous(memory_format=layout)

    assert operations(step) == ["rand", *before, "conv2d", "convolution_backward", *after]
    memo.forget()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_whole_kernel_is_torchs_convolution_alone(dtype):
    x, w = torch.randn(2, 4, 5, 5, dtype=dtype), torch.randn(4, 4, 3, 3, dtype=dtype)
    assert operations(lambda: sdc_fast.conv2d(x, w, None, backend="masked")) == ["conv2d"]


@pytest.mark.parametrize("per", ["filter", "connection"])
@pytest.mark.parametrize("bias", [False, True])
def test_the_usual_path_keeps_an_overflowed_float16_gradient_from_an_empty_filter(per, bias, monkeypatch):
    """A GPU takes this path, and a CPU only if oneDNN has float16 there."""
    monkeypatch.setattr(aten, "needs_float32", lambda problem: False)
    case = Case(dtype=torch.float16, per=per, bias=bias, scale=True, size=3, channels=2)
    x, w, radius, bias, scale, dy = tensors = harness.operands(case)
    radius[(0, 2) if per == "connection" else 2] = -1
    wanted = harness.expected(case, tensors)
    dy[0, 2] = torch.inf
    with harness.fixture("masked"):
        y = sdc_fast.conv2d(
            x.requires_grad_(), w.requires_grad_(), radius, bias, 1, 1, ring_scale=scale, backend="masked"
        )
    *gradients, at_output = torch.autograd.grad(y, (x, w, y), dy)
    assert torch.equal(at_output, dy)
    for found, value in zip((y, *gradients), wanted, strict=False):
        harness.assert_close(found, value, case.tolerance)


@pytest.mark.parametrize(
    "change", [torch.Tensor.cfloat, torch.Tensor.long, torch.Tensor.to_mkldnn], ids=["complex", "integer", "mkldnn"]
)
def test_an_accelerated_call_takes_whatever_torch_does(change):
    x, w = change(3 * torch.randn(2, 4, 5, 5)), change(3 * torch.randn(4, 4, 3, 3))
    y = convolve(x, w, None, None, None, Settings((1, 1), (1, 1), (1, 1), 1))
    assert torch.equal(y.to_dense(), torch.conv2d(x, w, None, 1, 1).to_dense())


@pytest.mark.parametrize("channels", [2, 4, 7, 15])
def test_a_strided_pointwise_kernel_on_few_channels_does_not_crash(channels):
    case = Case(channels=channels, filters=8, size=32, kernel=1, stride=2, padding=0, layout="channels_last")
    harness.check("masked", case, device=torch.device("cpu"))


NARROW = Case(channels=16, filters=16, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "case",
    [
        NARROW.but(rank=3, size=(2, 6, 6)),
        NARROW.but(rank=3, size=(8, 2, 8), kernel=7, padding=3, layout="channels_last"),
        NARROW.but(rank=3, size=(1, 2, 13), groups=16, filters=32, layout="channels_last"),
        NARROW.but(size=(7, 1), stride=2),
        NARROW.but(rank=1, size=2, stride=3),
        NARROW.but(rank=1, channels=8, size=2, kernel=2, stride=3, padding=0),
        NARROW.but(size=64, groups=16, dilation=2, padding=2, layout="channels_last"),
        NARROW.but(rank=3, size=(1, 16, 56), groups=2, dilation=(1, 2, 3), padding=(1, 2, 5), layout="channels_last"),
        Case(rank=3, channels=16, filters=16, size=7, kernel=7, stride=2, padding=3),
        Case(rank=1, batch=256, channels=2, filters=32, size=509, kernel=4, stride=2, padding=1),
        Case(batch=256, channels=2, filters=128, size=(2, 59), kernel=(1, 7), stride=(1, 2), padding=(0, 3)),
    ],
    ids=repr,
)
def test_layers_on_which_onednn_is_wrong_are_right(case):
    harness.check_variants("masked", case.but(per="sample"), device=torch.device("cpu"))
    harness.check_variants("masked", case, device=torch.device("cpu"))
    x, w, _, bias, _, dy = tensors = harness.operands(case := case.but(radius=99))
    convolution = getattr(sdc_fast, f"conv{case.rank}d")
    for radius in (None, tensors.radius):
        y = convolution(x.requires_grad_(), w.requires_grad_(), radius, bias, **case.options, backend="masked")
        for found, wanted in zip(
            (y, *torch.autograd.grad(y, (x, w), dy)), harness.expected(case, tensors), strict=False
        ):
            harness.assert_close(found, wanted, case.tolerance)


LONG_ROWS = """
import torch, sdc_fast
from tests import harness

torch.set_num_threads(2)
for channels, size, kernel, layout in [
    (3, (4, 31), (1, 15), "channels_last"),
    (32, (7, 40), (3, 17), "channels_last"),
    (8, (2, 4, 40), (1, 3, 17), "contiguous"),
]:
    padding = tuple(side // 2 for side in kernel)
    case = harness.Case(1, channels, channels, size, kernel, 1, padding, 1, channels, rank=len(size), layout=layout)
    case = case.but(dtype=torch.bfloat16, radius=max(padding))
    harness.check("masked", case, device=torch.device("cpu"))
    x, w, _, bias, *_ = tensors = harness.operands(case)
    y = getattr(sdc_fast, f"conv{case.rank}d")(x, w, None, bias, **case.options, backend="masked")
    harness.assert_close(y, harness.expected(case, tensors)[0], case.tolerance)
"""


def test_a_16_bit_depthwise_kernel_on_long_rows_does_not_hang():
    """Only another process can be stopped inside oneDNN."""
    subprocess.run([sys.executable, "-c", LONG_ROWS], cwd=Path(__file__).parents[3], check=True, timeout=120)
