"""From a backend's name to the thing that runs a problem."""

import functools

from sdc_fast.backends import auto, registry
from sdc_fast.backends.plan import Plan
from sdc_fast.backends.protocol import Pass, Runner
from sdc_fast.backends.tuner import Tuner
from sdc_fast.problem import Problem


def check_name(name: str) -> str:
    if name != "auto" and name not in registry.NAMES:
        raise ValueError(f"backend must be one of {('auto', *registry.NAMES)}, got {name!r}")
    return name


@functools.lru_cache(maxsize=1024)
def select(name: str, problem: Problem) -> Runner:
    """Return what runs ``problem`` under ``name``, or raise the named backend's refusal."""
    plan = fixed_plan(name, problem)
    if plan is None:
        return Tuner(problem, entrants(name, problem))
    # A backend that takes every pass is called with nothing in between.
    return registry.load(plan.for_output.backend) if len(set(plan)) == 1 else plan


def fixed_plan(name: str, problem: Problem) -> Plan | None:
    """Return the plan that a rule fixes, or None where there is a choice to time."""
    names = entrants(name, problem)
    if problem.batch == 0:  # No arithmetic for any kernel.
        return Plan.of("masked")
    if problem.device.type != "cuda":
        return Plan.of(names[0]) if len(names) == 1 else auto.cpu_plan(problem)
    if len(names) == 1 and all(len(registry.load(names[0]).variants(problem, which)) == 1 for which in Pass):
        return Plan.of(names[0])
    return None


def entrants(name: str, problem: Problem) -> list[str]:
    if name == "auto":
        return auto.candidates(problem)
    reason = registry.load(name).refusal(problem)
    if reason is not None:
        raise RuntimeError(f"backend={name!r} cannot run this convolution: {reason}")
    return [name]
