"""The direct depthwise kernels: groups in the lanes (`depthwise`), and pixels in the lanes (`planar`)."""

import random

import pytest
import torch

from sdc_fast.backends.cpu import launch
from tests import extremes, harness
from tests.backends.cpu import builds
from tests.harness import Case

LAST = {"layout": "channels_last", "weight_layout": "channels_last"}


def layer(channels, size, kernel, dilation=1, **fields):
    """A depthwise case, padded by half its kernel unless told otherwise."""
    padding = tuple(d * (k // 2) for k, d in zip(harness.pair(kernel), harness.pair(dilation), strict=True))
    fields = {"filters": channels, "groups": channels, "padding": padding, "scale": True, **fields}
    return Case(channels=channels, size=size, kernel=kernel, dilation=dilation, **fields)


def check(case, variant, threads):
    """However small the case, it is divided for this many threads."""
    with builds.replacing(launch.extension(), thread_counter=lambda problem: lambda: threads):
        harness.check("cpu", case, variant)


SLIDING = {
    **{f"{k}x{k} on {width} columns": layer(32, (9, width), k, **LAST) for k in (3, 5, 7) for width in (4, 7, 8, 29)},
    **{f"{k}x{k}, stride 2": layer(19, (10, 31), k, stride=2, **LAST) for k in (2, 3, 4, 5, 7, 9)},
    **{f"13x13 on {size}": layer(19, size, 13) for size in ((7, 7), (1, 1), (9, 3), (2, 8))},
    "narrow, with fewer outputs": layer(16, 7, 9, padding=2, **LAST),
    "narrow, with more outputs": layer(16, 5, 8, padding=4, **LAST),
    "sorted": layer(50, (20, 28), 7, radius=0.5),
    "per sample": layer(35, 14, 7, batch=3, per="sample", **LAST),
    "multiplier": layer(19, 9, 3, filters=38, **LAST),
    "narrow groups side by side": layer(140, (5, 9), 3, filters=70, groups=35, **LAST),
    "narrow groups": layer(57, 9, 3, filters=38, groups=19, per="connection"),
    "rows a dilation apart": layer(3, (75, 61), 3, dilation=9, batch=1),
    "the same, in place": layer(16, (75, 61), 3, dilation=(7, 2), batch=1, padding=(3, 0), **LAST),
    "the same, much padding": layer(3, (70, 61), 3, dilation=8, batch=1, padding=19),
    "a long, dilated row": layer(3, (1, 9000), (1, 3), dilation=(1, 1500), batch=1),
    "input gradient alone": layer(19, 14, 5, needs=(True, False, False)),
    "weight gradient alone": layer(19, 14, 5, needs=(False, True, True)),
}
# Small images go several at once, the narrowest have windows of their own, and tall ones are taken column by column.
SLIDING |= {
    **{f"{k}x{k} on {n}x{n}": layer(35, n, k, batch=13, **LAST) for n in (1, 2, 3, 4) for k in (3, 9)},
    "tiny, staged": layer(35, 3, 5, batch=13, dtype=torch.float16),
    "tiny, per sample": layer(35, 2, 3, batch=13, per="sample", **LAST),
    "tiny narrow groups": layer(76, 3, 3, filters=38, groups=19, batch=13, **LAST),
    **{f"tall, {width} columns": layer(19, (31, width), (7, 4), **LAST) for width in (1, 2, 5)},
    "tall, strided": layer(19, (31, 5), (5, 3), stride=2),
    "tall, dilated": layer(19, (31, 3), (5, 2), dilation=(3, 2), **LAST),
    **{f"the rest of a row of {width}": layer(16, (3, width), 5, **LAST) for width in (9, 10, 17, 21, 23)},
    **{f"{k} columns a dilation apart": layer(19, (6, 47), k, dilation=(1, 3), **LAST) for k in (2, 4, 5, (3, 9))},
    "several passes on a block that overlaps": layer(19, (9, 37), (3, 7), stride=2, dilation=2, **LAST),
    "crowded pixels, dilated": layer(256, (9, 5), 3, dilation=3, batch=1, **LAST),
}
# Windows of up to 3x3 taps have kernels of their own, and a last block of channels that overlaps the one before.
SLIDING |= {
    **{
        f"3x3, stride {stride}, {str(dtype)[6:]}": layer(35, (17, 10), 3, stride=stride, dtype=dtype, **LAST)
        for stride in (1, 2)
        for dtype in launch.DTYPES
    },
    **{f"3x3, padding {p}": layer(19, (12, 9), 3, stride=2, padding=p, **LAST) for p in (0, 2, 5)},
    **{f"{k} in bfloat16": layer(17, (6, 7), k, dtype=torch.bfloat16, **LAST) for k in (1, 2, (1, 3), (3, 2))},
    **{f"3x3 on crowded pixels, stride {s}": layer(512, (9, 5), 3, stride=s, batch=1, **LAST) for s in (1, 2)},
    "3x3 on rows longer than a sum": layer(16, (5, 1100), 3, batch=1, **LAST),
    "3x3 per sample": layer(35, 9, 3, batch=3, per="sample", dtype=torch.float16, **LAST),
    "3x3, dilated": layer(19, (13, 17), 3, dilation=(2, 3), **LAST),
    "3x3, dilated, some inputs unread": layer(19, 9, 3, dilation=4, padding=0, dtype=torch.bfloat16, **LAST),
    "3x3 windows of a dilated kernel": layer(19, (15, 17), 5, dilation=3, radius=1, padding=1),
    **{f"3x3 on few channels, {str(dtype)[6:]}": layer(5, (9, 8), 3, dtype=dtype, **LAST) for dtype in launch.DTYPES},
    "3x3 on one channel": layer(1, (19, 12), 3, stride=2),
    "3x3, staged": layer(35, (9, 11), 3, stride=2),
    "3x3 with an expanded gradient": layer(35, 9, 3, gradient_layout="expanded", **LAST),
    "3x3, input gradient alone": layer(19, 14, 3, needs=(True, False, False), **LAST),
    "3x3, weight gradient alone": layer(19, 14, 3, needs=(False, True, True), **LAST),
    "3x3 windows of a larger kernel": layer(35, (9, 12), 7, radius=1, **LAST),
    "the same, strided and unpadded": layer(35, (11, 12), 5, radius=1, stride=2, padding=0, **LAST),
}
# Channels-last maps are sorted a few blocks at a time, if that skips as much as it does here.
PRUNED = {"radius": (4, 1, 0, -1, 2, 1, 1, 1), **LAST}
SLIDING |= {
    **{f"shuffled, {channels} channels": layer(channels, (12, 13), 9, **PRUNED) for channels in (64, 83, 96, 112)},
    **{f"shuffled, {str(dtype)[6:]}": layer(83, (12, 13), 9, dtype=dtype, **PRUNED) for dtype in launch.DTYPES[1:]},
    "shuffled, stride 2": layer(64, (25, 27), 13, stride=2, batch=1, **PRUNED | {"radius": (6, *[0] * 7)}),
    "shuffled, in regions": layer(96, (70, 30), 9, batch=1, **PRUNED),
}
PLANAR = {
    **{f"1-D, {k} taps": layer(3, (1, 150), (1, k)) for k in (2, 3, 9, 17, 31, 32, 70)},
    **{f"3x3 on {width} columns": layer(3, (5, width), 3) for width in (1, 3, 8, 16, 17)},
    "causal": layer(5, (1, 64), (1, 4), padding=(0, 3)),
    "shorter than the kernel": layer(5, (1, 5), (1, 31)),
    "tiles along a row": layer(2, (1, 5000), (1, 19), batch=1),
    "tiles along both axes": layer(1, (9, 1500), (3, 5), batch=1, padding=(0, 7)),
    "dilated": layer(3, (11, 40), 3, dilation=(2, 7)),
    "per sample": layer(5, (1, 40), (1, 21), batch=3, per="sample"),
    "bfloat16": layer(5, (6, 21), 5, dtype=torch.bfloat16),
    "float16": layer(5, (1, 37), (1, 19), dtype=torch.float16, layout="offset"),
    "pixels apart": layer(5, (6, 21), 3, layout="strided"),
    "an expanded gradient": layer(5, (6, 21), 3, gradient_layout="expanded"),
    "input gradient alone": layer(5, (1, 40), (1, 21), needs=(True, False, False)),
    "weight gradient alone": layer(5, (1, 40), (1, 21), needs=(False, True, True)),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", SLIDING.values(), ids=SLIDING)
def test_groups_in_the_lanes(case, threads):
    check(case, "depthwise", threads)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("case", PLANAR.values(), ids=PLANAR)
def test_pixels_in_the_lanes(case, threads):
    check(case, "planar", threads)


@pytest.mark.parametrize(
    ("case", "batch"),
    [
        *((layer(32, 56, k, **layout), 64) for k in (3, 5) for layout in ({}, LAST)),
        (layer(32, 56, 5, stride=2, **LAST), 96),
        (layer(32, 6, 5, **LAST), 4000),
        (layer(48, 28, 5, radius=(2,) * 24 + (1,) * 24, **LAST), 128),
    ],
    ids=["3x3", "3x3, in place", "5x5", "5x5, in place", "strided", "small images", "two radii"],
)
def test_maps_too_large_for_the_caches_give_what_their_samples_give_alone(case, batch):
    """Only such maps are prefetched, and only their results are written past the caches."""
    case = case.but(batch=1)
    one = harness.operands(case)
    memory_format = torch.channels_last if case.layout == "channels_last" else torch.contiguous_format
    many = {
        name: getattr(one, name).expand(batch, -1, -1, -1).contiguous(memory_format=memory_format)
        for name in ("x", "dy")
    }
    wanted = extremes.run("cpu", case, one, "depthwise")
    found = extremes.run("cpu", case.but(batch=batch), one._replace(**many), "depthwise")
    for result, value in zip(found[:2], wanted, strict=False):
        harness.assert_close(result, value.expand_as(result), 1e-6)
    harness.assert_close(found[2], batch * wanted[2], case.tolerance)


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        (layer(2, (1, 4100), (1, 4001), batch=1, padding=0, radius=9999, scale=False), "depthwise"),
        (layer(2, 52, 51, batch=1, padding=0, radius=99, scale=False), "depthwise"),
        (layer(16, (7, 4000), 3, batch=1, radius=1, **LAST), "depthwise"),
        (layer(1, (1, 60_000), (1, 3), batch=8, radius=1), "planar"),
    ],
    ids=["1-D", "2-D", "3x3", "planar"],
)
def test_long_sums_of_equal_terms_stay_within_tolerance(case, variant):
    tensors = harness.operands(case)
    tensors.x.fill_(0.1), tensors.w.fill_(0.7), tensors.dy.fill_(0.3)
    harness.assert_results(case, extremes.run("cpu", case, tensors, variant), harness.expected(case, tensors))


@pytest.mark.parametrize(
    "case",
    [layer(19, (9, 21), 7), layer(16, (9, 21), 7, per="sample", **LAST), layer(19, (9, 21), 3, **LAST)],
    ids=["", "last", "3x3"],
)
def test_an_overflowed_float16_gradient_of_an_empty_filter_reaches_only_its_bias(case):
    case = case.but(dtype=torch.float16, radius=(3, -1))
    tensors = harness.operands(case)
    wanted = harness.expected(case, tensors)
    empty = (tensors.radius < 0).view(-1, case.filters).expand(case.batch, -1)
    tensors.dy[empty] = torch.inf
    for variant in extremes.variants(case):
        if variant in ("depthwise", "planar", "fft"):
            _, dx, dw, db = extremes.run("cpu", case, tensors, variant)
            harness.assert_close(dx, wanted[1], case.tolerance, variant)
            harness.assert_close(dw, wanted[2], case.tolerance, variant)
            assert torch.equal(db.isinf(), empty.any(0)), variant


@pytest.mark.parametrize("count", [25, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_random_layers(count):
    rng = random.Random(count)
    for _ in range(count):
        channels = rng.choice((1, 3, 8, 16, 19, 32, 40))
        case = harness.random_case(rng, channels=channels, filters=channels, groups=channels)
        case = harness.acceptable("cpu", case, "cpu")
        for variant in {"depthwise", "planar"} & set(extremes.variants(case)):
            check(case, variant, rng.choice((1, 2, 5)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [1, 2, (1, 3), 3], ids=str)
def test_a_window_that_is_filled_up_with_zeros_keeps_a_nan_in_its_own_sample(kernel, stride, dtype):
    options = {"kernel": kernel, "stride": stride, "dtype": dtype, "layout": "channels_last"}
    case = Case(batch=3, channels=24, filters=24, groups=24, size=(8, 9), padding=0, radius=1, **options)
    tensors = harness.operands(case)
    wanted = harness.expected(case, tensors)
    tensors.x[1] = tensors.dy[1] = torch.nan
    problem, radii = harness.problem_of(case), harness.encoded(tensors)
    y = launch.plan_forward(problem, "depthwise")(tensors.x, tensors.w, tensors.bias, *radii)
    backward = launch.plan_backward(problem, ("depthwise",) * 2, (True, True, False))
    for found, value in zip((y, backward(tensors.dy, tensors.x, tensors.w, *radii)[0]), wanted, strict=False):
        harness.assert_close(found[::2], value[::2], case.tolerance)
