"""Ring geometry and the draw.

Along an axis of size k, tap i lies in ring ``|2i - (k - 1)| // 2``; a 2-D tap's ring is the larger of its two.
A tap is live when its ring is at most its filter's radius.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

Device = torch.device | str | int | None


def outer_ring(kernel_size: int | Sequence[int]) -> int:
    """Return R, the ring of a kernel's outermost taps."""
    sizes = (kernel_size,) if isinstance(kernel_size, int) else tuple(kernel_size)
    if not 1 <= len(sizes) <= 2 or min(sizes) < 1:
        raise ValueError(f"kernel_size must be one or two positive integers, got {kernel_size!r}")
    return (max(sizes) - 1) // 2


def tap_rings(kernel_size: Sequence[int], device: Device = None) -> Tensor:
    """Return each tap's ring, as an int64 tensor of shape ``kernel_size``."""
    rows, columns = (torch.arange(1 - k, k, 2, device=device).abs() // 2 for k in kernel_size)
    return torch.maximum(rows[:, None], columns)


def check_rate(rate: float) -> float:
    """Return ``rate`` as a float, or raise if it is no rate."""
    if not 0 <= rate < 1:
        raise ValueError(f"rate must be at least 0 and below 1, got {rate!r}")
    return float(rate)


def drop_probabilities(rate: float, outer: int) -> list[float]:
    """Return, for each ring from 0 to ``outer``, the probability that a draw leaves it dead."""
    rate = check_rate(rate)
    return [rate * (ring + 1) / (outer + 1) for ring in range(outer + 1)]


def draw_live_rings(shape: Sequence[int], drop: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw how many rings are live, which is the radius plus one, from float32 `drop_probabilities`."""
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        # To meet a memory budget the compiler may repeat a random operation in the backward pass, with a new seed.
        budget = torch._functorch.config.activation_memory_budget
        if budget == 0:
            raise RuntimeError("activation_memory_budget=0 would draw new radii for the backward pass; set it above 0")
        if budget < 1:
            return checkpoint.checkpoint(
                lambda: _draw(shape, drop, generator), use_reentrant=False, context_fn=_save_all
            )
    return _draw(shape, drop, generator)


def _draw(shape: Sequence[int], drop: Tensor, generator: torch.Generator | None) -> Tensor:
    if generator is None:  # Even generator=None selects an overload that takes no dynamic size.
        uniform = torch.rand(shape, dtype=torch.float32, device=drop.device)
    else:
        uniform = torch.rand(shape, dtype=torch.float32, device=drop.device, generator=generator)
    return torch.bucketize(uniform, drop, right=True)


def _save_all() -> tuple[Any, Any]:
    return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE)


def sample_radius(
    shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    rate: float,
    *,
    device: Device = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw int64 radii: R with probability ``1 - rate``, and each of -1 to R - 1 with ``rate / (R + 1)``.

    Example:
        >>> sample_radius(4, kernel_size=5, rate=0.0)
        tensor([2, 2, 2, 2])
    """
    if device is None and generator is not None:
        device = generator.device
    drop = torch.tensor(drop_probabilities(rate, outer_ring(kernel_size)), dtype=torch.float32, device=device)
    return draw_live_rings(shape if isinstance(shape, Sequence) else (shape,), drop, generator) - 1


def expected_weight(weight: Tensor, rate: float) -> Tensor:
    """Return the mean of the unscaled kernel over the draw: each ring times its probability of being live.

    Example:
        >>> expected_weight(torch.ones(1, 1, 1, 3), rate=0.5)
        tensor([[[[0.5000, 0.7500, 0.5000]]]])
    """
    if weight.dim() != 4 or not weight.is_floating_point():
        raise ValueError(f"weight must be a 4-D floating-point tensor, got {weight.dtype} {tuple(weight.shape)}")
    kernel_size = weight.shape[2:]
    survival = [1 - drop for drop in drop_probabilities(rate, outer_ring(kernel_size))]
    factors = torch.tensor(survival, dtype=scale_dtype(weight.dtype), device=weight.device)
    return (weight * factors[tap_rings(kernel_size, weight.device)]).to(weight.dtype)


def scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which weights of ``dtype`` are scaled: never narrower than float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32
