"""The options that `python -m benchmarks` and `pytest benchmarks` share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

MODES = ("eager", "graph", "compiled")
PRECISIONS = ("float32", "tf32", "bfloat16", "float16", "float64", "autocast-bfloat16", "autocast-float16")
SIZES = ("quick", "full", "gpu", "surface")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return float(text)


def add_options(add: Callable[..., object]) -> None:
    add("--rows", nargs="+", default=(), metavar="ROW", help="run only these rows")
    add("--modes", nargs="+", default=(), choices=MODES, help="instead of the size's own")
    add("--precisions", nargs="+", default=(), choices=PRECISIONS, help="instead of the size's own")
    add("--seconds", type=positive, help="how long to time each case, instead of the size's own")
    add("--output", type=Path, help="the result file to make or add to (default: runs/benchmarks/SIZE.json)")
    add("--resume", action="store_true", help="leave out the cases that the result file has measured")
    add("--tiny", action="store_true", help="shrink every shape, to rehearse a run")


def size_name(size: str, tiny: bool) -> str:
    return f"{size}-tiny" if tiny else size


def output_path(output: Path | None, size: str, tiny: bool) -> Path:
    return (output or Path("runs/benchmarks", f"{size_name(size, tiny)}.json")).resolve()
