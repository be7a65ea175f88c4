"""Tensors whose memory is not their value, or not what was planned for: each operand of each pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks

import sdc_fast
from sdc_fast import backends
from tests import harness
from tests.harness import Case

CASE = Case(radius=(1, 0, 1), scale=True)
on_kernels = pytest.mark.parametrize("backend", [name for name in backends.NAMES if name != "masked"])


def negated_lazily(tensor):
    """Return the same value over memory that holds its negative."""
    view = torch.complex(torch.zeros_like(tensor), -tensor).conj().imag
    assert view.is_neg()
    return view


def zero_without_memory(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def escaped_from_a_transform(tensor):
    """Return the same value in a wrapper that has no storage."""
    kept = []
    torch.func.grad(lambda t: kept.append(t) or t.sum())(tensor)
    return kept[0]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("operand", ["x", "w", "bias", "scale", "dy"])
def test_an_operand_with_the_negative_bit(backend, device, operand):
    tensors = harness.operands(CASE, device)
    wanted = harness.expected(CASE, tensors)
    for each in (tensors, tensors._replace(**{operand: negated_lazily(getattr(tensors, operand))})):
        harness.assert_results(CASE, harness.run(backend, CASE, each), wanted)


@on_kernels
@pytest.mark.parametrize("operand", ["x", "w", "radius", "bias", "scale", "dy"])
def test_an_operand_that_is_zero_and_has_no_memory(backend, device, operand):
    tensors = harness.operands(CASE, device)
    harness.run(backend, CASE, tensors)
    zeros = tensors._replace(**{operand: torch.zeros_like(getattr(tensors, operand))})
    actual = harness.run(backend, CASE, tensors._replace(**{operand: zero_without_memory(getattr(tensors, operand))}))
    harness.assert_results(CASE, actual, harness.expected(CASE, zeros))


def sign(conv, x):
    return conv(x).sgn().sum()


def penalty_after_l1_loss(conv, x):
    y = conv(x)
    (dx,) = torch.autograd.grad(F.l1_loss(y, torch.ones_like(y)), x, create_graph=True)
    return dx.square().sum()


def imaginary_part_of_an_inverse_fft(conv, x):
    return conv(torch.fft.ifft(x).imag).sin().sum()


def conjugate(conv, x):
    y = conv(x)
    return (torch.complex(torch.ones_like(y), y).conj() * (1 + 2j)).real.square().sum()


def tangent_of_a_sign(conv, x):
    with forward_ad.dual_level():
        primal, tangent = forward_ad.unpack_dual(conv(forward_ad.make_dual(x, x.cos()).sgn()))
    return (primal + tangent).square().sum()


@pytest.mark.parametrize(
    "program", [sign, penalty_after_l1_loss, imaginary_part_of_an_inverse_fft, conjugate, tangent_of_a_sign]
)
def test_ordinary_programs_that_make_such_tensors(backend, device, program):
    torch.manual_seed(0)
    plain = nn.Conv2d(4, 6, 3, padding=1)
    ours = sdc_fast.convert(copy.deepcopy(plain).to(device), 0, include="*", backend=backend)
    x = harness.operands(CASE).x

    def gradients(conv, x):
        leaves = (x.requires_grad_(), *conv.parameters())
        return torch.autograd.grad(program(conv, x), leaves, materialize_grads=True)

    for found, wanted in zip(
        gradients(ours, x.to(device, copy=True)), gradients(plain.double(), x.double()), strict=True
    ):
        harness.assert_close(found, wanted, CASE.tolerance)


def free(tensor):
    tensor.untyped_storage().resize_(0)


def shrink(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - 4)


def widen(tensor):
    tensor.data = tensor.data.double()


def narrow(tensor):
    tensor.data = tensor.data[:1].clone()


def started(backend, device, convolve=sdc_fast.conv2d):
    """Run one whole step, so that every plan is bound. Return the operands, and a second forward pass."""
    tensors = harness.operands(CASE, device)
    x, w, radius, bias, scale, dy = tensors

    def forward():
        return convolve(
            x.requires_grad_(), w.requires_grad_(), radius, bias, padding=1, ring_scale=scale, backend=backend
        )

    torch.autograd.grad(forward(), (x, w), dy)
    return tensors, forward


@on_kernels
@pytest.mark.parametrize("damage", [free, shrink])
@pytest.mark.parametrize(("operand", "name"), [("x", "input"), ("w", "weight"), ("bias", "bias")])
def test_a_storage_that_is_too_small_for_the_forward_pass(backend, device, damage, operand, name):
    tensors, forward = started(backend, device)
    damage(getattr(tensors, operand))
    with pytest.raises(RuntimeError, match=f"{name} has been freed or shrunk"):
        forward()


@on_kernels
@pytest.mark.parametrize(
    ("operand", "name", "damage"),
    [
        *(
            (*operand, damage)
            for operand in (("x", "input"), ("w", "weight"))
            for damage in (free, shrink, widen, narrow)
        ),
        ("dy", "output gradient", free),
    ],
)
def test_an_operand_that_changes_between_the_passes(backend, device, operand, name, damage):
    tensors, forward = started(backend, device)
    y = forward()
    damage(getattr(tensors, operand))
    with pytest.raises(RuntimeError, match=f"convolution's {name} "):
        y.backward(tensors.dy)


@pytest.mark.parametrize("damage", [free, widen, narrow])
def test_a_weight_that_changes_between_compiled_passes(damage):
    torch.compiler.reset()
    tensors, forward = started("cpu", "cpu", torch.compile(sdc_fast.conv2d, backend="aot_eager", fullgraph=True))
    y = forward()
    damage(tensors.w)
    with pytest.raises(RuntimeError):
        y.backward(tensors.dy)


def test_new_strides_and_new_radii_between_the_passes_leave_the_gradient_right(backend, device):
    tensors, forward = started(backend, device)
    wanted, y = harness.expected(CASE, tensors), forward()
    tensors.x.data = harness.arrange(tensors.x.data, "strided")
    tensors.w.data = harness.arrange(tensors.w.data, "transposed")
    tensors.radius.fill_(-1)
    tensors.scale.zero_()
    for found, value in zip(torch.autograd.grad(y, tensors[:2], tensors.dy), wanted[1:3], strict=True):
        harness.assert_close(found, value, CASE.tolerance)


@on_kernels
def test_a_saved_tensor_hook_that_returns_something_else(backend, device):
    tensors, forward = started(backend, device)
    with saved_tensors_hooks(negated_lazily, lambda tensor: tensor):
        y = forward()
    harness.assert_close(torch.autograd.grad(y, tensors.x, tensors.dy)[0], harness.expected(CASE, tensors)[1], 2e-5)
    with saved_tensors_hooks(lambda tensor: tensor.half(), lambda tensor: tensor):
        y = forward()
    with pytest.raises(RuntimeError, match=r"is now .* in torch\.float16"):
        y.backward(tensors.dy)


@pytest.mark.parametrize(
    "wrap", [escaped_from_a_transform, lambda t: t.as_subclass(Subclass)], ids=["wrapper", "subclass"]
)
@pytest.mark.parametrize("operand", ["x", "w", "bias", "scale"])
def test_tensors_that_only_torch_can_read(wrap, operand):
    case = Case(channels=32, filters=32, size=12, radius=1, scale=True)
    tensors = harness.operands(case)
    wanted = harness.expected(case, tensors)[0]

    def forward(tensors, backend):
        x, w, radius, bias, scale, _ = tensors
        with torch.no_grad():
            return sdc_fast.conv2d(x, w, radius, bias, padding=1, ring_scale=scale, backend=backend)

    forward(tensors, "auto"), forward(tensors, "cpu")
    wrapped = tensors._replace(**{operand: wrap(getattr(tensors, operand))})
    harness.assert_close(forward(wrapped, "auto"), wanted, case.tolerance)
    if (wrap, operand) != (escaped_from_a_transform, "scale"):  # The ring table is a copy, which sheds that wrapper.
        with pytest.raises(RuntimeError, match="backend='cpu' cannot run on a tensor"):
            forward(wrapped, "cpu")


def test_batched_gradients_after_a_forward_pass_on_our_kernels():
    case = Case(channels=32, filters=32, size=12, radius=(1, 0))
    tensors = harness.operands(case)
    assert sdc_fast.explain(*tensors[:4], padding=1).forward.backend == "cpu"
    y = sdc_fast.conv2d(tensors.x.requires_grad_(), *tensors[1:4], padding=1)
    (dx,) = torch.autograd.grad(y, tensors.x, torch.stack([tensors.dy, -tensors.dy]), is_grads_batched=True)
    harness.assert_close(-dx[1], harness.expected(case, tensors)[1], case.tolerance)
