"""`convert` on real architectures, with random weights."""

import pytest
import timm
import torch
import torchvision

import sdc_fast
from tests.nn.models import images

QUICK = [
    "torchvision:resnet18",
    "torchvision:mobilenet_v2",
    "torchvision:shufflenet_v2_x0_5",
    "torchvision:squeezenet1_1",
    "torchvision:regnet_y_400mf",
    "torchvision:mnasnet0_5",
    "torchvision:efficientnet_b0",
    "torchvision:googlenet",
    "convnext_atto",
    "mixnet_s",
    "ghostnet_050",
    "mobilevit_xxs",
    "edgenext_xx_small",
    "pvt_v2_b0",
    "dla46x_c",
    "repghostnet_050",
    "starnet_s050",
    "efficientvit_b0",
    "inception_next_atto",
    "tf_mobilenetv3_small_075",
]
LARGE = ["torchvision:resnet50", "torchvision:densenet121", "resnest14d", "skresnet18", "fastvit_t8", "hrnet_w18_small"]


def build(name):
    torch.manual_seed(0)
    if not name.startswith("torchvision:"):
        return timm.create_model(name, num_classes=10)
    options = {"aux_logits": False, "init_weights": False} if name.endswith("googlenet") else {}
    return torchvision.models.get_model(name.removeprefix("torchvision:"), num_classes=10, **options)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in LARGE)])
def test_keeps_its_outputs_and_keys_and_trains_a_step(name):
    model, x = build(name).eval(), images(2, 3, (64, 64))
    with torch.no_grad():
        wanted, keys = model(x), list(model.state_dict())
        sdc_fast.convert(model, 0.2)
        assert torch.equal(model(x), wanted)
    assert list(model.state_dict()) == keys
    layers = [layer for layer in model.modules() if isinstance(layer, sdc_fast.SDConv2d)]
    before = [layer.weight.detach().clone() for layer in layers]
    torch.nn.functional.cross_entropy(model.train()(x), torch.tensor([1, 7])).backward()
    assert all(layer.weight.grad.isfinite().all() for layer in layers)
    assert any((layer.weight.grad.flatten(1) == 0).all(1).any() for layer in layers), "no filter was dropped"
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert any(not torch.equal(layer.weight, old) for layer, old in zip(layers, before, strict=True))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_tiny_patch16_224", "summary"),
        ("mixer_s32_224", "summary"),
    ],
)
def test_says_why_nothing_can_be_converted(name, message):
    with torch.device("meta"):
        model = build(name)
    with pytest.raises(ValueError, match=message):
        sdc_fast.convert(model)
