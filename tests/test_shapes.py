"""Shapes and memory: the geometry, layouts and aliasing that kernels tend to get wrong."""

import pytest
import torch
import torch.nn.functional as F

import sdc_fast
from sdc_fast import backends
from sdc_fast._dispatch import plan
from tests import harness
from tests.harness import Case

DENSE = Case(scale=True)
DEPTHWISE = Case(channels=6, filters=6, groups=6, scale=True)
dense_and_depthwise = pytest.mark.parametrize("base", [DENSE, DEPTHWISE], ids=["dense", "depthwise"])


@dense_and_depthwise
@pytest.mark.parametrize(
    ("geometry", "untouched"),
    [({"kernel": 3, "stride": 2}, [7]), ({"kernel": 2, "stride": 3}, [2, 5])],
    ids=["last row", "gaps"],
)
def test_rows_that_no_window_touches_get_a_zero_gradient(check, base, geometry, untouched):
    dx = check(base.but(size=8, padding=0, **geometry))[1]
    assert not dx[:, :, untouched].any()
    assert not dx[:, :, :, untouched].any()


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@dense_and_depthwise
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel": 1, "padding": 0},
        {"kernel": 2},
        {"kernel": 4},
        {"kernel": (1, 7), "padding": (0, 3)},
        {"kernel": (3, 5), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
        {"dilation": 2, "stride": 2},
        {"padding": 4, "size": (3, 2)},
        {"padding": "valid"},
        {"padding": "same", "kernel": (2, 4)},
        {"size": 3, "kernel": 7, "padding": 3},
        {"size": 1},
    ],
    ids=str,
)
def test_geometry(check, base, geometry):
    check(base.but(**geometry))


def test_a_tiny_map_under_a_huge_depthwise_kernel(check):
    check(Case(batch=1, channels=2, filters=2, groups=2, size=3, kernel=31, padding=15, radius=(15, 1)))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "case",
    [
        Case(channels=1, filters=17),
        Case(channels=3, filters=1),
        Case(channels=17, filters=65, size=(4, 3)),
        Case(channels=65, filters=3, size=(4, 3)),
        Case(channels=17, filters=17, groups=17, size=(4, 3)),
        Case(channels=3, filters=6, groups=3),
        Case(channels=4, filters=6, groups=2),
    ],
    ids=repr,
)
def test_channel_counts(check, case, layout):
    check(case.but(layout=layout))


@pytest.mark.usefixtures("full_size")
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "case",
    [
        Case(size=3, kernel=31, padding=15),
        Case(channels=65, filters=65, groups=65),
        Case(batch=4, channels=32, filters=32, size=16, radius=0.1, scale=True),
        Case(batch=2, channels=64, filters=144, size=(14, 9), stride=2, radius=0.5),
        Case(batch=2, channels=32, filters=48, size=(13, 18), mean=10.0),
        Case(batch=2, channels=48, filters=48, groups=48, size=(28, 17), kernel=7, padding=3, radius=0.1),
        Case(batch=1, channels=16, filters=16, groups=16, size=(20, 33), kernel=31, padding=15),
        Case(batch=4100, channels=16, filters=16, groups=16, size=2),
        Case(batch=66000, channels=1, filters=2, size=2),
    ],
    ids=repr,
)
def test_larger_problems(check, case, layout):
    """The last two pass 65,535, the limit of CUDA's y and z grid dimensions."""
    check(case.but(layout=layout))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes_are_those_of_conv2d(backend, device, padding_mode):
    options = {"kernel_size": (2, 3), "padding": "same", "padding_mode": padding_mode}
    layer = sdc_fast.SDConv2d(4, 6, **options, rate=1e-9, backend=backend, device=device)
    plain = torch.nn.Conv2d(4, 6, **options, dtype=torch.float64)
    plain.load_state_dict(layer.state_dict())
    x = harness.operands(Case(), device).x.requires_grad_()
    wide = x.detach().cpu().double().requires_grad_()
    y, wanted = layer(x), plain(wide)
    actual = (y, *torch.autograd.grad(y.square().sum(), (x, *layer.parameters())))
    wanted = (wanted, *torch.autograd.grad(wanted.square().sum(), (wide, *plain.parameters())))
    harness.assert_results(Case(), actual, wanted)


@pytest.mark.parametrize("per", ["filter", "sample"])
def test_an_empty_batch_gives_zero_gradients(check, per):
    y, dx, dw, db = check(Case(batch=0, per=per))
    assert (y.shape, dx.shape) == ((0, 6, 7, 6), (0, 4, 7, 6))
    assert not dw.any()
    assert not db.any()


def test_an_input_without_a_batch_dimension(check):
    assert check(Case(batch=None))[0].shape == (6, 7, 6)


@dense_and_depthwise
@pytest.mark.parametrize("layout", harness.LAYOUTS)
def test_every_operand_in_each_layout(check, base, layout):
    check(base.but(layout=layout, weight_layout=layout))


@dense_and_depthwise
@pytest.mark.parametrize(
    "layouts",
    [
        {"gradient_layout": "expanded"},
        {"gradient_layout": "channel_slice"},
        {"layout": "channels_last", "gradient_layout": "expanded"},
        {"layout": "channels_last", "gradient_layout": "transposed"},
        {"weight_layout": "channels_last"},
    ],
    ids=str,
)
def test_operands_whose_layouts_differ(check, base, layouts):
    check(base.but(**layouts))


@dense_and_depthwise
def test_a_strided_radius_bias_and_scale(backend, device, base):
    tensors = harness.operands(base, device)
    spread = {name: getattr(tensors, name).repeat_interleave(2)[1::2] for name in ("radius", "bias", "scale")}
    harness.assert_results(
        base, harness.run(backend, base, tensors._replace(**spread)), harness.expected(base, tensors)
    )


@pytest.mark.parametrize("dtype", harness.DTYPES, ids=str)
def test_one_grouped_channels_last_sample(check, dtype):
    """torch 2.14's own CPU weight gradient is wrong here."""
    check(Case(batch=1, groups=2, layout="channels_last", weight_layout="channels_last", dtype=dtype))


@pytest.mark.parametrize("per", ["sample", "connection", "both"])
@pytest.mark.parametrize(
    "case",
    [DENSE, DEPTHWISE.but(kernel=5, layout="channels_last"), DENSE.but(groups=2, stride=2, layout="channels_last")],
    ids=["dense", "depthwise", "grouped"],
)
def test_three_dimensional_radii(check, case, per):
    check(case.but(per=per))


def test_a_gradient_shared_with_a_residual_branch_and_an_output_changed_in_place(backend, device):
    case = Case(filters=4, radius=(1, 0, -1, 1))
    x, w, radius, bias, _, dy = harness.operands(case, device)

    def block(convolve, x, **keywords):
        x = x.detach().requires_grad_()
        y = convolve(x, w.to(x), radius.to(x.device), bias.to(x), padding=1, **keywords)
        assert not y._is_view()
        return torch.autograd.grad(F.relu_(y.add_(x)), x, dy.to(x))[0]

    wanted = block(sdc_fast.reference.conv2d, x.cpu().double())
    harness.assert_close(block(sdc_fast.conv2d, x, backend=backend), wanted, case.tolerance)


@pytest.mark.parametrize("backend", backends.NAMES)
@dense_and_depthwise
@pytest.mark.parametrize("needs", [(True, False, False), (False, True, False), (False, False, True)], ids=str)
def test_only_the_needed_gradients_are_computed(backend, device, base, needs):
    tensors, problem = harness.operands(base, device), harness.problem_of(base, device)
    backward = plan.bind_backward(problem, plan.first_choices(backend, problem), needs)
    gradients = backward(tensors.dy, tensors.x, tensors.w, *harness.encoded(tensors))
    assert tuple(gradient is not None for gradient in gradients) == needs
    harness.check(backend, base.but(needs=needs), device=device)


@pytest.mark.parametrize("backend", backends.NAMES)
@pytest.mark.parametrize("case", [DENSE, DEPTHWISE, DENSE.but(per="sample", layout="channels_last")], ids=repr)
def test_every_variant_that_tuning_may_pick(backend, device, require, case):
    require(case)
    assert harness.check_variants(backend, case, device=device)
