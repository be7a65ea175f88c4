"""A small model, and an oracle for models that is built on the reference alone."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import sdc_fast
from tests import harness

LAYERS = {1: sdc_fast.SDConv1d, 2: sdc_fast.SDConv2d, 3: sdc_fast.SDConv3d}
PLAIN_LAYERS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
REFERENCES = {1: sdc_fast.reference.conv1d, 2: sdc_fast.reference.conv2d, 3: sdc_fast.reference.conv3d}

# On small layers "auto" may choose torch's convolution, so "cpu" makes sure of kernels that take raw pointers.
on_cpu_backends = pytest.mark.parametrize("backend", ["auto", "cpu"])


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


def images(batch=2, channels=3, size=(7, 6), seed=1, device="cpu"):
    return torch.randn(batch, channels, *size, generator=torch.Generator().manual_seed(seed)).to(device)


def ring_scale(rate, kernel_size):
    rings = (max(kernel_size) + 1) // 2
    return 1 / (1 - rate * torch.arange(1, rings + 1, dtype=torch.float64) / rings)


def convolve_with_radius(layer, x, radius, rate, weight=None):
    """Return a layer's training output for given radii."""
    padding, weight = layer.padding, layer.weight if weight is None else weight
    if layer.padding_mode != "zeros":
        x, padding = nn.functional.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode), 0
    scale = ring_scale(rate, weight.shape[2:]).to(x.device)
    options = (layer.stride, padding, layer.dilation, layer.groups)
    return REFERENCES[weight.dim() - 2](x, weight, radius, layer.bias, *options, ring_scale=scale)


def convolve_with_draw(layer, x, rate, per="filter", weight=None):
    """Return a layer's training output, for the radii that `sample_radius` draws now."""
    filters, channels, *kernel_size = layer.weight.shape
    batch = len(x) if x.dim() == layer.weight.dim() else 1
    shape = {"filter": filters, "sample": (batch, filters, 1), "connection": (1, filters, channels)}[per]
    radius = sdc_fast.sample_radius(shape, kernel_size, rate, device=x.device)
    return convolve_with_radius(layer, x, radius, rate, weight)


class Oracle(nn.Module):
    def forward(self, x):
        return convolve_with_draw(self, x, self.rate, self.per)


def oracle(model):
    """Copy a model, with each drawing layer replaced by `sample_radius` and the reference, at its current rate."""
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(layer, tuple(LAYERS.values())):
            rate, per = layer.current_rate, layer.per
            layer.__class__ = Oracle
            layer.rate, layer.per = rate, per
    return sdc_fast.revert(twin)


def draws_random_numbers(function, *arguments):
    before = torch.get_rng_state()
    function(*arguments)
    return not torch.equal(torch.get_rng_state(), before)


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


class Wrapped(nn.Conv2d):
    """Pads one axis in a circle, as for a panorama."""

    def _conv_forward(self, x, weight, bias):
        return nn.functional.conv2d(nn.functional.pad(x, (1, 1, 0, 0), "circular"), weight, bias, 1, (1, 0))


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (self.kernel_size[0] - 1, 0))).tanh()


class Branched(nn.Conv2d):
    """Has a child whose weight has the same shape, and is a new tensor at each call."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.side = Scaled(*args)

    def forward(self, x):
        return super().forward(x) + self.side(x)


class Scaled(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, 2 * self.weight, self.bias)


def with_drawing_convolution(layer, rate):
    """Return a plain layer's forward pass, with the first convolution by its weight's shape left to the reference."""
    rank = layer.weight.dim() - 2

    def forward(x):
        plain, drawn = getattr(torch, f"conv{rank}d"), []

        def convolve(input, weight, bias=None, *options, **keywords):
            if drawn or weight.shape != layer.weight.shape:
                return plain(input, weight, bias, *options, **keywords)
            drawn.append(sdc_fast.sample_radius(len(weight), weight.shape[2:], rate, device=weight.device))
            scale = ring_scale(rate, weight.shape[2:]).to(weight.device)
            return REFERENCES[rank](input, weight, drawn[0], bias, *options, **keywords, ring_scale=scale)

        with (
            mock.patch.object(torch, f"conv{rank}d", convolve),
            mock.patch.object(nn.functional, f"conv{rank}d", convolve),
        ):
            return layer(x)

    return forward
