"""What `torch.compile` puts into its graph. Import it only while compiling: it loads the compiler."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes

from sdc_fast._core import ops
from sdc_fast._core.arguments import with_flags
from sdc_fast._core.levels import rings_of_taps
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import select
from sdc_fast._dispatch.plan import is_plain
from sdc_fast.backends.base import Forward, Needs

# Returns a dynamic size's value in the call that is being traced, and adds no guard. torch 2.11 has the second name.
_hint = vars(symbolic_shapes).get("optimization_hint") or vars(symbolic_shapes)["size_hint"]
# Stands in for a size that depends on a tensor's values.
UNKNOWN_SIZE = 32


def operator_or_none(backend: str, problem: Problem, needs: Needs, x: Tensor) -> Forward | None:
    """Return the operator, or None if plain operations are as fast: the compiler can fuse their mask.

    A graph with dynamic sizes follows the call that it was traced with. That decides speed only, never results.
    """
    # Inductor runs its own 2-D convolutions on a CPU channels-last, and the code between layers of two layouts is slow.
    # It fuses our conversions into their neighbours, but a leaf that needs a gradient has none inside the graph.
    follows_inductor = problem.device.type == "cpu" and problem.rank == 2 and not (x.requires_grad and x.is_leaf)
    converts = follows_inductor and not problem.channels_last
    if converts:
        problem = problem._replace(channels_last=True)
    plain = _prefers_plain(backend, needs, *[_traced(field) for field in problem])
    # Per-sample masks fold the batch into groups, which would tie the graph to one batch size.
    if plain and (problem.per in ("filter", "connection") or symbolic_shapes.has_static_value(problem.batch)):
        return None
    operator = functools.partial(ops.convolve, backend, problem, needs)
    return functools.partial(_through_channels_last, operator) if converts else operator


def _through_channels_last(operator: Forward, x: Tensor, *others: Any) -> Tensor:
    return operator(x.contiguous(memory_format=torch.channels_last), *others).contiguous()


def _traced(field: Any) -> Any:
    """Return the constant that a problem's field is in this call."""
    if isinstance(field, tuple):
        return tuple(_traced(each) for each in field)
    if isinstance(field, (bool, float)):
        return symbolic_shapes.guard_scalar(field)
    return _hint(field, UNKNOWN_SIZE) if isinstance(field, int) else field


@torch.compiler.assume_constant_result
def _prefers_plain(backend: str, needs: Needs, *fields: Any) -> bool:
    """On a GPU this tunes the problem, as its first call would have, and within the same limits."""
    problem = with_flags(Problem(*fields))
    rings_of_taps(problem.kernel_size, problem.device, keep=True)  # The operator may need it, and must not keep it.
    if backend != "auto":
        return backend == "masked"
    decision = select.decide("auto", problem, needs)
    return decision.host_only or is_plain(decision.choices, needs)
