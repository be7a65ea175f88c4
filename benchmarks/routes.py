"""Which backend ran, seen by watching a step: a compiled or captured step need not choose as an eager one does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from sdc_fast import backends

PASSES = ("forward", "input gradient", "weight gradient")
KERNELS = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
# For each pass, how many layers each backend ran.
Routes = dict[str, dict[str, int]]


@contextmanager
def watch(device: torch.device, layers: dict[str, int]) -> Iterator[Routes]:
    """Fill in the routes of one warm step, given how many of our layers run each pass in it.

    What no kernel was called for went through masks, which the compiler may have traced into its own graph.
    """
    calls: dict[str, Counter[str]] = {which: Counter() for which in PASSES}

    def spies(name: str) -> Any:
        backend = backends.load(name)
        real_forward, real_backward = backend.forward, backend.backward

        def forward(*args: Any) -> Any:
            calls[PASSES[0]][name] += 1
            return real_forward(*args)

        def backward(*args: Any) -> Any:
            gradients = real_backward(*args)
            for which, gradient in zip(PASSES[1:], gradients, strict=False):
                calls[which][name] += gradient is not None
            return gradients

        return mock.patch.multiple(backend, forward=forward, backward=backward)

    routes: Routes = {}
    with ExitStack() as stack:
        for name in KERNELS[device.type]:
            stack.enter_context(spies(name))
        yield routes
    for which, count in layers.items():
        routes[which] = dict(calls[which] + Counter(masked=count - calls[which].total()))
