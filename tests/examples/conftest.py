"""Imports only what tests ask for, so that the GPU tests run on a machine with no torchvision or Pillow."""

import shutil

import pytest


@pytest.fixture
def images(tmp_path):
    from tests.examples.released.make import write_images

    return write_images(tmp_path / "images")


@pytest.fixture
def tiny(images):
    """Options for a run of 4 steps."""
    return [f"--data={images}", "--device=cpu", "--depth=8", "--width=2", "--epochs=2", "--batch-size=12", "--rate=0.4"]


@pytest.fixture
def command(tiny, tmp_path):
    """Run `train` or `sweep` at a tiny size, and return the folder of results."""
    from examples.cifar10.__main__ import main

    def run(name, *options, out="study"):
        main([name, *tiny, f"--out={tmp_path / out}", *options])
        return tmp_path / out

    return run


@pytest.fixture
def page(tmp_path, monkeypatch):
    """A copy of docs/paper.md, to which `--publish` goes, with an empty folder of results."""
    from examples.cifar10 import tables

    monkeypatch.setattr(tables, "PAGE", shutil.copy(tables.PAGE, tmp_path / "paper.md"))
    monkeypatch.setattr(tables, "RESULTS", tmp_path / "results")
    return tables.PAGE
