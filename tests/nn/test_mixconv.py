import pytest
import torch
from timm.layers import MixedConv2d

from sdc_fast import MixConv2d
from tests.nn.models import assert_same, images, on_each_backend, step


def middle(filters, size):
    margin = (filters.shape[-1] - size) // 2
    return filters[..., margin : margin + size, margin : margin + size]


@on_each_backend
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
        ({"backend": "fast"}, ValueError),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        MixConv2d(**{"channels": 6, **options})
