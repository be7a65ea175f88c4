"""The package's only randomness: one float32 `torch.rand`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from sdc_fast import _compat


def draw_levels(shape: Sequence[int], device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Draw the levels that `sdc_fast._core.levels` describes."""
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        # To meet a memory budget the compiler may repeat a random operation in the backward pass, with a new seed.
        budget = _compat.activation_memory_budget()
        if budget == 0:
            raise RuntimeError("activation_memory_budget=0 would draw new radii for the backward pass; set it above 0")
        if budget < 1:
            return checkpoint.checkpoint(
                lambda: _uniform(shape, device, generator), use_reentrant=False, context_fn=_save_all
            )
    return _uniform(shape, device, generator)


def _uniform(shape: Sequence[int], device: torch.device, generator: torch.Generator | None) -> Tensor:
    if generator is None:  # Even generator=None selects an overload that takes no dynamic size.
        return torch.rand(shape, dtype=torch.float32, device=device)
    return torch.rand(shape, dtype=torch.float32, device=device, generator=generator)


def _save_all() -> tuple[Any, Any]:
    return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE)
