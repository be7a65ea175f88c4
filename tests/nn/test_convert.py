import copy
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from sdc_fast import (
    MixConv2d,
    RadiusConv2d,
    RateScheduler,
    SDConv2d,
    accelerate,
    convert,
    revert,
    sampling,
    schedules,
    summary,
)
from tests.nn.models import (
    LAYERS,
    PLAIN_LAYERS,
    assert_same,
    draws_random_numbers,
    images,
    oracle,
    plain_model,
    small_model,
    step,
)


class Final(nn.Conv2d):
    def __init_subclass__(cls):
        raise TypeError("Final is final")


def zoo(**extra):
    layers = {
        "stem": nn.Conv2d(4, 8, 3),
        "dense": nn.Conv2d(5, 8, 3, stride=2),
        "strip": nn.Conv2d(8, 8, (1, 7)),
        "point": nn.Conv2d(8, 8, 1),
        "patch": nn.Conv2d(8, 8, 2, stride=2),
        "block": nn.Sequential(nn.Conv2d(8, 8, 7, groups=8)),
        "up": nn.ConvTranspose2d(8, 8, 3),
        "mix": MixConv2d(8),
        "pruned": RadiusConv2d(8, 8, 3),
        "out": nn.Conv2d(8, 4, 3),
        "fourier": nn.Conv2d(8, 8, 3, dtype=torch.complex64),
        "time": nn.Conv1d(8, 8, 31),
        "frames": nn.Conv1d(8, 8, 4, stride=4),
        "video": nn.Conv3d(8, 8, (3, 1, 1), stride=(1, 2, 2)),
    }
    return nn.Sequential(OrderedDict(layers | extra))


def rates(model):
    return {name: layer.rate for name, layer in model.named_modules() if isinstance(layer, tuple(LAYERS.values()))}


def test_the_default_rule():
    model = zoo()
    assert convert(model) is model
    assert rates(model) == {"dense": 0.1, "strip": 0.1, "block.0": 0.1, "time": 0.1, "video": 0.1}


@pytest.mark.parametrize(
    ("include", "names"),
    [
        ("st*", ["stem", "strip"]),
        (["point", "block.*"], ["point", "block.0"]),
        (lambda name, layer: name != "patch" and layer.stride == (2, 2), ["dense"]),
    ],
)
def test_include_replaces_the_rule(include, names):
    assert list(rates(convert(zoo(), include=include))) == names


@pytest.mark.parametrize(
    ("include", "exclude", "names"),
    [
        (None, ["time", "block.*"], ["dense", "strip", "video"]),
        (None, lambda name, layer: not isinstance(layer, nn.Conv2d), ["dense", "strip", "block.0"]),
        ("st*", "strip", ["stem"]),
    ],
)
def test_exclude_is_applied_last(include, exclude, names):
    assert list(rates(convert(zoo(), include=include, exclude=exclude))) == names


def test_a_function_can_choose_only_plain_two_dimensional_layers():
    def as_in_version_0_1(name, layer):
        plain = parametrize.type_before_parametrizations(layer) is nn.Conv2d
        overlaps = any(size > stride for size, stride in zip(layer.kernel_size, layer.stride, strict=True))
        return isinstance(layer, SDConv2d) or (plain and overlaps and layer.in_channels > 4)

    model = zoo(fourier=Final(8, 8, 3), normed=parametrizations.weight_norm(nn.Conv2d(8, 8, 3)), own=SDConv2d(3, 8, 1))
    assert list(rates(convert(model, include=as_in_version_0_1))) == [
        "dense",
        "strip",
        "block.0",
        "out",
        "normed",
        "own",
    ]


def test_an_excluded_layer_keeps_its_rate():
    assert rates(convert(convert(zoo(), 0.2), 0.3, exclude="dense"))["dense"] == 0.2


def test_a_shared_layer_answers_to_each_of_its_names():
    layer = nn.Conv2d(8, 8, 3)
    assert rates(convert(nn.Sequential(layer, layer, nn.Conv2d(8, 8, 3)), exclude="0")) == {"2": 0.1}
    assert rates(convert(nn.Sequential(layer, layer), include="1")) == {"0": 0.1}


def test_a_pattern_that_matches_nothing_is_named():
    with pytest.warns(UserWarning, match="blok"):
        convert(zoo(), include=["dense", "blok.*"])
    with pytest.warns(UserWarning, match="exclude .*'block'"):
        convert(zoo(), exclude="block")


def test_a_second_call_updates_the_layers_that_it_chooses():
    model = convert(zoo(), 0.2, include=["stem", "dense"], per="sample")
    assert rates(convert(model, 0.3, include="dense")) == {"stem": 0.2, "dense": 0.3}
    assert set(rates(convert(model, 0.4, backend="masked")).values()) == {0.4}
    assert (model.stem.per, model.stem.backend, model.strip.per) == ("sample", "masked", "filter")


def test_a_cell_run_twice_is_the_same_as_once():
    def cell(model):
        scheduler = RateScheduler(convert(model, 0.5), schedules.linear(4))
        for _ in range(3):
            scheduler.step()
        return model

    once, twice = cell(plain_model()), cell(cell(plain_model()))
    assert summary(once) == summary(twice)
    assert_same(step(twice, images()), step(once, images()), 0)


def test_hooks_ties_modes_and_the_optimizer_survive():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3).eval())
    model[1].weight = model[0].weight
    seen, before = [], model[0].weight.detach().clone()
    model[0].register_forward_hook(lambda layer, *_: seen.append(layer))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step(convert(model), images(2, 8))
    optimizer.step()
    assert seen == [model[0]]
    assert [layer.training for layer in model] == [True, False]
    assert model[1].weight is model[0].weight
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_parametrizations_survive(wrap):
    layer, x = wrap(nn.Conv2d(8, 8, 3)), images(2, 8)
    untouched = copy.deepcopy(layer)
    RateScheduler(convert(layer, 0.5), lambda step: 1).step()
    assert not isinstance(untouched, SDConv2d)
    torch.testing.assert_close(layer.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert torch.equal(layer.eval()(x), untouched.eval()(x))
    assert not torch.equal(layer.train()(x), layer(x))
    assert all(gradient.any() for gradient in step(layer, x))
    assert isinstance(parametrize.remove_parametrizations(convert(untouched), "weight"), SDConv2d)
    assert type(parametrize.remove_parametrizations(revert(layer), "weight")) is nn.Conv2d


def test_pruning_survives():
    layer = prune.l1_unstructured(nn.Conv2d(8, 8, 3), "weight", 0.5)
    step(convert(layer, 0), images(2, 8))
    assert torch.equal(layer.weight_orig.grad != 0, layer.weight_mask.bool())


def test_a_layer_that_cannot_be_taken_is_named():
    with pytest.warns(UserWarning, match=r"alone: fourier \(Conv2d\): complex; odd \(Final\): .*Final is final\)$"):
        model = convert(zoo(odd=Final(8, 8, 3), unchosen=Final(8, 8, 1)), exclude="un*", include="*")
    assert type(model.odd) is Final and type(model.fourier) is nn.Conv2d
    with pytest.raises(ValueError, match="Final"):
        convert(Final(8, 8, 3))


@pytest.mark.parametrize("function", [convert, accelerate, revert])
def test_layers_with_chosen_radii_are_left_alone(function):
    options = {} if function is revert else {"include": "*", "exclude": "fourier"}
    model = function(zoo(), **options)
    assert (type(model.mix), type(model.pruned)) == (MixConv2d, RadiusConv2d)


@pytest.mark.parametrize("rank", LAYERS)
def test_a_layer_built_from_a_converted_layers_class_draws_only_if_asked(rank):
    converted, x = convert(PLAIN_LAYERS[rank](8, 8, 3), 0.5), images(2, 8, (5,) * rank)
    assert isinstance(converted, LAYERS[rank])
    built = type(converted)(8, 8, 3, bias=False)
    RateScheduler([converted, built], lambda step: 1)
    assert built.rate == 0 and not draws_random_numbers(built, x)
    assert type(revert(built)) is PLAIN_LAYERS[rank]
    asked = type(converted)(8, 8, 3, rate=0.5, per="sample")
    assert_same(step(asked, x), step(oracle(asked), x))
    assert (asked.rate, LAYERS[rank](8, 8, 3).rate) == (0.5, 0.1)


@pytest.mark.parametrize(
    ("extra", "options", "error", "message"),
    [
        ({"last": nn.LazyConv2d(8, 3)}, {}, ValueError, "last .* lazy"),
        ({"last": Final(8, 8, 3)}, {}, UserWarning, "Final"),
        ({}, {"include": "missing"}, ValueError, "missing"),
        ({}, {"include": []}, ValueError, "include"),
        ({}, {"include": [nn.Conv2d]}, TypeError, "include"),
        ({}, {"include": nn.Conv2d}, TypeError, "include"),
        ({}, {"exclude": "*"}, ValueError, "exclude"),
        ({}, {"exclude": 3}, TypeError, "exclude"),
        ({}, {"rate": 1}, ValueError, "rate"),
        ({}, {"per": "tap"}, ValueError, "per"),
        ({}, {"backend": "fast"}, ValueError, "backend"),
        ({}, {"stride": 2}, TypeError, "stride"),
    ],
)
def test_a_failed_call_leaves_the_model_as_it_was(extra, options, error, message):
    model = zoo(**extra)
    with warnings.catch_warnings(), pytest.raises(error, match=message):
        warnings.simplefilter("error")
        convert(model, **options)
    assert not rates(model)


def test_nothing_to_convert_is_an_error():
    with pytest.raises(ValueError, match="found no"):
        convert(nn.Conv2d(8, 8, 1))


def test_a_lazy_layer_converts_after_its_first_call():
    layer = nn.LazyConv2d(8, 3)
    layer(images(2, 8))
    assert isinstance(convert(layer), SDConv2d)


@pytest.mark.parametrize("function", [convert, accelerate, revert, summary])
def test_a_state_dict_is_no_model(function):
    with pytest.raises(TypeError, match="model"):
        function(plain_model().state_dict())


def test_converted_layers_train_as_built_ones():
    model = small_model(per="sample")
    assert vars(model[2]).keys() == vars(SDConv2d(8, 8, 3)).keys()
    assert_same(step(model, images()), step(oracle(model), images()))


def test_revert_leaves_no_trace():
    model, plain = small_model(), plain_model()
    with sampling(model):
        assert revert(model) is model
    assert [(type(layer), vars(layer).keys()) for layer in model] == [(type(p), vars(p).keys()) for p in plain]
    assert_same(step(model, images()), step(plain, images()), 0)


def test_revert_names_subclasses():
    class Mine(SDConv2d):
        pass

    with pytest.warns(UserWarning, match="Mine"):
        assert type(revert(Mine(8, 8, 3))) is Mine


def test_summary():
    model = convert(zoo(odd=Final(8, 8, 3), lazy=nn.LazyConv2d(8, 3)), 0.2, include=["dense", "block.0"])
    RateScheduler(accelerate(model, include=["block.0", "time"]).dense, lambda step: 0.25)
    assert summary(model).splitlines() == [
        "layer    channels  kernel  state",
        "stem     4 -> 8    3x3     left alone: stem",
        "dense    5 -> 8    3x3     rate 0.2 (now 0.05) per filter",
        "strip    8 -> 8    1x7     left alone: not included in a convert call",
        "point    8 -> 8    1x1     left alone: 1x1 kernel",
        "patch    8 -> 8    2x2     left alone: patch embedding",
        "block.0  8 -> 8    7x7     rate 0.2 per filter, accelerated",
        "up       8 -> 8    3x3     left alone: ConvTranspose2d",
        "mix      8 -> 8    3,5,7   MixConv2d: fixed radii",
        "pruned   8 -> 8    3x3     RadiusConv2d: chosen radii",
        "out      8 -> 4    3x3     left alone: few filters",
        "fourier  8 -> 8    3x3     left alone: complex",
        "time     8 -> 8    31      accelerated",
        "frames   8 -> 8    4       left alone: patch embedding",
        "video    8 -> 8    3x1x1   left alone: not included in a convert call",
        "odd      8 -> 8    3x3     left alone: its class cannot be extended (Final is final)",
        "lazy     0 -> 8    3x3     left alone: lazy",
    ]
