"""A layer that repeats its last call does what a fresh copy of it does."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import sdc_fast
from sdc_fast._core import memo
from sdc_fast._dispatch import select
from sdc_fast.nn import shortcut


def setting(**attributes):
    return lambda layer: [setattr(layer, name, value) for name, value in attributes.items()]


def regroup(layer):
    layer.groups, layer.weight = 2, nn.Parameter(layer.weight.detach()[:, :2].clone())


CHANGES = {
    "stride": setting(stride=(2, 1)),
    "padding": setting(padding=(0, 2)),
    "dilation": setting(dilation=(1, 2)),
    "padding mode": setting(padding_mode="reflect"),
    "groups": regroup,
    "no bias": setting(bias=None),
    "other filters": setting(weight=nn.Parameter(torch.ones(5, 4, 5, 5)), bias=None),
    "rate": setting(rate=0.8),
    "rate 0": setting(rate=0.0),
    "per": setting(per="sample"),
    "backend": setting(backend="masked"),
    "schedule": lambda layer: sdc_fast.RateScheduler(layer, lambda t: 1.9),
    "evaluation": lambda layer: layer.eval(),
    "accelerated evaluation": lambda layer: sdc_fast.accelerate(layer).eval(),
    "layout": lambda layer: layer.to(memory_format=torch.channels_last),
    "frozen": lambda layer: layer.requires_grad_(False),
}
CONTEXTS = {
    "no draw": lambda layer: sdc_fast.sampling(layer, False),
    "no grad": lambda layer: torch.no_grad(),
    "inference": lambda layer: torch.inference_mode(),
    "autocast": lambda layer: torch.autocast("cpu"),
}


def warm_layer():
    torch.manual_seed(0)
    layer, x = sdc_fast.SDConv2d(4, 12, 3, padding=1, rate=0.5, backend="cpu"), torch.randn(3, 4, 9, 9)
    layer(x)
    return layer, x


def assert_like_a_fresh_copy(layer, x, context=lambda layer: contextlib.nullcontext()):
    results = []
    for each in (copy.deepcopy(layer), layer, layer):
        torch.manual_seed(1)
        with context(each):
            y = each(x)
        results.append((y, y.stride(), y.requires_grad, torch.get_rng_state()))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_layer_takes_effect_at_the_next_call(change):
    layer, x = warm_layer()
    CHANGES[change](layer)
    assert_like_a_fresh_copy(layer, x)


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_context_takes_effect_and_ends(context):
    layer, x = warm_layer()
    assert_like_a_fresh_copy(layer, x, CONTEXTS[context])
    assert_like_a_fresh_copy(layer, x)


def test_a_list_that_is_edited_in_place_takes_effect():
    layer, x = warm_layer()
    layer.stride = [1, 1]
    layer(x)
    layer.stride[0] = 2
    assert_like_a_fresh_copy(layer, x)


def test_other_inputs_get_their_own_plans_and_draws():
    layer, x = warm_layer()
    layer.per = "sample"
    for other in (x, x[:2], x[0], x.transpose(2, 3), x.clone().requires_grad_(), x):
        assert_like_a_fresh_copy(layer, other)


def test_a_repeated_call_looks_nothing_up_though_the_rate_changes_until_plans_are_forgotten():
    layer, x = warm_layer()
    scheduler = sdc_fast.RateScheduler(layer, lambda t: 1 / (t + 1))
    with mock.patch.object(shortcut, "lookup", wraps=shortcut.lookup) as lookup:
        for _ in range(3):
            layer(x)
            scheduler.step()
        assert lookup.call_count == 0
        memo.forget()
        layer(x)
        assert lookup.call_count == 1


def test_a_stopgap_plan_ends_on_time():
    real = select.select
    memo.forget()
    with mock.patch.object(select, "select", side_effect=lambda *arguments: real(*arguments)._replace(lasts=2)) as spy:
        layer, x = warm_layer()
        for _ in range(4):
            layer(x)
    memo.forget()
    assert spy.call_count == 3
