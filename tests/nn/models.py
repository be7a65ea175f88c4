"""A small model, and an oracle for models that is built on the reference alone."""

import copy

import pytest
import torch
from torch import nn

import sdc_fast
from tests import harness

# On small layers "auto" may choose torch's convolution, so "cpu" makes sure of kernels that take raw pointers.
on_each_backend = pytest.mark.parametrize("backend", ["auto", "cpu"])


def plain_model():
    """A stem, a dense layer, a strided depthwise layer and a 1x1 head."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(16, 16, 5, stride=2, padding=2, groups=16, bias=False),
        nn.Conv2d(16, 4, 1),
    )


def small_model(backend="auto", rate=0.5, **options):
    return sdc_fast.convert(plain_model(), rate, backend=backend, **options)


def images(batch=2, channels=3, size=(7, 6), seed=1):
    return torch.randn(batch, channels, *size, generator=torch.Generator().manual_seed(seed))


def ring_scale(rate, kernel_size):
    rings = (max(kernel_size) + 1) // 2
    return 1 / (1 - rate * torch.arange(1, rings + 1, dtype=torch.float64) / rings)


def convolve_with_radius(layer, x, radius, rate):
    """Return a layer's training output for given radii."""
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = nn.functional.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode), 0
    scale = ring_scale(rate, layer.weight.shape[2:]).to(x.device)
    options = (layer.stride, padding, layer.dilation, layer.groups)
    return sdc_fast.reference.conv2d(x, layer.weight, radius, layer.bias, *options, ring_scale=scale)


class Oracle(nn.Conv2d):
    def forward(self, x):
        filters, channels, *kernel_size = self.weight.shape
        batch = len(x) if x.dim() == 4 else 1
        shape = {"filter": filters, "sample": (batch, filters, 1), "connection": (1, filters, channels)}[self.per]
        radius = sdc_fast.sample_radius(shape, kernel_size, self.rate, device=x.device)
        return convolve_with_radius(self, x, radius, self.rate)


def oracle(model):
    """Copy a model, with each SDConv2d replaced by `sample_radius` and the reference, at its current rate."""
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(layer, sdc_fast.SDConv2d):
            rate, per = layer.current_rate, layer.per
            layer.__class__ = Oracle
            layer.rate, layer.per = rate, per
    return twin


def step(model, x, seed=0, *, forward=None, before_backward=lambda: None):
    """Return the output, the input's gradient and each parameter's, from one seeded training step."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    torch.manual_seed(seed)
    y = (model if forward is None else forward)(x)
    before_backward()
    y.backward(torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype))
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_same(actual, wanted, tolerance=harness.TOLERANCES[torch.float32]):
    for index, (found, value) in enumerate(zip(actual, wanted, strict=True)):
        harness.assert_close(found, value, tolerance, f"result {index}")
