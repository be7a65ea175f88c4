"""`explain`: which backend runs each pass of a convolution, and why no other does."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor

from sdc_fast.arguments import prepare, settle
from sdc_fast.backends import auto, registry
from sdc_fast.backends.contest import GRADIENTS, Decision
from sdc_fast.backends.plan import Choice
from sdc_fast.backends.protocol import Pass
from sdc_fast.backends.selection import check_name, entrants, fixed_plan, select
from sdc_fast.backends.tuner import FORWARD, Call, Tuner
from sdc_fast.problem import Problem
from sdc_fast.rings import check_rate


class Verdict(NamedTuple):
    """What runs one pass and why, and for each other backend why it does not."""

    backend: str
    variant: str | None
    reason: str
    declined: dict[str, str]

    def __str__(self) -> str:
        others = (f"  not {name}: {reason}" for name, reason in self.declined.items())
        return "\n".join((f"{Choice(self.backend, self.variant)}: {self.reason}", *others))


class Explanation(NamedTuple):
    forward: Verdict
    input_gradient: Verdict
    weight_gradient: Verdict

    def __str__(self) -> str:
        return "\n".join(f"{name.replace('_', ' ')} on {verdict}" for name, verdict in self._asdict().items())


def explain(
    input: Tensor,
    weight: Tensor,
    radius: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    ring_scale: Tensor | None = None,
    backend: str = "auto",
    tuning_rate: float | None = None,
) -> Explanation:
    """Say what `conv2d` runs for each pass of an eager training step with these arguments. Print the result.

    On a GPU this tunes the problem if no step has done so yet.

    Args:
        tuning_rate: On a GPU, time the candidates on radii drawn at this rate, as a layer does, not on ``radius``.

    Example:
        >>> x, w = torch.ones(1, 2, 5, 5).double(), torch.ones(2, 2, 3, 3).double()
        >>> explain(x, w, torch.tensor([1, 0])).forward.backend
        'masked'
    """
    input, radius, scale, settings = settle(input, weight, radius, bias, stride, padding, dilation, groups, ring_scale)
    settings = settings._replace(tuning_rate=None if tuning_rate is None else check_rate(tuning_rate))
    problem, input, weight, bias, scale = prepare(input, weight, radius, bias, scale, settings)
    return explain_problem(check_name(backend), problem, Call(input, weight, radius, scale, bias))


def explain_problem(name: str, problem: Problem, call: Call) -> Explanation:
    """`explain` for operands that are checked and described already."""
    names = entrants(name, problem)
    unnamed = {other: f"backend={name!r} was asked for" for other in registry.NAMES if other != name}
    out = auto.declined(problem) if name == "auto" else unnamed
    plan = fixed_plan(name, problem)
    if plan is None:
        tuner = cast(Tuner, select(name, problem))
        forward = tuner.decide(FORWARD, lambda: call, at_once=True)
        dy = problem.empty(problem.output_shape).fill_(1)
        backward = tuner.decide(GRADIENTS, lambda: call._replace(dy=dy, needs_bias=call.bias is not None), at_once=True)
        decisions = (forward, backward, backward)
    else:
        reason = "the only candidate" if len(names) == 1 else "the rule for the CPU"
        decisions = (Decision(plan, plan, reason if problem.batch else "the batch is empty"),) * 3
    return Explanation(*(_verdict(problem, which, decisions[which], names, out) for which in Pass))


def _verdict(problem: Problem, which: Pass, decision: Decision, names: list[str], out: dict[str, str]) -> Verdict:
    def notes(name: str) -> list[str]:
        return [note for each, backend, note in decision.notes if each == which and backend == name]

    chosen, variant = decision.eager[which]
    reasons = [decision.reason, *notes(chosen)]
    if decision.replayed[which] != decision.eager[which]:
        reasons.append(f"a captured graph uses {decision.replayed[which]}")
    losers = {name: "; ".join(notes(name)) or f"passed over: {decision.reason}" for name in names}
    declined = {name: why for name, why in (out | losers).items() if name != chosen}
    return Verdict(chosen, variant or registry.load(chosen).variants(problem, which)[0], "; ".join(reasons), declined)
