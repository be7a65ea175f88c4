"""A plan: a backend and a variant for each pass, bound to one problem."""

from typing import NamedTuple

from torch import Tensor

from sdc_fast import backends
from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Backward, Forward, Gradients, Needs, Pass, bias_gradient


class Choice(NamedTuple):
    backend: str
    variant: str

    def __str__(self) -> str:
        return f"{self.backend} ({self.variant})"


# One for each `Pass`. The bias gradient goes with the weight gradient.
Choices = tuple[Choice, ...]


class Plan(NamedTuple):
    choices: Choices
    forward: Forward
    backward: Backward
    # Every pass that will run is on masked, so torch can differentiate and compile the forward pass by itself.
    plain: bool
    # The plan is a stopgap: select again after this many calls. None if it is final.
    lasts: int | None = None


def first_choices(backend: str, problem: Problem) -> Choices:
    """Give every pass to the backend's likeliest variant."""
    return tuple(Choice(backend, backends.load(backend).variants(problem, which)[0]) for which in Pass)


def bind(problem: Problem, choices: Choices, needs: Needs) -> Plan:
    """Plan the forward pass, and the gradients in ``needs``."""
    first = choices[Pass.FORWARD]
    used = [choice for choice, runs in zip(choices, (True, needs[0], needs[1]), strict=True) if runs]
    plain = first.backend == "masked" and set(used) == {first}
    forward = backends.load(first.backend).plan_forward(problem, first.variant)
    return Plan(choices, forward, bind_backward(problem, choices, needs), plain)


def bind_backward(problem: Problem, choices: Choices, needs: Needs) -> Backward:
    _, for_input, for_weight = choices
    picks = for_input.variant, for_weight.variant
    # What each backend is asked for. Two gradients on one backend share their preparation.
    shares: dict[str, Needs] = {for_input.backend: (True, False, False)} if needs[0] else {}
    if needs[1]:
        shares[for_weight.backend] = (for_weight.backend in shares, True, needs[2])
    parts = [backends.load(name).plan_backward(problem, picks, share) for name, share in shares.items()]
    first, second = (*parts, None, None)[:2]

    def backward(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        dx, dw, db = first(dy, x, w, levels, rings) if first else (None, None, None)
        if second:
            _, dw, db = second(dy, x, w, levels, rings)
        return dx, dw, bias_gradient(dy) if db is None and needs[2] else db

    return backward
