"""Random layers, with the odd sizes and settings that no list of workloads has."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

from sdc_fast._core.problem import Per, Problem, Sizes, describe
from sdc_fast.backends import aten

# Larger layers only repeat the same work, and would slow the sweep down.
MAX_MULTIPLICATIONS, MAX_ELEMENTS = 6e8, 6e6
# Without oneDNN, torch's 16-bit convolution is so slow that those layers are kept this many times smaller.
SLOW_DTYPE_SHARE = 30


class Shape(NamedTuple):
    """A layer and how it is called. A rate of None is a layer that is only accelerated."""

    batch: int
    channels: int
    filters: int
    size: Sizes
    kernel: Sizes
    stride: int
    padding: Sizes
    dilation: int
    groups: int
    channels_last: bool
    rate: float | None
    per: Per = "filter"
    dtype: str = "float32"
    bias: bool = False
    training: bool = True

    def problem(self) -> Problem:
        problem = describe(
            (self.batch, self.channels, *self.size),
            (self.filters, self.channels // self.groups, *self.kernel),
            self.per,
            (self.stride,) * len(self.size),
            self.padding,
            (self.dilation,) * len(self.size),
            self.groups,
            self.channels_last,
            getattr(torch, self.dtype),
            torch.device("cpu"),
        )
        return problem._replace(bias=self.bias, whole=self.rate is None)


def shapes(seed: int, count: int) -> Iterator[Shape]:
    rng = random.Random(seed)
    return itertools.islice(iter(lambda: random_shape(rng), None), count)


def random_shape(rng: random.Random) -> Shape:
    """Draw a layer of any rank: odd channel counts, maps from 1 to 700 pixels a side, and batches from 1 to 256."""
    # These are drawn once, or the shapes that are most often too large would be rare.
    kind = rng.choice(("dense", "dense", "dense", "depthwise", "depthwise", "grouped"))
    maps = rng.choice(("any",) * 5 + ("network",) * 2 + ("tiny", "dilated", "1-D", "3-D"))
    rate = rng.choice((0.1, 0.1, 0.1, 0.1, 0.5, 0.0, None, None))
    per: Per = "filter" if rate is None else rng.choice(("filter",) * 15 + ("sample",) * 4 + ("connection",))
    dtype = rng.choice(("float32",) * 7 + ("bfloat16", "bfloat16", "float16"))
    training = rng.random() < (0.25 if rate is None else 0.9)
    while True:
        shape = _random_layer(rng, kind, maps)
        if shape is None or (per == "sample" and shape.batch == 1):
            continue
        shape = shape._replace(rate=rate, per=per, dtype=dtype, training=training)
        if shape.channels == shape.groups and per == "connection":
            shape = shape._replace(per="filter")
        if max(shape.kernel) == 1 and rate is None:  # `accelerate` leaves these alone.
            shape = shape._replace(rate=0.0)
        if _is_small(shape.problem()) and not _breaks_baseline(shape.problem(), training):
            return shape


def _random_layer(rng: random.Random, kind: str, maps: str) -> Shape | None:
    """Return None if the kernel does not fit the map."""

    def spread(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def width(high: int) -> int:
        return spread(1, high) if rng.random() < 0.4 else 8 * spread(1, high // 8)

    if kind == "dense":
        groups, channels, filters = 1, width(768), width(768)
    elif kind == "depthwise":
        groups, channels, filters = width(1536), 1, rng.choice((1, 1, 1, 1, 2))
    else:
        groups, channels = spread(2, 64), spread(2, 64)
        filters = rng.choice((channels, channels, spread(1, 64)))
    side = rng.choice((3, 3, 3, 3, 3, 5, 5, 7, 1, 2, 4, *((9, 13, 31) if kind == "depthwise" else ())))
    kernel: Sizes = (side, side) if rng.random() < 0.9 else rng.choice(((1, side), (side, 1)))
    stride, dilation = rng.choice((1, 1, 1, 1, 1, 2, 2, side)), rng.choice((1,) * 9 + (2, 2, 6))
    height = spread(1, 4 if maps == "tiny" else 700)
    size: Sizes = (height, height if rng.random() < 0.7 or maps == "tiny" else spread(1, 700))
    if maps == "network":  # oneDNN is at its best on the sizes that networks have.
        side, stride, dilation = (
            rng.choice((3, 3, 5, 7, *((7, 9, 13, 27) if kind == "depthwise" else ()))),
            rng.choice((1, 1, 1, 2)),
            1,
        )
        size, kernel = (rng.choice((7, 7, 8, 14, 14, 16, 28, 32, 56, 112)),) * 2, (side, side)
        if kind == "dense":
            channels = 2 ** rng.randint(4, 9)
            filters = channels * rng.choice((1, 1, 2))
        elif kind == "depthwise":
            groups, filters = 16 * spread(2, 72), 1
        else:
            groups, channels = 2 ** rng.randint(1, 5), 2 ** rng.randint(2, 5)
            filters = channels
    if maps == "1-D":
        long = kind == "depthwise" and rng.random() < 0.5
        size, kernel = (spread(8, 16000),), (spread(9, 255) if long else side,)
    if maps == "3-D":
        side, stride, edge = min(side, 9), min(stride, 9), spread(2, 96)
        size = (edge if rng.random() < 0.5 else spread(1, 64), edge, edge)
        kernel = (side,) * 3 if rng.random() < 0.75 else rng.choice(((1, side, side), (side, 1, 1), (3, side, side)))
    if maps == "dilated" or (maps == "1-D" and rng.random() < 0.3):
        stride, dilation = 1, max(round(min(max(size) / 2, 512) ** math.sqrt(rng.random())), 2)
    reach = [dilation * (k - 1) for k in kernel]
    padding = tuple(each // 2 for each in reach) if rng.random() < 0.85 else (0,) * len(size)
    if any(s + 2 * p <= r for s, p, r in zip(size, padding, reach, strict=True)):
        return None
    batch = spread(1, 16 if maps == "3-D" else 256)
    layer = (batch, groups * channels, groups * filters, size, kernel, stride, padding, dilation, groups)
    # torch takes a single channel, or a single pixel, for contiguous, and so it does a 1-D input.
    channels_last = rng.random() < 0.5 and maps != "1-D" and groups * channels > 1 and max(size) > 1
    return Shape(*layer, channels_last, 0.0, bias=rng.random() < 0.3)


def _is_small(p: Problem) -> bool:
    share = 1 if aten.uses_onednn(p.dtype) else SLOW_DTYPE_SHARE
    outputs, weights = math.prod(p.output_shape), math.prod(p.weight_shape) * (p.batch if p.per == "sample" else 1)
    elements = outputs + math.prod(p.input_shape) + weights / (20 if p.per == "sample" else 1)
    return share * outputs * p.group_channels * p.taps <= MAX_MULTIPLICATIONS and elements <= MAX_ELEMENTS / share**0.5


def _breaks_baseline(p: Problem, training: bool) -> bool:
    """torch crashes, hangs or is wrong on these (see backends/aten.py), so there is nothing to compare with."""
    centre = p._replace(kernel_size=(1,) * p.rank)  # One per-sample baseline convolves with it alone.
    if training and p.per == "sample" and p.channels_last and aten.needs_channels_first(centre):
        return True
    return aten.is_faulty(p._replace(per="filter"), (training,) * 3)
