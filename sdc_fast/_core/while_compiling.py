"""Steps out of the code that `torch.compile` is tracing. Import it only while compiling: it loads the compiler."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a function now, on the real values of its arguments. Its result is a constant of the graph."""
    return function(*arguments)
