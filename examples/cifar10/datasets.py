"""Reads CIFAR-10 or an image folder into memory, with torchvision."""

import functools
import hashlib
import itertools
import os
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from filelock import FileLock
from PIL import Image, ImageOps
from torchvision.datasets import CIFAR10, ImageFolder
from torchvision.datasets.folder import IMG_EXTENSIONS
from tqdm import tqdm

from examples.cifar10 import ExampleError
from examples.cifar10.data import Data, Split
from examples.cifar10.settings import SIZE

DOWNLOADS = Path("data")
EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".avif", ".jfif", ".heic")
SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
LAYOUT = "expected train/<class>/<image> and the same in test/ or val/, or CIFAR-10's Python version, unpacked"

T = TypeVar("T")
Sizes = dict[str, int | None]  # How many images to take from each split. None takes all.


class _Loaded(NamedTuple):
    source: str
    classes: int
    splits: list[tuple[np.ndarray, np.ndarray]]  # Images and labels.


def load(folder: Path | None, train_size: int | None, test_size: int | None, device: torch.device) -> Data:
    """Read the folder, or download CIFAR-10 if there is none. A subset takes from each class in turn."""
    sizes = {"train": train_size, "test": test_size}
    source, classes, splits = _download(sizes) if folder is None else _read(folder.expanduser(), sizes)
    digest = hashlib.sha256()
    for array in itertools.chain(*splits):
        digest.update(array.tobytes())
    train, test = (Split(*(torch.from_numpy(array).to(device) for array in split)) for split in splits)
    copy = {"source": source, "train": len(train.labels), "test": len(test.labels), "sha256": digest.hexdigest()[:16]}
    return Data(train, test, classes, copy)


def _download(sizes: Sizes) -> _Loaded:
    DOWNLOADS.mkdir(exist_ok=True)
    try:
        with FileLock(DOWNLOADS / "download.lock"):
            CIFAR10(DOWNLOADS, train=False, download=True)
    except (OSError, RuntimeError) as error:
        raise ExampleError(f"could not download CIFAR-10 ({error}); give a copy of it with --data") from error
    return _read_batches(DOWNLOADS / CIFAR10.base_folder, sizes)


def _read(folder: Path, sizes: Sizes) -> _Loaded:
    if not folder.is_dir():
        raise ExampleError(f"{folder} is not a folder: {LAYOUT}")
    if not _find_split(folder, "train"):
        for batches in folder, folder / CIFAR10.base_folder:
            if (batches / CIFAR10.meta["filename"]).exists():
                return _read_batches(batches, sizes)
    return _read_image_folder(folder, sizes)


class _Batches(CIFAR10):
    """CIFAR-10's files, in a folder of any name. torchvision unpickles them only if they have the original's MD5."""

    base_folder = ""


def _read_batches(folder: Path, sizes: Sizes) -> _Loaded:
    splits = []
    for split, size in sizes.items():
        try:
            dataset = _Batches(folder, train=split == "train")
        except RuntimeError as error:
            raise ExampleError(f"a file of CIFAR-10 is missing from {folder} or altered: unpack it again") from error
        targets = np.array(dataset.targets)
        by_class = [np.flatnonzero(targets == label).tolist() for label in range(len(dataset.classes))]
        indices, labels = _take(by_class, size, split)
        splits.append((dataset.data[indices], labels))
    return _Loaded("torchvision's CIFAR-10", len(dataset.classes), splits)


def _find_split(folder: Path, split: str) -> Path | None:
    """Return the child with the first of the split's names, in any case."""
    children = sorted(folder.iterdir(), reverse=True)  # Lower case first.
    return next((child for name in SPLIT_NAMES[split] for child in children if child.name.lower() == name), None)


def _read_image_folder(folder: Path, sizes: Sizes) -> _Loaded:
    listings = {}
    for split in sizes:
        if not (root := _find_split(folder, split)):
            raise ExampleError(f"{folder / split} is missing: {LAYOUT}")
        listings[split] = _Listing(root)
    train, test = listings.values()
    if train.paths.keys() != test.paths.keys():
        extras = (
            f"only {one.root} has {', '.join(map(repr, extra))}"
            for one, other in ((train, test), (test, train))
            if (extra := sorted(one.paths.keys() - other.paths.keys()))
        )
        raise ExampleError(f"the classes differ: {', and '.join(extras)}")
    splits, suffixes = [], set()
    for split, size in sizes.items():
        paths, labels = _take([listings[split].paths[name] for name in train.paths], size, split)
        suffixes |= {os.path.splitext(path)[1].lower() for path in paths}
        progress = tqdm(paths, f"Reading {listings[split].root}", unit="image", leave=False, disable=None)
        splits.append((np.stack([_read_image(path) for path in progress]), labels))
    return _Loaded(f"an image folder ({', '.join(sorted(suffixes))})", len(train.paths), splits)


class _Listing(ImageFolder):
    """An `ImageFolder` that ignores hidden files, and loses no other in silence. ``paths`` has each class's images."""

    def __init__(self, root: Path) -> None:
        self.skipped: list[str] = []
        self.folders: dict[str, str] = {}  # From each folder's real path to the path by which it was first reached.
        self.resolve = functools.cache(os.path.realpath)
        super().__init__(root, is_valid_file=self._is_wanted, allow_empty=True)
        self.paths: dict[str, list[str]] = {}
        for label, name in enumerate(self.classes):
            # macOS may spell an accented letter as two characters, where other systems use one.
            key = unicodedata.normalize("NFC", name)
            if key in self.paths:
                raise ExampleError(f"{root} has two folders named {key!r}, in different Unicode forms: merge them")
            self.paths[key] = sorted(path for path, target in self.samples if target == label)
            if not self.paths[key]:
                raise ExampleError(f"{root / name} holds no images ({' '.join(EXTENSIONS)})")
        if self.skipped:
            message = f"Skipping {len(self.skipped)} file(s) with no image extension, such as {self.skipped[0]}"
            print(message, file=sys.stderr)

    def find_classes(self, directory: Path) -> tuple[list[str], dict[str, int]]:
        classes = []
        for path in directory.iterdir():
            if path.is_dir() and not _is_hidden(path.name):
                classes.append(path.name)
            elif not _is_hidden(path.name) and _is_image(str(path)):
                raise ExampleError(f"{path} is in no class folder: {LAYOUT}")
        if len(classes) < 2:
            raise ExampleError(f"{directory} needs at least 2 class folders and has {len(classes)}: {LAYOUT}")
        classes.sort()
        return classes, {name: label for label, name in enumerate(classes)}

    def _is_wanted(self, path: str) -> bool:
        if any(map(_is_hidden, path.removeprefix(str(self.root)).split(os.sep))):
            return False
        folder = os.path.dirname(path)
        if (first := self.folders.setdefault(self.resolve(folder), folder)) != folder:
            raise ExampleError(f"{first} and {folder} are the same folder, so its images would repeat: remove the link")
        if not (wanted := _is_image(path)):
            self.skipped.append(path)
        return wanted


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_image(path: str) -> bool:
    """Judge a file by its extension. A broken link is an error, since it may stand for a whole folder of images."""
    if not os.path.exists(path):
        raise ExampleError(f"{path} is a link that leads nowhere")
    return path.lower().endswith(EXTENSIONS)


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
