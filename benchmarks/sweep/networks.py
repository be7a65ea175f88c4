"""The layers of published networks. Fitted on random layers alone, the rule leaves torch many that it could win."""

import itertools
import random
from collections.abc import Iterator

import timm
import torch
from torch import Tensor, nn

from benchmarks.sweep.shapes import Shape

# None of these is a workload of the benchmarks, though some of their layers are.
MODELS = (
    "convnext_nano",
    "cspdarknet53",
    "dla34",
    "efficientnet_b2",
    "efficientnet_b4",
    "efficientnetv2_s",
    "fbnetc_100",
    "mobilenetv2_140",
    "mobilenetv4_conv_medium",
    "regnetx_032",
    "regnety_008",
    "resnet26",
    "spnasnet_100",
    "vgg13",
)
IMAGE_SIZES, BATCHES = (64, 160, 224, 288), (1, 2, 4, 8, 16, 32)


def _layers(name: str) -> list[Shape]:
    found: list[Shape] = []

    def record(conv: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(conv, nn.Conv2d) and max(conv.kernel_size) > 1 and isinstance(conv.padding, tuple):
            layer = (conv.in_channels, conv.out_channels, tuple(inputs[0].shape[2:]), conv.kernel_size)
            found.append(Shape(1, *layer, conv.stride[0], conv.padding, conv.dilation[0], conv.groups, False, None))

    model = timm.create_model(name).eval().to("meta")
    for module in model.modules():
        module.register_forward_pre_hook(record)
    for size in IMAGE_SIZES:
        model(torch.empty(1, 3, size, size, device="meta"))
    return found


def network_shapes(seed: int) -> Iterator[Shape]:
    """Yield each layer in both layouts, in training and in evaluation, on a random batch."""
    rng = random.Random(seed)
    for layer in sorted({layer for name in MODELS for layer in _layers(name)}):
        for channels_last, rate in itertools.product((False, True), (0.1, None)):
            yield layer._replace(
                batch=rng.choice(BATCHES), channels_last=channels_last, rate=rate, training=rate is not None
            )
