import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import drop_block2d

import sdc_fast
from examples.cifar10 import activation, methods, rivals, scoring
from examples.cifar10.data import Split
from examples.cifar10.settings import METHODS, VARIANTS, Recipe, Variant

TINY = Recipe(depth=8, width=2, rate=0.5)


def build(variant, recipe=TINY):
    torch.manual_seed(0)
    return methods.build(recipe, variant, 10, "auto", torch.device("cpu"))


def test_the_papers_network_has_32_layers_and_regularises_the_last_20_convolutions():
    model = build(Variant("sdc"), Recipe())
    convs = [module for module in model.modules() if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3)]
    layers = [(conv.out_channels, getattr(conv, "rate", None)) for conv in convs]
    assert layers == [(16, None)] * 11 + [(32, 0.1)] * 10 + [(64, 0.1)] * 10
    assert model.blocks(torch.zeros(1, 16, 32, 32)).shape == (1, 64, 8, 8)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_starts_alike_draws_in_training_only_and_reaches_every_weight(name):
    model, plain = build(VARIANTS[name]), build(Variant("none"))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    methods.Rates(model, TINY, VARIANTS[name], steps=2).step()
    x = torch.randn(2, 3, 32, 32)
    first, second = model(x), model(x)
    assert torch.equal(first, second) == (name == "none")
    first.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert torch.equal(model.eval()(x), model(x))


def test_no_two_methods_are_the_same():
    outputs = set()
    variants = [Variant(method, schedule="constant") for method in METHODS]
    variants += [Variant(method, schedule="constant", per="sample") for method in ("sdc", "literal", "combined")]
    variants += [Variant(method, 3, "constant") for method in ("dropblock", "combined")]
    for variant in variants:
        model = build(variant)
        methods.Rates(model, TINY, variant, steps=1)
        outputs.add(model(torch.randn(2, 3, 32, 32)).sum().item())
    assert len(outputs) == len(variants)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("linear", {0: 0, 100: 0.05, 200: 0.1, 250: 0.1}),
        ("piecewise", {39: 0, 40: 0.02, 70: 0.04, 100: 0.06, 150: 0.08, 199: 0.08, 200: 0.1}),
        ("exponential", {0: 0, 25: 0.0632121}),
        ("cooled", {0: 0, 100: 0.05, 237: 0.1, 238: 0, 250: 0}),
        ("constant", {0: 0.1, 250: 0.1}),
    ],
)
@pytest.mark.parametrize(("method", "share"), [("dropout", 1), ("sdc", 1), ("combined", 0.5)])
def test_rates_follow_the_papers_epochs(method, share, schedule, rates):
    recipe, variant = Recipe(depth=8, width=1), Variant(method, schedule=schedule)
    model = build(variant, recipe)
    scheduler = methods.Rates(model, recipe, variant, steps=250)
    for epoch in range(251):
        if epoch in rates:
            current = [float(module.current_rate) for module in model.modules() if hasattr(module, "current_rate")]
            assert current == pytest.approx([share * rates[epoch]] * (8 if method == "combined" else 4))
        scheduler.step()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "make", [rivals.DropConnect, rivals.DropFilterPlus, lambda c: rivals.Literal(c, "filter", "auto")]
)
def test_a_convolution_evaluates_to_its_mean_in_training(make, stride):
    torch.manual_seed(0)
    layer, x = make(nn.Conv2d(2, 3, 3, stride, 1, bias=False)), torch.randn(1, 2, 5, 4)
    layer.current_rate = torch.tensor(0.4)
    with torch.no_grad():
        draws = torch.stack([layer(x) for _ in range(500)])
        assert ((draws.mean(0) - layer.eval()(x)).abs() < 5 * draws.std(0) / 500**0.5).all()


@pytest.mark.parametrize(("make", "varies"), [(rivals.DropConnect, False), (rivals.DropFilterPlus, True)])
def test_only_dropfilterplus_draws_for_each_position(make, varies):
    torch.manual_seed(0)
    layer = make(nn.Conv2d(4, 1, 3, padding=1, bias=False))
    layer.current_rate = torch.tensor(0.5)
    inside = layer(torch.ones(2, 4, 6, 6))[..., 1:-1, 1:-1]
    torch.testing.assert_close(inside[0], inside[1])
    assert (inside.std() > 1e-3) == varies


@pytest.mark.parametrize(("drop", "whole_maps"), [(rivals.dropout, False), (rivals.spatial_dropout, True)])
def test_dropout_zeroes_its_share_and_scales_the_rest(drop, whole_maps):
    torch.manual_seed(0)
    y = drop(torch.ones(100, 50, 3, 3), torch.tensor(0.2))
    assert y.unique().tolist() == [0, 1.25]
    assert (y == 0).float().mean().item() == pytest.approx(0.2, abs=0.02)
    assert torch.equal(y, y[..., :1, :1].expand_as(y)) == whole_maps


@pytest.mark.parametrize("side", [8, 16])
@pytest.mark.parametrize("block_size", [3, 5, 7])
@pytest.mark.parametrize("rate", [0, 0.3])
def test_dropblock_is_torchvisions_on_the_same_random_numbers(monkeypatch, side, block_size, rate):
    def bernoulli_(noise, p):
        return noise.copy_(torch.rand(noise.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2) < p)

    monkeypatch.setattr(torch.Tensor, "bernoulli_", bernoulli_)
    x = torch.rand(4, 5, side, side, generator=torch.manual_seed(0))
    torch.manual_seed(1)
    expected = drop_block2d(x, rate, block_size)
    torch.manual_seed(1)
    torch.testing.assert_close(rivals.drop_block(x, torch.tensor(rate), block_size), expected)


def test_the_unscaled_form_draws_the_packages_radii():
    torch.manual_seed(0)
    layer, x = rivals.Literal(nn.Conv2d(2, 200, 3, bias=False), "filter", "auto"), torch.randn(1, 2, 3, 3)
    layer.current_rate = torch.tensor(0.4)
    torch.manual_seed(1)
    expected = sdc_fast.reference.conv2d(x, layer.weight, sdc_fast.sample_radius((200,), 3, 0.4), padding=1)
    torch.manual_seed(1)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("method", METHODS)
def test_recalibration_measures_the_network_that_is_evaluated(method):
    variant = Variant(method, schedule="constant")
    model = build(variant)
    methods.Rates(model, TINY, variant, steps=1)
    train = Split(torch.randint(256, (9, 32, 32, 3), dtype=torch.uint8), torch.zeros(9))
    first, second = (scoring.recalibrate(model, train, 4).activation[0].running_var.clone() for _ in range(2))
    assert torch.equal(first, second)
    assert model.activation[0].num_batches_tracked == 2  # Not the short batch.
    assert not any(module.training for module in model.modules())


def test_cutout_zeroes_a_square_of_each_image():
    torch.manual_seed(0)
    holes = rivals.Cutout()(torch.ones(200, 3, 32, 32)) == 0
    rows, columns = holes.any(3).sum(2), holes.any(2).sum(2)
    assert torch.equal(holes.sum((2, 3)), rows * columns)
    assert rows.unique().tolist() == columns.unique().tolist() == list(range(8, 17))


def test_stochastic_pooling_picks_in_proportion():
    torch.manual_seed(0)
    pool, x = rivals.StochasticPool(), torch.tensor([[0.0, 1, 0, 0], [2, 5, 0, 0]]).expand(4000, 1, 2, 4)
    picks = pool(x).flatten(1).long()
    assert (picks[:, 0].bincount() / 4000).tolist() == pytest.approx([0, 1 / 8, 2 / 8, 0, 0, 5 / 8], abs=0.03)
    assert not picks[:, 1].any()
    assert pool.eval()(x[:1]).flatten().tolist() == [30 / 8, 0]


@pytest.mark.parametrize("method", ["exact", "moments"])
def test_expected_prediction_is_plain_at_rate_0(method):
    model, x = build(Variant("sdc"), Recipe(depth=14, width=2, rate=0)).eval(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(activation.predict_expected(model, x, method), model(x))


@pytest.mark.parametrize("name", ["conv1", "conv2"])
def test_expected_prediction_is_the_mean_over_one_layers_radii(name):
    model, x = build(Variant("sdc"), Recipe(depth=8, width=2, rate=0)).eval(), torch.randn(2, 3, 32, 32)
    block = model.blocks[-1]
    layer = getattr(block, name)
    layer.rate = 0.5
    measured = activation.predict_expected(model, x, "exact")

    weight, mean = layer.weight.detach().clone(), 0
    centre = F.pad(weight[..., 1:2, 1:2], [1] * 4)
    site = block.activation2 if name == "conv1" else model.activation
    seen = []
    with site.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        for chance, drawn in (0.25, 0 * weight), (0.25, centre / 0.75), (0.5, centre / 0.75 + (weight - centre) / 0.5):
            layer.weight.data = drawn
            model(x)
            mean += chance * seen[-1]
    with site.register_forward_hook(lambda module, inputs, output: mean):
        torch.testing.assert_close(measured, sdc_fast.revert(model)(x))
