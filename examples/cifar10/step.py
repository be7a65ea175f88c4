"""The forward and backward pass of a training step: eagerly, or on a GPU as a CUDA graph.

The network's kernels are so short that a GPU would spend most of an eager step waiting for Python to launch them.
"""

import functools
import gc
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.cifar10.data import Split, standardise

WARM_UP_STEPS = 3

T = TypeVar("T")
Step = Callable[[Split], Tensor]  # Returns the batch's loss, and leaves its gradients on the parameters.


def eager_step(model: nn.Module, batch: Split) -> Tensor:
    model.zero_grad()
    loss = F.cross_entropy(model(standardise(batch.images)), batch.labels)
    loss.backward()
    return loss.detach()


class GraphedStep:
    """`eager_step` in training mode, captured for batches of one shape.

    A replay reads and writes the addresses that the capture saw, and runs no Python. So:

    - Each batch is copied in, and the loss is overwritten by the next call.
    - Nothing may replace a parameter, a buffer or a ``grad``, as ``zero_grad`` would.
    - Rates reach the graph through tensors. Random numbers come from the device's generator as it stands at the
      replay, so they are those of an eager step.
    - The optimiser stays outside, where its learning rate and its state are ordinary. The host queues its few
      kernels, and the next batch's, while the graph runs.
    """

    def __init__(self, model: nn.Module, example: Split) -> None:
        self.batch = Split(*(tensor.clone() for tensor in example))
        statistics = [buffer.clone() for buffer in model.buffers()]
        self.replay, self.loss = capture(functools.partial(eager_step, model.train(), self.batch))
        # Warming up has moved BatchNorm's statistics. It has moved the generator too, which each epoch seeds anew.
        for buffer, before in zip(model.buffers(), statistics, strict=True):
            buffer.copy_(before)

    def __call__(self, batch: Split) -> Tensor:
        for ours, theirs in zip(self.batch, batch, strict=True):
            if theirs.shape != ours.shape:  # `copy_` would spread a single image over the whole batch.
                raise ValueError(f"the graph was captured for shape {tuple(ours.shape)}, got {tuple(theirs.shape)}")
            ours.copy_(theirs)
        self.replay()
        return self.loss


def capture(function: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """Return a function that replays the kernels of ``function``, and the result that each replay overwrites."""
    # Kernels are compiled and tuned in their first calls, which a capture does not allow.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            function()
    gc.collect()  # An earlier graph that was freed during the capture would spoil it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):  # Waits for the whole device first.
        result = function()
    return graph.replay, result
