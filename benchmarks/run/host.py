"""Host time: what a call costs on tensors so small that the arithmetic counts for nothing. It needs no GPU.

On a GPU this, and not the kernels, decides how fast small layers run in eager mode.
"""

import datetime
import functools
import importlib.util
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

import sdc_fast
from benchmarks import results
from benchmarks.cases.baselines import MASKING
from benchmarks.run import machine
from benchmarks.run.timing import Step, in_turns

CHANNELS, SIZE, SCHEDULED_LAYERS = 16, 4, 30


def run(path: Path, size: str, seconds: float) -> None:
    """Time every path in turns, for about ``seconds``, and save the medians."""
    device = torch.device("cpu")
    found = results.extend(path, size, machine.hardware(device) | {"threads": 1})
    name = datetime.datetime.now(datetime.timezone.utc).isoformat()
    found["runs"][name] = {"commit": machine.commit(), "software": machine.software(device)}
    # Waking a second thread would cost torch's convolution more than the arithmetic does.
    with machine.configured("float32", threads=1), ExitStack() as stack:
        steps = dict(_steps(stack))
        timings = in_turns(steps, seconds, max_rounds=500)
    found["cases"] = {key: {"run": name, "seconds": {"median": timing.median}} for key, timing in timings.items()}
    results.save(path, found)


def _steps(stack: ExitStack) -> Iterator[tuple[str, Step]]:
    """Yield each path under its key in `workloads.HOST_PATHS`."""
    x = torch.randn(2, CHANNELS, SIZE, SIZE, requires_grad=True)
    dy, arguments = torch.randn_like(x), (CHANNELS, CHANNELS, 3, 1, 1)

    def training(layer: nn.Module) -> Step:
        leaves = (x, *layer.parameters())
        return lambda: torch.autograd.grad(layer(x), leaves, dy)

    def forward(layer: nn.Module) -> Step:
        return functools.partial(layer.eval().requires_grad_(False), x.detach())

    yield "mask", training(MASKING["mask"][2](*arguments, bias=False))
    yield "plain", training(nn.Conv2d(*arguments, bias=False))
    backends = ["cpu", "masked"]
    # A process can hold only one CUDA driver, so the stand-in needs a machine without the real one.
    if importlib.util.find_spec("triton") and shutil.which("cc") and not torch.cuda.is_available():
        stack.enter_context(importlib.import_module("tests.backends.triton.null_driver").null_driver())
        backends.append("triton")
    for backend in backends:
        yield backend, training(sdc_fast.SDConv2d(*arguments, bias=False, backend=backend))
    yield "plain forward", forward(nn.Conv2d(*arguments, bias=False))
    yield "accelerated forward", forward(sdc_fast.accelerate(nn.Conv2d(*arguments, bias=False), backend="cpu"))
    model = nn.Sequential(*(sdc_fast.SDConv2d(*arguments) for _ in range(SCHEDULED_LAYERS)))
    yield "scheduler", sdc_fast.RateScheduler(model, sdc_fast.schedules.linear(10**9)).step
