import dataclasses
import io
import shutil

import pytest
from PIL import Image

from examples.cifar10 import tables
from examples.cifar10.__main__ import main
from examples.cifar10.settings import Recipe
from examples.cifar10.store import Study


def score(accuracy):
    return {"accuracy": accuracy, "loss": 1 - accuracy}


def recipe(**changes):
    return dataclasses.asdict(Recipe(decay_at=[40, 60, 80], **changes))


def study(folder, accuracies, extra=None, **changes):
    """Write a folder of runs. `update_bn` takes each accuracy halfway to 1."""
    data = {"source": "a test", "train": 2000, "test": 1000, "sha256": "f00d"}
    settings = {"experiment": "cifar10", "recipe": recipe(), "data": data, "backend": "auto", "device": "cpu"}
    joined = Study.join(folder, {**settings, "processes": 1, **changes})
    common = {"train": score(1), "first_losses": [2.5], "epoch_losses": [], "tests": [], **(extra or {})}
    common["machine"] = {"device": "abacus", "threads": 1, "torch": "2"}
    for name, values in accuracies.items():
        for seed, value in enumerate(values):
            scores = {"test": score(value), "recalibrated": score((1 + value) / 2)}
            joined.save_result({"variant": name, "seed": seed, **scores, **common})
    return str(folder)


def unpadded(path):
    return " ".join(path.read_text(encoding="utf-8").split())


def test_tables_give_standard_errors_and_paired_gains_before_and_after_update_bn(tmp_path):
    study(tmp_path, {"none": [0.5, 0.6, 0.7], "sdc-linear-filter": [0.51, 0.63], "cutout": [0.4]})
    shutil.copy(tmp_path / "none-seed0.json", tmp_path / "none-seed0 (copy).json")
    main(["tables", str(tmp_path)])
    text = unpadded(tmp_path / "tables.md")
    assert "| No regulariser | 3 | 60.00 ± 5.77 | | 80.00 ± 2.89 | +20.00 ± 2.89 | | 0.400 ± 0.058 |" in text
    assert "| 100.00 ± 0.00 | 92.59 |" in text
    assert "(linear) | 2 | 57.00 ± 6.00 | +2.00 ± 1.00 | 78.50 ± 3.00 | +21.50 ± 3.00 | +1.00 ± 0.50 |" in text
    assert "| Cutout | 1 | 40.00 | -10.00 | 70.00 | +30.00 | -5.00 | 0.600 | 100.00 | |" in text
    assert "2,000 training and 1,000 test images from a test" in text
    with Image.open(tmp_path / "tables.png") as plot:
        colours = {colour for _, colour in plot.convert("RGB").getcolors(1 << 24)}
    assert colours >= {(0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)}


@pytest.mark.parametrize("epochs", [250, 30])
def test_only_a_study_of_the_papers_size_stands_beside_its_tables(tmp_path, epochs):
    runs = {"sdc-linear-filter": [0.5], "sdc-piecewise-filter": [0.6], "none": [0.4]}
    main(["tables", study(tmp_path, runs, recipe=recipe(epochs=epochs))])
    text = unpadded(tmp_path / "tables.md")
    assert [part in text for part in ("Table 2", "93.17", "93.21", "Other runs", "92.59")] == [epochs == 250] * 5
    assert "Table 3" not in text
    assert text.count("| Structured DropConnect (linear) |") == text.count("| No regulariser |") == 1


def test_publishing_fills_each_region_and_leaves_the_rest(tmp_path, page):
    blank, sdc = tables.page([]), {"sdc-linear-filter": [0.5]}
    tuning = {"model": "net", "resolution": 64, "epochs": 1, "batch_size": 2, "rate": 0.1}
    tuning["learning_rate"] = {"body": 1, "head": 2}
    ways = {"activation": {"plain": score(0.5), "exact": score(0.45), "images": 10}}
    folders = [
        study(tmp_path / "my runs", sdc, ways, processes=2),
        study(tmp_path / "b", sdc, backend="cpu"),
        study(tmp_path / "c", sdc, backend="masked"),
        study(tmp_path / "d", {"ramped": [0.5]}, experiment="finetune", recipe=tuning),
    ]
    main(["tables", *folders[:2], "--publish"])
    main(["tables", *folders[2:], "--publish"])
    text = unpadded(page)
    assert "### my runs " in text and "results/my%20runs.png)" in text and "### b " not in text
    assert "| `sdc-linear-filter` | 0 | `masked` | 2.50000 | 50.00 |" in text
    assert "| `exact` (Eq. 1) | 45.00 | -5.00 | 0.550 |" in text
    assert "| `ramped` | 1 | 50.00 | 75.00 |" in text
    assert tables.page([]) == blank

    with pytest.raises(SystemExit, match=r"b\.json holds a study with other settings"):
        main(["tables", study(tmp_path / "new/b", sdc), "--publish"])


def test_tables_print_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main(["tables", str(tables.RESULTS / "finetune.json")])
    assert b"| 58.10 ? 1.53 " in terminal.buffer.getvalue()


def test_a_folder_without_results_is_named(command, tmp_path):
    with pytest.raises(SystemExit, match="holds no runs"):
        main(["tables", str(tmp_path)])
    next(command("train").glob("*-seed0.json")).unlink()
    with pytest.raises(SystemExit, match="holds no finished run"):
        main(["tables", str(tmp_path / "study")])


def test_the_page_shows_the_committed_results():
    assert tables.PAGE.read_text(encoding="utf-8") == tables.page(tables.published())
