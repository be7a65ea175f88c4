import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from sdc_fast import RateScheduler, sampling, schedules
from tests.nn.models import assert_same, draws_random_numbers, images, oracle, plain_model, small_model, step


def test_draws_in_evaluation():
    model = small_model().eval()
    with sampling(model):
        assert_same(step(model, images()), step(oracle(model), images()))
        assert not any(module.training for module in model.modules())
    assert torch.equal(model(images()), plain_model()(images()))


def test_update_bn_sees_the_evaluation_statistics():
    model, plain = (nn.Sequential(body, nn.BatchNorm2d(4)) for body in (small_model(), plain_model()))
    with sampling(model, False):
        update_bn([images()], model)
    update_bn([images()], plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_blocks_nest_and_an_error_restores_the_mode():
    model, wanted = small_model(), plain_model()(images())
    with sampling(model, False):
        with pytest.raises(KeyError), sampling(model):
            assert not torch.equal(model(images()), wanted)
            raise KeyError
        assert torch.equal(model(images()), wanted)
    assert not torch.equal(model(images()), wanted)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("enabled", [True, False])
def test_a_copy_made_inside_a_block_follows_its_own_mode(enabled, duplicate):
    model = small_model()
    with sampling(model, enabled):
        twin = duplicate(model)
    assert draws_random_numbers(twin.train(), images())
    assert not draws_random_numbers(twin.eval(), images())


def test_so_does_a_copy_of_a_parametrized_layer():
    layer = nn.utils.parametrizations.weight_norm(small_model()[2])
    with sampling(layer):
        twin = copy.deepcopy(layer)
    assert not draws_random_numbers(twin.eval(), images(2, 8))
    assert draws_random_numbers(twin.train(), images(2, 8))


def test_blocks_of_two_threads_may_overlap():
    model, entered, may_leave = small_model().eval(), threading.Event(), threading.Event()

    def other():
        with sampling(model):
            entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=other)
    with sampling(model):
        thread.start()
        assert entered.wait(60)
    still_draws = draws_random_numbers(model, images())
    may_leave.set()
    thread.join()
    assert still_draws and not draws_random_numbers(model, images())


def test_a_copy_that_the_scheduler_left_at_rate_zero_says_so():
    model = small_model()
    scheduler = RateScheduler(model, schedules.linear(1))
    ema = copy.deepcopy(model)
    scheduler.step()
    assert repr(ema[2]).endswith("rate=0.5, current_rate=0.0)") and repr(model[2]).endswith("rate=0.5)")
    with pytest.warns(UserWarning, match="current_rate is 0") as caught, sampling(ema):
        pass
    assert caught[0].filename == __file__
