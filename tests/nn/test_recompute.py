"""Activation checkpointing repeats each call as it was first made, whatever has changed since."""

import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn
from torch.utils.checkpoint import checkpoint

from sdc_fast import RateScheduler, convert, sampling
from sdc_fast.nn import recompute
from tests.nn.models import assert_same, images, step


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def non_reentrant(function, x):
    return checkpoint(function, x, use_reentrant=False)


WAYS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "reentrant twice": lambda function, x: reentrant(lambda x: reentrant(function, x).sin(), x),
    "non-reentrant twice": lambda function, x: non_reentrant(lambda x: non_reentrant(function, x).sin(), x),
}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), Conv2dSame(8, 8, 5, groups=8), nn.Tanh())
    return model, RateScheduler(convert(model, 0.8), lambda step: 1 / (step + 1))


def a_step_between_two_passes(model, scheduler, run, x):
    first = run(model, x)
    scheduler.step()
    return first * run(model, x)


def the_same_seed_for_each_rate(model, scheduler, run, x):
    total = 0
    for _ in range(3):
        torch.manual_seed(0)
        total = total + run(model, x).square()
        scheduler.step()
    return total


def a_block_that_draws_has_ended(model, scheduler, run, x):
    with sampling(model.eval()):
        return run(model, x)


def a_block_that_does_not_draw_has_ended(model, scheduler, run, x):
    with sampling(model, False):
        first = run(model, x)
    return first * run(model, x)


def a_block_inside_the_checkpoint(model, scheduler, run, x):
    def both(x):
        with sampling(model, False):
            first = model(x)
        return first * model(x)

    return run(both, x)


def validation_before_and_after(model, scheduler, run, x):
    with torch.no_grad():
        run(model.eval(), x)
    y = run(model.train(), x)
    with torch.no_grad():
        run(model.eval(), x)
    return y


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "story",
    [
        a_step_between_two_passes,
        the_same_seed_for_each_rate,
        a_block_that_draws_has_ended,
        a_block_that_does_not_draw_has_ended,
        a_block_inside_the_checkpoint,
        validation_before_and_after,
    ],
)
def test_gradients_are_those_without_a_checkpoint(story, way):
    def results(run):
        model, scheduler = build()
        return [
            result.clone()
            for _ in range(2)
            for result in step(model.train(), images(2, 8), forward=lambda x: story(model, scheduler, run, x))
        ]

    plain = (lambda function, x: function(x).sin()) if "twice" in way else (lambda function, x: function(x))
    assert_same(results(WAYS[way]), results(plain))


def test_on_every_backend(backend, device):
    def results(run):
        torch.manual_seed(0)
        layer = convert(nn.Conv2d(4, 8, 3, padding=1, device=device), 0.8, include="", backend=backend)
        scheduler, x = RateScheduler(layer, lambda step: 1 / (step + 1)), images(3, 4, device=device)
        return step(layer, x, forward=lambda x: a_step_between_two_passes(layer, scheduler, run, x))

    assert_same(results(non_reentrant), results(lambda function, x: function(x)))


@pytest.mark.parametrize("run", [reentrant, non_reentrant])
def test_a_retained_graph_keeps_its_rate_through_later_steps(run):
    (model, scheduler), x = build(), images(2, 8).requires_grad_()
    loss = run(model, x).square().sum()
    loss.backward(retain_graph=True)
    first, x.grad = x.grad, None
    for _ in range(3):
        scheduler.step()
        step(model, x, seed=5, forward=lambda x: run(model, x))
    loss.backward()
    assert_same([x.grad], [first], 0)


@pytest.mark.parametrize("run", [reentrant, non_reentrant])
def test_a_forward_pass_in_another_thread(run):
    (model, scheduler), (twin, _) = build(), build()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        forward = lambda x: pool.submit(run, model, x).result()  # noqa: E731
        found = step(model, images(2, 8), forward=forward, before_backward=scheduler.step)
    assert_same(found, step(twin, images(2, 8)))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_that_does_not_restore_the_generator_is_refused(use_reentrant):
    model, _ = build()

    def forward(x):
        return checkpoint(model, x, use_reentrant=use_reentrant, preserve_rng_state=False)

    with pytest.raises(RuntimeError, match="preserve_rng_state"):
        step(model, images(2, 8), forward=forward)
    twin = copy.deepcopy(model.eval())
    assert_same(step(model, images(2, 8), forward=forward), step(twin, images(2, 8)))


def test_a_layer_keeps_few_calls_and_no_activation(monkeypatch):
    monkeypatch.setattr(recompute, "MAX_POSSIBLE", 3)
    model, _ = build()
    for _ in range(6):
        x = images(2, 8).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            model(x)
        non_reentrant(model, x).sum().backward()
    history, activation = model[0]._sdc_fast.history, weakref.ref(x)
    del x
    gc.collect()
    assert activation() is None
    assert (len(history._pending), len(history._possible)) == (0, 4)
