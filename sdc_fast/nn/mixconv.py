"""`MixConv2d`: several depthwise kernel sizes in one launch."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast._compat import is_exporting
from sdc_fast._core.call import convolve
from sdc_fast._core.checks import integer, sizes
from sdc_fast._core.levels import radius_table
from sdc_fast._core.watchers import is_traced
from sdc_fast.backends import check_name
from sdc_fast.nn import side_by_side
from sdc_fast.nn.base import any_parameter, become_fx_leaf, settings_of
from sdc_fast.nn.side_by_side import same_padding
from sdc_fast.rings import tap_rings


class MixConv2d(nn.Module):
    """A depthwise convolution whose channels are split among kernel sizes (Tan and Le, MixConv, 2019).

    The channels are split evenly and in order, and the first size takes the remainder. ``weight`` has the largest
    size; a smaller filter is its middle, and the taps around that are not used.

    Args:
        kernel_sizes: Odd sizes.
        padding: That of the largest size; the smaller ones stay centred on it. None pads each size k by
            ``dilation * (k // 2)``. ``"same"`` is TensorFlow's, for any stride.
        backend: As in `sdc_fast.conv2d`.

    Example:
        >>> layer = MixConv2d(8, kernel_sizes=(3, 5, 7), stride=2)
        >>> layer.splits, layer(torch.randn(1, 8, 9, 9)).shape
        ([4, 2, 2], torch.Size([1, 8, 5, 5]))
    """

    bias: Tensor | None

    def __init__(
        self,
        channels: int,
        kernel_sizes: Sequence[int] = (3, 5, 7),
        stride: int | Sequence[int] = 1,
        bias: bool = True,
        *,
        dilation: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str | None = None,
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(kernel_sizes, Sequence):
            raise TypeError(f"kernel_sizes must be a sequence of integers, got {kernel_sizes!r}")
        self.kernel_sizes = [integer("kernel_sizes", size) for size in kernel_sizes]
        self.channels = integer("channels", channels)
        self.stride, self.dilation = sizes("stride", stride, 2), sizes("dilation", dilation, 2)
        self.backend = check_name(backend)
        if not kernel_sizes or any(size < 1 or size % 2 == 0 for size in kernel_sizes):
            raise ValueError(f"kernel_sizes must be one or more positive odd integers, got {kernel_sizes!r}")
        if channels < len(kernel_sizes):
            raise ValueError(f"channels must be at least {len(kernel_sizes)}, one for each kernel size, got {channels}")
        for name, values in (("stride", self.stride), ("dilation", self.dilation)):
            if min(values) < 1:
                raise ValueError(f"{name} must be positive, got {values!r}")
        self.padding = self._checked_padding(padding)
        share, remainder = divmod(self.channels, len(kernel_sizes))
        self.splits = [share + remainder] + [share] * (len(kernel_sizes) - 1)
        largest = max(self.kernel_sizes)
        self.weight = nn.Parameter(torch.empty(channels, 1, largest, largest, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(channels)) if bias else None)
        self.reset_parameters()
        self._follow_weight()
        become_fx_leaf(self)

    @classmethod
    def from_convs(cls, layers: Iterable[nn.Module]) -> "MixConv2d":
        """Return one layer that does what these depthwise convolutions do side by side, with a copy of their weights.

        Example:
            >>> layers = [nn.Conv2d(n, n, k, padding=k // 2, groups=n) for n, k in ((2, 3), (6, 5))]
            >>> MixConv2d.from_convs(layers).splits
            [2, 6]
        """
        convs, options = side_by_side.describe(layers)
        weights, splits = [conv.weight for conv in convs], [conv.out_channels for conv in convs]
        biased = [conv.bias for conv in convs if conv.bias is not None]
        kernel_sizes = [conv.kernel_size[0] for conv in convs]
        # Built without values, so that no random number is drawn.
        mix = cls(sum(splits), kernel_sizes, bias=bool(biased), **options, device="meta", dtype=weights[0].dtype)
        mix.splits = splits
        mix.to_empty(device=weights[0].device).train(convs[0].training)
        with torch.no_grad():
            mix.weight.zero_().requires_grad_(any(conv.weight.requires_grad for conv in convs))
            for kernel, weight in zip(mix._kernels(), weights, strict=True):
                kernel.copy_(weight)
            if mix.bias is not None:
                mix.bias.requires_grad_(any(bias.requires_grad for bias in biased))
                for part, conv in zip(mix.bias.split(splits), convs, strict=True):
                    part.zero_() if conv.bias is None else part.copy_(conv.bias)
        return mix

    def _checked_padding(self, padding: int | Sequence[int] | str | None) -> tuple[int, ...] | str:
        if padding is None:
            return self._centred_padding()
        if padding == "same":
            return "same"
        if isinstance(padding, str) or min(sizes("padding", padding, 2)) < 0:
            raise ValueError(f"padding must be None, 'same' or integers that are not negative, got {padding!r}")
        return sizes("padding", padding, 2)

    def _centred_padding(self) -> tuple[int, ...]:
        return tuple(gap * (max(self.kernel_sizes) // 2) for gap in self.dilation)

    def reset_parameters(self) -> None:
        """Initialise each filter as `nn.Conv2d` does one of its size: uniformly within 1 / sqrt(taps)."""
        radius = self._make_levels(self.weight.device)
        bounds = 1 / (2 * radius + 1)
        with torch.no_grad():
            self.weight.uniform_(-1, 1).mul_(bounds * (tap_rings(self.weight.shape[2:], radius.device) <= radius))
            if self.bias is not None:
                self.bias.uniform_(-1, 1).mul_(bounds.flatten())

    def _make_levels(self, device: torch.device) -> Tensor:
        radii = [size // 2 for size, count in zip(self.kernel_sizes, self.splits, strict=True) for _ in range(count)]
        return torch.tensor(radii, dtype=torch.float32, device=device).view(-1, 1, 1, 1)

    def _follow_weight(self, device: torch.device | None = None) -> None:
        """Keep the radii beside the weight. As a buffer they would be scrambled by ``to_empty``."""
        device = device or any_parameter(self).device
        if "_levels" not in self.__dict__ or self._levels.device != device:  # A CUDA graph may hold the address.
            with torch.inference_mode(False):  # Inference tensors cannot be saved for backward.
                self._levels: Tensor = self._make_levels(device)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._follow_weight()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._follow_weight()  # With assign=True the parameters may have changed device.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_levels"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        centred = (max(attributes["kernel_sizes"]) // 2,) * 2
        super().__setstate__({"dilation": (1, 1), "padding": centred} | attributes)  # Version 0.1 stored neither.
        self._follow_weight()

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() or torch.jit.is_tracing():
            return self._size_by_size(input)
        return self._size_by_size(input) if is_exporting() else self._fused(input)

    @torch.jit.unused
    def _fused(self, input: Tensor) -> Tensor:
        weight, levels, padding, largest = self.weight, self._levels, self.padding, max(self.kernel_sizes)
        if isinstance(padding, str):
            # A kernel that is shorter than the stride is padded by 0 where the others' centres would need less.
            reach = min(self.kernel_sizes) - 1
            if any(reach * gap + 1 < stride for gap, stride in zip(self.dilation, self.stride, strict=True)):
                return self._size_by_size(input)
            left, right, top, bottom = same_padding(input, largest, list(self.stride), list(self.dilation))
            padding = (top, left)
            if right > left or bottom > top:
                input = F.pad(input, (0, right - left, 0, bottom - top))
        if levels.device != weight.device:  # Sharding and offloading move weights unseen.
            levels = self._make_levels(weight.device)
            if not is_traced():
                self._follow_weight(weight.device)
        rings = radius_table(largest // 2, weight.dtype, weight.device)
        settings = settings_of(2, self.stride, padding, self.dilation, self.channels, self.backend)
        return convolve(input, weight, self.bias, levels, rings, settings)

    def _kernels(self) -> list[Tensor]:
        """Return the live taps of each size's filters, as views of the weight."""
        kernels = []
        for index, filters in enumerate(self.weight.split(self.splits)):
            size = self.kernel_sizes[index]
            margin = (filters.shape[-1] - size) // 2
            kernels.append(filters[:, :, margin : margin + size, margin : margin + size])
        return kernels

    def _size_by_size(self, input: Tensor) -> Tensor:
        """Run one standard convolution a size, for runtimes that do not have this package."""
        inputs, outputs, padding = input.split(self.splits, -3), [], self.padding
        for index, kernel in enumerate(self._kernels()):
            part, size, bias = inputs[index], self.kernel_sizes[index], self.bias
            if bias is not None:
                bias = bias.split(self.splits)[index]
            if isinstance(padding, str):
                part = F.pad(part, same_padding(part, size, list(self.stride), list(self.dilation)))
                rows, columns = 0, 0
            else:
                margin = (max(self.kernel_sizes) - size) // 2
                rows, columns = padding[0] - margin * self.dilation[0], padding[1] - margin * self.dilation[1]
                if rows < 0 or columns < 0:
                    part = F.pad(part, (columns, columns, rows, rows))
                    rows, columns = 0, 0
            outputs.append(
                F.conv2d(part, kernel, bias, self.stride, (rows, columns), self.dilation, self.splits[index])
            )
        return torch.cat(outputs, -3)

    def extra_repr(self) -> str:
        options = (
            ("bias", False, self.bias is None),
            ("dilation", self.dilation, self.dilation != (1, 1)),
            ("padding", self.padding, self.padding != self._centred_padding()),
            ("backend", self.backend, self.backend != "auto"),
        )
        text = f"{self.channels}, kernel_sizes={tuple(self.kernel_sizes)}, stride={self.stride}"
        return text + "".join(f", {name}={value!r}" for name, value, shown in options if shown)
