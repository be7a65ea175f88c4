import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from sdc_fast import sampling
from tests.nn.models import assert_same, images, oracle, plain_model, small_model, step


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
