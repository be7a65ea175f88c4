"""What a backend is: a module with these four functions."""

import enum
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from sdc_fast.problem import Problem

# Both are in the order input, weight, bias.
Needs = tuple[bool, bool, bool]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
# The variants for the input gradient and the weight gradient. None leaves the pick to the backend's rule.
Picks = tuple[str | None, str | None]


class Pass(enum.IntEnum):
    FORWARD = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2


class Runner(Protocol):
    """The three passes.

    Operands are checked, and the batch is not empty. ``x``, ``w``, ``bias`` and ``dy`` have the problem's dtype and
    any strides. ``radius`` is contiguous int64 and not clamped; subtract ``problem.radius_offset`` from it.
    ``scale`` is None or contiguous, in float64 for a float64 problem and in float32 otherwise. Results are fresh
    tensors (no views) with the strides of `Problem.empty`. No operand is written to, and nothing derived from a
    weight or a radius outlives the call.
    """

    def forward(
        self, problem: Problem, x: Tensor, w: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None
    ) -> Tensor: ...

    def backward(
        self, problem: Problem, dy: Tensor, x: Tensor, w: Tensor, radius: Tensor, scale: Tensor | None, needs: Needs
    ) -> Gradients:
        """Return the gradients in ``needs``, and None for the others."""


class Backend(Protocol):
    """A `Runner` that can decline a problem, and that names its ways of running each pass.

    A GPU backend whose compiler runs without the GIL may also have ``load_kernels(problem, which, variant)``, which
    the tuner calls from other threads before it times anything.
    """

    def refusal(self, problem: Problem) -> str | None:
        """Say why this backend cannot take the problem, or return None if it can."""

    def variants(self, problem: Problem, which: Pass) -> Sequence[str]:
        """Name each way to run this pass, the rule's pick first. Names are stable across processes."""

    def forward(
        self,
        problem: Problem,
        x: Tensor,
        w: Tensor,
        radius: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        variant: str | None = None,
    ) -> Tensor: ...

    def backward(
        self,
        problem: Problem,
        dy: Tensor,
        x: Tensor,
        w: Tensor,
        radius: Tensor,
        scale: Tensor | None,
        needs: Needs,
        picks: Picks = (None, None),
    ) -> Gradients: ...
