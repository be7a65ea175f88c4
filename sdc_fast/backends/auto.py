"""Which backends `auto` considers, and its fixed rules. Timing, on a GPU, is the tuner's job."""

from typing import Protocol, cast

from sdc_fast.backends import registry
from sdc_fast.backends.plan import Choice, Plan
from sdc_fast.backends.protocol import Pass
from sdc_fast.problem import Problem

# From this size on, a depthwise layer prefers our kernels when nothing may be timed: torch's own are tuned for 3x3.
LARGE_DEPTHWISE_KERNEL = 5


class _Ruled(Protocol):
    def pays(self, problem: Problem, which: Pass) -> bool: ...


def declined(problem: Problem) -> dict[str, str]:
    """Say why each backend that is no candidate is not."""
    reasons = {name: _objection(name, problem) for name in registry.NAMES if name != "masked"}
    return {name: reason for name, reason in reasons.items() if reason is not None}


def _objection(name: str, problem: Problem) -> str | None:
    # Asked first, so that a CPU run neither imports a GPU toolchain nor falls into Triton's interpreter.
    home = "cpu" if name == "cpu" else "cuda"
    if problem.device.type != home:
        return f"auto uses it only for {home} tensors"
    return registry.load(name).refusal(problem)


def candidates(problem: Problem) -> list[str]:
    """Return the backends that take the problem, in the order of preference for a GPU on which none may be timed."""
    out = declined(problem)
    kernels = [name for name in registry.NAMES if name != "masked" and name not in out]
    large_depthwise = (
        problem.group_channels == 1 < problem.groups and min(problem.kernel_size) >= LARGE_DEPTHWISE_KERNEL
    )
    return [*kernels, "masked"] if large_depthwise or problem.per == "sample" else ["masked", *kernels]


def cpu_plan(problem: Problem) -> Plan:
    """Share out the passes of a problem that the cpu backend takes. No timing enters, so runs repeat bit for bit."""
    pays = cast(_Ruled, registry.load("cpu")).pays
    return Plan(*(Choice("cpu" if pays(problem, which) else "masked") for which in Pass))
