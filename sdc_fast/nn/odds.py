"""A layer's current rate, as the tensors that the draw and the kernels read.

A rate can change at any moment, and two kinds of reader want opposite things. A pending backward pass must keep the
old values, so `Odds` are never written to. A CUDA graph reads one address for ever and must see the new values, so
on a GPU a second copy is overwritten.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sdc_fast._compat import in_backward_pass
from sdc_fast.rings import drop_probabilities, scale_dtype


class Odds(NamedTuple):
    """For each ring, the probability that it is dead, and the factor that makes up for that."""

    drop: Tensor
    scale: Tensor


def make_odds(rate: float, outer: int, like: Tensor) -> Odds:
    """Return the odds of rings 0 to ``outer``, for weights with the dtype and device of ``like``."""
    probabilities = drop_probabilities(rate, outer)
    drop = torch.tensor(probabilities, dtype=torch.float32, device="cpu")
    scale = torch.tensor([1 / (1 - p) for p in probabilities], dtype=scale_dtype(like.dtype), device="cpu")
    # A blocking copy would make each scheduler step wait for the GPU.
    return Odds(drop.to(like.device, non_blocking=like.is_cuda), scale.to(like.device, non_blocking=like.is_cuda))


class OddsKeeper:
    """Holds one layer's odds on one device, and hands each forward pass the copy that suits it."""

    def __init__(self, rate: float, outer: int, like: Tensor) -> None:
        self.rate, self.outer, self.device, self.dtype = rate, outer, like.device, scale_dtype(like.dtype)
        self.fixed_address = _replays_graphs(like.device)
        with torch.inference_mode(False):  # Inference tensors cannot be saved for backward.
            self.current = self.last_used = self.for_graphs = make_odds(rate, outer, like)
            if self.fixed_address:
                self.for_graphs = Odds(*(tensor.clone() for tensor in self.current))

    def suits(self, outer: int, like: Tensor) -> bool:
        return self.outer == outer and self.device == like.device and self.dtype == scale_dtype(like.dtype)

    def set_rate(self, rate: float) -> None:
        if rate == self.rate:
            return
        with torch.inference_mode(False):
            new = make_odds(rate, self.outer, self.current.scale)
            self.for_graphs = Odds(*map(_overwrite, self.for_graphs, self.current, new)) if self.fixed_address else new
        self.rate, self.current = rate, new

    def for_forward(self) -> Odds:
        if torch.compiler.is_compiling():
            return self.for_graphs
        if self.fixed_address and torch.cuda.is_current_stream_capturing():
            return Odds(self.for_graphs.drop, self.for_graphs.scale.clone())  # The backward may be a later graph.
        # A forward pass inside a backward pass is a checkpoint being recomputed, and must repeat the first one.
        if not in_backward_pass():
            self.last_used = self.current
        return self.last_used


def _replays_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _overwrite(tensor: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Put ``new`` at the tensor's address, under a new tensor. Whoever saved the tensor keeps seeing ``old``."""
    successor = tensor.data
    tensor.data = old
    return successor.copy_(new)
