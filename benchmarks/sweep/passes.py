"""Times each pass of each CPU algorithm, and of `masked`, on one shape."""

import functools
from typing import Any

import torch

from benchmarks.run.timing import Step, keep_pages, time_once
from benchmarks.sweep.shapes import Shape
from sdc_fast._core.levels import level_shape, rate_table, whole_kernel
from sdc_fast.backends import cpu, masked
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cpu import rule

# A pass is repeated for this long, and its least time is taken.
SECONDS, MAX_REPEATS = 3e-3, 8
# An algorithm whose first run is longer than this, and far behind, needs no second one.
LONG_SECONDS, FAR_BEHIND = 0.01, 5
# One that is estimated to be this many times slower than another, and long, is not run at all.
HOPELESS = 12


def time_passes(shape: Shape) -> dict[str, list[float]]:
    """Return the seconds of each pass, for each of our variants and for "masked"."""
    keep_pages()
    p = shape.problem()
    x, w, dy = (p.empty(size).uniform_(-1, 1) for size in (p.input_shape, p.weight_shape, p.output_shape))
    bias = torch.ones(p.out_channels, dtype=p.dtype) if p.bias else None
    if shape.rate is None:
        radii = whole_kernel(p.out_channels, p.kernel_size, p.dtype, p.device)
    else:
        # The rule does not know the rate, so it must not count on much skipping.
        levels = torch.rand(level_shape(p.per, p.batch, p.weight_shape))
        radii = levels, rate_table(min(shape.rate, 0.1), p.outer_ring, p.dtype, p.device)
    ways: list[tuple[str, Any, str]] = [("masked", masked, masked.variants(p, Pass.FORWARD)[0])]
    least = min(map(sum, rule.our_times(p).values()))
    ways += [
        (name, cpu, name) for name, ns in rule.our_times(p).items() if sum(ns) < HOPELESS * least + 1e9 * LONG_SECONDS
    ]
    times: dict[str, list[float]] = {}
    for name, backend, variant in ways:
        # A plan that autograd may record pays for avoiding the faults of torch's backward pass. Inference does not.
        with torch.set_grad_enabled(shape.training):
            steps: list[Step] = [functools.partial(backend.plan_forward(p, variant), x, w, bias, *radii)]
        for needs in ((True, False, False), (False, True, False)):
            steps.append(functools.partial(backend.plan_backward(p, (variant, variant), needs), dy, x, w, *radii))
        bests = [min((found[which] for found in times.values()), default=None) for which in Pass]
        times[name] = [_least_time(step, best) for step, best in zip(steps, bests, strict=True)]
    return times


def _least_time(step: Step, best: float | None) -> float:
    first = time_once(step)
    if first > LONG_SECONDS and (first > 10 * LONG_SECONDS if best is None else first > FAR_BEHIND * best):
        return first
    samples = [time_once(step)]
    while len(samples) < MAX_REPEATS and (sum(samples) < SECONDS or (len(samples) < 2 and first < LONG_SECONDS)):
        samples.append(time_once(step))
    return min(first, *samples)
