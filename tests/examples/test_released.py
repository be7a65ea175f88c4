"""What 0.1.0 stored opens, resumes and reports. `released/make.py` says how the files were made."""

import json
import shutil

import pytest

from examples.cifar10 import tables
from examples.cifar10.__main__ import main
from examples.cifar10.store import Study
from tests.examples.released.make import HERE, RECIPE, STUDIES


def resume(study, options, images, tmp_path):
    """Return the result of finishing a stopped run, and what 0.1.0 got without the stop."""
    folder = shutil.copytree(HERE / "stopped" / study, tmp_path / study)
    main(["train", f"--data={images}", *RECIPE, *options, f"--out={folder}"])
    (ours,) = (result for result in Study.open(folder).results() if result["variant"] != "none")
    stopped = Study.open(HERE / "stopped" / study).checkpoint(ours["variant"], 0)["log"]
    assert ours["first_losses"][:4] == stopped["first_losses"]
    assert ours["seconds"] >= stopped["seconds"]
    return ours, Study.open(HERE / "unbroken" / study).result(ours["variant"], 0)


@pytest.mark.parametrize("study", STUDIES)
def test_a_stopped_run_ends_as_it_would_have(study, images, tmp_path):
    ours, theirs = resume(study, STUDIES[study][0], images, tmp_path)
    assert ours["first_losses"] == pytest.approx(theirs["first_losses"], abs=1e-5)
    for score in "test", "train":
        assert ours[score] == pytest.approx(theirs[score], abs=5e-5)


def test_a_stopped_run_with_dropblock_carries_on_with_other_blocks(images, tmp_path):
    ours, theirs = resume("sgd", ["--method=combined"], images, tmp_path)
    assert ours["epoch_losses"] == pytest.approx(theirs["epoch_losses"], abs=0.05)


def test_old_and_new_runs_report_together_and_the_old_file_is_untouched(images, tmp_path, capsys):
    folder = shutil.copytree(HERE / "stopped/sgd", tmp_path / "sgd")
    main(["sweep", f"--data={images}", *RECIPE, "--variants", "none", "sdc-linear-f*", "--seeds=2", f"--out={folder}"])
    main(["activation", str(folder), f"--data={images}", "--device=cpu"])
    main(["tables", str(folder)])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| No regulariser"))
    assert row.count("(1 of 2)") == 2  # Only the new run has a score after update_bn.
    assert (folder / "none-seed0.json").read_bytes() == (HERE / "stopped/sgd/none-seed0.json").read_bytes()


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (
            ["reduced"],
            [
                "(cut tenfold at 40%, 60%, 80% of the run), weight decay 0.0002, final rate 0.1, no augmentation",
                "| Structured DropConnect (linear) | 3 | 44.49 ± 0.60 | +0.73 ± 0.62 |",
                "| `exact` (Eq. 1) | 42.88 ± 0.43 | -1.98 ± 0.64 |",
            ],
        ),
        (["finetune"], ["| `ramped` | 3 | 55.33 ± 1.25 | -2.77 ± 0.98 | 55.53 ± 1.53 | +0.20 ± 0.93 | -2.73 ± 0.98 |"]),
        (["epoch-cpu", "epoch-masked"], ["pad-4 crops", "| `masked` | 2.30988, 2.33085, 2.32064, 2.29983, 2.31097 |"]),
    ],
)
def test_published_files_give_their_figures(names, rows, capsys):
    main(["tables", *(str(HERE / f"published/{name}.json") for name in names)])
    text = " ".join(capsys.readouterr().out.split())
    assert [row for row in rows if row not in text] == []


def test_publishing_an_old_file_again_loses_nothing(page):
    main(["tables", str(HERE / "published/reduced.json"), "--publish"])
    old, new = (json.loads((folder / "reduced.json").read_bytes()) for folder in (HERE / "published", tables.RESULTS))
    old["settings"]["recipe"].update(decay_at=[40, 60, 80], padding=4)
    assert new == {**old, "format": 2}
    assert "### reduced" in page.read_text(encoding="utf-8")
