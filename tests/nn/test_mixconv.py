import pytest
import torch
from timm.layers import Conv2dSame, MixedConv2d, StdConv2d
from timm.layers.conv2d_same import Conv2dSameExport
from torch import nn

from sdc_fast import MixConv2d, accelerate, convert
from tests.nn.models import assert_same, draws_random_numbers, images, on_cpu_backends, step


def middle(filters, size):
    margin = (filters.shape[-1] - size) // 2
    return filters[..., margin : margin + size, margin : margin + size]


@on_cpu_backends
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("channels", "sizes", "stride"), [(11, [3, 5, 7], 1), (19, [9, 1, 3, 5], 2), (4, [3], 1)])
def test_equals_timm(channels, sizes, stride, training, backend):
    theirs = MixedConv2d(channels, channels, sizes, stride, depthwise=True, bias=True)
    ours = MixConv2d(channels, sizes, stride, backend=backend).train(training)
    assert ours.splits == theirs.splits
    with torch.no_grad():
        ours.weight.fill_(torch.nan)
        ours.bias.copy_(torch.cat([conv.bias for conv in theirs.values()]))
        for filters, size, conv in zip(ours.weight.split(ours.splits), sizes, theirs.values(), strict=True):
            middle(filters, size).copy_(conv.weight)
    x = images(2, channels, (9, 8))
    (y, dx, dw, db), (wanted_y, wanted_dx, *wanted) = step(ours, x), step(theirs, x)
    assert_same([y, dx, db], [wanted_y, wanted_dx, torch.cat(wanted[1::2])])
    assert_same(list(map(middle, dw.split(ours.splits), sizes)), wanted[::2])
    assert dw.count_nonzero() == sum(gradient.count_nonzero() for gradient in wanted[::2])


def depthwise(channels, size, kind=nn.Conv2d, **options):
    return kind(channels, channels, size, groups=channels, **options)


def assert_equals_side_by_side(mix, layers, x):
    def side_by_side(x):
        parts = x.split([layer.in_channels for layer in layers], -3)
        return torch.cat([layer(part) for layer, part in zip(layers, parts, strict=True)], -3)

    y, dx, dw, *_ = step(mix, x)
    assert_same([y, dx], step(nn.ModuleList(layers), x, forward=side_by_side)[:2])
    assert_same(list(map(middle, dw.split(mix.splits), mix.kernel_sizes)), [layer.weight.grad for layer in layers])


@pytest.mark.parametrize("padding", ["", "same"])
@pytest.mark.parametrize(
    ("sizes", "stride", "dilation"),
    [([3, 5, 7], 1, 1), ([3, 5, 7], 2, 1), ([5, 3], 1, 2), ([3, 5], 2, 2), ([5, 1, 3], 2, 1), ([3, 7], 4, 1)],
)
def test_from_convs_takes_timms_layers(sizes, stride, dilation, padding):
    theirs = MixedConv2d(11, 11, sizes, stride, padding, dilation, depthwise=True)
    mix = MixConv2d.from_convs(theirs.values())
    for size in ((8, 9), (11, 10), (2, 1)):
        x = images(2, 11, size)
        assert_equals_side_by_side(mix, list(theirs.values()), x)
        assert_same([mix._size_by_size(x)], [theirs(x)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: [depthwise(2, 3, padding=(0, 1), stride=(2, 1)), depthwise(9, 5, padding=(1, 2), stride=(2, 1))],
        lambda: [depthwise(3, 5, padding="same", dilation=(2, 1)), depthwise(1, 1, dilation=(2, 1), bias=False)],
        lambda: [depthwise(4, 5, padding="valid")],
        lambda: [depthwise(4, 3, Conv2dSame), depthwise(2, 5, padding=2)],
        lambda: [depthwise(4, size, Conv2dSameExport, stride=2) for size in (3, 5)],
        lambda: [accelerate(depthwise(4, size, Conv2dSame, stride=2), backend="cpu") for size in (3, 5)],
        lambda: [convert(depthwise(5, size, padding=size // 2)).eval() for size in (3, 5)],
    ],
)
def test_from_convs_takes_any_layers_that_sit_side_by_side(make):
    layers = make()
    assert not draws_random_numbers(MixConv2d.from_convs, layers)
    mix = MixConv2d.from_convs(layer for layer in layers)
    assert_equals_side_by_side(mix, layers, images(2, mix.channels, (8, 9)))


def test_from_convs_keeps_dtype_device_mode_and_freezing():
    with torch.device("meta"):
        theirs = MixedConv2d(8, 8, [3, 5], 2, "same", depthwise=True).double().eval().requires_grad_(False)
    mix = MixConv2d.from_convs(theirs.values())
    assert mix.weight.is_meta and mix.weight.dtype == torch.float64
    assert not mix.training and not mix.weight.requires_grad
    assert repr(mix) == "MixConv2d(8, kernel_sizes=(3, 5), stride=(2, 2), bias=False, padding='same')"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [], ValueError, "at least one"),
        (lambda: depthwise(4, 3), TypeError, "iterable"),
        (lambda: MixedConv2d(8, 8, [3, 5], depthwise=True), TypeError, "values"),
        (lambda: [depthwise(4, 3), nn.Conv2d(4, 4, 3)], ValueError, r"layers\[1\] must be depthwise"),
        (lambda: [depthwise(4, 4)], ValueError, "odd"),
        (lambda: [depthwise(4, (3, 5))], ValueError, "square"),
        (lambda: [depthwise(4, 3, padding_mode="reflect")], ValueError, "padding_mode"),
        (lambda: [depthwise(4, 3), depthwise(4, 5)], ValueError, "padding"),
        (lambda: [depthwise(4, 3, Conv2dSame, stride=2), depthwise(4, 3, stride=2, padding=1)], ValueError, "padding"),
        (lambda: [depthwise(4, 3), depthwise(4, 3, stride=2)], ValueError, "stride"),
        (lambda: [depthwise(4, 3), depthwise(4, 3, dilation=2)], ValueError, "dilation"),
        (lambda: [depthwise(4, 3, StdConv2d)], ValueError, "StdConv2d"),
    ],
)
def test_from_convs_says_what_does_not_fit(make, error, message):
    with pytest.raises(error, match=message):
        MixConv2d.from_convs(make())


def test_every_backend_reads_the_radii(backend, device):
    layers = [depthwise(2, size, padding=size // 2, device=device) for size in (3, 5)]
    mix = MixConv2d.from_convs(layers)
    mix.backend = backend
    assert_equals_side_by_side(mix, layers, images(2, 4, device=device))


def test_each_filter_is_initialised_by_its_own_size():
    torch.manual_seed(0)
    layer = MixConv2d(900)
    for filters, bias, size in zip(layer.weight.split(300), layer.bias.split(300), (3, 5, 7), strict=True):
        assert filters.count_nonzero() == middle(filters, size).count_nonzero() == 300 * size**2
        assert 0.95 / size < filters.abs().max() <= 1 / size
        assert 0.95 / size < bias.abs().max() <= 1 / size


def test_only_parameters_are_stored():
    assert list(MixConv2d(6).state_dict()) == ["weight", "bias"]
    assert list(MixConv2d(6, bias=False).state_dict()) == ["weight"]
    assert repr(MixConv2d(6, bias=False)) == "MixConv2d(6, kernel_sizes=(3, 5, 7), stride=(1, 1), bias=False)"


def test_unbatched_input():
    layer, x = MixConv2d(6), images(1, 6)
    assert_same([layer(x[0])], [layer(x)[0]])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"kernel_sizes": (3, 4)}, ValueError),
        ({"kernel_sizes": (-1,)}, ValueError),
        ({"kernel_sizes": ()}, ValueError),
        ({"kernel_sizes": 3}, TypeError),
        ({"kernel_sizes": (3.0,)}, TypeError),
        ({"channels": 2}, ValueError),
        ({"stride": 0}, ValueError),
        ({"dilation": (1, 0)}, ValueError),
        ({"padding": -1}, ValueError),
        ({"padding": "full"}, ValueError),
        ({"backend": "fast"}, ValueError),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        MixConv2d(**{"channels": 6, **options})
