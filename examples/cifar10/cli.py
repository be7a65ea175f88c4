"""What the example programs' command lines have in common."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from examples.cifar10 import ExampleError

BACKENDS = ("auto", "triton", "cuda", "cpu", "masked")


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer


def add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="holds train/<class>/ and test/<class>/ (default: download CIFAR-10)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")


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
    try:
        command(options)
    except (ExampleError, OSError) as error:
        sys.exit(f"error: {error}")
