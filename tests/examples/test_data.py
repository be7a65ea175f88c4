import shutil
import urllib.error
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from examples.cifar10 import ExampleError, data

CPU = torch.device("cpu")


def load(folder, train_size=None):
    return data.load(folder, train_size, None, CPU)


def test_a_subset_is_balanced_and_has_its_own_fingerprint(images):
    whole, part = load(images), load(images, 6)
    assert part.train.labels.tolist() == [0, 1] * 3
    assert np.array_equal(part.train.images[3], Image.open(images / "train/down/01.png"))
    assert (whole.copy["train"], whole.copy["test"], whole.classes) == (24, 8, 2)
    assert whole.copy["source"] == "an image folder (.png)"
    assert whole.copy["sha256"] != part.copy["sha256"]


def test_stray_files_change_nothing(images, capsys):
    before = load(images).copy
    for name in ".DS_Store", "labels.csv", "down/._00.png", "down/Thumbs.db", "down/.cache/a.png", "__MACOSX/a.png":
        (images / "train" / name).parent.mkdir(exist_ok=True)
        (images / "train" / name).write_text("no image")
    assert load(images).copy == before
    assert "Thumbs.db" in capsys.readouterr().err


def rotated():
    image = Image.new("RGB", (32, 32))
    image.paste((9, 9, 9), (0, 16, 32, 32))
    exif = image.getexif()
    exif[0x0112] = 3  # Stored upside down.
    return image, {"exif": exif}


def wide():
    image = Image.new("RGB", (200, 50))
    image.paste((9, 8, 7), (50, 0, 150, 50))
    return image, {}


@pytest.mark.parametrize(
    ("name", "image", "options", "corner"),
    [
        ("grey.png", Image.new("L", (32, 32), 70), {}, [70] * 3),
        ("deep.png", Image.new("I;16", (32, 32), 70 * 257), {}, [70] * 3),
        ("opaque.png", Image.new("RGBA", (32, 32), (1, 2, 3, 255)), {}, [1, 2, 3]),
        ("clear.png", Image.new("RGBA", (32, 32), (1, 2, 3, 0)), {}, [255] * 3),
        ("palette.gif", Image.new("P", (32, 32), (10, 20, 30)), {}, [10, 20, 30]),
        ("print.tiff", Image.new("CMYK", (32, 32), (255, 0, 0, 0)), {}, [0, 255, 255]),
        ("SMALL É.BMP", Image.new("RGB", (5, 7), (4, 5, 6)), {}, [4, 5, 6]),
        ("rotated.png", *rotated(), [9] * 3),
        ("wide.png", *wide(), [9, 8, 7]),
    ],
)
def test_images_are_read_as_a_viewer_shows_them(images, name, image, options, corner):
    image.save(images / "train/across" / f"0 {name}", **options)
    assert load(images).train.images[0, 0, 0].tolist() == corner


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def truncate(path):
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "images is not a folder"),
        (lambda root: shutil.rmtree(root / "test"), "test is missing"),
        (lambda root: empty(root / "train"), "needs at least 2 class folders and has 0"),
        (lambda root: empty(root / "test/down"), "down holds no images"),
        (lambda root: (root / "test/down").rename(root / "test/Down"), "train has classes that .*test lacks: down"),
        (lambda root: shutil.copytree(root / "test/down", root / "test/up"), "test has classes that .* lacks: up"),
        (lambda root: (root / "train/loose.jpg").touch(), "loose.jpg is in no class folder"),
        (lambda root: (root / "train/down/00.png").write_text("text"), "cannot read .*00.png"),
        (lambda root: truncate(root / "test/down/01.png"), "cannot read .*01.png"),
    ],
)
def test_a_bad_folder_is_named(images, damage, message):
    damage(images)
    with pytest.raises(ExampleError, match=message):
        load(images)


def test_torchvisions_copy_gives_the_same_tensors(images, monkeypatch, tmp_path):
    expected = load(images)

    def cifar10(root, train, download):
        assert download
        split = expected.train if train else expected.test
        order = split.labels.argsort(stable=True)
        return SimpleNamespace(data=split.images[order].numpy(), targets=split.labels[order].tolist(), classes="ab")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data, "CIFAR10", cifar10)
    assert load(None).copy == {**expected.copy, "source": "torchvision's CIFAR-10"}


def test_a_failed_download_points_to_the_data_option(monkeypatch, tmp_path):
    def offline(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data, "CIFAR10", offline)
    with pytest.raises(ExampleError, match=r"no route.*--data"):
        load(None)


def test_augmentation_makes_every_crop_and_flip_and_nothing_else():
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(1, 256, (32, 32, 3), dtype=torch.uint8, generator=generator)
    padded = F.pad(image, (0, 0, 4, 4, 4, 4))
    crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    expected = {view.numpy().tobytes() for crop in crops for view in (crop, crop.flip(1))}
    assert {
        crop.numpy().tobytes() for crop in data.crop_and_flip(image.expand(2000, -1, -1, -1), 4, generator)
    } == expected


def test_standardisation_is_per_image(images):
    batch = load(images).train.images[:3]
    batch[0], batch[1] = 77, batch[1] // 4
    x = data.standardise(batch)
    assert x.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(x.mean((1, 2, 3)), torch.zeros(3))
    torch.testing.assert_close(x.std((1, 2, 3), correction=0), torch.tensor([0.0, 1, 1]))


def test_an_epoch_shows_each_image_once_with_its_label():
    split = data.Split(torch.arange(10)[:, None], torch.arange(10))
    images, labels = map(torch.cat, zip(*data.shuffled(split, 3, seed=0), strict=True))
    assert images.flatten().tolist() == labels.tolist() != sorted(labels.tolist())
    assert len(labels) == len(labels.unique()) == 9
