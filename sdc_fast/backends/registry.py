"""The list of backends. Each is imported at first use, so `import sdc_fast` loads no compiler and no driver."""

import functools
import importlib
from typing import cast

from sdc_fast.backends.protocol import Backend

NAMES = ("triton", "cuda", "cpu", "masked")


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"sdc_fast.backends.{name}"))
