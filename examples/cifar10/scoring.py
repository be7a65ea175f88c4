"""Scores a trained network, as it is and after BatchNorm's statistics have been measured again."""

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from examples.cifar10 import ExampleError
from examples.cifar10.data import Split, shuffled, standardise

EVALUATION_BATCH = 100
RECALIBRATION_IMAGES = 5000


@torch.no_grad()
def evaluate(
    predict: Callable[[Tensor], Tensor], split: Split, prepare: Callable[[Tensor], Tensor] = standardise
) -> dict[str, float]:
    logits = torch.cat([predict(prepare(images)) for images in split.images.split(EVALUATION_BATCH)])
    correct = int((logits.argmax(1) == split.labels).sum())
    loss = F.cross_entropy(logits, split.labels).item()
    if not math.isfinite(loss):
        raise ExampleError(f"the network has diverged: its loss in evaluation is {loss}")
    return {"accuracy": correct / len(logits), "loss": round(loss, 5)}


class _OnlyBatchNormTrains(nn.Sequential):
    """Keeps every regulariser off when `update_bn` asks for training mode.

    For the package's layers alone, ``sdc_fast.sampling(model, False)`` does that.
    """

    def train(self, mode: bool = True) -> "_OnlyBatchNormTrains":
        for module in self.modules():
            module.training = mode and isinstance(module, nn.BatchNorm2d)
        return self


def recalibrate(model: nn.Module, train: Split, batch_size: int) -> nn.Module:
    """Give BatchNorm the statistics of the network that is evaluated, and return the model in evaluation mode."""
    # Full batches only: `update_bn` would give a short one as much weight as any other.
    batches = itertools.islice(shuffled(train, batch_size, seed=0), max(RECALIBRATION_IMAGES // batch_size, 1))
    update_bn((standardise(batch.images) for batch in batches), _OnlyBatchNormTrains(model))
    return model.eval()
