"""A call is planned once, and never served by a plan that was made for another."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sdc_fast
from sdc_fast._core import memo
from sdc_fast._dispatch import select
from tests import harness
from tests.harness import Case

CASE = Case(channels=8, filters=8, scale=True, radius=(1, 0))


@pytest.fixture
def selections():
    """Watch `select`. Setting ``lasts`` on the result makes its plans stopgaps."""
    real = select.select
    memo.forget()
    with mock.patch.object(select, "select", lasts=None) as spy:
        spy.side_effect = lambda *arguments: real(*arguments)._replace(lasts=spy.lasts)
        yield spy
    memo.forget()


def test_later_steps_on_new_tensors_plan_nothing(backend, device, selections):
    for seed in range(3):
        case = CASE.but(seed=seed)
        tensors = harness.operands(case, device)
        harness.assert_results(case, harness.run(backend, case, tensors), harness.expected(case, tensors))
    assert selections.call_count == 1


def test_calls_that_differ_in_one_respect_each_get_their_own_plan(selections):
    changes = [
        {},
        {"batch": 3},
        {"batch": None},
        {"layout": "channels_last"},
        {"weight_layout": "channels_last"},
        {"dtype": torch.bfloat16},
        {"bias": False},
        {"per": "sample"},
        {"per": "connection"},
        {"padding": 0},
        {"stride": 2},
        {"dilation": 2},
        {"needs": (False, True, False)},
    ]
    for case in [CASE.but(**change) for change in changes] * 2:
        tensors = harness.operands(case)
        harness.assert_results(case, harness.run("cpu", case, tensors), harness.expected(case, tensors))
    assert selections.call_count == len(changes)


def test_autocast_and_grad_mode_are_read_at_each_call(selections):
    x, w, radius, *_ = harness.operands(CASE)
    w.requires_grad_()
    for dtype in (torch.float32, torch.bfloat16, torch.float16) * 2:
        for grad in (True, False):
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), torch.set_grad_enabled(grad):
                y = sdc_fast.conv2d(x, w, radius, backend="cpu")
            assert (y.dtype, y.requires_grad) == (dtype, grad)
    assert selections.call_count == 6


def test_a_tensor_convolved_with_itself_is_planned_once(selections):
    x = torch.randn(2, 3, 3, 3, requires_grad=True)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(sdc_fast.conv2d(x, x, None, backend="cpu").sum(), x)
    harness.assert_close(gradient, 2 * x.sum(0).expand_as(x), CASE.tolerance)
    assert selections.call_count == 1


def test_a_stopgap_is_selected_anew_but_not_under_checkpointing(selections):
    selections.lasts = 2
    x, w, radius, *_ = harness.operands(CASE)

    def convolve():
        return sdc_fast.conv2d(x.requires_grad_(), w, radius, backend="cpu")

    for _ in range(4):
        convolve()
    assert selections.call_count == 2
    for _ in range(3):
        checkpoint(convolve, use_reentrant=False).sum().backward()
    assert selections.call_count == 3


def test_ever_new_sizes_do_not_grow_the_table_without_end(selections, monkeypatch):
    monkeypatch.setattr(memo, "MAX_KEYS", 8)
    w = torch.ones(1, 1, 3, 3)
    for size in (*range(3, 23), 22, 3):
        sdc_fast.conv2d(torch.ones(1, 1, 3, size), w, 0, backend="masked")
    assert selections.call_count == 21
