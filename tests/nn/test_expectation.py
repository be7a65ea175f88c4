import itertools
import math

import pytest
import torch
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sdc_fast import RateScheduler, SDConv2d, convert, expected_activation
from tests.nn.models import (
    LAYERS,
    Causal,
    Wrapped,
    assert_same,
    convolve_with_radius,
    draws_random_numbers,
    images,
    step,
)

OPTIONS = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": 1},
    {"kernel_size": 5, "stride": 2, "bias": False},
    {"kernel_size": (1, 7), "padding": (0, 1), "groups": 2},
    {"kernel_size": (5, 2), "padding": (3, 0), "dilation": (2, 3), "stride": (1, 2)},
    {"kernel_size": (4, 7), "padding": "same", "groups": 4},
    {"kernel_size": 6, "padding": 2, "padding_mode": "reflect"},
]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def make(**options):
    torch.manual_seed(0)
    return SDConv2d(4, 4, **{"kernel_size": 3, "rate": 0.4, **options}).double(), images(2, 4).double()


def enumerate_mean(layer, x, function):
    """Average over every draw of one filter's radii. Filters do not interact, so all may share them."""
    outer, rate = (max(layer.kernel_size) - 1) // 2, layer.current_rate
    total = 0
    for radii in itertools.product(
        range(-1, outer + 1), repeat=layer.weight.shape[1] if layer.per == "connection" else 1
    ):
        chance = math.prod(1 - rate if radius == outer else rate / (outer + 1) for radius in radii)
        radius = torch.tensor(radii).expand(1, layer.out_channels, -1)
        total = total + chance * function(convolve_with_radius(layer, x, radius, rate))
    return total


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_exact_equals_enumeration_with_its_gradients(options):
    layer, x = make(**options)
    found = step(layer, x, forward=lambda x: expected_activation(layer, x, nn.SiLU(inplace=True)))
    assert_same(found, step(layer, x, forward=lambda x: enumerate_mean(layer, x, nn.SiLU())), 1e-12)


@pytest.mark.parametrize("per", ["filter", "connection"])
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[3], OPTIONS[5]], ids=str)
def test_moments_uses_the_true_mean_and_variance(options, per):
    layer, x = make(**options, per=per)
    mean, square = enumerate_mean(layer, x, lambda y: y), enumerate_mean(layer, x, torch.square)
    normal = torch.distributions.Normal(mean, (square - mean**2).sqrt())
    relu = mean * (1 - normal.cdf(0 * mean)) + normal.variance * normal.log_prob(0 * mean).exp()

    def moments(activation):
        return expected_activation(layer, x, activation, method="moments")

    assert_same([moments(torch.square), moments(torch.sin)], [square, mean.sin() / (normal.variance / 2).exp()], 2e-5)
    assert_same([moments(torch.relu), moments(nn.ReLU(inplace=True))], [relu, relu], 1e-12)
    assert ((moments(lambda y: y.clamp_(min=0)) - relu).abs() <= 0.0021 * normal.stddev).all()


@pytest.mark.parametrize(("per", "method"), [("sample", "exact"), ("connection", "moments")])
def test_agrees_with_sampling_where_plain_evaluation_does_not(per, method):
    torch.manual_seed(0)
    layer, x = SDConv2d(32, 32, 3, rate=0.5, per=per), images(1, 32, (3, 3))
    with torch.no_grad():
        batch = x.expand(8 if per == "sample" else 1, -1, -1, -1)
        draws = torch.cat([layer(batch).relu() for _ in range(1500)])
        mean, noise = draws.mean(0), 4 * draws.std(0).max() / math.sqrt(len(draws))
        assert (expected_activation(layer, x, torch.relu, method=method) - mean).abs().max() < noise
        assert (layer.eval()(x).relu() - mean).abs().max() > noise


@pytest.mark.parametrize(("per", "method"), [("filter", "exact"), ("connection", "moments")])
@pytest.mark.parametrize("kernel_size", [(6,), (3, 3, 3), (5, 2, 3)])
def test_other_ranks(kernel_size, per, method):
    torch.manual_seed(0)
    layer = LAYERS[len(kernel_size)](4, 4, kernel_size, padding=1, groups=2, rate=0.4, per=per).double()
    x, activation = (
        images(2, 4, (5, 4, 6)[-len(kernel_size) :]).double(),
        torch.relu if method == "exact" else torch.square,
    )
    found = expected_activation(layer, x, activation, method=method)
    assert_same([found], [enumerate_mean(layer, x, activation)], 1e-12 if method == "exact" else 2e-5)


class Clamped(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp_(max=0.5)


@pytest.mark.parametrize("kind", [Conv2dSame, StdConv2d, Wrapped, Causal, Clamped])
def test_a_subclass_counts_with_what_it_does_before_and_after_its_convolution(kind, monkeypatch):
    torch.manual_seed(0)
    layer = convert(kind(4, 4, 3).double(), 0.4, include="")
    x = images(2, 4, (7, 6)[: len(layer.kernel_size)]).double()

    def enumerated(x):
        """Fix the draw at a level within each radius's share of the unit interval."""
        total = 0
        for level, chance in ((0.1, 0.2), (0.3, 0.2), (0.7, 0.6)):
            monkeypatch.setattr(
                torch, "rand", lambda shape, level=level, **options: torch.full(shape, level, **options)
            )
            total = total + chance * layer(x).sin()
        return total

    assert not draws_random_numbers(expected_activation, layer, x, torch.sin)
    found = step(layer, x, forward=lambda x: expected_activation(layer, x, torch.sin))
    assert_same(found, step(layer, x, forward=enumerated), 1e-12)


def test_a_subclass_that_mixes_its_filters_is_refused():
    class Mixing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).softmax(1)

    with pytest.raises(ValueError, match="mixes"):
        expected_activation(convert(Mixing(8, 8, 3)), images(2, 8), torch.relu)


def test_exact_has_the_arithmetic_of_one_convolution():
    layer, x = make(kernel_size=7, padding=3)
    with FlopCounterMode(display=False) as ours:
        expected_activation(layer, x, torch.relu)
    with FlopCounterMode(display=False) as plain:
        layer.eval()(x)
    assert ours.get_total_flops() == plain.get_total_flops() > 0


def test_an_activation_may_differ_by_channel():
    layer, x = make()
    activation = nn.Sequential(nn.BatchNorm2d(4), nn.PReLU(4)).double().eval()
    for parameter in activation.parameters():
        nn.init.normal_(parameter)
    assert_same([expected_activation(layer, x, activation)], [enumerate_mean(layer, x, activation)], 1e-12)


@pytest.mark.parametrize("method", ["exact", "moments"])
def test_follows_the_schedule_and_draws_nothing(method):
    layer, x = make(rate=0.8)
    wanted = expected_activation(make(rate=0.4)[0], x, torch.relu, method=method)
    scheduler, state = RateScheduler(layer, lambda step: step / 2), torch.get_rng_state()
    assert torch.equal(expected_activation(layer, x, torch.relu, method=method), layer.eval()(x).relu())
    scheduler.step()
    assert torch.equal(expected_activation(layer.train(), x, torch.relu, method=method), wanted)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("method", ["exact", "moments"])
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
def test_autocast_layout_and_zero_variance(activation, method):
    layer, x = make()
    wanted = expected_activation(layer, x, activation, method=method)
    x = x.float().contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        found = expected_activation(layer.float(), x, activation, method=method)
    assert found.dtype == torch.bfloat16 and found.is_contiguous(memory_format=torch.channels_last)
    assert_same([found], [wanted], 1.6e-2)
    nn.init.constant_(layer.bias, 100)
    results = step(layer, 0 * x, forward=lambda x: expected_activation(layer, x, activation, method=method))
    assert all(result.isfinite().all() for result in results)


def test_bad_arguments_are_named():
    layer, x = make(per="connection")
    with pytest.raises(ValueError, match="moments"):
        expected_activation(layer, x, torch.relu)
    with pytest.raises(ValueError, match="method"):
        expected_activation(layer, x, torch.relu, method="mean")
    with pytest.raises(TypeError, match="layer"):
        expected_activation(nn.Conv2d(4, 4, 3), x, torch.relu)
    with pytest.raises(TypeError, match="activation"):
        expected_activation(layer, x, "relu")
    with pytest.raises(RuntimeError, match="input"):
        expected_activation(layer, x[:, :3], torch.relu, method="moments")
