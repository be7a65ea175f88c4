"""`SDConv2d`: an `nn.Conv2d` that draws its filters' radii in training."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdc_fast._core.arguments import resolve_padding, settle
from sdc_fast._core.call import convolve
from sdc_fast._core.draw import draw_levels
from sdc_fast._core.levels import RingTable, level_shape
from sdc_fast._core.problem import Settings
from sdc_fast._core.watchers import is_traced
from sdc_fast.backends import check_name
from sdc_fast.nn.base import Layer
from sdc_fast.nn.odds import Odds, OddsKeeper, make_odds
from sdc_fast.rings import check_rate, outer_ring

PERS = ("filter", "sample", "connection")


def check_per(per: str) -> str:
    if per not in PERS:
        raise ValueError(f"per must be one of {PERS}, got {per!r}")
    return per


def check_factor(rate: float, factor: float) -> float:
    """Return a schedule's ``factor`` as a float, or raise if it makes no rate of ``rate``."""
    if not (factor >= 0 and rate * factor < 1):
        raise ValueError(f"rate times the schedule's factor must be at least 0 and below 1, got {rate} * {factor!r}")
    return float(factor)


def tuning_class(rate: float) -> float:
    """Round a rate to one at which a GPU's kernels are timed. Sorting starts to pay between the first two."""
    return 0.1 if rate < 0.2 else 0.3 if rate < 0.4 else 0.5


class SDConv2d(Layer, nn.Conv2d):
    """A convolution with Structured DropConnect. It takes `nn.Conv2d`'s arguments and has its ``state_dict``.

    In training each filter keeps its whole kernel with probability ``1 - rate``, and otherwise takes one of the
    smaller radii, no taps included. Each ring is divided by its probability of being live, so evaluation is a plain
    convolution.

    Args:
        rate: At least 0 and below 1.
        per: What gets a radius of its own: each ``"filter"``, each filter in each ``"sample"``, or each
            ``"connection"`` between a filter and an input channel.
        backend: As in `sdc_fast.conv2d`.

    Example:
        >>> layer = SDConv2d(8, 16, 3, padding=1, rate=0.2)
        >>> layer(torch.randn(2, 8, 5, 5)).shape
        torch.Size([2, 16, 5, 5])
    """

    # Everything that a layer holds beyond an nn.Conv2d.
    _STATE = ("_rate", "_factor", "_tuning_rate", "_per", "_backend", "_sampling", "_derived", "__module__")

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
        rate: float = 0.1,
        per: str = "filter",
        backend: str = "auto",
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self._set_up(rate, per, backend)

    def _set_up(self, rate: float, per: str = "filter", backend: str = "auto") -> None:
        """Add `_STATE` to a finished nn.Conv2d."""
        self._factor = 1.0
        self._sampling: bool | None = None  # None follows self.training.
        self.rate, self.per, self.backend = rate, per, backend
        self._become_fx_leaf()

    @property
    def rate(self) -> float:
        """The probability that a filter is cut down, before any schedule."""
        return self._rate

    @rate.setter
    def rate(self, rate: float) -> None:
        rate = check_rate(rate)
        check_factor(rate, self._factor)
        self._rate, self._tuning_rate = rate, tuning_class(rate)
        self._derive()

    @property
    def current_rate(self) -> float:
        """The rate in force: `rate` times the scheduler's factor."""
        return self._rate * self._factor

    @property
    def per(self) -> str:
        return self._per

    @per.setter
    def per(self, per: str) -> None:
        self._per = check_per(per)

    @property
    def backend(self) -> str:
        return self._backend

    @backend.setter
    def backend(self, backend: str) -> None:
        self._backend = check_name(backend)

    def _set_factor(self, factor: float) -> None:
        self._factor = factor
        self._derive()

    def _derive(self) -> None:
        outer, like = outer_ring(self.kernel_size), self._any_parameter()
        keeper = self.__dict__.get("_derived")
        if keeper is not None and keeper.suits(outer, like):
            keeper.set_rate(self.current_rate)
        else:
            self._derived = OddsKeeper(self.current_rate, outer, like)

    def _odds(self, weight: Tensor, outer: int) -> Odds:
        if self._derived.outer != outer or self._derived.device != weight.device:
            # The weight was swapped or moved without the module's knowledge, as sharding and offloading do.
            if is_traced():
                return make_odds(self.current_rate, outer, weight)
            self._derived = OddsKeeper(self.current_rate, outer, weight)
        return self._derived.for_forward()

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not (self.training if self._sampling is None else self._sampling):
            return self._conv_forward(input, weight, self.bias)
        drop, scale = self._odds(weight, outer_ring(weight.shape[2:]))
        shape = level_shape(self._per, input.shape[0] if input.dim() == 4 else 1, weight.shape)
        input, settings = self._pad(input, weight)
        rings = RingTable(torch.stack((drop.to(scale.dtype), scale)))
        return convolve(input, weight, self.bias, draw_levels(shape, weight.device), rings, settings)

    def _pad(self, input: Tensor, weight: Tensor) -> tuple[Tensor, Settings]:
        """Apply the padding that kernels cannot. Settings are read at each call, since model surgery edits them."""
        tuning_rate = self._tuning_rate if weight.is_cuda else None
        settings = settle(2, self.stride, self.padding, self.dilation, self.groups, self._backend, tuning_rate)
        if self.padding_mode != "zeros":
            padded = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            return padded, settings._replace(padding=(0, 0))
        padding, (rows, columns) = resolve_padding(settings, weight.shape[2:])
        return F.pad(input, (0, columns, 0, rows)) if rows or columns else input, settings._replace(padding=padding)

    def extra_repr(self) -> str:
        options = (("rate", self._rate, None), ("per", self._per, "filter"), ("backend", self._backend, "auto"))
        return super().extra_repr() + "".join(f", {name}={value!r}" for name, value, usual in options if value != usual)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot compile SDConv2d: call sdc_fast.revert(model) first")
