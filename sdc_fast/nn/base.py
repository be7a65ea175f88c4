"""What the layers share: small tensors that follow from their settings."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Layer(nn.Module):
    """A module whose ``_derived`` attribute holds tensors that are rebuilt, never converted or stored.

    They are no buffers, because buffers are rounded by ``half()``, scrambled by ``to_empty`` and averaged by EMA.
    """

    weight: Tensor

    def _derive(self) -> None:
        """Build ``_derived`` beside the parameters."""
        raise NotImplementedError

    def _any_parameter(self) -> Tensor:
        # Reading a parametrized weight would run the parametrization, which may have side effects.
        parameter = next(self.parameters(), None)
        return self.weight if parameter is None else parameter

    def _become_fx_leaf(self) -> None:
        # torch.fx keeps a module whole if this attribute starts with "torch.nn". Graphs then name the layer as they
        # name an nn.Conv2d, and it still follows its mode and its rate. The class keeps its real module.
        self.__module__ = nn.Conv2d.__module__

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Layer":
        super()._apply(fn, recurse)
        self._derive()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._derive()  # With assign=True the parameters may have changed device.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_derived"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._derive()
