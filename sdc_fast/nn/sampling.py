"""`sampling`: switches the draw on or off apart from a model's mode."""

import contextlib
from collections.abc import Iterator

from torch import nn

from sdc_fast.nn.convert import drawing_layers
from sdc_fast.nn.sdconv import SDConv2d


@contextlib.contextmanager
def sampling(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Make every `SDConv2d` draw, or not draw, whatever its mode. Other layers keep their behaviour.

    Example:
        >>> layer, x = SDConv2d(8, 64, 3, rate=0.5).eval(), torch.randn(8, 5, 5)
        >>> with sampling(layer):
        ...     torch.equal(layer(x), layer(x))
        False
    """
    before = {layer: layer._sampling for layer in drawing_layers(model)}
    for layer in before:
        layer._sampling = bool(enabled)
    try:
        yield
    finally:
        for layer, value in before.items():
            if isinstance(layer, SDConv2d):  # It may have been reverted inside the block.
                layer._sampling = value
