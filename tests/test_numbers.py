"""Precision: accumulation, dtypes, autocast, TF32 and repeatability."""

import pytest
import torch
import torch.nn.functional as F

import sdc_fast
from tests import harness
from tests.harness import Case


@pytest.mark.parametrize("dtype", harness.DTYPES, ids=str)
@pytest.mark.parametrize(
    "case",
    [Case(channels=16, filters=16, scale=True), Case(channels=6, groups=6, kernel=5, layout="channels_last")],
    ids=["dense", "depthwise"],
)
def test_each_dtype(check, case, dtype):
    check(case.but(dtype=dtype))


@pytest.mark.parametrize(
    ("case", "operand", "result"),
    [
        (Case(batch=1, channels=512, filters=1, size=3, padding=0, needs=(False,) * 3), "x", 0),
        (Case(batch=1, channels=1, filters=512, size=1, padding=2, needs=(True, False, False)), "dy", 1),
        (Case(batch=8, channels=2, filters=2, size=24, kernel=1, padding=0, needs=(False, True, False)), "dy", 2),
        (Case(batch=8, channels=2, filters=2, groups=2, size=26, padding=0, needs=(False, True, False)), "dy", 2),
        (Case(batch=8, channels=2, filters=2, size=24, kernel=1, padding=0, needs=(False, False, True)), "dy", 3),
    ],
    ids=["output", "input gradient", "weight gradient", "depthwise weight gradient", "bias gradient"],
)
def test_bfloat16_sums_accumulate_in_float32(backend, device, require, case, operand, result):
    """512 ones and then 4,096 terms of 2^-10. A bfloat16 accumulator drops the small ones."""
    case = case.but(dtype=torch.bfloat16, radius=1)
    require(case)
    x, w, radius, bias, _, dy = harness.operands(case, device)
    tensors = harness.Operands(x.fill_(1), w.fill_(1), radius, bias.zero_(), None, dy.fill_(1))
    terms = torch.cat([torch.ones(512), torch.full((4096,), 2.0**-10)])
    summed = getattr(tensors, operand)
    summed.copy_(terms.view(summed.shape[0], -1, *summed.shape[2:]))
    assert harness.run(backend, case, tensors)[result].unique().tolist() == [516]


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_autocast_gives_the_dtypes_of_conv2d(backend, device, require, dtype, low):
    case = Case(dtype=dtype if dtype == torch.float64 else low)
    require(case)
    x, w, radius, bias, _, dy = tensors = harness.operands(case, device)
    leaves = [t.to(dtype).detach().requires_grad_() for t in (x, w, bias)]
    with torch.autocast(device.type, low):
        y = sdc_fast.conv2d(leaves[0], leaves[1], radius, leaves[2], padding=1, backend=backend)
        assert y.dtype == F.conv2d(*leaves).dtype
    gradients = torch.autograd.grad(y, leaves, dy)
    assert {gradient.dtype for gradient in gradients} == {dtype}
    harness.assert_results(case, (y, *(g.to(case.dtype) for g in gradients)), harness.expected(case, tensors))


def test_switching_tf32_off_restores_float32_precision(check):
    case = Case(channels=16, filters=16, layout="channels_last")
    check(case.but(tf32=True))
    check(case)


@pytest.mark.parametrize("case", [Case(channels=17, filters=20), Case(channels=6, groups=6, kernel=5)], ids=repr)
def test_every_run_gives_the_same_bits(backend, device, case, monkeypatch):
    tensors = harness.operands(case, device)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # The CPU needs no flag.
    first, second = (harness.run(backend, case, tensors) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_the_first_call_gives_what_later_calls_do(backend, device):
    """On a GPU the first call of a shape tunes, and its trial runs must leave no trace in the results."""
    case = Case(channels=5, filters=7, size=(5, 9))
    tensors = harness.operands(case, device)
    for _ in range(2):
        harness.assert_results(case, harness.run(backend, case, tensors), harness.expected(case, tensors))


def test_radii_drawn_at_rate_zero_give_a_plain_convolution(backend, device):
    case = Case(kernel=5, radius=0.0)
    x, w, radius, bias, *_ = harness.operands(case, device)
    y = sdc_fast.conv2d(x, w, radius, bias, backend=backend)
    harness.assert_close(y, F.conv2d(*(t.cpu().double() for t in (x, w, bias))), case.tolerance)
