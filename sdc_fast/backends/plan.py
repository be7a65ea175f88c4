"""A plan names a backend and a variant for each pass, and runs them."""

from typing import NamedTuple

from torch import Tensor

from sdc_fast.backends import registry
from sdc_fast.backends.protocol import Gradients, Needs, Pass
from sdc_fast.problem import Problem


class Choice(NamedTuple):
    backend: str
    variant: str | None = None  # None leaves the pick to the backend's rule.

    def __str__(self) -> str:
        return self.backend if self.variant is None else f"{self.backend} ({self.variant})"


class Plan(NamedTuple):
    """A `Runner`, which a `Pass` indexes. The bias gradient goes with the weight gradient."""

    for_output: Choice
    for_input: Choice
    for_weight: Choice

    @classmethod
    def of(cls, backend: str, which: Pass = Pass.FORWARD, variant: str | None = None) -> "Plan":
        """Leave everything to one backend's rule, but for the variant of one pass."""
        return cls(*(Choice(backend, variant if each == which else None) for each in Pass))

    def forward(
        self, problem: Problem, x: Tensor, w: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        backend, variant = self.for_output
        return registry.load(backend).forward(problem, x, w, radius, bias, scale, variant)

    def backward(
        self, problem: Problem, dy: Tensor, x: Tensor, w: Tensor, radius: Tensor, scale: Tensor | None, needs: Needs
    ) -> Gradients:
        _, (first, input_variant), (second, weight_variant) = self
        operands = problem, dy, x, w, radius, scale
        if first == second:  # One call, so that the two gradients share their preparation.
            return registry.load(first).backward(*operands, needs, (input_variant, weight_variant))
        dx = dw = db = None
        if needs[0]:
            dx = registry.load(first).backward(*operands, (True, False, False), (input_variant, None))[0]
        if needs[1] or needs[2]:
            _, dw, db = registry.load(second).backward(*operands, (False, needs[1], needs[2]), (None, weight_variant))
        return dx, dw, db
