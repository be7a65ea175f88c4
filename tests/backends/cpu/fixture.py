"""`cpu` runs its installed extension."""

import contextlib

import torch


@contextlib.contextmanager
def fixture():
    yield torch.device("cpu")


def simulated():
    return False
