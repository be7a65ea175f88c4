"""`SDConv1d`, `SDConv2d` and `SDConv3d`: convolutions that draw their filters' radii in training."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from sdc_fast.nn.base import become_fx_leaf
from sdc_fast.nn.fastconv import FastConv, attach
from sdc_fast.nn.state import State, check_per
from sdc_fast.rings import check_rate


class SDConvNd(FastConv):
    """The layer for any number of axes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        rate: float = 0.1,
        per: str = "filter",
        backend: str = "auto",
    ) -> None:
        state = self.__dict__["_sdc_fast"] = State()  # A subclass's `reset_parameters` may move or cast the layer.
        convolution: Any = super()
        convolution.__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        attach(self, state)
        self.per, self.backend, self.rate = per, backend, rate

    @property
    def rate(self) -> float:
        """The probability that a filter is cut down, before any schedule."""
        return self._sdc_fast.rate

    @rate.setter
    def rate(self, rate: float) -> None:
        set_rate(self, rate)

    @property
    def current_rate(self) -> float:
        """The rate in force: `rate` times the scheduler's factor."""
        return self._sdc_fast.current_rate

    @property
    def per(self) -> str:
        """What gets a radius of its own."""
        return self._sdc_fast.per

    @per.setter
    def per(self, per: str) -> None:
        self._sdc_fast.per = check_per(per)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "_sdc_fast" not in attributes:  # Version 0.1 stored each option as an attribute of its own.
            attributes = dict(attributes)
            stored = {name: attributes.pop(f"_{name}") for name in ("rate", "factor", "per", "backend")}
            del attributes["_tuning_rate"], attributes["_sampling"]
            attributes["_sdc_fast"] = {"draws": True, **stored}
        super().__setstate__(attributes)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(f"TorchScript cannot compile {type(self).__name__}: call sdc_fast.revert(model) first")


def set_rate(layer: SDConvNd, rate: float) -> None:
    """Have a layer draw at ``rate``, even if its own class uses that name for something else."""
    layer._sdc_fast.set_rate(check_rate(rate))
    layer._sdc_fast.follow(layer)
    become_fx_leaf(layer)


class SDConv1d(SDConvNd, nn.Conv1d):
    """`SDConv2d` along one axis, with the arguments of `nn.Conv1d`.

    Example:
        >>> SDConv1d(8, 8, 31, padding=15, groups=8)(torch.randn(2, 8, 50)).shape
        torch.Size([2, 8, 50])
    """


class SDConv2d(SDConvNd, nn.Conv2d):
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


class SDConv3d(SDConvNd, nn.Conv3d):
    """`SDConv2d` along three axes, with the arguments of `nn.Conv3d`.

    Example:
        >>> SDConv3d(8, 16, 3, padding=1)(torch.randn(2, 8, 4, 5, 5)).shape
        torch.Size([2, 16, 4, 5, 5])
    """
