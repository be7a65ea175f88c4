"""`sampling`: switches the draw on or off apart from a model's mode."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

from torch import nn

from sdc_fast.nn.base import check_model
from sdc_fast.nn.state import drawing_states

_LOCK = threading.Lock()


@contextlib.contextmanager
def sampling(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Make every converted layer draw, or not draw, whatever its mode. Other layers keep their behaviour.

    Example:
        >>> layer, x = sdc_fast.SDConv2d(8, 64, 3, rate=0.5).eval(), torch.randn(8, 5, 5)
        >>> with sampling(layer):
        ...     torch.equal(layer(x), layer(x))
        False
    """
    states = set(drawing_states([check_model(model)]))
    if enabled and not any(state.current_rate for state in states):
        cause = "every current_rate is 0; see sdc_fast.summary(model)" if states else "the model has no converted layer"
        warnings.warn(f"sampling will draw nothing: {cause}", stacklevel=3)
    block = object()  # The newest open block decides. Blocks of different threads may end in any order.
    with _LOCK:
        for state in states:
            state.blocks[block] = state.sampling = bool(enabled)
    try:
        yield
    finally:
        with _LOCK:
            for state in states:
                del state.blocks[block]
                state.sampling = next(reversed(state.blocks.values()), None)
