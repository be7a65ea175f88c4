"""Reads CIFAR-10 or an image folder into memory, and makes batches on the device."""

import hashlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.datasets import CIFAR10
from torchvision.datasets.folder import IMG_EXTENSIONS
from tqdm import tqdm

from examples.cifar10 import ExampleError
from examples.cifar10.settings import SIZE

DOWNLOADS = Path("data")
EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".avif", ".jfif", ".heic")
LAYOUT = "expected train/<class>/<image> and test/<class>/<image>"

T = TypeVar("T")


class Split(NamedTuple):
    images: Tensor  # uint8, (N, SIZE, SIZE, 3)
    labels: Tensor


class Data(NamedTuple):
    train: Split
    test: Split
    classes: int
    copy: dict[str, Any]  # Which copy of the data this is, for result files.


def load(folder: Path | None, train_size: int | None, test_size: int | None, device: torch.device) -> Data:
    """Read an image folder, or torchvision's CIFAR-10 if there is none. A subset takes from each class in turn."""
    sizes = {"train": train_size, "test": test_size}
    source, classes, splits = _download(sizes) if folder is None else _read_folder(folder, sizes)
    digest = hashlib.sha256()
    for array in itertools.chain(*splits):
        digest.update(array.tobytes())
    train, test = (Split(*(torch.from_numpy(array).to(device) for array in split)) for split in splits)
    copy = {"source": source, "train": len(train.labels), "test": len(test.labels), "sha256": digest.hexdigest()[:16]}
    return Data(train, test, classes, copy)


_Loaded = tuple[str, int, list[tuple[np.ndarray, np.ndarray]]]


def _download(sizes: dict[str, int | None]) -> _Loaded:
    DOWNLOADS.mkdir(exist_ok=True)
    splits = []
    for split, size in sizes.items():
        try:
            with FileLock(DOWNLOADS / "download.lock"):
                dataset = CIFAR10(DOWNLOADS, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise ExampleError(f"could not download CIFAR-10 ({error}); give an image folder with --data") from error
        targets = np.array(dataset.targets)
        by_class = [np.flatnonzero(targets == label).tolist() for label in range(len(dataset.classes))]
        indices, labels = _take(by_class, size, split)
        splits.append((dataset.data[indices], labels))
    return "torchvision's CIFAR-10", len(dataset.classes), splits


def _read_folder(folder: Path, sizes: dict[str, int | None]) -> _Loaded:
    if not folder.is_dir():
        raise ExampleError(f"{folder} is not a folder: {LAYOUT} in it")
    files = {split: _list_classes(folder / split) for split in sizes}
    for one, other in itertools.permutations(files):
        if extra := sorted(files[one].keys() - files[other].keys()):
            raise ExampleError(f"{folder / one} has classes that {folder / other} lacks: {', '.join(extra)}")
    splits, suffixes = [], set()
    for split, size in sizes.items():
        paths, labels = _take(list(files[split].values()), size, split)
        suffixes |= {os.path.splitext(path)[1].lower() for path in paths}
        progress = tqdm(paths, f"Reading {split}", unit="image", leave=False, disable=None)
        splits.append((np.stack([_read_image(path) for path in progress]), labels))
    return f"an image folder ({', '.join(sorted(suffixes))})", len(files["train"]), splits


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def _list_classes(folder: Path) -> dict[str, list[str]]:
    if not folder.is_dir():
        raise ExampleError(f"{folder} is missing: {LAYOUT}")
    classes = {}
    for name in sorted(os.listdir(folder)):
        if _is_hidden(name):
            continue
        if (folder / name).is_dir():
            classes[name] = _list_images(folder / name)
        elif _is_image(name):
            raise ExampleError(f"{folder / name} is in no class folder: {LAYOUT}")
    if len(classes) < 2:
        raise ExampleError(f"{folder} needs at least 2 class folders and has {len(classes)}: {LAYOUT}")
    return classes


def _list_images(folder: Path) -> list[str]:
    paths = []
    for parent, children, names in os.walk(folder):
        children[:] = [name for name in children if not _is_hidden(name)]
        paths += [os.path.join(parent, name) for name in names if not _is_hidden(name)]
    images = sorted(filter(_is_image, paths))
    if not images:
        raise ExampleError(f"{folder} holds no images ({' '.join(EXTENSIONS)})")
    if others := [path for path in paths if not _is_image(path)]:
        print(f"Skipping {len(others)} file(s) with no image extension, such as {others[0]}", file=sys.stderr)
    return images


def _take(by_class: Sequence[Sequence[T]], size: int | None, split: str) -> tuple[list[T], np.ndarray]:
    turns = itertools.zip_longest(*by_class)
    labelled = [(item, label) for turn in turns for label, item in enumerate(turn) if item is not None]
    if size is not None and not 0 < size <= len(labelled):
        raise ExampleError(f"--{split}-size is {size}, but the data has {len(labelled)} {split} images")
    items, labels = zip(*labelled[:size], strict=True)
    return list(items), np.array(labels, dtype=np.int64)


def _read_image(path: str) -> np.ndarray:
    """Return the image as a viewer shows it: upright, on white, and scaled and cropped to the middle square."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(ImageOps.fit(image.convert("RGB"), (SIZE, SIZE)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ExampleError(f"cannot read {path}: {error}") from error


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
