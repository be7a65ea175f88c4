"""From a user's arguments to levels and settings, and from those to one `Problem`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdc_fast import _compat
from sdc_fast._core.checks import Radius, check_floats, check_operands, check_ranks, integer, radius_kind, sizes
from sdc_fast._core.levels import RingTable, level_shape, radius_table
from sdc_fast._core.problem import Per, Problem, Settings, Sizes, check_weight_shape, describe, looks_channels_last
from sdc_fast.backends import check_name
from sdc_fast.rings import outer_ring


def encode(
    rank: int, input: Tensor, weight: Tensor, radius: Radius, bias: Tensor | None, ring_scale: Tensor | None
) -> tuple[Tensor | None, RingTable | None]:
    """Check a user's operands. Return the levels and the ring table, or two Nones for the whole, unscaled kernel."""
    check_operands(rank, input, weight, radius, bias, ring_scale)
    shape = weight.shape
    check_weight_shape(shape)
    outer = outer_ring(shape[2:])
    if isinstance(radius, Tensor):
        batch = input.shape[0] if input.dim() == rank + 2 else 1
        per = radius_kind(radius.shape, batch, shape)
        # Rounding keeps the order of integers, so it cannot move a radius across a cutoff.
        levels = radius.float().contiguous().view(level_shape(per, batch, shape))
    else:
        level = outer if radius is None else max(-1, min(integer("radius", radius), outer))
        if level == outer and ring_scale is None:
            return None, None
        levels = torch.full(level_shape("filter", 1, shape), level, dtype=torch.float32, device=weight.device)
    return levels, radius_table(outer, weight.dtype, weight.device, None if ring_scale is None else ring_scale.detach())


def settle(
    rank: int,
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    groups: int,
    backend: str,
    tuning_rate: float | None = None,
) -> Settings:
    """Check the types of a user's settings, and give each one number an axis."""
    return Settings(
        sizes("stride", stride, rank),
        padding if isinstance(padding, str) else sizes("padding", padding, rank),
        sizes("dilation", dilation, rank),
        integer("groups", groups),
        check_name(backend),
        tuning_rate,
    )


def resolve_padding(settings: Settings, kernel_size: Sequence[int]) -> tuple[Sizes, Sizes]:
    """Return the padding on both sides of each axis, and what ``"same"`` adds to the far side alone."""
    stride, padding, dilation = settings[:3]
    none = (0,) * len(kernel_size)
    if not isinstance(padding, str):
        return padding, none
    if padding == "valid":
        return none, none
    if padding != "same":
        raise RuntimeError(f"padding must be 'valid', 'same' or integers, got {padding!r}")
    if max(stride) != 1 or min(stride) != 1:
        raise RuntimeError(f"padding='same' is not supported for strided convolutions, got stride {stride}")
    reach = [gap * (size - 1) for gap, size in zip(dilation, kernel_size, strict=True)]
    return tuple(total // 2 for total in reach), tuple(total % 2 for total in reach)


def describe_call(
    input: Tensor, weight: Tensor, bias: Tensor | None, levels: Tensor | None, settings: Settings
) -> tuple[Problem, Sizes]:
    """Check a call. Return its problem, after batching, autocast and the uneven padding that is returned too."""
    rank, device = len(settings.stride), input.device
    check_ranks(rank, input, weight)
    dtype = check_floats(input, weight, bias, autocast_dtype(device.type))
    padding, uneven = resolve_padding(settings, weight.shape[2:])
    shape, strides = tuple(input.shape), input.stride()
    if input.dim() == rank + 1:
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    problem = describe(
        (*shape[:2], *[size + more for size, more in zip(shape[2:], uneven, strict=True)]),
        weight.shape,
        _per(levels, weight),
        settings.stride,
        padding,
        settings.dilation,
        settings.groups,
        looks_channels_last(shape, strides) or looks_channels_last(weight.shape, weight.stride()),
        dtype,
        device,
    )
    tuning_rate = settings.tuning_rate if device.type == "cuda" else None
    return problem._replace(bias=bias is not None, whole=levels is None, tuning_rate=tuning_rate), uneven


def with_flags(problem: Problem) -> Problem:
    """Add what torch's flags say now. A compiled graph does this when it runs, not when it is traced."""
    return problem._replace(
        tf32=problem.device.type == "cuda" and problem.dtype == torch.float32 and _compat.uses_tf32()
    )


def autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def _per(levels: Tensor | None, weight: Tensor) -> Per:
    if levels is None:
        return "filter"
    by_connection = levels.shape[1 - weight.dim()] != 1
    if levels.dim() == weight.dim():
        return "connection" if by_connection else "filter"
    return "both" if by_connection else "sample"
