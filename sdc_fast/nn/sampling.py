"""`sampling`: switches the draw on or off apart from a model's mode."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from sdc_fast.nn.base import check_model
from sdc_fast.nn.state import Block, state_of


@contextlib.contextmanager
def sampling(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Make every converted layer draw, or not draw, whatever its mode. Other layers keep their behaviour.

    Example:
        >>> layer, x = sdc_fast.SDConv2d(8, 64, 3, rate=0.5).eval(), torch.randn(8, 5, 5)
        >>> with sampling(layer):
        ...     torch.equal(layer(x), layer(x))
        False
    """
    states = [state for state in map(state_of, check_model(model).modules()) if state is not None and state.draws]
    # A compiled graph that read the rates would be compiled anew for each.
    if enabled and not torch.compiler.is_dynamo_compiling() and not any(state.current_rate for state in states):
        cause = "every current_rate is 0; see sdc_fast.summary(model)" if states else "the model has no converted layer"
        warnings.warn(f"sampling will draw nothing: {cause}", stacklevel=3)
    block = Block(bool(enabled))
    for state in states:
        state.blocks.append(block)
    try:
        yield
    finally:
        for state in states:
            state.blocks.remove(block)  # Blocks of different threads may end in any order.
