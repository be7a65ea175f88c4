"""`conv1d`, `conv2d` and `conv3d`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdc_fast import _compat
from sdc_fast._core.arguments import encode, settle
from sdc_fast._core.call import convolve
from sdc_fast._core.checks import Radius
from sdc_fast._core.levels import RingTable, radius_table, rings_of_taps, whole_kernel
from sdc_fast._core.problem import Settings
from sdc_fast.rings import outer_ring


def conv2d(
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
) -> Tensor:
    """Convolve as `F.conv2d` does, using only the taps within each filter's radius.

    Args:
        radius: Integers of shape ``(C_out,)``, or ``(N or 1, C_out, C_in / groups or 1)`` to vary by sample or by
            connection; one integer for all filters; or None for the whole kernel. For a 5x5 kernel, 2, 1, 0 and -1
            keep 5x5, 3x3, 1x1 and nothing. The bias is always kept.
        ring_scale: One factor for each ring, from the centre outwards.
        backend: ``"auto"``, ``"triton"``, ``"cuda"``, ``"cpu"`` or ``"masked"``. A named backend runs its own
            kernels or raises a RuntimeError that says why it cannot.

    Example:
        >>> y = conv2d(torch.ones(1, 5, 5), torch.ones(4, 1, 5, 5), torch.tensor([2, 1, 0, -1]))
        >>> y.flatten().round().int().tolist()  # The live taps of each filter.
        [25, 9, 1, 0]
    """
    return _convolve(input, weight, radius, bias, ring_scale, settle(2, stride, padding, dilation, groups, backend))


def conv1d(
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
) -> Tensor:
    """`conv2d` along one axis, with the shapes of `F.conv1d`.

    Example:
        >>> conv1d(torch.ones(1, 5), torch.ones(4, 1, 5), torch.tensor([2, 1, 0, -1])).flatten().round().int().tolist()
        [5, 3, 1, 0]
    """
    return _convolve(input, weight, radius, bias, ring_scale, settle(1, stride, padding, dilation, groups, backend))


def conv3d(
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
) -> Tensor:
    """`conv2d` along three axes, with the shapes of `F.conv3d`.

    Example:
        >>> y = conv3d(torch.ones(1, 3, 3, 3), torch.ones(3, 1, 3, 3, 3), torch.tensor([1, 0, -1]))
        >>> y.flatten().round().int().tolist()
        [27, 1, 0]
    """
    return _convolve(input, weight, radius, bias, ring_scale, settle(3, stride, padding, dilation, groups, backend))


def _convolve(
    input: Tensor, weight: Tensor, radius: Radius, bias: Tensor | None, ring_scale: Tensor | None, settings: Settings
) -> Tensor:
    levels, rings = encode(len(settings.stride), input, weight, radius, bias, ring_scale)
    if ring_scale is not None and levels is not None and _is_differentiated(ring_scale):
        weight, rings = _scale_weight(weight, levels, ring_scale)
    elif levels is None and settings.backend not in ("auto", "masked"):  # A named backend never hands over to torch.
        levels, rings = whole_kernel(weight.shape[0], tuple(weight.shape[2:]), weight.dtype, weight.device)
    return convolve(input, weight, bias, levels, rings, settings)


def _is_differentiated(tensor: Tensor) -> bool:
    if _compat.in_func_transform() or _compat.in_forward_mode():
        return True
    return tensor.requires_grad and torch.is_grad_enabled()


def _scale_weight(weight: Tensor, levels: Tensor, ring_scale: Tensor) -> tuple[Tensor, RingTable]:
    """Apply the factors where autograd sees them. Return the new weight, and a table without factors."""
    rings = radius_table(outer_ring(weight.shape[2:]), weight.dtype, weight.device)
    ring = rings_of_taps(tuple(weight.shape[2:]), weight.device)
    # Weights that no sample uses are cleared first, since a NaN there would reach the factors' gradient.
    used = levels >= ring if levels.dim() == weight.dim() else (levels >= ring).any(0)
    return (torch.where(used, weight, 0) * ring_scale.to(rings.values.dtype)[ring]).to(weight.dtype), rings
