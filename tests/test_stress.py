"""The stress command, a long run with changing shapes, and tensors above 2^31 elements."""

import functools
import gc
import math
import os
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import sdc_fast
from sdc_fast.backends import masked
from tests import harness, stress
from tests.harness import Case

STEPS, WARM_UP_STEPS = 10_000, 3_000  # The warm-up fills every bounded cache, ours and oneDNN's.
HUGE = 2**31


def test_the_stress_command_prints_failures_that_can_be_pasted(capsys):
    arguments = ["--count", "4", "--backend", "masked"]
    assert stress.main(arguments) == 0
    assert capsys.readouterr().out == "masked: 0 of 4 failed\n"
    forward = masked.forward
    with mock.patch.object(masked, "forward", lambda *operands: forward(*operands) + 1):
        assert stress.main(arguments) == 1
        line = capsys.readouterr().out.splitlines()[0]
        with pytest.raises(AssertionError, match="output of Case"):
            eval(line, vars(harness))


@pytest.fixture
def real_device(backend, device):
    if harness.simulated(backend):
        pytest.skip("too long to simulate")
    return device


def footprint(device):
    """Return bytes resident, bytes on the GPU, Python's live blocks, and the entries in our unbounded caches."""
    gc.collect()
    caches = [item for item in gc.get_objects() if type(item) is functools._lru_cache_wrapper]
    sizes = [cache.cache_info() for cache in caches if (cache.__module__ or "").startswith("sdc_fast")]
    return np.array(
        [
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
            torch.cuda.memory_allocated(device) if device.type == "cuda" else 0,
            sys.getallocatedblocks(),
            sum(size.currsize for size in sizes if size.maxsize is None),
        ]
    )


@pytest.mark.exhaustive
def test_training_with_changing_shapes_grows_neither_memory_nor_any_cache(backend, real_device):
    options = {"padding": 1, "rate": 0.3, "backend": backend, "device": real_device}
    model = torch.nn.Sequential(
        sdc_fast.SDConv2d(8, 16, 3, **options), sdc_fast.SDConv2d(16, 16, 3, groups=16, **options)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    rng = random.Random(0)
    sizes = range(1, 49) if real_device.type == "cpu" else (7, 16)  # A GPU tunes each new shape.

    def train(steps):
        for _ in range(steps):
            x = torch.randn(rng.randint(1, 4), 8, rng.choice(sizes), rng.choice(sizes), device=real_device)
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return footprint(real_device)

    before = train(WARM_UP_STEPS)
    resident, on_gpu, blocks, cached = train(STEPS) - before
    assert resident < 32 * 2**20
    assert on_gpu <= 0
    assert blocks < STEPS // 2  # Less than one object a step.
    assert cached == 0


def stretched(small, axis, length, channels_last):
    """Return zeros that are ``length`` long on an axis, with the two halves of ``small`` at its ends."""
    shape = [length if dim == axis else size for dim, size in enumerate(small.shape)]
    stored = [shape[dim] for dim in (0, 2, 3, 1)] if channels_last else shape
    # NumPy's zeros take no memory until they are written.
    big = small.new_zeros(stored) if small.is_cuda else torch.from_numpy(np.zeros(stored, np.float32))
    big = big.permute(0, 3, 1, 2) if channels_last else big
    for end, half in zip(ends(big, axis), ends(small, axis), strict=True):
        end.copy_(half)
    return big


def ends(tensor, axis):
    return tensor.narrow(axis, 0, 4), tensor.narrow(axis, -4, 4)


def assert_stretched(big, small, axis):
    harness.assert_close(torch.cat(ends(big, axis), axis), small, Case().tolerance)
    if big.is_cuda:  # A Winograd tile can straddle the data and the zeros, and only a CPU then clears its errors.
        for beside in (big.narrow(axis, 4, 4), big.narrow(axis, -8, 4)):
            assert beside.abs().max().item() <= Case().tolerance * small.abs().max().item()
    margin = 8 if big.is_cuda else 4
    middle = big.narrow(axis, margin, big.shape[axis] - 2 * margin)
    assert middle.amin() == middle.amax() == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", [name for name in harness.BACKENDS if name not in ("masked", "auto")])
@pytest.mark.parametrize(
    ("case", "axis"),
    [
        (Case(batch=8, channels=32, filters=4, size=32), 0),
        (Case(batch=1, channels=4, filters=32, size=(8, 1024), layout="channels_last"), 2),
        (Case(batch=8, channels=32, filters=32, groups=32, size=32, layout="channels_last"), 0),
        (Case(batch=1, channels=32, filters=32, groups=32, size=(8, 1024)), 2),
    ],
    ids=["input of many samples", "output of one sample", "depthwise, many samples", "depthwise, one sample"],
)
def test_tensors_above_two_to_the_31_elements(backend, real_device, case, axis):
    """Takes 9 GiB on a CPU. Only the two ends hold data, so a small problem gives the expected results."""
    if real_device.type == "cuda" and torch.cuda.mem_get_info(real_device)[0] < 5 * 4 * HUGE:
        pytest.skip("needs 40 GiB on the GPU")
    case = case.but(bias=False)
    x, w, radius, _, _, dy = tensors = harness.operands(case, real_device)
    for small in (x, dy):
        small.narrow(axis, 2, 4).zero_()
    wanted = harness.expected(case, tensors)
    length = math.ceil(1.05 * HUGE / (max(x.numel(), dy.numel()) // 8))
    x, dy = (stretched(small, axis, length, case.layout == "channels_last") for small in (x, dy))
    y = sdc_fast.conv2d(x.requires_grad_(), w.requires_grad_(), radius, **case.options, backend=backend)
    assert_stretched(y.detach(), wanted[0], axis)
    edge = torch.autograd.graph.get_gradient_edge(y)
    del y
    dx, dw = torch.autograd.grad([edge], (x, w), [dy])
    assert_stretched(dx, wanted[1], axis)
    harness.assert_close(dw, wanted[2], case.tolerance)
