"""`RadiusConv2d`: a convolution whose filters have chosen radii."""

import collections
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast._compat import is_exporting, without_dispatch_modes
from sdc_fast._core.call import convolve
from sdc_fast._core.checks import integer
from sdc_fast._core.levels import radius_table
from sdc_fast._core.problem import Sizes
from sdc_fast.backends import check_name
from sdc_fast.nn.base import any_parameter, become_fx_leaf, pad_by_mode, settings_of
from sdc_fast.nn.windows import convolve_window, with_even_padding
from sdc_fast.rings import live_window, outer_ring

Radii = Tensor | Sequence[int] | int | None


class RadiusConv2d(nn.Conv2d):
    """An `nn.Conv2d` in which each filter uses only the taps within its radius, in training and in evaluation.

    ``radius`` is an int64 buffer of shape ``(out_channels,)``. It can be set, edited in place or loaded.

    Args:
        radius: One integer, one for each filter, or None for the whole kernel.
        backend: As in `sdc_fast.conv2d`.

    Example:
        >>> layer = RadiusConv2d(1, 3, 5, bias=False, radius=[2, 1, 0])
        >>> _ = nn.init.ones_(layer.weight)
        >>> layer.radius[0] = -1
        >>> layer(torch.ones(1, 5, 5)).flatten().round().int().tolist()  # The live taps of each filter.
        [0, 9, 1]
    """

    radius: Tensor
    _kept: Any = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        radius: Radii = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self.backend = backend
        self.register_buffer("radius", None)
        self.radius = radius  # type: ignore[assignment]
        become_fx_leaf(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "radius":
            radius = self._checked(value)
            super().__setattr__(name, radius.to(any_parameter(self).device) if not radius.is_meta else radius)
            self._keep(radius)
            return
        if name == "backend":
            check_name(value)
        super().__setattr__(name, value)

    def _checked(self, radius: Any) -> Tensor:
        if radius is None:
            radius = outer_ring(self.kernel_size)
        with torch.inference_mode(False):  # An inference tensor could not be edited later.
            if isinstance(radius, Tensor):
                tensor = radius.clone()
            elif isinstance(radius, (list, tuple, range)) or hasattr(radius, "__array__"):
                tensor = torch.tensor(radius, device="cpu")
            else:
                tensor = torch.tensor(integer("radius", radius), device="cpu")
            if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
                raise TypeError(f"radius must be made of integers, got {tensor.dtype}")
            if tensor.shape not in ((), (self.out_channels,)):
                raise ValueError(f"radius must have shape ({self.out_channels},), got {tuple(tensor.shape)}")
            return tensor.long().expand(self.out_channels).contiguous()

    def _keep(self, radius: Tensor) -> None:
        """Hold on to the buffer while it has values. Export and the meta device put one without any in its place."""
        if not torch.compiler.is_dynamo_compiling() and type(radius) is Tensor and not radius.is_meta:
            self._kept = _Kept(radius)

    def _refill(self, kept: Any) -> None:
        """Give a buffer that has come back from the meta device the radii that it had."""
        if kept is not None and not any_parameter(self).is_meta:
            self.radius = kept.tensor

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._keep(self.radius)
        kept = self._kept if self.radius.is_meta else None
        super()._apply(*args, **kwargs)
        self._refill(kept)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.radius.is_meta:  # With assign=True, from a checkpoint that has no radii.
            self._refill(self._kept)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": self._kept and self._kept.tensor}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        kept = attributes["_kept"]
        super().__setstate__(attributes | {"_kept": None if kept is None else _Kept(kept)})

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self._keep(self.radius)  # Loaders swap buffers unseen, and export lists the modules before it traces.
        return super().named_modules(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        weight, radius = self.weight, self.radius
        input, padding = pad_by_mode(self, input)
        options = (self.stride, padding, self.dilation, self.groups)
        if is_exporting() or torch.jit.is_tracing() or isinstance(input, torch.fx.Proxy):
            return _radius_by_radius(input, weight, self.bias, self._values(), self.kernel_size, options)
        filters, _, height, width = weight.shape
        if radius.shape != (filters,):
            raise RuntimeError(f"radius must have shape ({filters},), one for each filter, got {tuple(radius.shape)}")
        levels = radius.to(weight.device, torch.float32, copy=True).view(filters, 1, 1, 1)
        rings = radius_table(outer_ring((height, width)), weight.dtype, weight.device)
        return convolve(input, weight, self.bias, levels, rings, settings_of(2, *options, self.backend))

    def _values(self) -> tuple[int, ...]:
        """Read the radii while they are being traced. They become constants of the graph."""
        if torch.compiler.is_dynamo_compiling():
            from sdc_fast._core import while_compiling

            return while_compiling.call(_read, self.radius)
        return _read(self.radius if torch.jit.is_tracing() else self._kept.tensor)

    def extra_repr(self) -> str:
        return super().extra_repr() + f", backend={self.backend!r}" * (self.backend != "auto")

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot compile RadiusConv2d: use torch.jit.trace or torch.export")


class _Kept:
    """A reference to a tensor that export does not take for one of the module's constants."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _read(radius: Tensor) -> tuple[int, ...]:
    with without_dispatch_modes():
        return tuple(radius.tolist())


def _radius_by_radius(
    input: Tensor, weight: Tensor, bias: Tensor | None, radii: Sequence[int], kernel_size: Sizes, options: Any
) -> Tensor:
    """Run one standard convolution for each radius, for runtimes that do not have this package."""
    input, settings = with_even_padding(input, kernel_size, *options)
    outputs, order = [], []
    for radius, groups, filters in _parts(radii, outer_ring(kernel_size), settings.groups):
        everything = len(filters) == len(radii)
        part_weight, part_bias = (weight, bias) if everything else (weight[filters], _some(bias, filters))
        if radius < 0:
            outputs.append(_bias_alone(input, part_bias, len(filters), kernel_size, settings))
        else:
            used = input
            if len(groups) < settings.groups:
                used = input.unflatten(-3, (settings.groups, -1))[..., groups, :, :, :].flatten(-4, -3)
            size = tuple(len(live_window(k, radius)) for k in kernel_size)
            part = settings._replace(groups=len(groups))
            outputs.append(convolve_window(used, part_weight, part_bias, part, kernel_size, size, (1, 1)))
        order += filters
    output = outputs[0] if len(outputs) == 1 else torch.cat([part.to(outputs[0].dtype) for part in outputs], -3)
    if order == list(range(len(radii))):
        return output
    places = dict(zip(order, range(len(order)), strict=True))
    return output[..., [places[index] for index in range(len(order))], :, :]


def _parts(radii: Sequence[int], outer: int, groups: int) -> list[tuple[int, list[int], list[int]]]:
    """Split the filters into convolutions, widest first. Return each one's radius, groups and filters.

    The groups of one convolution must have equally many filters.
    """
    per_group = len(radii) // groups
    members = collections.defaultdict(list)
    for index, radius in enumerate(radii):
        members[max(-1, min(radius, outer)), index // per_group].append(index)
    parts: dict[tuple[int, int], tuple[list[int], list[int]]] = {}
    for (radius, group), filters in members.items():
        part_groups, part_filters = parts.setdefault((radius, len(filters) if radius >= 0 else 0), ([], []))
        part_groups.append(group)
        part_filters.extend(filters)
    return [(key[0], *parts[key]) for key in sorted(parts, reverse=True)]


def _some(bias: Tensor | None, filters: list[int]) -> Tensor | None:
    return None if bias is None else bias[filters]


def _bias_alone(input: Tensor, bias: Tensor | None, filters: int, kernel_size: Sizes, settings: Any) -> Tensor:
    """Return the output of filters with no taps. Its size comes from slices, which follow a dynamic input."""
    rows, columns = settings.padding
    plane = F.pad(input[..., :1, :, :], (columns, columns, rows, rows))
    axes = zip(kernel_size, settings.stride, settings.dilation, strict=True)
    rows, columns = (slice(gap * (k - 1), None, stride) for k, stride, gap in axes)
    zeros = torch.zeros_like(plane[..., rows, columns])
    return zeros + (zeros.new_zeros(filters) if bias is None else bias)[:, None, None]
