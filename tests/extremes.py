"""Sparse and wide-ranging data, and the check that holds a CPU backend to the exactness of a direct sum on it.

    check("cpu", Case(channels=13, filters=32, size=64), "stripe", value=-9999.0, variant="winograd")

docs/cpu.md states the three promises. A result is judged by which operands enter it through a live tap, which the
reference works out on masks.
"""

import random

import torch

from sdc_fast.backends import cpu
from sdc_fast.backends.base import Pass
from tests import harness
from tests.harness import Case, Operands

PATTERNS = ("stripe", "patch", "outside", "speckle", "pixel", "elements", "channel")
VALUES = (0.0, -9999.0, 1e9, torch.finfo(torch.float32).min)
# Ordinary values are cut to this, so that -9999 is 1,000 times all of them.
_LARGEST = 9.0
_FAST_KERNELS = {
    1: (3, 4, 5, 7, 9, 11, 31),
    2: (3, 3, 3, 3, 2, 4, 5, 7, *((1, k) for k in (3, 4, 5, 7, 9, 11)), (3, 1), (5, 1), (7, 1)),
    3: (3, 3, 3, 2, 4, 5, (1, 3, 3), (3, 5, 5), (5, 3, 3), (3, 1, 1)),
}


def pattern(name, shape, rng):
    """Mark the elements that a pattern replaces. Only the last two differ between channels."""
    n, c, *sizes = shape
    generator = torch.Generator().manual_seed(rng.randrange(2**31))

    def span(size):
        first = rng.randrange(size)
        return slice(first, first + rng.randint(1, max(size // 3, 1)))

    mask = torch.zeros(shape, dtype=torch.bool)
    if name in ("speckle", "elements"):
        mask |= torch.rand(n, c if name == "elements" else 1, *sizes, generator=generator) < rng.choice((0.02, 0.1))
    for sample in mask if name not in ("speckle", "elements") else ():
        if name == "pixel":
            sample[(slice(None), *map(rng.randrange, sizes))] = True
        else:
            channels = rng.randrange(c) if name == "channel" else slice(c)
            sample[(channels, ..., *map(span, sizes[-1:] if name == "stripe" else sizes))] = True
    return ~mask if name == "outside" else mask


def _entering(case, tensors, x, dy):
    """Count the terms of the output, the input gradient and the weight gradient, given masks for x and dy."""
    ones = torch.ones_like(tensors.w)
    masks = Operands(x.double(), ones, tensors.radius, None, None, dy.double())
    return harness.expected(case.but(bias=False, needs=(True, True, False)), masks)[:3]


def operands(case, name, value, operand):
    """Return the case's operands with the pattern in ``operand``, "x" or "dy", and the pattern.

    A value of 0 empties all but the pattern. Around other values the other operand is zero, as where a loss leaves
    out the pixels that have no data.
    """
    tensors, rng = harness.operands(case), random.Random(case.seed)
    target, other = (tensors.x, tensors.dy) if operand == "x" else (tensors.dy, tensors.x)
    marked = pattern(name, target.shape, rng)
    value = max(value, torch.finfo(case.dtype).min) if value < 0 else min(value, torch.finfo(case.dtype).max)
    writable = target.clone() if 0 in target.stride() else target
    writable.clamp_(-_LARGEST, _LARGEST).masked_fill_(marked if value else ~marked, value)
    other = other.clone() if 0 in other.stride() else other
    if value and rng.random() < 0.75:
        y_terms, dx_terms, _ = _entering(case, tensors, *((marked, other) if operand == "x" else (other, marked)))
        other.masked_fill_((y_terms if operand == "x" else dx_terms) > 0, 0)
    x, dy = (writable, other) if operand == "x" else (other, writable)
    return tensors._replace(x=x, dy=dy), marked if value else torch.zeros_like(marked)


def checker(case, tensors, large_x=None, large_dy=None):
    """Return a function that holds results to the promises. The masks mark the values that dwarf the others."""
    x, dy = tensors.x != 0, tensors.dy != 0
    wanted = harness.expected(case, tensors)
    # With a radius for each connection only whole windows count as empty. Otherwise each filter's live window does.
    whole = tensors._replace(radius=torch.full_like(tensors.radius, 99))
    filled = _entering(case, whole if case.per in ("connection", "both") else tensors, x, dy)
    spoiled = [torch.tensor(False)] * 3
    for i, large in enumerate((large_x, large_dy)):
        if large is not None and large.any():
            terms = _entering(case, tensors, *((large, dy) if i == 0 else (x, large)))
            spoiled[i], spoiled[2] = terms[i] > 0, spoiled[2] | (terms[2] > 0)
    empty_values = (0 if tensors.bias is None else tensors.bias.view(-1, *[1] * case.rank), 0)

    def check(actual):
        for i, (name, found, value) in enumerate(zip(harness.RESULTS, actual, wanted, strict=True)):
            if found is None:
                continue
            what, fits = f"{name} of {case}", value.abs() < 0.99 * torch.finfo(case.dtype).max
            assert found.isfinite()[fits].all(), f"{what} overflowed"
            if i < 2:
                assert (found == empty_values[i])[filled[i] == 0].all(), f"{what}: an empty window is not exact"
            if i < 3:
                _assert_close(found, value, fits & ~spoiled[i], case.tolerance, f"{what}, beside the large values")
            if i < 3 and fits.all():
                _assert_close(found, value, fits, case.tolerance, what)

    return check


def _assert_close(found, wanted, judged, tolerance, what):
    """A few results can cancel to nearly nothing by chance, and then say nothing of the size of their terms."""
    if not 0 < wanted[judged].count_nonzero() < 32:
        harness.assert_close(found[judged], wanted[judged], tolerance, what)


def run(backend, case, tensors, variant=None):
    if variant is None:
        return harness.run(backend, case, tensors)
    return harness._run_variant(backend, case, tensors, variant)[0]


def check(backend, case: Case, name, value, operand="x", variant=None):
    """Run a backend, or one of its variants, with ``value`` in the named pattern of an operand."""
    tensors, large = operands(case, name, value, operand)
    checker(case, tensors, **{f"large_{operand}": large})(run(backend, case, tensors, variant))


def random_data(rng):
    """Draw the last arguments of `check`, but for the variant."""
    return rng.choice(PATTERNS), rng.choice((0.0, *VALUES)), rng.choice(("x", "dy"))


def random_case(rng, rank=2):
    """Draw a case that `cpu` takes, most often of a shape that has a fast algorithm."""
    kernel = rng.choice(_FAST_KERNELS[rank])
    fixed = {"stride": 1, "kernel": kernel} if rng.random() < 0.7 else {}
    return harness.acceptable("cpu", harness.random_case(rng, rank=rank, **fixed), "cpu")


def variants(case):
    return cpu.variants(harness.problem_of(case), Pass.FORWARD)
