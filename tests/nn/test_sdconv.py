import copy
import math

import pytest
import torch
from torch import nn

import sdc_fast
from sdc_fast import SDConv2d
from sdc_fast.nn import shortcut
from sdc_fast.nn.state import tuning_class
from tests import harness
from tests.nn.models import LAYERS, PLAIN_LAYERS, assert_same, images, on_cpu_backends, oracle, step

OPTIONS = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": (3, 5), "stride": (2, 1), "padding": (0, 2), "dilation": (2, 1), "bias": False},
    {"kernel_size": 7, "padding": 3, "groups": 4},
    {"kernel_size": 1},
    {"kernel_size": 3, "padding": "valid"},
    {"kernel_size": (4, 2), "padding": "same"},
    {"kernel_size": (4, 3), "padding": "same", "padding_mode": "reflect"},
    {"kernel_size": 3, "padding": (1, 2), "padding_mode": "replicate"},
    {"kernel_size": 5, "padding": 2, "padding_mode": "circular", "stride": 2},
]
OTHER_RANKS = [
    {"kernel_size": (7,), "padding": 3, "groups": 4},
    {"kernel_size": (4,), "padding": "same", "dilation": 3, "padding_mode": "circular"},
    {"kernel_size": (3, 3, 3), "padding": 1},
    {"kernel_size": (5, 1, 2), "padding": (2, 0, 1), "stride": (2, 1, 1), "groups": 2, "bias": False},
]
PERS = ["filter", "sample", "connection"]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def rank_of(options):
    return 2 if isinstance(options["kernel_size"], int) else len(options["kernel_size"])


def inputs(options, batch=3, device="cpu"):
    return images(batch, 4, {1: (11,), 2: (7, 6), 3: (4, 3, 5)}[rank_of(options)], device=device)


def assert_trains_as_the_oracle(options, per, backend, device="cpu"):
    torch.manual_seed(0)
    layer = LAYERS[rank_of(options)](4, 8, **options, rate=0.6, per=per, backend=backend).to(device)
    x = inputs(options, device=device)
    assert_same(step(layer, x), step(oracle(layer), x))


@on_cpu_backends
@pytest.mark.parametrize("per", PERS)
@pytest.mark.parametrize("options", OPTIONS + OTHER_RANKS, ids=str)
def test_training_draws_as_sample_radius_and_scales_each_ring(options, per, backend):
    assert_trains_as_the_oracle(options, per, backend)


@pytest.mark.parametrize(
    ("options", "per"),
    [*((OPTIONS[0], per) for per in PERS), *((options, "filter") for options in (OPTIONS[2], *OTHER_RANKS[::2]))],
    ids=str,
)
def test_every_backend_reads_the_draw(options, per, backend, device, require):
    require(harness.Case(per=per))
    assert_trains_as_the_oracle(options, per, backend, device)


@pytest.mark.parametrize("options", OPTIONS + OTHER_RANKS, ids=str)
def test_evaluation_is_torchs_convolution_and_so_is_rate_zero(options):
    plain, x = PLAIN_LAYERS[rank_of(options)](4, 8, **options), inputs(options)
    layer = LAYERS[rank_of(options)](4, 8, **options, rate=0.5)
    layer.load_state_dict(plain.state_dict(), strict=True)
    state = torch.get_rng_state()
    assert torch.equal(layer.eval()(x), plain(x))
    assert torch.equal(torch.get_rng_state(), state)
    layer.rate = 0
    assert_same(step(layer.train(), x), step(plain, x))


def test_a_seed_gives_the_parameters_of_conv2d_and_nothing_else_is_stored():
    torch.manual_seed(0)
    plain = nn.Conv2d(4, 8, 3)
    torch.manual_seed(0)
    layer = SDConv2d(4, 8, 3)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert not list(layer.buffers())
    plain.load_state_dict(layer.state_dict(), strict=True)


def test_the_mean_training_output_is_the_evaluation_output():
    torch.manual_seed(0)
    layer, x = SDConv2d(2, 3, 5, rate=0.5, per="sample"), images(1, 2, (5, 5))
    draws = layer(x.expand(4000, -1, -1, -1)).detach()
    assert ((draws.mean(0) - layer.eval()(x)[0]).abs() < 4 * draws.std(0) / math.sqrt(len(draws))).all()


@on_cpu_backends
@pytest.mark.parametrize("per", ["filter", "sample", "connection"])
def test_unbatched_and_empty_input(per, backend):
    layer = SDConv2d(4, 8, 3, rate=0.5, per=per, backend=backend)
    assert_same(step(layer, images(1, 4)[0]), step(oracle(layer), images(1, 4)[0]))
    y, _, dw, db = step(layer, images(0, 4))
    assert y.shape == (0, 8, 5, 4)
    assert not dw.any() and not db.any()


@on_cpu_backends
def test_settings_and_weights_edited_after_construction_take_effect(backend):
    layer, x = SDConv2d(4, 8, 3, stride=2, rate=0.5, backend=backend), images(2, 4)
    layer(x)
    layer.stride, layer.dilation, layer.padding = 1, [2, 1], (2,)
    layer.weight = nn.Parameter(torch.randn(8, 4, 5, 5))
    assert_same(step(layer, x), step(oracle(layer), x))


def test_float64_is_scaled_in_float64():
    layer, x = SDConv2d(4, 8, 5, rate=0.3).double(), images(2, 4).double()
    assert_same(step(layer, x), step(oracle(layer), x), 1e-12)


@pytest.fixture
def calls(monkeypatch):
    """Record the arguments that layers pass on."""
    seen, lookup = [], shortcut.lookup
    monkeypatch.setattr(shortcut, "lookup", lambda *args: seen.append(args) or lookup(*args))
    return seen


def test_the_draw_of_a_bfloat16_layer_stays_in_float32(calls):
    layer = SDConv2d(1, 20000, 3, rate=0.001).bfloat16()
    torch.manual_seed(0)
    layer(torch.ones(1, 1, 3, 3, dtype=torch.bfloat16))
    torch.manual_seed(0)
    levels, rings = calls[0][3:5]
    assert torch.equal((levels.view(-1, 1) >= rings.values[0]).sum(1) - 1, sdc_fast.sample_radius(20000, 3, 0.001))


def test_no_rate_reaches_the_settings_on_the_cpu(calls):
    layer = SDConv2d(4, 8, 3)
    for layer.rate in (0.1, 0.7):
        layer(images(2, 4))
    assert calls[0][5] == calls[1][5]
    assert calls[0][5][-1] is None


def test_a_gpu_tunes_at_few_rates():
    assert {tuning_class(rate / 100) for rate in range(100)} == {0.1, 0.3, 0.5}
    assert [tuning_class(rate) for rate in (0.1, 0.3, 0.5)] == [0.1, 0.3, 0.5]


@pytest.mark.parametrize(
    ("name", "value"), [("rate", 1), ("rate", -0.1), ("rate", math.nan), ("per", "tap"), ("backend", "fast")]
)
def test_a_bad_option_is_named_and_changes_nothing(name, value):
    with pytest.raises(ValueError, match=name):
        SDConv2d(4, 8, 3, **{name: value})
    layer = SDConv2d(4, 8, 3)
    with pytest.raises(ValueError, match=name):
        setattr(layer, name, value)
    assert (layer.rate, layer.per, layer.backend) == (0.1, "filter", "auto")


@pytest.mark.parametrize("shape", [(4, 5), (1, 1, 4, 5, 5), (2, 3, 5, 5), (2, 4, 2, 2)])
def test_a_bad_input_is_named(shape):
    with pytest.raises(RuntimeError, match="input"):
        SDConv2d(4, 8, 3)(torch.ones(shape))


def test_a_shallow_copy_has_its_own_rate():
    layer, x = SDConv2d(4, 8, 3, rate=0.5), images(2, 4)
    copy.copy(layer).rate = 0
    assert_same(step(layer, x), step(oracle(layer), x))


def test_repr():
    assert repr(SDConv2d(4, 8, 3, per="sample")).endswith("stride=(1, 1), rate=0.1, per='sample')")
