"""Files that were written with commit 64f2878, by make.py, open whole and give the same outputs and draws."""

import pickle

import pytest
import torch
from torch import nn

import sdc_fast
from tests.nn.models import assert_same, images
from tests.released.make import FOLDER, build, results


def assert_as_released(model, scheduler):
    stored = torch.load(FOLDER / "results.pt")
    assert [(layer.rate, layer.current_rate) for layer in model[1:4]] == [(0.8, 0.4), (0.6, 0.3), (0.4, 0.2)]
    assert [layer.per for layer in model[1:4]] == ["filter", "sample", "connection"]
    assert [layer.backend for layer in model[1:]] == ["auto", "auto", "masked", "auto"]
    assert_same(results(model, scheduler, stored["input"]), stored["results"])


def test_a_whole_model():
    model = torch.load(FOLDER / "model.pt", weights_only=False)
    assert_as_released(model, sdc_fast.RateScheduler(model, lambda step: (step + 2) / 4))


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_scheduler_with_its_model(saved_again):
    scheduler, (piecewise, exponential) = pickle.loads((FOLDER / "scheduler.pickle").read_bytes())
    if saved_again:
        scheduler = pickle.loads(pickle.dumps(scheduler))
    assert_as_released(scheduler.model, scheduler)
    assert scheduler.state_dict() == {"version": 1, "step": 3}
    assert (piecewise(3), exponential(2)) == pytest.approx((0.5, 0.6321206))


def test_state_dicts():
    (model, scheduler), states = build(), torch.load(FOLDER / "states.pt")
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    model.load_state_dict(states["model"], strict=True)
    scheduler.load_state_dict(states["scheduler"])
    assert_as_released(model, scheduler)


def test_a_loaded_layer_reverts_to_a_plain_one():
    layer = sdc_fast.revert(torch.load(FOLDER / "model.pt", weights_only=False))[1]
    assert type(layer) is nn.Conv2d
    assert vars(layer).keys() <= vars(nn.Conv2d(6, 6, 3)).keys()


def test_a_layer_that_was_saved_while_sampling_follows_its_mode():
    layer, x = torch.load(FOLDER / "layer_while_sampling.pt", weights_only=False), images(2, 6)
    assert torch.equal(layer(x), layer(x))
    assert not torch.equal(layer.train()(x), layer.eval()(x))
