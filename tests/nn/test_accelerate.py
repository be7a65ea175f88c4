import copy
import pickle

import pytest
import torch
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import parametrizations

from sdc_fast import RateScheduler, SDConv2d, accelerate, convert, revert, sampling, summary
from sdc_fast._core.passes import Passes
from tests.nn.models import PLAIN_LAYERS, assert_same, draws_random_numbers, images, oracle, plain_model, step

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture
def launches(monkeypatch):
    """Record the weight's shape in each forward pass on this package's kernels."""
    seen, forward = [], Passes.forward
    monkeypatch.setattr(
        Passes, "forward", lambda passes, x, w, *rest: seen.append(w.shape) or forward(passes, x, w, *rest)
    )
    return seen


def states(model):
    return [line.split(maxsplit=5)[5] for line in summary(model).splitlines()[1:]]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rank", PLAIN_LAYERS)
def test_the_same_function_on_every_backend(rank, training, backend, device, launches):
    torch.manual_seed(0)
    plain = PLAIN_LAYERS[rank](4, 8, 3, padding=1).to(device).train(training)
    layer, x = accelerate(copy.deepcopy(plain), backend=backend), images(2, 4, (3, 4, 5)[-rank:], device=device)
    assert_same(step(layer, x), step(plain, x))
    assert backend == "auto" or bool(launches) == (backend != "masked")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 8, (4, 3), padding="same", dilation=(1, 2)),
        lambda: nn.Conv2d(4, 8, 5, padding=2, padding_mode="circular", groups=2),
        lambda: Conv2dSame(4, 8, 3, stride=2),
        lambda: StdConv2d(4, 8, 3),
        lambda: parametrizations.weight_norm(nn.Conv2d(4, 8, 3)),
    ],
)
def test_any_layer_reaches_the_kernels_and_draws_nothing(make, launches):
    plain, x = make(), images(2, 4)
    layer = accelerate(copy.deepcopy(plain), backend="cpu")
    assert_same(step(layer, x), step(plain, x))
    assert launches == [plain.weight.shape]
    assert not draws_random_numbers(layer, x)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_auto_runs_a_large_depthwise_layer_on_kernels_in_evaluation(launches):
    layer = accelerate(nn.Conv2d(32, 32, 13, padding=6, groups=32)).eval()
    with torch.inference_mode():
        layer(images(4, 32, (28, 28)))
    assert launches


@pytest.mark.parametrize("kind", [nn.Conv2d, Conv2dSame])
def test_a_watched_call_is_torchs_own_whatever_the_backend(kind, launches):
    plain, x = kind(4, 8, 3), images(2, 4)
    layer = accelerate(copy.deepcopy(plain), backend="cpu")
    found, wanted = (torch.func.vmap(torch.func.grad(lambda x, m=m: m(x).square().sum()))(x) for m in (layer, plain))
    assert torch.equal(found, wanted)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), plain(x))
    assert not launches


def test_the_default_rule_takes_every_spatial_convolution():
    others = [nn.Conv2d(8, 8, 4, stride=4), nn.Conv1d(1, 1, 2), nn.Conv2d(8, 8, 3, dtype=torch.complex64)]
    model = nn.Sequential(*plain_model(), *others, nn.ConvTranspose2d(8, 8, 3))
    assert accelerate(model) is model
    assert states(model) == [
        *["accelerated"] * 3,
        "left alone: 1x1 kernel",
        *["accelerated"] * 2,
        "left alone: complex",
        "left alone: ConvTranspose2d",
    ]
    assert [type(layer).__name__ for layer in model[:3:2]] == ["Conv2d"] * 2


def test_include_and_exclude():
    model = accelerate(plain_model(), include=["0", "2", "5"], exclude="2")
    assert [state == "accelerated" for state in states(model)] == [True, False, False, True]


@pytest.mark.parametrize("order", [(accelerate, convert), (convert, accelerate)])
def test_combines_with_convert_in_either_order(order, launches):
    model, plain = plain_model(), plain_model()
    for function in order:
        function(model, **({"backend": "cpu"} if function is accelerate else {}))
    scheduler = RateScheduler(model, lambda step: 5)
    assert states(model)[:2] == ["accelerated", "rate 0.1 (now 0.5) per filter, accelerated"]
    assert not isinstance(model[0], SDConv2d)
    assert_same(step(model, images()), step(oracle(model), images()))
    with sampling(model):
        assert not draws_random_numbers(model[0], images())
    launches.clear()
    assert_same(step(model.eval(), images()), step(plain, images()))
    assert len(launches) == 3
    revert(model)
    scheduler.step()
    assert [(type(layer), vars(layer).keys()) for layer in model] == [(type(p), vars(p).keys()) for p in plain]


def test_a_layer_has_one_backend_which_changes_only_if_one_is_given():
    model = accelerate(convert(plain_model(), backend="masked"))
    assert [model[0].backend, model[2].backend] == ["auto", "masked"]
    assert convert(accelerate(model, backend="cpu"))[2].backend == "cpu"


def test_a_scheduler_and_sampling_find_nothing_to_draw():
    model = accelerate(plain_model())
    with pytest.raises(ValueError, match="convert"):
        RateScheduler(model, lambda step: 1)
    with pytest.warns(UserWarning, match="no converted layer"), sampling(model):
        assert not draws_random_numbers(model, images())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("kind", [nn.Conv2d, Conv2dSame])
def test_copies_stay_accelerated(kind, duplicate, launches):
    layer = accelerate(kind(4, 8, 3), backend="cpu")
    twin = duplicate(layer)
    assert torch.equal(twin(images(2, 4)), layer(images(2, 4))) and len(launches) == 2
    assert type(revert(twin)) is kind and states(layer) == ["accelerated"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64])
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_any_dtype_that_torch_takes(dtype):
    plain = nn.Conv2d(4, 8, 3).requires_grad_(False)
    plain.weight *= 20
    layer, x = accelerate(copy.deepcopy(plain)).type(dtype), (5 * images(2, 4)).to(dtype)
    torch.testing.assert_close(layer(x), plain.type(dtype)(x))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (plain_model, {"backend": "fast"}, "backend"),
        (lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.LazyConv2d(8, 3)), {}, "lazy"),
        (lambda: nn.Sequential(nn.Conv2d(8, 8, 1)), {}, "found no convolution to accelerate"),
    ],
)
def test_a_failed_call_leaves_the_model_as_it_was(make, options, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        accelerate(model, **options)
    assert "accelerated" not in summary(model)
