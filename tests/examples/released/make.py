"""Made the runs beside this file. Run it with a checkout of 0.1.0 as the working folder and on PYTHONPATH.

`unbroken/` has the results of whole runs. `stopped/` has the same studies, stopped after two epochs of four.
`published/` is a copy of that release's `examples/cifar10/results/`.
"""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

HERE = Path(__file__).parent
RECIPE = ["--device=cpu", "--depth=8", "--width=2", "--epochs=4", "--batch-size=10", "--rate=0.4"]
STUDIES = {
    "sgd": [["--method=sdc"], ["--method=combined"]],
    "adam": [["--method=literal", "--optimizer=adam", "--no-augment"]],
}


def write_images(folder):
    """Two classes of stripes under noise. The noise is arithmetic, so no version of NumPy can change it."""
    stripes = np.arange(32)[:, None, None] // 2 % 2 * 160
    noise = iter((np.arange(32 * 3072, dtype=np.int64) ** 3 % 1000003 % 90).reshape(32, 32, 32, 3))
    for split, count in {"train": 12, "test": 4}.items():
        for name, pattern in {"across": stripes, "down": stripes.transpose(1, 0, 2)}.items():
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                Image.fromarray((pattern + next(noise)).astype(np.uint8)).save(
                    folder / split / name / f"{index:02}.png"
                )
    return folder


def make(images):
    from examples.cifar10.__main__ import main
    from examples.cifar10.train import Run

    train_epoch = Run._train_epoch

    def stop_halfway(run, epoch, bar):
        if epoch == 3:
            raise KeyboardInterrupt
        train_epoch(run, epoch, bar)

    for study, runs in STUDIES.items():
        whole, half = (
            ["train", f"--data={images}", *RECIPE, f"--out={HERE / k / study}"] for k in ("unbroken", "stopped")
        )
        for options in runs:
            main([*whole, *options])
            with mock.patch.object(Run, "_train_epoch", stop_halfway), contextlib.suppress(KeyboardInterrupt):
                main([*half, *options])
        if study == "sgd":
            main([*half, "--method=none"])
    for path in [*HERE.glob("*/*/*.lock"), *HERE.glob("unbroken/*/*.pt")]:
        path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(write_images(Path(scratch)))
