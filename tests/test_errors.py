"""Bad arguments get an error that names them, before any backend is reached."""

import math
from unittest import mock

import pytest
import torch

import sdc_fast
from sdc_fast import backends
from sdc_fast._dispatch import select
from tests import harness
from tests.harness import Case


def radii(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.int64} | options)


GOOD = {"input": torch.ones(2, 4, 5, 5), "weight": torch.ones(6, 4, 3, 3), "radius": radii(6)}
BAD = [
    ("input", [1.0], TypeError),
    ("input", torch.ones(5, 5), RuntimeError),
    ("input", torch.ones(1, 2, 4, 5, 5), RuntimeError),
    ("input", torch.ones(2, 3, 5, 5), RuntimeError),
    ("input", torch.ones(2, 4, 2, 5), RuntimeError),
    ("input", torch.ones(2, 4, 0, 5), RuntimeError),
    ("input", torch.ones(2, 4, 5, 5, dtype=torch.int32), RuntimeError),
    ("input", torch.ones(2, 4, 5, 5, dtype=torch.complex64), RuntimeError),
    ("input", torch.ones(2, 4, 5, 5, device="meta"), RuntimeError),
    ("input", torch.ones(2, 4, 5, 5).to_sparse(), RuntimeError),
    ("input", torch.ones(()).expand(2, 4, 2**31, 5), RuntimeError),
    ("weight", None, TypeError),
    ("weight", torch.ones(6, 4, 3), RuntimeError),
    ("weight", torch.ones(6, 4, 0, 3), RuntimeError),
    ("weight", torch.ones(6, 4, 3, 3, dtype=torch.float64), RuntimeError),
    ("weight", torch.ones(()).expand(6, 4, 2**40, 3), RuntimeError),
    *(("radius", value, TypeError) for value in (1.0, True, [1] * 6)),
    ("radius", radii(), ValueError),
    ("radius", radii(5), ValueError),
    ("radius", radii(2, 6), ValueError),
    ("radius", radii(3, 6, 1), ValueError),
    ("radius", radii(1, 6, 2), ValueError),
    ("radius", radii(6, dtype=torch.float32), TypeError),
    ("radius", radii(6, dtype=torch.bool), TypeError),
    ("radius", radii(6, device="meta"), RuntimeError),
    ("bias", 0.0, TypeError),
    ("bias", torch.ones(5), RuntimeError),
    ("bias", torch.ones(6, 1), RuntimeError),
    ("bias", torch.ones(6, dtype=torch.float16), RuntimeError),
    ("bias", torch.ones(6, device="meta"), RuntimeError),
    ("ring_scale", [1.0, 1.0], TypeError),
    ("ring_scale", torch.ones(3), ValueError),
    ("ring_scale", radii(2), TypeError),
    ("ring_scale", torch.ones(2, device="meta"), RuntimeError),
    *(("stride", value, RuntimeError) for value in (0, (1, -1), (), (1, 1, 1), 2**31, 2**70)),
    *(("padding", value, RuntimeError) for value in (-1, "full", 2**30, 2**63, 2**29)),
    *(("dilation", value, RuntimeError) for value in (0, 2**31, 2**70)),
    *(("groups", value, RuntimeError) for value in (0, -1, 2, 4, 2**70)),
    *((name, value, TypeError) for name in ("stride", "padding", "dilation", "groups") for value in (1.0, None)),
    ("backend", "cudnn", ValueError),
    ("backend", None, ValueError),
]


@pytest.mark.parametrize(("name", "value", "error"), BAD, ids=[f"{bad[0]}-{index}" for index, bad in enumerate(BAD)])
def test_a_bad_argument_is_named_before_any_backend_is_reached(name, value, error):
    with mock.patch.object(select, "select", side_effect=AssertionError), pytest.raises(error, match=name):
        sdc_fast.conv2d(**GOOD | {name: value})


def test_same_padding_with_a_stride_is_refused():
    with pytest.raises(RuntimeError, match=r"padding='same'.*stride"):
        sdc_fast.conv2d(**GOOD, padding="same", stride=2)


def test_an_output_too_large_for_memory_is_an_exception(backend, device):
    """Some 200 petabytes, which no address space holds."""
    tensors = {name: tensor.to(device) for name, tensor in GOOD.items()}
    with pytest.raises((RuntimeError, MemoryError), match=r"(?i)alloc|memory|large|cannot run|a launch holds"):
        sdc_fast.conv2d(**tensors, padding=2**25, backend=backend)


@pytest.mark.parametrize(
    "case",
    [
        Case(stride=2**31 - 1, needs=(False, True, True)),
        Case(kernel=1, padding=0, dilation=2**31 - 1),
        Case(size=(2, 3), stride=10**4, padding=10**4, dilation=(10**4, 1)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("groups", [1, 4])
def test_absurd_but_valid_geometry_is_right_or_refused(backend, device, case, groups):
    case = case.but(filters=4, groups=groups)
    if reason := harness.refusal(backend, case, device):
        pytest.skip(reason)
    harness.check(backend, case, device=device)


@pytest.mark.parametrize("backend", [name for name in backends.NAMES if name != "masked"])
def test_a_named_backend_says_why_it_refuses_and_never_hands_over(backend, device):
    case = Case(per="both")
    reason = harness.refusal(backend, case, device)
    assert "radi" in reason
    with pytest.raises(RuntimeError) as raised:
        harness.run(backend, case, harness.operands(case, device))
    assert f"backend={backend!r}" in str(raised.value)
    assert reason in str(raised.value)


@pytest.mark.parametrize("rate", [1, -0.1, math.nan, math.inf])
def test_a_bad_rate_is_a_value_error(rate):
    with pytest.raises(ValueError, match="rate"):
        sdc_fast.sample_radius(4, 3, rate)
    with pytest.raises(ValueError, match="rate"):
        sdc_fast.expected_weight(GOOD["weight"], rate)


@pytest.mark.parametrize("kernel_size", [0, (3, -1), (), (3, 3, 3, 3)])
def test_a_bad_kernel_size_is_a_value_error(kernel_size):
    with pytest.raises(ValueError, match="kernel_size"):
        sdc_fast.sample_radius(4, kernel_size, 0.1)
