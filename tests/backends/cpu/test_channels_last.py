"""Dilated layers in planes, which Winograd's algorithm takes from channels-last copies."""

import pytest
import torch

from sdc_fast.backends.cpu import launch
from tests import extremes, harness
from tests.harness import Case

# Three samples of these fill a chunk.
DILATED = Case(batch=7, channels=3, filters=5, size=(140, 150), dilation=(2, 3), padding=(2, 3), scale=True)


@pytest.mark.parametrize(
    "case",
    [
        DILATED,
        DILATED.but(per="sample", dtype=torch.bfloat16, weight_layout="channels_last"),
        DILATED.but(channels=4, filters=6, groups=2, layout="strided", gradient_layout="channels_last"),
        DILATED.but(rank=1, batch=3, size=40000, kernel=5, dilation=7, padding=14),
        DILATED.but(rank=3, batch=1, channels=1, filters=2, size=(9, 100, 101), dilation=2, padding=2),
    ],
    ids=repr,
)
def test_chunks_of_samples_add_up(case):
    tensors = harness.operands(case)
    harness.assert_results(case, extremes.run("cpu", case, tensors, "winograd"), harness.expected(case, tensors))


@pytest.mark.parametrize("needs", [(True, False, False), (False, True, False), (False, True, True)], ids=str)
@pytest.mark.parametrize("rank", [2, 3])
def test_each_gradient_can_be_made_alone(rank, needs):
    case = DILATED.but(rank=rank, batch=2, size=6, dilation=2, padding=2, needs=needs)
    assert "winograd" in harness.check_variants("cpu", case)


@pytest.mark.parametrize("value", extremes.VALUES)
@pytest.mark.parametrize("operand", ["x", "dy"])
@pytest.mark.parametrize("dtype", launch.DTYPES, ids=str)
def test_the_copies_keep_the_promises(dtype, operand, value):
    extremes.check("cpu", DILATED.but(batch=2, size=(20, 31), dtype=dtype), "patch", value, operand, "winograd")


@pytest.mark.parametrize("dtype", launch.DTYPES, ids=str)
def test_a_dead_ring_sends_the_copies_to_a_direct_sum(dtype):
    assert "winograd" in harness.check_variants("cpu", DILATED.but(batch=2, size=9, radius=0, dtype=dtype))


def test_an_infinite_float16_gradient_of_a_filter_with_no_taps_reaches_only_its_bias():
    case = DILATED.but(batch=2, filters=20, size=9, dtype=torch.float16)
    tensors = harness.operands(case)
    wanted = harness.expected(case, tensors)
    tensors.dy[:, tensors.radius < 0] = torch.inf
    _, dx, dw, db = extremes.run("cpu", case, tensors, "winograd")
    harness.assert_close(dx, wanted[1], case.tolerance)
    harness.assert_close(dw, wanted[2], case.tolerance)
    assert db.isinf().any()
