import numpy as np
import pytest
from PIL import Image

from examples.cifar10.__main__ import main


def write_images(folder):
    """Two classes that are easy to learn: noise on horizontal or vertical stripes."""
    random = np.random.default_rng(0)
    stripes = np.broadcast_to(np.arange(32)[:, None, None] // 2 % 2 * 160, (32, 32, 3))
    for split, count in {"train": 12, "test": 4}.items():
        for name, pattern in {"across": stripes, "down": stripes.transpose(1, 0, 2)}.items():
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = pattern + random.integers(90, size=pattern.shape)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{index:02}.png")
    return folder


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images")


@pytest.fixture
def tiny(images):
    """Options for a run of 4 steps."""
    return [f"--data={images}", "--device=cpu", "--depth=8", "--width=2", "--epochs=2", "--batch-size=12", "--rate=0.4"]


@pytest.fixture
def command(tiny, tmp_path):
    """Run `train` or `sweep` at a tiny size, and return the folder of results."""

    def run(name, *options, out="study"):
        main([name, *tiny, f"--out={tmp_path / out}", *options])
        return tmp_path / out

    return run
