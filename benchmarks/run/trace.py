"""Which backend ran, seen by watching a step: a compiled or captured step need not choose as an eager one does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from sdc_fast._core.passes import Passes

PASSES = ("forward", "input gradient", "weight gradient")
# For each pass, how many calls each backend took.
Trace = dict[str, dict[str, int]]


@contextmanager
def watch(layers: dict[str, int]) -> Iterator[Trace]:
    """Fill in the trace of one warm step, given how many of our layers run each pass in it.

    Every kernel is reached through a bound plan's `Passes`. A layer that called none went through torch's convolution,
    which counts as ``masked``.
    """
    calls: list[Counter[str]] = [Counter() for _ in PASSES]
    real_forward, real_backward = Passes.forward, Passes.backward

    def forward(passes: Passes, *operands: Any) -> Any:
        calls[0][passes.plan.choices[0].backend] += 1
        return real_forward(passes, *operands)

    def backward(passes: Passes, *operands: Any) -> Any:
        for which in (1, 2):
            calls[which][passes.plan.choices[which].backend] += passes.needs[which - 1]
        return real_backward(passes, *operands)

    trace: Trace = {}
    with mock.patch.multiple(Passes, forward=forward, backward=backward):
        yield trace
    for (name, count), seen in zip(layers.items(), calls, strict=False):
        trace[name] = dict(seen + Counter(masked=max(count - seen.total(), 0)))
