"""`convert` and `accelerate` on real architectures, with random weights."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

import sdc_fast
from sdc_fast.nn import fastconv
from tests.nn.models import LAYERS, assert_same, images

QUICK = ["torchvision:resnet18", "torchvision:shufflenet_v2_x0_5", "convnext_atto", "tf_mobilenetv3_small_075"]
OTHERS = """
    torchvision:mobilenet_v2 torchvision:squeezenet1_1 torchvision:regnet_y_400mf torchvision:mnasnet0_5
    torchvision:efficientnet_b0 torchvision:googlenet torchvision:resnet50 torchvision:densenet121 mixnet_s ghostnet_050
    mobilevit_xxs edgenext_xx_small pvt_v2_b0 dla46x_c repghostnet_050 starnet_s050 efficientvit_b0 inception_next_atto
    resnest14d skresnet18 fastvit_t8 hrnet_w18_small nf_regnet_b0 resnetv2_50x1_bit
""".split()  # noqa: SIM905


def build(name):
    torch.manual_seed(0)
    if not name.startswith("torchvision:"):
        return timm.create_model(name, num_classes=10)
    options = {"aux_logits": False, "init_weights": False} if name.endswith("googlenet") else {}
    return torchvision.models.get_model(name.removeprefix("torchvision:"), num_classes=10, **options)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)])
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


# Chosen for their variety of convolutions: TensorFlow's padding, standardised weights, mixed and large kernels, 1-D.
TIMM = """
    tf_efficientnet_b0 tf_efficientnetv2_b0 tf_mixnet_s tf_mobilenetv3_small_075 tf_efficientnet_lite0
    tf_efficientnet_cc_b0_4e nf_regnet_b0 nf_resnet26 nfnet_l0 dm_nfnet_f0 eca_nfnet_l0 resnetv2_50x1_bit
    vit_small_r26_s32_224 resnet18 resnetblur18 ecaresnet26t seresnext26d_32x4d res2net50_26w_4s resnest14d skresnet18
    regnety_002 densenet121 dpn68 inception_v3 xception41 convnext_atto convnextv2_atto convmixer_768_32 mixnet_s
    mobilenetv4_conv_small ghostnetv2_100 repvgg_a0 mobileone_s0 fastvit_t8 mobilevit_xxs edgenext_xx_small
    maxvit_tiny_tf_224 coatnet_nano_rw_224 focalnet_tiny_srf poolformer_s12
""".split()  # noqa: SIM905


def wanted_by_the_rule(layer):
    spatial = any(size > stride for size, stride in zip(layer.kernel_size, layer.stride, strict=True))
    return spatial and min(layer.in_channels, layer.out_channels) > 4


def convolutions(model):
    return [layer for layer in model.modules() if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d))]


def check_every_wanted_layer_draws(model, x):
    """Convert and accelerate a model, see that each wanted layer draws once, and revert it."""
    before = [(type(module), list(vars(module))) for module in model.modules()]
    wanted, drawn = [layer for layer in convolutions(model) if wanted_by_the_rule(layer)], []
    sdc_fast.accelerate(sdc_fast.convert(model, 0.2))
    assert wanted == [layer for layer in model.modules() if isinstance(layer, tuple(LAYERS.values()))]
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), sdc_fast.sampling(model):
        draw = fastconv._draw
        patch.setattr(fastconv, "_draw", lambda *args: drawn.append(args[1] is not None) or draw(*args))
        model(x)
    assert (len(drawn), sum(drawn)) == (sum(max(layer.kernel_size) > 1 for layer in convolutions(model)), len(wanted))
    assert [(type(module), list(vars(module))) for module in sdc_fast.revert(model).modules()] == before


def check_the_function_is_kept(model, x):
    with torch.no_grad():
        wanted = model(x)
        assert torch.equal(sdc_fast.convert(model)(x), wanted)
        assert_same([sdc_fast.accelerate(model, backend="cpu")(x)], [wanted])
        assert torch.equal(sdc_fast.revert(model)(x), wanted)


QUICK_TIMM = ("tf_mixnet_s", "nf_regnet_b0", "ecaresnet26t")


@pytest.mark.parametrize(
    "name", [name if name in QUICK_TIMM else pytest.param(name, marks=pytest.mark.exhaustive) for name in TIMM]
)
def test_timms_convolutions_are_all_taken(name):
    model = build(name).eval()
    x = images(1, 3, (224, 224) if name.endswith("_224") else (96, 96))
    check_the_function_is_kept(model, x)
    check_every_wanted_layer_draws(model, x)


class ConformerConvolution(nn.Sequential):
    def __init__(self, width):
        depthwise = nn.Conv1d(width, width, 31, padding="same", groups=width)
        super().__init__(nn.Conv1d(width, 2 * width, 1), nn.GLU(1), depthwise, nn.BatchNorm1d(width), nn.SiLU())


def whisper_front():
    return nn.Sequential(nn.Conv1d(80, 32, 3, padding=1), nn.GELU(), nn.Conv1d(32, 32, 3, stride=2, padding=1))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (whisper_front, (2, 80, 50)),
        (lambda: ConformerConvolution(32), (2, 32, 50)),
        (lambda: nn.Sequential(*list(torchvision.models.video.r2plus1d_18().children())[:3]), (1, 3, 4, 16, 16)),
        (lambda: nn.Sequential(*list(torchvision.models.video.mc3_18().children())[:3]), (1, 3, 4, 16, 16)),
    ],
    ids=["whisper", "conformer", "r2plus1d", "mc3"],
)
def test_speech_and_video_networks(make, shape):
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(shape)
    check_the_function_is_kept(model, x)
    check_every_wanted_layer_draws(model, x)


def test_a_mixnet_keeps_its_outputs_with_fused_mixed_layers():
    model, x = build("tf_mixnet_s").eval(), images(1, 3, (64, 63))
    fused = copy.deepcopy(model)
    blocks = [
        block for block in fused.modules() if isinstance(getattr(block, "conv_dw", None), timm.layers.MixedConv2d)
    ]
    for block in blocks:
        block.conv_dw = sdc_fast.MixConv2d.from_convs(block.conv_dw.values())
    assert len(blocks) > 10
    with torch.no_grad():
        assert_same([fused.forward_features(x)], [model.forward_features(x)])
