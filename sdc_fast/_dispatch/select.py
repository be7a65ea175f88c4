"""From a backend's name to a plan."""

from typing import Protocol, cast

from torch import Tensor

from sdc_fast import backends
from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch.plan import Plan, bind, first_choices
from sdc_fast.backends.base import Needs


class _Ruled(Protocol):
    def pays(self, problem: Problem, needs: Needs) -> bool: ...


def select(name: str, problem: Problem, needs: Needs, radii: tuple[Tensor, RingTable] | None = None) -> Plan:
    """Return the plan for a forward pass and the gradients in ``needs``, or raise the named backend's refusal.

    The caller keeps it, under torch's present flags. ``radii`` are the call's own levels and table, if there is a call.
    """
    names = candidates(name, problem)
    if problem.batch == 0:  # No arithmetic for any kernel.
        chosen = "masked"
    elif len(names) == 1:
        chosen = names[0]
    else:
        chosen = "cpu" if "cpu" in names and cast(_Ruled, backends.load("cpu")).pays(problem, needs) else "masked"
    return bind(problem, first_choices(chosen, problem), needs)


def candidates(name: str, problem: Problem) -> list[str]:
    if name == "auto":
        out = declined(problem)
        return [each for each in backends.NAMES if each not in out]
    reason = backends.load(name).refusal(problem)
    if reason is not None:
        raise RuntimeError(f"backend={name!r} cannot run this convolution: {reason}")
    return [name]


def declined(problem: Problem) -> dict[str, str]:
    """Say why each backend that is no candidate for `auto` is not."""
    reasons = {name: _objection(name, problem) for name in backends.NAMES if name != "masked"}
    return {name: reason for name, reason in reasons.items() if reason is not None}


def _objection(name: str, problem: Problem) -> str | None:
    # Asked first, so that a CPU run neither imports a GPU toolchain nor falls into Triton's interpreter.
    home = "cpu" if name == "cpu" else "cuda"
    if problem.device.type != home:
        return f"auto uses it only for {home} tensors"
    return backends.load(name).refusal(problem)
