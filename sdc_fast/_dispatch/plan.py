"""A plan: a backend and a variant for each pass, bound to one problem."""

from collections.abc import Mapping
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
# A call's levels and ring table.
Radii = tuple[Tensor, RingTable]


class Decision(NamedTuple):
    """What should run, and why."""

    choices: Choices
    reason: str
    # For a pass and a backend, how that backend fared at it.
    notes: Mapping[tuple[Pass, str], str] = {}
    # What a CUDA graph should record instead, since its replays cost the host nothing.
    captured: Choices | None = None
    # The choices beat masked only in host time, which a compiler that fuses the mask saves as well.
    host_only: bool = False
    lasts: int | None = None  # As in `Plan`.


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


def passes_of(needs: Needs) -> list[Pass]:
    """Return the passes of a step with these gradients."""
    return [which for which, runs in zip(Pass, (True, needs[0], needs[1]), strict=True) if runs]


def is_plain(choices: Choices, needs: Needs) -> bool:
    first = choices[Pass.FORWARD]
    return first.backend == "masked" and all(choices[which] == first for which in passes_of(needs))


def bind(problem: Problem, choices: Choices, needs: Needs) -> Plan:
    """Plan the forward pass, and the gradients in ``needs``."""
    first = choices[Pass.FORWARD]
    forward = backends.load(first.backend).plan_forward(problem, first.variant)
    return Plan(choices, forward, bind_backward(problem, choices, needs), is_plain(choices, needs))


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
