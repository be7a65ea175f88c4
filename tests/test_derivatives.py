"""First and second derivatives, in reverse and forward mode, and the transforms of torch.func."""

import functools

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import sdc_fast
from sdc_fast import backends
from tests import harness
from tests.harness import Case

SMALL = Case(batch=2, channels=2, filters=3, size=(3, 2), scale=True, dtype=torch.float64)
CASES = {
    "dense": SMALL,
    "depthwise": SMALL.but(channels=3, groups=3, stride=(2, 1), layout="channels_last"),
    "per sample": SMALL.but(per="sample"),
}
KERNEL_BACKENDS = [name for name in backends.NAMES if name != "masked"]


def function_and_leaves(case, device, convolve):
    x, w, radius, bias, scale, _ = harness.operands(case, device)

    def function(x, w, bias):
        return convolve(x, w, radius.to(x.device), bias, **case.options, ring_scale=scale.to(x.device))

    return function, tuple(t.nan_to_num().requires_grad_() for t in (x, w, bias))


@pytest.fixture(params=CASES.values(), ids=CASES.keys())
def checkable(request, backend, device, require):
    """A function, its inputs and gradcheck's options, in float64 where the backend takes it."""
    require(request.param.but(dtype=torch.float32))
    case, slow = request.param, harness.simulated(backend)
    options = {"fast_mode": slow, "check_undefined_grad": not slow, "nondet_tol": 0 if device.type == "cpu" else 1e-5}
    if harness.allowed_refusal(backend, case, device):
        # The function is linear in each input, so a step of 1 is exact and keeps float32's rounding small.
        case, options = case.but(dtype=torch.float32), options | {"eps": 1, "atol": 1e-4}
    options["check_batched_grad"] = backend not in KERNEL_BACKENDS
    torch.manual_seed(0)
    return *function_and_leaves(case, device, functools.partial(sdc_fast.conv2d, backend=backend)), options


@pytest.mark.filterwarnings("ignore:Input #.* not a double precision")
def test_gradcheck(checkable):
    function, leaves, options = checkable
    assert gradcheck(function, leaves, check_forward_ad=True, **options)


@pytest.mark.filterwarnings("ignore:Input #.* not a double precision")
def test_gradgradcheck(checkable, request):
    function, leaves, options = checkable
    if request.node.callspec.params["checkable"] is not SMALL:  # Second derivatives reuse the same three passes.
        request.getfixturevalue("full_size")
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, **options)


def tangent_of_the_weight_alone(function, x, w, bias):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(x, forward_ad.make_dual(w, w.cos()), bias)).tangent


def gradient_of_a_penalty(function, x, w, bias):
    (dx,) = torch.autograd.grad(function(x, w, bias).square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), w)[0]


def weight_gradient(function, x, w, bias):
    return torch.func.grad(lambda w: function(x, w, bias).square().sum())(w)


def gradient_of_each_sample(function, x, w, bias):
    return torch.func.vmap(lambda sample: weight_gradient(function, sample, w, bias))(x)


def ensemble(function, x, w, bias):
    return torch.func.vmap(function, (None, 0, None))(x, torch.stack([w, w.cos()]), bias)


def forward_jacobian(function, x, w, bias):
    return torch.func.jacfwd(function, 1)(x, w, bias)


def assert_derived_alike(derive, backend, device):
    case = SMALL.but(dtype=torch.float32)
    function, leaves = function_and_leaves(case, device, functools.partial(sdc_fast.conv2d, backend=backend))
    reference, _ = function_and_leaves(case, device, sdc_fast.reference.conv2d)
    actual = derive(function, *leaves)
    harness.assert_close(actual, derive(reference, *(t.cpu().double() for t in leaves)), case.tolerance)


@pytest.mark.parametrize("derive", [tangent_of_the_weight_alone, gradient_of_a_penalty])
def test_higher_derivatives_match_the_reference(backend, device, derive):
    assert_derived_alike(derive, backend, device)


@pytest.mark.parametrize("backend", ["auto", "masked"])
@pytest.mark.parametrize("derive", [weight_gradient, gradient_of_each_sample, ensemble, forward_jacobian])
def test_transforms_match_the_reference(backend, device, derive):
    assert_derived_alike(derive, backend, device)


def test_a_named_backend_refuses_transforms_of_the_whole_kernel_too():
    with pytest.raises(RuntimeError, match=r"backend='cpu' cannot run under a torch\.func transform"):
        torch.func.vmap(lambda x: sdc_fast.conv2d(x, torch.ones(1, 1, 3, 3), None, backend="cpu"))(
            torch.ones(2, 1, 3, 3)
        )


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@pytest.mark.parametrize("derive", [weight_gradient, ensemble])
def test_a_named_backend_refuses_transforms(backend, device, derive):
    with pytest.raises(RuntimeError, match=rf"backend='{backend}' cannot run under a torch\.func transform"):
        assert_derived_alike(derive, backend, device)
