"""Small cases that between them reach every path of the kernels, and the layers of real networks."""

import random

import torch

from sdc_fast._core.problem import describe
from tests.harness import Case, pair, random_case

LAST = {"layout": "channels_last", "weight_layout": "channels_last"}
HALF, BFLOAT = {"dtype": torch.float16}, {"dtype": torch.bfloat16}


def dense(channels, filters, size, kernel=3, **more):
    same = kernel // 2 if isinstance(kernel, int) else tuple(k // 2 for k in kernel)
    fields = {"channels": channels, "filters": filters, "size": size, "kernel": kernel, "padding": same, "scale": True}
    return Case(**fields | more)


def depthwise(channels, size, kernel, multiplier=1, **more):
    return dense(channels, channels * multiplier, size, kernel, groups=channels, **more)


def random_winograd_case(seed):
    rng = random.Random(seed)
    groups, padding = rng.choice((1, 1, 2, 3)), (rng.choice((0, 1, 1, 2)), rng.choice((0, 1, 1, 2)))
    channels, filters = (groups * rng.choice((8, 9, 14, 16, 17, 24, 32, 33, 38, 64, 70)) for _ in range(2))
    fixed = {"kernel": 3, "stride": 1, "dilation": 1, "per": "filter", "dtype": torch.float32}
    return random_case(rng, groups=groups, channels=channels, filters=filters, padding=padding, **fixed)


def problem_of(case):
    """Describe a case of any size, without making its tensors."""
    x, w = (
        (case.batch, case.channels, *pair(case.size)),
        (case.filters, case.channels // case.groups, *pair(case.kernel)),
    )
    settings = (pair(case.stride), pair(case.padding), pair(case.dilation), case.groups)
    return describe(x, w, "filter", *settings, "channel" in case.layout, case.dtype, torch.device("cpu"))


SMALL = {
    "dense, several chunks and filter blocks": dense(19, 41, (9, 20), (3, 2), batch=3),
    "dense, channels-last, strided": dense(35, 37, (9, 19), stride=2, **LAST),
    "dense, a strip spans the row": dense(7, 24, 7, batch=5),
    "dense 5x5, one kernel row a thread": dense(9, 17, (11, 16), 5, stride=(2, 1)),
    "dense, tiles across a row": dense(2, 9, (2, 600), batch=1),
    "grouped, even and dilated": dense(6, 9, (8, 37), (2, 4), groups=3, stride=(3, 2), dilation=2, padding=(5, 1)),
    "depthwise 3x3, vectors of eight": depthwise(3, (40, 72), 3, **BFLOAT),
    "depthwise 5x5, strided": depthwise(4, (15, 68), 5, stride=2, batch=3, **HALF),
    "depthwise 13x13, rounded radii": depthwise(8, (15, 36), 13, batch=1),
    "depthwise 27x27 on a small map": depthwise(5, (6, 14), 27, radius=(13, 12, 5, 0, -1), **LAST, **BFLOAT),
    "depthwise 11x11, side by side and strided": depthwise(13, (12, 9), 11, stride=2, batch=3, **LAST),
    "dense, a stride that shares a factor with the dilation": dense(20, 20, 13, stride=(4, 3), dilation=(2, 1)),
    "depthwise, multiplier 2": depthwise(3, (9, 22), 7, multiplier=2, **LAST, **HALF),
    "depthwise_nhwc, pairs": depthwise(70, (9, 11), 3, **LAST, **HALF),
    "depthwise_nhwc, strided": depthwise(19, (13, 21), 5, stride=2, **LAST),
    "depthwise_nhwc, one tile and a radius for each block": depthwise(
        64, (4, 7), 7, radius=(3,) * 32 + (1,) * 32, **LAST, **BFLOAT
    ),
    "depthwise_nhwc, even and dilated": depthwise(
        5, (9, 18), (4, 2), stride=(2, 1), dilation=2, padding=(0, 3), **LAST
    ),
    "one dimension, dense": dense(9, 10, (1, 150), (1, 3)),
    "one dimension, depthwise": depthwise(3, (1, 1030), (1, 31), batch=1),
    "winograd, several panels and units": dense(36, 41, (9, 20), batch=5),
    "winograd, channels-last": dense(36, 40, (6, 14), batch=5, **LAST),
    "winograd, odd groups and no padding": dense(18, 34, (7, 12), groups=2, padding=0),
    "winograd, odd channels-last and full padding": dense(17, 35, (5, 9), padding=(2, 2), **LAST),
    "naive, a long kernel": dense(4, 6, (3, 70), (2, 65), groups=2, stride=(1, 3)),
    "naive, huge steps": depthwise(3, (4, 5), 3, stride=(2**20, 1), padding=(2**20, 1), **LAST, **BFLOAT),
}
VARIANTS = {
    *("winograd", "winograd-fitted", "direct-wide", "direct-narrow", "direct-any", "naive"),
    *("depthwise_nhwc", "depthwise_nhwc-small", "depthwise_nhwc-any"),
}

_SINGLE = {
    "ResNet-32 stage 2": dense(32, 32, 16),
    "ResNet-32 stage 3": dense(64, 64, 8),
    "ResNet-50 stage 1": dense(64, 64, 56),
    "ResNet-50 stage 2": dense(128, 128, 28),
    "ResNet-50 stage 3": dense(256, 256, 14),
    "ResNet-50 stage 4": dense(512, 512, 7),
    "dense, stride 2": dense(128, 128, 56, stride=2),
    "dense 5x5": dense(64, 128, 28, 5),
    "dense 7x7": dense(64, 64, 28, 7),
    "ResNeXt": dense(256, 256, 28, groups=32),
    "EfficientNet 3x3": depthwise(144, 56, 3),
    "EfficientNet 3x3, stride 2": depthwise(96, 112, 3, stride=2),
    "EfficientNet 5x5": depthwise(672, 14, 5),
    "EfficientNet 5x5, stride 2": depthwise(144, 56, 5, stride=2),
    "ConvNeXt stage 1": depthwise(96, 56, 7),
    "ConvNeXt stage 4": depthwise(768, 7, 7),
    "MixNet 9x9": depthwise(480, 14, 9),
    "RepLKNet 31x31": depthwise(128, 56, 31),
    "RepLKNet 29x29": depthwise(256, 28, 29),
    "RepLKNet 27x27": depthwise(512, 14, 27),
    "RepLKNet 13x13": depthwise(1024, 7, 13),
}
REAL = {name: case.but(batch=128) for name, case in _SINGLE.items()}
