from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.cases import depthwise

CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def large_layer(kernel, **options):
    settings = {"padding": tuple(size // 2 for size in kernel), "groups": 3, "dtype": torch.float64} | options
    return CONVS[len(kernel)](3, 3, kernel, **settings)


@pytest.mark.parametrize(
    ("kernel", "sizes", "names"),
    [
        ((31,), (50,), ["fft 70", "fft 72", "fft 128", "toeplitz"]),
        ((13, 13), (7, 7), ["fft 14x14", "fft 16x16", "toeplitz"]),
        ((27, 7), (4, 9), ["fft 8x12", "fft 8x16", "toeplitz"]),
        ((7, 7), (1, 1), ["fft 2x2", "toeplitz"]),
        ((31, 31), (56, 56), ["fft 72x72"]),
        ((5, 3, 5), (4, 5, 6), ["fft 6x6x8", "fft 8x8x8"]),
    ],
)
def test_each_alternative_equals_torchs_convolution(kernel, sizes, names):
    torch.manual_seed(0)
    layer, x = large_layer(kernel), torch.randn(2, 3, *sizes, dtype=torch.float64, requires_grad=True)
    expected, leaves, dy = layer(x), (x, layer.weight, layer.bias), torch.randn_like(x)
    gradients = torch.autograd.grad(expected, leaves, dy)
    ways = depthwise.alternatives(layer, sizes)
    assert list(ways) == names
    for convolve in ways.values():
        found = convolve(*leaves)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, leaves, dy), gradients)


def test_a_gpu_adds_the_same_windows_in_one_launch():
    windows = torch.randn(2, 3, 4, 3, 4, generator=torch.Generator().manual_seed(0))
    expected = depthwise._add_windows(depthwise._add_windows(windows, 2), 2)
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        torch.testing.assert_close(depthwise._add_windows(depthwise._add_windows(windows, 2), 2), expected)


def test_alternatives_follow_autocast_and_the_layout():
    layer, x = large_layer((7, 7), dtype=torch.float32), torch.ones(2, 3, 6, 6).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        found = [convolve(x, layer.weight, layer.bias) for convolve in depthwise.alternatives(layer, (6, 6)).values()]
    assert {(y.dtype, y.stride()) for y in found} == {(torch.bfloat16, x.stride())}


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"padding": 0}, {"groups": 1}, {"padding_mode": "reflect"}], ids=str
)
def test_other_layers_have_no_alternative(options):
    assert depthwise.alternatives(large_layer((7, 7), **options), (9, 9)) == {}


def test_a_long_toeplitz_gradient_keeps_its_precision_in_bfloat16():
    torch.manual_seed(0)
    layer, x = large_layer((31,), dtype=torch.bfloat16), torch.randn(8, 3, 250, dtype=torch.bfloat16)
    found = depthwise.alternatives(layer, (250,))["toeplitz"](x, layer.weight, None)
    dy = torch.randn_like(found)
    (dw,), (expected,) = (torch.autograd.grad(y, layer.weight, dy) for y in (found, layer(x)))
    assert (dw - expected).abs().max() <= 0.01 * expected.abs().max()
