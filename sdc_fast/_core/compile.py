"""What `torch.compile` puts into its graph. Import it only while compiling: it loads the compiler."""

import functools
import itertools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from sdc_fast._core import ops
from sdc_fast._core.arguments import with_flags
from sdc_fast._core.levels import rings_of_taps
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import select
from sdc_fast.backends.base import Forward, Needs

# Stand-ins for a dynamic batch size and a dynamic side of the output. They decide speed only, never results.
BATCHES = (2, 32, 512)
SIDES = (7, 56, 448)


def operator_or_none(backend: str, problem: Problem, needs: Needs) -> Forward | None:
    """Return the operator, or None if no kernel of ours would run: the compiler can fuse plain operations."""
    plain = backend == "masked" or (backend == "auto" and _always_masked(needs, *[_known(field) for field in problem]))
    # Per-sample masks fold the batch into groups, which would tie the graph to one batch size.
    if plain and (problem.per in ("filter", "connection") or has_static_value(problem.batch)):
        return None
    return functools.partial(ops.convolve, backend, problem, needs)


def _known(field: Any) -> Any:
    """Return a problem's field as a constant, with None for each dynamic number."""
    if isinstance(field, tuple):
        return tuple(_known(each) for each in field)
    if isinstance(field, bool) or not isinstance(field, (int, float)):
        return field
    return guard_scalar(field) if has_static_value(field) else None


@torch.compiler.assume_constant_result
def _always_masked(needs: Needs, *fields: Any) -> bool:
    known = with_flags(Problem(*fields))
    pairs = (*known.kernel_size, *known.stride, *known.padding, *known.dilation)
    if None in (known.in_channels, known.out_channels, known.groups, *pairs):
        return False
    rings_of_taps(known.kernel_size, known.device, keep=True)  # For passes that the operator gives to masked.
    dynamic_size = None in (*known.in_size, *known.out_size)
    problems = [_with_output_side(known, side) for side in SIDES] if dynamic_size else [known]
    batches = BATCHES if known.batch is None else (known.batch,)
    return all(
        select.select("auto", problem._replace(batch=batch), needs).plain
        for problem, batch in itertools.product(problems, batches)
    )


def _with_output_side(problem: Problem, side: int) -> Problem:
    """Resize the problem so that its output is at least ``side`` along each axis."""
    axes = list(zip(problem.kernel_size, problem.stride, problem.padding, problem.dilation, strict=True))
    in_size, out_size = zip(*(_axis(side, *axis) for axis in axes), strict=True)
    return problem._replace(in_size=in_size, out_size=out_size)


def _axis(side: int, kernel: int, stride: int, padding: int, dilation: int) -> tuple[int, int]:
    window = dilation * (kernel - 1) + 1
    size = (side - 1) * stride + window
    return size, (size + 2 * padding - window) // stride + 1
