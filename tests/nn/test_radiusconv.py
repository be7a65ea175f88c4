import copy
import pickle

import pytest
import torch
from torch import nn

import sdc_fast
from sdc_fast import RadiusConv2d
from tests.nn.models import assert_same, draws_random_numbers, images, step

RADII = [2, 0, 1, -1, 1, 9, -5, 0]
OPTIONS = [
    {"kernel_size": 5, "padding": 2},
    {"kernel_size": 5, "stride": 2, "groups": 8, "bias": False},
    {"kernel_size": (4, 5), "padding": "same", "dilation": (2, 1), "groups": 2},
    {"kernel_size": (1, 7), "padding": (0, 1), "padding_mode": "reflect", "groups": 4},
]
X = images(2, 8)
pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same'", "ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning"
)


def reference(layer, x, radius=RADII):
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = nn.functional.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode), 0
    options = (layer.bias, layer.stride, padding, layer.dilation, layer.groups)
    return sdc_fast.reference.conv2d(x, layer.weight, torch.tensor(radius, device=x.device), *options)


def assert_uses(layer, radius, x=X):
    assert_same(step(layer, x), step(layer, x, forward=lambda x: reference(layer, x, radius)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_uses_the_chosen_radii_in_both_modes(options, training):
    layer = RadiusConv2d(8, 8, **options, radius=RADII).train(training)
    assert_uses(layer, RADII)
    assert not draws_random_numbers(layer, X)


def test_every_backend_reads_the_radii(backend, device):
    layer = RadiusConv2d(4, 8, 3, padding=1, radius=RADII, backend=backend, device=device)
    assert_uses(layer, RADII, images(3, 4, device=device))


def test_a_plain_checkpoint_loads_and_the_kernel_is_whole():
    plain, layer = nn.Conv2d(8, 8, 5), RadiusConv2d(8, 8, 5)
    assert layer.load_state_dict(plain.state_dict(), strict=False).missing_keys == ["radius"]
    assert torch.equal(dict(layer.named_buffers())["radius"], torch.full((8,), 2))
    assert_same(step(layer, X), step(plain, X))


def replace_buffer(layer):
    layer._buffers["radius"] = torch.tensor(RADII)


EDITS = {
    "a list": lambda layer: setattr(layer, "radius", RADII),
    "a tensor": lambda layer: setattr(layer, "radius", torch.tensor(RADII, dtype=torch.int8)),
    "in place": lambda layer: layer.radius.copy_(torch.tensor(RADII)),
    "through data": lambda layer: layer.radius.data.copy_(torch.tensor(RADII)),
    "loaded": lambda layer: layer.load_state_dict({"radius": torch.tensor(RADII)}, strict=False),
    "assigned": lambda layer: layer.load_state_dict({"radius": torch.tensor(RADII)}, strict=False, assign=True),
    "swapped by a loader": replace_buffer,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_the_next_export_and_the_next_call(edit):
    layer = RadiusConv2d(8, 8, 5, radius=1)
    layer(X)
    layer = copy.deepcopy(layer)
    EDITS[edit](layer)
    assert_same([torch.export.export(layer, (X,)).module()(X)], [reference(layer, X)])
    assert layer.radius.dtype == torch.int64
    assert_uses(layer, RADII)


def test_an_edit_reaches_the_next_strict_export():
    layer = RadiusConv2d(8, 8, 5)
    for radius in (1, 0):
        layer.radius.fill_(radius)
        assert_same([torch.export.export(layer, (X,), strict=True).module()(X)], [reference(layer, X, [radius] * 8)])


def test_an_edit_before_backward_leaves_it_alone():
    layer = RadiusConv2d(8, 8, 5, radius=RADII, backend="cpu")
    wanted = step(layer, X)
    assert_same(step(layer, X, before_backward=layer.radius.zero_), wanted, 0)


def test_one_compiled_graph_serves_all_radii():
    layer = RadiusConv2d(8, 8, 5, backend="cpu")
    forward = torch.compile(layer, backend="aot_eager", fullgraph=True)
    forward(X)
    layer.radius = RADII
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same([forward(X)], [reference(layer, X)])


@pytest.mark.parametrize("how", ["export", "strict export", "trace", "fx"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_exports_as_standard_convolutions(options, how):
    layer = RadiusConv2d(8, 8, **options, radius=RADII, backend="cpu")
    if how == "trace":
        exported = torch.jit.trace(layer, X)
    elif how == "fx":
        exported = torch.fx.symbolic_trace(layer)
    else:
        shapes = ({0: torch.export.Dim("batch")},)
        exported = torch.export.export(layer, (X,), dynamic_shapes=shapes, strict=how != "export").module()
    assert_same([exported(images(3, 8))], [reference(layer, images(3, 8))])


@pytest.mark.parametrize(
    ("radius", "groups", "kernels"),
    [
        (RADII, 1, [(2, 8, 5, 5), (2, 8, 3, 3), (2, 8, 1, 1)]),
        (RADII, 8, [(2, 1, 5, 5), (2, 1, 3, 3), (2, 1, 1, 1)]),
        (1, 2, [(8, 4, 3, 3)]),
        (-1, 1, []),
    ],
)
def test_no_exported_convolution_is_larger_than_its_filters_need(radius, groups, kernels):
    layer = RadiusConv2d(8, 8, 5, groups=groups, radius=radius)
    program = torch.export.export(layer, (X,))
    convolutions = [node for node in program.graph.nodes if str(node.target) == "aten.conv2d.default"]
    assert [node.args[1].meta["val"].shape for node in convolutions] == kernels
    assert_same([program.module()(X)], [layer(X)])


@pytest.mark.parametrize("assign", [False, True])
def test_radii_survive_the_meta_device(assign):
    with torch.device("meta"):
        layer = RadiusConv2d(8, 8, 5, radius=RADII)
    layer = layer if assign else layer.to_empty(device="cpu")
    layer.load_state_dict(nn.Conv2d(8, 8, 5).state_dict(), strict=False, assign=assign)
    assert_uses(pickle.loads(pickle.dumps(layer)), RADII)


@pytest.mark.parametrize(
    ("radius", "error"), [(1.5, TypeError), ([1.0] * 8, TypeError), ("2", TypeError), ([1, 2], ValueError)]
)
def test_a_bad_radius_is_named_and_changes_nothing(radius, error):
    layer = RadiusConv2d(8, 8, 5, radius=1)
    with pytest.raises(error, match="radius"):
        layer.radius = radius
    assert layer.radius.tolist() == [1] * 8
    with pytest.raises(ValueError, match="backend"):
        RadiusConv2d(8, 8, 5, backend="fast")
