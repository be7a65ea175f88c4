"""Loads the extension for this processor, and flattens a pass into the `Call` of csrc/cpu/call.h."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem

ALGORITHMS = ("direct", "winograd", "depthwise")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PERS = ("filter", "sample", "connection")
LANES = {"avx512": 16, "avx2": 8, "portable": 4}

# Waking the threads costs about as much as this many multiplications.
_WORK_FOR_THREADS = 150_000
_ABSENT = (0, 0, 0, 0, 0)


@functools.cache
def instruction_set() -> str:
    """Name the build that runs here. It follows torch's choice, and so `ATEN_CPU_CAPABILITY` too."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in LANES else "portable"


@functools.cache
def entry_point() -> Callable[..., None]:
    return importlib.import_module(f"sdc_fast.backends.cpu._{instruction_set()}").run


def thread_count(work: int) -> int:
    """Use all of torch's threads or one: a team of another size would make OpenMP end threads and start them anew."""
    return torch.get_num_threads() if work >= _WORK_FOR_THREADS else 1


def evenly_spaced(w: Tensor) -> Tensor:
    """Return the weight with all the taps of a kernel one stride apart, as both usual layouts have them."""
    return w if w.stride(2) == w.stride(3) * w.shape[3] else w.clone(memory_format=torch.contiguous_format)


def run(
    problem: Problem,
    algorithm: str,
    radius: Tensor,
    scale: Tensor | None,
    x: Tensor,
    y: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    dx: Tensor | None = None,
    dw: Tensor | None = None,
    dbias: Tensor | None = None,
) -> None:
    """Write the output to ``y`` or, given ``dx`` or ``dw``, the gradients for the output gradient ``y``."""
    header, work = _header(problem, algorithm)
    entry_point()(
        *header,
        thread_count(work),
        radius.data_ptr(),
        0 if scale is None else scale.data_ptr(),
        x.data_ptr(),
        *x.stride(),
        y.data_ptr(),
        *y.stride(),
        w.data_ptr(),
        *w.stride(),
        *(_ABSENT if bias is None else (bias.data_ptr(), bias.stride(0), 0, 0, 0)),
        *(_ABSENT if dx is None else (dx.data_ptr(), *dx.stride())),
        *(_ABSENT if dw is None else (dw.data_ptr(), *dw.stride())),
        *(_ABSENT if dbias is None else (dbias.data_ptr(), 1, 0, 0, 0)),
    )


@functools.lru_cache(maxsize=1024)
def _header(problem: Problem, algorithm: str) -> tuple[tuple[int, ...], int]:
    p = problem
    down, across = zip(p.in_size, p.out_size, p.kernel_size, p.stride, p.padding, p.dilation, strict=True)
    kinds = (ALGORITHMS.index(algorithm), DTYPES.index(p.dtype), PERS.index(p.per), 0)
    # Moving an output or a weight counts as 16 multiplications.
    outputs, taps = p.batch * p.out_size[0] * p.out_size[1], p.group_channels * p.kernel_size[0] * p.kernel_size[1]
    work = p.out_channels * (outputs + 16) * (taps + 16)
    return (*kinds, p.batch, p.groups, p.group_channels, p.group_filters, *down, *across), work
