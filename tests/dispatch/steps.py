"""Steps through `conv2d` on the pretend GPU, and what served them."""

import contextlib
from unittest import mock

import torch

import sdc_fast
from tests import harness
from tests.harness import Case

CASE = Case(filters=8, scale=True)
# The rule for determinism gives this one to our kernels.
LARGE_DEPTHWISE = Case(channels=6, filters=6, groups=6, kernel=5, padding=2, scale=True)
# What `served` returns if torch's own operations ran, with no autograd function of ours.
PLAIN = []


def served(gpu, case=CASE, backend="auto"):
    """Run a step, hold it to the reference, and name what ran each of its passes."""
    tensors = harness.operands(case)
    gpu.served.clear()
    harness.assert_results(case, harness.run(backend, case, tensors), harness.expected(case, tensors))
    return [name for _, name in sorted(gpu.served)]


def is_timed(gpu, case=CASE, backend="auto"):
    before = gpu.timings
    served(gpu, case, backend)
    return gpu.timings > before


def explained(case=CASE, **keywords):
    x, w, radius, bias, scale, _ = harness.operands(case)
    return sdc_fast.explain(x, w, radius, bias, **case.options, ring_scale=scale, **keywords)


@contextlib.contextmanager
def capture(gpu):
    with mock.patch.object(gpu, "capturing", True):
        yield


@contextlib.contextmanager
def determinism():
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
