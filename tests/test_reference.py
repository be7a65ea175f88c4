"""The reference against the definition, written as loops with no convolution routine; and the harness's own eyes."""

import itertools
import random
from unittest import mock

import pytest
import torch

from sdc_fast.backends import masked
from tests import harness
from tests.harness import Case, pair


def by_definition(case, tensors):
    x, w, radius, bias, scale, dy = (None if t is None else t.numpy() for t in tensors)
    radius = torch.as_tensor(radius).view(-1, case.filters, radius.shape[-1] if radius.ndim == 3 else 1)
    radius = radius.expand(case.batch, *w.shape[:2]).numpy()
    y, dx, dw = (torch.zeros(t.shape, dtype=torch.float64).numpy() for t in (dy, x, w))
    (sh, sw), (ph, pw), (dh, dv), (kh, kw) = map(pair, (case.stride, case.padding, case.dilation, case.kernel))
    for n, f, c, i, j in itertools.product(range(case.batch), *map(range, w.shape)):
        ring = max(abs(2 * i - (kh - 1)) // 2, abs(2 * j - (kw - 1)) // 2)
        if ring > radius[n, f, c]:
            continue
        factor = 1 if scale is None else scale[ring]
        channel = f // (case.filters // case.groups) * w.shape[1] + c
        for p, q in itertools.product(*map(range, y.shape[2:])):
            row, column = p * sh - ph + i * dh, q * sw - pw + j * dv
            if 0 <= row < x.shape[2] and 0 <= column < x.shape[3]:
                y[n, f, p, q] += factor * w[f, c, i, j] * x[n, channel, row, column]
                dx[n, channel, row, column] += factor * w[f, c, i, j] * dy[n, f, p, q]
                dw[f, c, i, j] += factor * x[n, channel, row, column] * dy[n, f, p, q]
    return [torch.from_numpy(t) for t in (y + bias[:, None, None], dx, dw, dy.sum((0, 2, 3)))]


NARROW = {"channels": 4, "filters": 6, "dtype": torch.float64, "bias": True, "needs": (True, True, True)}


@pytest.mark.parametrize(
    "case",
    [
        *(harness.random_case(random.Random(seed), True, **NARROW, groups=1 + seed % 2) for seed in range(16)),
        *(Case(**NARROW, per=per, groups=2, scale=True) for per in ("sample", "connection", "both")),
        # torch 2.14's own CPU weight gradient is wrong for one grouped channels-last sample.
        Case(**NARROW, batch=1, groups=2, layout="channels_last", weight_layout="channels_last"),
    ],
)
def test_the_reference_follows_the_definition(case):
    tensors = harness.operands(case)
    harness.assert_results(case, harness.expected(case, tensors), by_definition(case, tensors))


def slightly_wrong(problem, y, x):
    return y * 1.0001


def leaves_a_row_unwritten(problem, y, x):
    result = problem.empty(y.shape)
    result[:, :, 1:] = y[:, :, 1:]
    return result


def in_the_other_layout(problem, y, x):
    return y.contiguous(memory_format=torch.channels_last)


def writes_beside_its_input(problem, y, x):
    x.data.as_strided((1,), (1,), 0).zero_()
    return y


@pytest.mark.parametrize(
    "fault", [slightly_wrong, leaves_a_row_unwritten, in_the_other_layout, writes_beside_its_input]
)
def test_the_check_catches_a_planted_fault(fault):
    plan_forward = masked.plan_forward

    def faulty(problem, *choices):
        return lambda x, *others: fault(problem, plan_forward(problem, *choices)(x, *others), x)

    with mock.patch.object(masked, "plan_forward", faulty), pytest.raises(AssertionError):
        harness.check("masked", Case(layout="offset"))


def test_a_backend_that_refuses_everything_fails():
    with mock.patch.object(masked, "refusal", return_value="no"), pytest.raises(AssertionError, match="refuses"):
        harness.allowed_refusal("masked", Case(), "cpu")


def test_a_cases_repr_can_be_pasted():
    case = harness.random_case(random.Random(0))
    assert eval(repr(case)) == case
