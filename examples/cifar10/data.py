"""Images that lie in memory on the device, and the batches that are made of them there."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from examples.cifar10.settings import SIZE


class Split(NamedTuple):
    images: Tensor  # uint8, (N, SIZE, SIZE, 3)
    labels: Tensor


class Data(NamedTuple):
    train: Split
    test: Split
    classes: int
    copy: dict[str, Any]  # Which copy of the data this is, for result files.


def crop_and_flip(images: Tensor, padding: int, generator: torch.Generator) -> Tensor:
    """Give each (H, W, 3) image its own crop from a zero-padded copy, and mirror half of them."""
    count, device = len(images), images.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device, generator=generator)
    mirror = torch.rand(count, 1, device=device, generator=generator) < 0.5
    span = torch.arange(SIZE, device=device)
    rows, columns = top + span, left + torch.where(mirror, span.flip(0), span)
    padded = F.pad(images, (0, 0, *[padding] * 4))
    return padded[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def standardise(images: Tensor) -> Tensor:
    """Turn uint8 (N, H, W, 3) images into channels-last input, each with mean 0 and deviation 1."""
    x = images.permute(0, 3, 1, 2).float()
    x = x - x.mean((1, 2, 3), keepdim=True)
    variance = x.square().mean((1, 2, 3), keepdim=True)
    return x * variance.clamp_min(1 / x[0].numel()).rsqrt()  # The floor keeps a uniform image finite.


def shuffled(split: Split, batch_size: int, seed: int, padding: int | None = None) -> Iterator[Split]:
    """Yield one epoch of full batches, cropped and flipped if ``padding`` is given.

    The images left over are dropped, so every step has one shape. A generator of its own gives every method the same
    order and crops.
    """
    generator = torch.Generator(split.labels.device).manual_seed(seed)
    order = torch.randperm(len(split.labels), device=generator.device, generator=generator)
    for indices in order[: len(order) // batch_size * batch_size].view(-1, batch_size):
        images = split.images[indices]
        yield Split(images if padding is None else crop_and_flip(images, padding, generator), split.labels[indices])
