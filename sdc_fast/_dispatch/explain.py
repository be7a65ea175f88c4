"""`explain`: which backend runs each pass of a convolution, and why no other does."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sdc_fast import backends
from sdc_fast._core.arguments import describe_call, encode, settle, with_flags
from sdc_fast._core.checks import Radius
from sdc_fast._dispatch import select
from sdc_fast._dispatch.plan import Choice, Decision
from sdc_fast.backends.base import Pass
from sdc_fast.rings import check_rate


class Verdict(NamedTuple):
    """What runs one pass and why, and for each other backend why it does not."""

    backend: str
    variant: str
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
    radius: Radius,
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

    A weight with one or three spatial axes stands for `conv1d` or `conv3d`. On a GPU this tunes the problem if no step
    has done so yet, with no limit on the time that takes.

    Args:
        tuning_rate: On a GPU, time the candidates on radii drawn at this rate, as a layer does, not on ``radius``.

    Example:
        >>> x, w = torch.ones(1, 2, 5, 5).double(), torch.ones(2, 2, 3, 3).double()
        >>> explain(x, w, torch.tensor([1, 0])).forward.backend
        'masked'
    """
    rate = None if tuning_rate is None else check_rate(tuning_rate)
    rank = weight.dim() - 2 if isinstance(weight, Tensor) else 2
    if not 1 <= rank <= 3:
        raise RuntimeError(f"weight must have 3, 4 or 5 dimensions, got shape {tuple(weight.shape)}")
    settings = settle(rank, stride, padding, dilation, groups, backend, rate)
    levels, rings = encode(rank, input, weight, radius, bias, ring_scale)
    problem = with_flags(describe_call(input, weight, bias, levels, settings)[0])
    radii = None if levels is None or rings is None else (levels, rings)
    decision = select.decide(backend, problem, (True, True, bias is not None), radii, patient=True)
    if backend == "auto":
        out = {name: reason for name, reason in select.declined(problem).items() if name in backends.NAMES}
    else:
        out = dict.fromkeys(backends.NAMES, f"{backend=} was asked for")
    return Explanation(*(_verdict(decision, which, select.candidates(backend, problem), out) for which in Pass))


def _verdict(decision: Decision, which: Pass, names: Sequence[str], out: dict[str, str]) -> Verdict:
    choice = decision.choices[which]
    reasons = [decision.reason, decision.notes.get((which, choice.backend))]
    if decision.captured and decision.captured[which] != choice:
        reasons.append(f"a captured graph uses {decision.captured[which]}")
    others = out | {name: decision.notes.get((which, name), f"passed over: {decision.reason}") for name in names}
    others.pop(choice.backend, None)
    return Verdict(*choice, "; ".join(filter(None, reasons)), others)
