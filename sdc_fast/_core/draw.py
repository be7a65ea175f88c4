"""The package's only randomness: one float32 `torch.rand`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from sdc_fast import _compat


def draw_levels(shape: Sequence[int], device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Draw the levels that `sdc_fast._core.levels` describes."""
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and not _compat.is_exporting():
        # To save memory the compiler may repeat a random operation in the backward pass, with a new seed.
        budget = _memory_budget()
        if budget == 0 and generator is None:
            # Nothing can be saved then, but the generator is restored for an operation that a checkpoint has marked.
            # Inductor would merge the seed of `torch.rand` with others and lose the mark, so an operator hides it.
            blank = torch.empty(shape, dtype=torch.float32, device=device)
            return checkpoint.checkpoint(lambda: torch.ops.sdc_fast.rand_like.default(blank), use_reentrant=False)
        if budget < 1 or _compat.recomputes_aggressively():
            return checkpoint.checkpoint(
                lambda: uniform(shape, device, generator), use_reentrant=False, context_fn=_save_all
            )
    return uniform(shape, device, generator)


def _memory_budget() -> float:
    """Return the share of its usual activations that the graph being compiled may keep."""
    from sdc_fast._core import while_compiling

    budget = while_compiling.call(_compat.region_memory_budget)
    return _compat.activation_memory_budget() if budget is None else budget


def uniform(shape: Sequence[int], device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """`draw_levels` outside the compiler."""
    if generator is None:  # Even generator=None selects an overload that takes no dynamic size.
        return torch.rand(shape, dtype=torch.float32, device=device)
    return torch.rand(shape, dtype=torch.float32, device=device, generator=generator)


def _save_all() -> tuple[Any, Any]:
    return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE)


torch.library.define("sdc_fast::rand_like", "(Tensor blank) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
torch.library.impl("sdc_fast::rand_like", "default", lambda blank: uniform(blank.shape, blank.device))
torch.library.register_fake("sdc_fast::rand_like", lambda blank: blank.new_empty(blank.shape))
