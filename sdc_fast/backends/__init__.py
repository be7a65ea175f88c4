"""The backends. Each is imported at first use, so `import sdc_fast` loads no compiler and no driver."""

import functools
import importlib
from typing import cast

from sdc_fast.backends.base import Backend
from sdc_fast.backends.ranks import AnyRank

NAMES = ("triton", "cuda", "cpu", "masked")


def check_name(name: str) -> str:
    if name != "auto" and name not in NAMES:
        raise ValueError(f"backend must be one of {('auto', *NAMES)}, got {name!r}")
    return name


@functools.cache
def load(name: str) -> Backend:
    module = importlib.import_module(f"sdc_fast.backends.{name}")
    return cast(Backend, module) if name in ("cpu", "masked") else AnyRank(module)
