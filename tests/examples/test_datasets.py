import pickle
import shutil
import unicodedata
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10
from torchvision.datasets.utils import calculate_md5

from examples.cifar10 import ExampleError, datasets

CPU = torch.device("cpu")


def load(folder, train_size=None):
    return datasets.load(folder, train_size, None, CPU)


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
        (lambda root: (root / "test/down").rename(root / "test/Down"), "train has 'down', and only .*test has 'Down'"),
        (lambda root: shutil.copytree(root / "test/down", root / "test/up"), "only .*test has 'up'$"),
        (lambda root: (root / "test/down").rename(root / "test/down\xa0"), r"test has 'down\\xa0'"),
        (lambda root: (root / "train/up").symlink_to("gone"), "up is a link that leads nowhere"),
        (lambda root: (root / "train/down/more").symlink_to("gone"), "more is a link that leads nowhere"),
        (lambda root: (root / "train/down/again").symlink_to("."), "down and .*down/again are the same folder"),
        (lambda root: (root / "train/loose.jpg").touch(), "loose.jpg is in no class folder"),
        (lambda root: (root / "train/down/00.png").write_text("text"), "cannot read .*00.png"),
        (lambda root: truncate(root / "test/down/01.png"), "cannot read .*01.png"),
    ],
)
def test_a_bad_folder_is_named(images, damage, message):
    damage(images)
    with pytest.raises(ExampleError, match=message):
        load(images)


@pytest.mark.parametrize("names", [("train", "val"), ("train", "valid"), ("Training", "Validation"), ("TRAIN", "Test")])
def test_the_usual_names_of_the_splits_are_read(images, names):
    before = load(images).copy
    for old, new in zip(("train", "test"), names, strict=True):
        (images / old).rename(images / new)
    assert load(images).copy == before


def test_test_comes_before_val(images):
    before = load(images).copy
    shutil.copytree(images / "train", images / "val")
    assert load(images).copy == before


@pytest.mark.parametrize("part", ["train", "train/down", "train/down/more", "train/down/00.png"])
def test_links_are_followed(images, tmp_path, part):
    (images / "train/down/more").mkdir()
    (images / "train/down/11.png").rename(images / "train/down/more/11.png")
    before = load(images).copy
    (images / part).symlink_to((images / part).rename(tmp_path / "elsewhere"))
    assert load(images).copy == before
    assert before["train"] == 24


def test_images_are_in_the_order_of_their_paths(images):
    """`ImageFolder` lists a folder's own files first, which would change the fingerprint of stored runs."""
    before = load(images).copy
    (images / "train/down/00").mkdir()
    (images / "train/down/01.png").rename(images / "train/down/00/01.png")
    assert load(images).copy == before


@pytest.mark.parametrize("folder", [".", "../images", "../.hidden/images", "~/images"])
def test_the_folders_own_path_may_have_any_form(images, tmp_path, monkeypatch, folder):
    before = load(images).copy
    shutil.copytree(images, tmp_path / ".hidden/images")
    monkeypatch.chdir(images)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load(Path(folder)).copy == before


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_class_keeps_its_label_in_either_unicode_form(images, forms):
    """The two forms of this name sort on either side of the other class."""
    before = load(images)
    for split, form in zip(("train", "test"), forms, strict=True):
        (images / split / "across").rename(images / split / unicodedata.normalize(form, "\u00e0cross"))
    after = load(images)
    for old, new in (before.train, after.train), (before.test, after.test):
        across = forms[0] == "NFC"
        assert torch.equal(new.images[new.labels == across], old.images[old.labels == 0])


@pytest.fixture
def batches(images, tmp_path, monkeypatch):
    """The images in the files of CIFAR-10's Python version, with torchvision set to expect these files' MD5."""
    folder = tmp_path / "data" / CIFAR10.base_folder
    folder.mkdir(parents=True)

    def write(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return [name, calculate_md5(folder / name)]

    for name, split, listing in zip(("data_batch_1", "test_batch"), load(images), ("train", "test"), strict=False):
        order = split.labels.argsort(stable=True)
        pixels = split.images[order].permute(0, 3, 1, 2).flatten(1).numpy()
        entry = write(name, {"data": pixels, "labels": split.labels[order].tolist()})
        monkeypatch.setattr(CIFAR10, f"{listing}_list", [entry])
    monkeypatch.setitem(CIFAR10.meta, "md5", write("batches.meta", {"label_names": ["across", "down"]})[1])
    return folder


def test_cifars_own_files_give_the_same_tensors_wherever_they_lie(images, batches, tmp_path, monkeypatch):
    expected = {**load(images).copy, "source": "torchvision's CIFAR-10"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchvision.datasets.cifar.download_and_extract_archive", None)  # The files are there.
    assert load(None).copy == load(batches).copy == load(batches.parent).copy == expected
    assert load(batches.rename(tmp_path / "renamed")).copy == expected


@pytest.mark.parametrize("damage", [Path.unlink, truncate])
def test_a_missing_or_altered_batch_is_refused(batches, damage):
    damage(batches / "test_batch")
    with pytest.raises(ExampleError, match=r"missing from .*batches-py or altered"):
        load(batches)


def test_a_failed_download_points_to_the_data_option(monkeypatch, tmp_path):
    def offline(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CIFAR10, "download", offline)
    with pytest.raises(ExampleError, match=r"no route.*--data"):
        load(None)
