"""What the example programs' command lines have in common."""

import argparse
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from examples.cifar10 import ExampleError

BACKENDS = ("auto", "triton", "cuda", "cpu", "masked")


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        if int(text) >= 2**63:
            raise argparse.ArgumentTypeError(f"must be below 2**63, got {text}")
        return int(text)

    return integer


def add(parser: argparse.ArgumentParser, flag: str, meaning: str, shown: str = "%(default)s", **details: Any) -> None:
    """Add an option whose help ends with its default. ``shown`` puts that in words, where the value would not do."""
    parser.add_argument(flag, help=f"{meaning} (default: {shown})", **details)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    layouts = "a folder with train/<class>/ and test/<class>/ or val/<class>/, or with CIFAR-10's Python version"
    add(parser, "--data", layouts, "download CIFAR-10 into data/", type=Path, metavar="FOLDER")
    add(parser, "--device", "where to run", "cuda if there is a GPU", choices=("cpu", "cuda"))


def choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ExampleError("--device cuda was given, but torch finds no GPU")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.deterministic = True  # So that a resumed run repeats the bits of an unbroken one.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def run(command: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal may have no "±".
    try:
        command(options)
    except (ExampleError, OSError) as error:
        sys.exit(f"error: {error}")
