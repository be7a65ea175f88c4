"""Ring geometry and the odds of a draw.

Along an axis of size k, tap i lies in ring ``|2i - (k - 1)| // 2``; a tap's ring is the largest over its axes.
A tap is live when its ring is at most its filter's radius.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdc_fast._core.draw import draw_levels

Device = torch.device | str | int | None


def outer_ring(kernel_size: int | Sequence[int]) -> int:
    """Return R, the ring of a kernel's outermost taps."""
    sizes = (kernel_size,) if isinstance(kernel_size, int) else tuple(kernel_size)
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise ValueError(f"kernel_size must be one to three positive integers, got {kernel_size!r}")
    return (max(sizes) - 1) // 2


def live_window(size: int, radius: int) -> range:
    """Return the taps along an axis of ``size`` that lie within ``radius``. They are centred."""
    margin = max(outer_ring(size) - radius, 0)
    return range(margin, size - margin) if radius >= 0 else range(0)


def tap_rings(kernel_size: Sequence[int], device: Device = None) -> Tensor:
    """Return each tap's ring, as an int64 tensor of shape ``kernel_size``."""
    rings, *others = (torch.arange(1 - k, k, 2, device=device).abs() // 2 for k in kernel_size)
    for axis in others:
        rings = torch.maximum(rings[..., None], axis)
    return rings


def check_rate(rate: float) -> float:
    """Return ``rate`` as a float, or raise if it is no rate."""
    if not 0 <= rate < 1:
        raise ValueError(f"rate must be at least 0 and below 1, got {rate!r}")
    return float(rate)


def drop_probabilities(rate: float, outer: int) -> list[float]:
    """Return, for each ring from 0 to ``outer``, the probability that a draw leaves it dead."""
    rate = check_rate(rate)
    return [rate * (ring + 1) / (outer + 1) for ring in range(outer + 1)]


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
    drop = torch.tensor(drop_probabilities(rate, outer_ring(kernel_size)), dtype=torch.float32, device="cpu")
    where = torch.empty(0, device=device).device  # None stands for torch's default device.
    levels = draw_levels(shape if isinstance(shape, Sequence) else (shape,), where, generator)
    return torch.bucketize(levels, send(drop, where), right=True) - 1


def expected_weight(weight: Tensor, rate: float) -> Tensor:
    """Return the mean of the unscaled kernel over the draw: each ring times its probability of being live.

    Example:
        >>> expected_weight(torch.ones(1, 1, 1, 3), rate=0.5)
        tensor([[[[0.5000, 0.7500, 0.5000]]]])
    """
    if not 3 <= weight.dim() <= 5 or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a 3-D, 4-D or 5-D floating-point tensor, got {weight.dtype} {tuple(weight.shape)}"
        )
    kernel_size = weight.shape[2:]
    survival = [1 - drop for drop in drop_probabilities(rate, outer_ring(kernel_size))]
    factors = send(torch.tensor(survival, dtype=scale_dtype(weight.dtype), device="cpu"), weight.device)
    return (weight * factors[tap_rings(kernel_size, weight.device)]).to(weight.dtype)


def send(values: Tensor, device: torch.device) -> Tensor:
    """Copy a few numbers from the CPU. A blocking copy would wait for all of a GPU's earlier work."""
    return values.to(device, non_blocking=device.type == "cuda")


def scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which weights of ``dtype`` are scaled: never narrower than float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32
