"""What is particular to the CPU kernels: Winograd's rounding, conversions, and running out of memory."""

import subprocess
import sys

import pytest
import torch

import sdc_fast
from tests import extremes, harness
from tests.harness import Case


@pytest.mark.parametrize(
    "kernel",
    [
        (3, 3),
        (5, 5),
        (7, 7),
        (1, 7),
        (1, 11),
        *(pytest.param(size, marks=pytest.mark.exhaustive) for size in ((2, 2), (4, 4), (1, 5), (1, 9), (7, 1))),
    ],
    ids=str,
)
@pytest.mark.parametrize("mean", [0.0, 1000.0])
@pytest.mark.parametrize(
    "case",
    [Case(batch=1, channels=2048, filters=16, size=6), Case(batch=32, channels=2, filters=8, size=96)],
    ids=["many channels", "many pixels"],
)
def test_long_sums_and_large_means_stay_within_tolerance(case, mean, kernel):
    padding = tuple(size // 2 for size in kernel)
    assert "winograd" in harness.check_variants("cpu", case.but(kernel=kernel, padding=padding, mean=mean))


@pytest.mark.parametrize(
    "case",
    [
        Case(batch=8, channels=112, filters=144, size=28),
        Case(batch=8, channels=80, filters=200, size=28, layout="channels_last"),
        Case(rank=1, batch=38, channels=120, filters=136, size=33),
        Case(rank=3, batch=2, channels=72, filters=226, size=(8, 20, 20)),
    ],
    ids=repr,
)
def test_winograd_makes_both_gradients_in_one_pass_with_all_the_filters(case):
    """These have a few more filters than the whole panels of one block of the weight gradient."""
    harness.check("cpu", case, "winograd")


@pytest.mark.parametrize("groups", [1, 8])
def test_equal_terms_whose_errors_do_not_cancel_stay_within_tolerance(groups):
    case = Case(batch=16, channels=8, filters=8, groups=groups, size=160, radius=1)
    x, w, radius, bias, scale, dy = harness.operands(case)
    tensors = harness.Operands(x.fill_(0.1), w, radius, bias, scale, dy.fill_(0.3))
    harness.assert_results(case, harness.run("cpu", case, tensors), harness.expected(case, tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1, 256, 256), (1, 65536, 1, 1), (1, 1, 65536, 1)], ids=str)
@pytest.mark.parametrize("factor", [1.0, 0.37, 1.5])
def test_every_half_precision_number_is_read_and_rounded_as_torch_does(dtype, shape, factor):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(shape)
    channels = shape[1]
    w, radius = torch.ones(channels, 1, 1, 1, dtype=dtype), torch.zeros(channels, dtype=torch.long)
    y = sdc_fast.conv2d(x, w, radius, groups=channels, ring_scale=torch.tensor([factor]), backend="cpu")
    torch.testing.assert_close(y, (x.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("terms", "weights", "factor", "wanted"),
    [
        ((256, 256), (1, -255 / 256), 0.37, 0.37),  # Scaled weights, rounded to bfloat16, would cancel to 0 or 0.5.
        ((2.0**127,) * 4 + (-(2.0**127),) * 3, (1,) * 7, 1.0, 2.0**127),  # Sums of pairs overflow with no flag.
        ((2.0**127,) * 4, (1,) * 4, 0.25, 2.0**127),  # And before they are scaled.
    ],
)
def test_bfloat16_products_are_as_exact_as_float32_ones(terms, weights, factor, wanted):
    case = Case(batch=2, channels=len(terms), filters=20, size=3, kernel=1, padding=0, radius=0, dtype=torch.bfloat16)
    x, w, radius, _, _, dy = harness.operands(case)
    x[:], w[:] = (torch.tensor(values).view(-1, 1, 1) for values in (terms, weights))
    tensors = harness.Operands(x, w, radius, None, torch.tensor([factor]), dy)
    y, *_ = extremes.run("cpu", case.but(bias=False, scale=True), tensors, "direct")
    assert torch.equal(y, torch.full_like(y, wanted))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_a_failed_allocation_is_an_exception_and_later_calls_work():
    program = """
import resource, torch, sdc_fast
x, w, radius = torch.ones(()).expand(1, 2**24, 30, 30), torch.ones(()).expand(2, 2**24, 2, 2), torch.ones(2).long()
small = lambda: sdc_fast.conv2d(x[:, :4096, :2, :2], w[:, :4096], radius, backend="cpu").unique().item()
small()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
try:
    sdc_fast.conv2d(x, w, radius, backend="cpu")
except MemoryError as error:
    print(error)
print(small())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["the cpu backend could not allocate its scratch memory", "16384.0"], done.stderr
