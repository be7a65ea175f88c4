"""From a backend's name to the thing that runs a problem."""

import functools

from sdc_fast.backends import masked, registry
from sdc_fast.backends.protocol import Runner
from sdc_fast.problem import Problem


def check_name(name: str) -> str:
    if name != "auto" and name not in registry.NAMES:
        raise ValueError(f"backend must be one of {('auto', *registry.NAMES)}, got {name!r}")
    return name


@functools.lru_cache(maxsize=1024)
def select(name: str, problem: Problem) -> Runner:
    """Return what runs ``problem`` under ``name``, or raise the named backend's refusal."""
    if name == "auto":
        return masked
    backend = registry.load(name)
    reason = backend.refusal(problem)
    if reason is not None:
        raise RuntimeError(f"backend={name!r} cannot run this convolution: {reason}")
    return backend if problem.batch else masked  # An empty batch has no arithmetic for any kernel.
