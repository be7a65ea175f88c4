"""`MixConv2d`: several depthwise kernel sizes in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast import functional
from sdc_fast._compat import is_exporting
from sdc_fast._core.checks import integer, sizes
from sdc_fast._core.watchers import is_traced
from sdc_fast.backends import check_name
from sdc_fast.nn.base import Layer
from sdc_fast.rings import tap_rings


class MixConv2d(Layer):
    """A depthwise convolution whose channels are split among kernel sizes (Tan and Le, MixConv, 2019).

    The channels are split evenly and in order, and the first size takes the remainder. ``weight`` has the largest
    size; a smaller filter is its middle, and the taps around that are not used. Each size k is padded by ``k // 2``.

    Args:
        kernel_sizes: Odd sizes.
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
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(kernel_sizes, Sequence):
            raise TypeError(f"kernel_sizes must be a sequence of integers, got {kernel_sizes!r}")
        self.kernel_sizes = [integer("kernel_sizes", size) for size in kernel_sizes]
        self.channels = integer("channels", channels)
        self.stride = sizes("stride", stride, 2)
        self.backend = check_name(backend)
        if not kernel_sizes or any(size < 1 or size % 2 == 0 for size in kernel_sizes):
            raise ValueError(f"kernel_sizes must be one or more positive odd integers, got {kernel_sizes!r}")
        if channels < len(kernel_sizes):
            raise ValueError(f"channels must be at least {len(kernel_sizes)}, one for each kernel size, got {channels}")
        if min(self.stride) < 1:
            raise ValueError(f"stride must be positive, got {stride!r}")
        share, remainder = divmod(self.channels, len(kernel_sizes))
        self.splits = [share + remainder] + [share] * (len(kernel_sizes) - 1)
        largest = max(self.kernel_sizes)
        self.weight = nn.Parameter(torch.empty(channels, 1, largest, largest, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(channels)) if bias else None)
        self.reset_parameters()
        self._derive()
        self._become_fx_leaf()

    def reset_parameters(self) -> None:
        """Initialise each filter as `nn.Conv2d` does one of its size: uniformly within 1 / sqrt(taps)."""
        radius = self._radius(self.weight.device)
        bounds = 1 / (2 * radius + 1)
        live = tap_rings(self.weight.shape[2:], radius.device) <= radius[:, None, None, None]
        with torch.no_grad():
            self.weight.uniform_(-1, 1).mul_(bounds[:, None, None, None] * live)
            if self.bias is not None:
                self.bias.uniform_(-1, 1).mul_(bounds)

    def _kernels(self) -> list[Tensor]:
        """Return the live taps of each size's filters, as views of the weight."""
        kernels = []
        for index, filters in enumerate(self.weight.split(self.splits)):
            size = self.kernel_sizes[index]
            margin = (filters.shape[-1] - size) // 2
            kernels.append(filters[:, :, margin : margin + size, margin : margin + size])
        return kernels

    def _derive(self) -> None:
        device = self._any_parameter().device
        if "_derived" not in self.__dict__ or self._derived.device != device:  # A CUDA graph may hold the address.
            self._keep_radius(device)

    def _radius(self, device: torch.device) -> Tensor:
        radii = [size // 2 for size, count in zip(self.kernel_sizes, self.splits, strict=True) for _ in range(count)]
        return torch.tensor(radii, device=device)

    def _keep_radius(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # Inference tensors cannot be saved for backward.
            self._derived: Tensor = self._radius(device)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() or torch.jit.is_tracing():
            return self._size_by_size(input)
        return self._size_by_size(input) if is_exporting() else self._fused(input)

    @torch.jit.unused
    def _fused(self, input: Tensor) -> Tensor:
        weight = self.weight
        if self._derived.device != weight.device and not is_traced():  # Sharding and offloading move weights unseen.
            self._keep_radius(weight.device)
        radius = self._derived if self._derived.device == weight.device else self._radius(weight.device)
        padding = weight.shape[-1] // 2
        return functional.conv2d(
            input, weight, radius, self.bias, self.stride, padding, 1, self.channels, backend=self.backend
        )

    def _size_by_size(self, input: Tensor) -> Tensor:
        """Run one standard convolution a size, for runtimes that do not have this package."""
        inputs, outputs = input.split(self.splits, -3), []
        for index, kernel in enumerate(self._kernels()):
            bias = self.bias
            if bias is not None:
                bias = bias.split(self.splits)[index]
            padding = self.kernel_sizes[index] // 2
            outputs.append(F.conv2d(inputs[index], kernel, bias, self.stride, padding, 1, self.splits[index]))
        return torch.cat(outputs, -3)

    def extra_repr(self) -> str:
        text = f"{self.channels}, kernel_sizes={tuple(self.kernel_sizes)}, stride={self.stride}"
        return text + ", bias=False" * (self.bias is None) + f", backend={self.backend!r}" * (self.backend != "auto")
