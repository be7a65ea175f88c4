"""`masked` runs wherever torch does."""

import contextlib

import torch


@contextlib.contextmanager
def fixture():
    yield torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def simulated():
    return False
