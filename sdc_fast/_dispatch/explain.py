"""`explain`: which backend runs each pass of a convolution, and why no other does."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sdc_fast import backends
from sdc_fast._core.arguments import describe_call, encode, settle, with_flags
from sdc_fast._dispatch import select
from sdc_fast._dispatch.plan import Choice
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
    rate = None if tuning_rate is None else check_rate(tuning_rate)
    settings = settle(2, stride, padding, dilation, groups, backend, rate)
    levels, rings = encode(2, input, weight, radius, bias, ring_scale)
    problem = with_flags(describe_call(input, weight, bias, levels, settings)[0])
    plan = select.select(backend, problem, (True, True, bias is not None))
    names = select.candidates(backend, problem)
    out = select.declined(problem) if backend == "auto" else dict.fromkeys(backends.NAMES, f"{backend=} was asked for")
    reason = "the only candidate" if len(names) == 1 else "the rule for the CPU"
    others = out | dict.fromkeys(names, f"passed over: {reason}")
    return Explanation(
        *(Verdict(*choice, reason, {k: v for k, v in others.items() if k != choice.backend}) for choice in plan.choices)
    )
