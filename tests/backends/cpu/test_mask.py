"""The extension masks a weight for `masked` exactly as plain operations do."""

import pytest
import torch
from torch.autograd import forward_ad

import sdc_fast
from sdc_fast._core.levels import level_shape, rate_table
from sdc_fast.backends import masked
from sdc_fast.backends.cpu import mask
from tests import harness
from tests.harness import Case, problem_of

CASE = Case(channels=19, filters=13, kernel=(5, 4), padding=2)
DTYPES = [(dtype, dtype) for dtype in harness.DTYPES[1:]] + [(torch.float32, dtype) for dtype in harness.DTYPES[2:]]


def both_ways(case, weight_dtype=torch.float32):
    """Return a weight, and the native and the plain function that mask it."""
    torch.manual_seed(0)
    problem = problem_of(case)
    levels = torch.rand(level_shape(case.per, 1, problem.weight_shape))
    rings = rate_table(0.7, problem.outer_ring, weight_dtype, problem.device)
    return (
        torch.randn(problem.weight_shape).to(weight_dtype),
        lambda w: mask.plan(problem, weight_dtype)(w, levels, rings),
        lambda w: masked.mask_plainly(problem.kernel_size, problem.dtype, w, levels, rings),
    )


@pytest.mark.parametrize(("weight_dtype", "dtype"), DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels inside", "reversed"])
@pytest.mark.parametrize(
    "case",
    [
        CASE,
        CASE.but(per="connection"),
        CASE.but(channels=13, groups=13),
        CASE.but(rank=1, size=9, kernel=7),
        CASE.but(rank=3, size=4, kernel=3),
        CASE.but(kernel=1),
        CASE.but(channels=37, filters=37, groups=37, kernel=1),
        CASE.but(kernel=1, per="connection"),
        Case(channels=70, filters=67),
    ],
    ids=repr,
)
def test_the_bits_are_those_of_plain_operations(case, layout, weight_dtype, dtype):
    w, *ways = both_ways(case.but(dtype=dtype), weight_dtype)
    order = {"contiguous": (0, 0), "channels inside": (1, -1), "reversed": (0, -1)}[layout]
    w = w.movedim(*order).contiguous().movedim(*order[::-1])
    gradient = torch.randn_like(w, dtype=dtype)
    for tensor in (w, gradient):
        tensor[torch.rand(w.shape) < 0.2] = torch.nan
    found, wanted = ((y := way(w.requires_grad_()), *torch.autograd.grad(y, w, gradient)) for way in ways)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert (found[0] == 0).any() and found[0].isnan().any()


def test_every_kind_of_derivative_is_that_of_plain_operations():
    w, *ways = both_ways(CASE)
    results, several = [], torch.randn(3, *w.shape)
    for way in ways:
        (first,) = torch.autograd.grad(way(w.requires_grad_()).pow(3).sum(), w, create_graph=True)
        batched = torch.autograd.grad(way(w), w, several, is_grads_batched=True)
        negated = torch.autograd.grad(way(w), w, (1j * several[0]).conj().imag)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(way(forward_ad.make_dual(w, several[0]))).tangent
        results.append((torch.autograd.grad(first.square().sum(), w), batched, negated, tangent))
    torch.testing.assert_close(*results)


def test_a_weight_whose_storage_is_gone_is_an_error():
    layer, x = sdc_fast.SDConv2d(4, 4, 3, backend="masked"), torch.ones(2, 4, 5, 5)
    layer(x)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of the convolution's weight has been freed"):
        layer(x)
