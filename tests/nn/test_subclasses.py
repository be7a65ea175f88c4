"""Layers with a forward pass of their own: subclasses, and patches on an instance."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame, ScaledStdConv2d, StdConv2d, StdConv2dSame
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from sdc_fast import RateScheduler, SDConv1d, SDConv2d, accelerate, convert, revert, summary
from tests.nn.models import (
    Branched,
    Causal,
    Wrapped,
    assert_same,
    convolve_with_draw,
    draws_random_numbers,
    images,
    step,
    with_drawing_convolution,
)

RATE = 0.5
X = images(2, 8)


class Atrous(nn.Conv2d):
    """Uses the names of the options for other things: an attribute, a buffer, a property and a constant."""

    backend = "mine"

    def __init__(self, *args, rate=2):
        super().__init__(*args, dilation=rate)
        self.rate = rate
        self.register_buffer("per", torch.tensor(3.0))

    @property
    def current_rate(self):
        return "own"

    def forward(self, x):
        return super().forward(F.pad(x, [self.rate] * 4)) * self.per


class Keywords(nn.Conv2d):
    def forward(self, x, *, gain=1.0):
        blurred = F.conv2d(x, x.new_full((8, 1, 3, 3), 1 / 9), padding=1, groups=8)
        return gain * torch.conv2d(weight=self.weight, input=blurred, bias=self.bias, stride=[2, 1], padding=1)


class Twice(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + super().forward(-x.flip(2))


class Slim(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight[:4])


SUBCLASSES = [Conv2dSame, StdConv2d, StdConv2dSame, ScaledStdConv2d, Atrous, Keywords, Wrapped, Branched]


def build(kind):
    torch.manual_seed(0)
    return kind(8, 8, 3)


def assert_draws_once(layer, plain, x=X):
    assert_same(step(layer, x), step(plain, x, forward=with_drawing_convolution(plain, RATE)))


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_subclass_keeps_its_behaviour_and_draws_in_its_own_convolution(kind):
    plain, layer = build(kind), convert(build(kind), RATE, include="", backend="cpu")
    assert isinstance(layer, SDConv2d) and isinstance(layer, kind)
    assert_draws_once(layer, plain)
    assert torch.equal(layer.eval()(X), plain.eval()(X))
    assert_draws_once(pickle.loads(pickle.dumps(layer.train())), plain.train())


def test_every_backend_serves_a_subclass(backend, device):
    plain = build(Conv2dSame).to(device)
    assert_draws_once(convert(copy.deepcopy(plain), RATE, backend=backend), plain, images(2, 8, (3, 4), device=device))


def test_the_draw_comes_after_the_weight_is_standardised():
    layer = convert(build(StdConv2d), RATE)
    weight = F.layer_norm(layer.weight, (8, 3, 3), eps=layer.eps)
    assert_same(
        step(layer, X)[:2], step(layer, X, forward=lambda x: convolve_with_draw(layer, x, RATE, weight=weight))[:2]
    )


def test_a_subclass_of_another_rank():
    layer = convert(build(Causal), RATE)
    assert isinstance(layer, SDConv1d)
    assert_draws_once(layer, build(Causal), X[:, :, 0])


@pytest.mark.parametrize("function", [convert, accelerate, lambda model: convert(accelerate(model))])
@pytest.mark.parametrize("kind", SUBCLASSES)
def test_revert_is_exact(kind, function):
    def facts(model):
        return [(type(m), vars(m).keys(), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]

    layer = function(build(kind))
    layer(X)
    assert facts(revert(layer)) == facts(build(kind))
    assert_same(step(layer, X), step(build(kind), X), 0)


def test_a_subclass_keeps_attributes_that_have_the_names_of_options():
    layer = convert(build(Atrous), 0.2)
    RateScheduler(layer, lambda step: 0.5)
    assert (layer.rate, layer.per, layer.backend, layer.current_rate) == (2, 3, "mine", "own")
    layer.rate, layer.per = 3, torch.tensor(4.0)
    assert summary(layer).endswith("rate 0.2 (now 0.1) per filter")
    built = type(layer)(8, 8, 3, rate=3)
    assert built.rate == 3 and not draws_random_numbers(built, X)
    assert (revert(layer).rate, layer.per) == (3, 4)


def test_a_forward_pass_keeps_its_arguments():
    layer = convert(build(Keywords), 0)
    assert_same([layer(x=X, gain=2.0)], [build(Keywords)(X, gain=2.0)])


def test_a_converted_child_draws_for_itself():
    layer, plain = convert(build(Branched), RATE), build(Branched)
    plain.side.forward = lambda x: convolve_with_draw(plain.side, x, RATE, weight=2 * plain.side.weight)
    assert_draws_once(layer, plain)


def test_a_parametrization_runs_once_a_call():
    plain = parametrizations.spectral_norm(build(Conv2dSame))
    layer = convert(copy.deepcopy(plain), RATE)
    layer(X), plain(X)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert draws_random_numbers(copy.deepcopy(layer), X)


def test_a_second_convolution_is_an_error_only_if_it_would_draw():
    model = convert(nn.ModuleDict({"both": build(Twice)}))
    with pytest.raises(RuntimeError, match=r"both \(SDTwice\).*exclude"):
        model.both(X)
    assert_same([accelerate(model, backend="cpu").eval().both(X)], [build(Twice)(X)])


def test_no_convolution_warns_once():
    model = convert(nn.ModuleDict({"slim": build(Slim)}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(torch.equal(model.slim(X), build(Slim)(X)) for _ in range(2))
    assert [str(warning.message)[:27] for warning in caught] == ["slim (SDSlim) draws nothing"]
    assert "no convolution" in summary(model)


def hook_as_accelerate_does(layer):
    layer._old_forward = layer.forward
    layer.forward = functools.update_wrapper(functools.partial(call_old_forward, layer), layer._old_forward)


def call_old_forward(layer, x):
    return layer._old_forward(x.flip(2))


def rebind_forward(layer):
    layer.forward = layer.forward


def patch_forward(layer):
    layer.forward = functools.partial(convolve_directly, layer)


def convolve_directly(layer, x):
    return F.conv2d(x.sin(), layer.weight, layer.bias)


def patch_conv_forward(layer):
    layer._conv_forward = Wrapped._conv_forward.__get__(layer)


def patch_both(layer):
    rebind_forward(layer)
    patch_conv_forward(layer)


@pytest.mark.parametrize("kind", [nn.Conv2d, Conv2dSame])
@pytest.mark.parametrize("patched_first", [True, False])
@pytest.mark.parametrize(
    "patch", [hook_as_accelerate_does, rebind_forward, patch_forward, patch_conv_forward, patch_both]
)
def test_a_patch_is_used_with_the_draw_and_survives_revert(patch, patched_first, kind):
    plain, layer = build(kind), build(kind)
    patch(plain)
    for action in (patch, functools.partial(convert, rate=RATE))[:: 1 if patched_first else -1]:
        action(layer)
    assert_draws_once(layer, plain)
    assert_draws_once(copy.deepcopy(layer), plain)
    assert_same(step(revert(layer), X), step(plain, X), 0)
    assert vars(layer).keys() == vars(plain).keys()
    assert_draws_once(convert(layer, RATE), plain)


def test_revert_gives_back_the_very_patch():
    layer = build(nn.Conv2d)
    patch_forward(layer)
    patch = layer.forward
    assert revert(accelerate(convert(layer))).forward is patch


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_patched_around_the_forward_pass_is_right_or_refused(reentrant):
    def wrap(layer):
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        return layer

    assert_draws_once(wrap(convert(build(nn.Conv2d), RATE)), build(nn.Conv2d))
    with pytest.raises(RuntimeError, match=r"checkpoint.*exclude"):  # Its recomputation would not come through us.
        step(convert(wrap(build(nn.Conv2d)), RATE), X)


def test_a_subclass_of_sdconv2d_may_override_either_method():
    class Around(SDConv2d):
        def forward(self, x):
            return super().forward(x.sin())

    class Inside(SDConv2d):
        _conv_forward = Wrapped._conv_forward

    torch.manual_seed(0)
    plain = build(nn.Conv2d)
    patch_forward(plain)
    assert_draws_once(convert(build(Around), RATE), plain)
    assert_draws_once(convert(build(Inside), RATE), build(Wrapped))
