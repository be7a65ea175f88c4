import dataclasses
import shutil

import pytest
from PIL import Image

from examples.cifar10 import tables
from examples.cifar10.__main__ import main
from examples.cifar10.settings import Recipe
from examples.cifar10.store import Study


def score(accuracy):
    return {"accuracy": accuracy, "loss": 1 - accuracy}


def study(folder, accuracies, extra=None, **changes):
    data = {"source": "a test", "train": 2000, "test": 1000, "sha256": "f00d"}
    settings = {
        "experiment": "cifar10",
        "recipe": {**dataclasses.asdict(Recipe()), "decay_at": [40, 60, 80]},
        "data": data,
        "backend": "auto",
    }
    joined = Study.join(folder, {**settings, "processes": 1, **changes})
    common = {"train": score(1), "seconds": 7, "first_losses": [2.5], **(extra or {})}
    for name, values in accuracies.items():
        for seed, value in enumerate(values):
            machine = {"device": "abacus", "threads": 1, "torch": "2"}
            joined.save_result({"variant": name, "seed": seed, "test": score(value), "machine": machine, **common})
    return str(folder)


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PAGE", shutil.copy(tables.PAGE, tmp_path / "paper.md"))
    monkeypatch.setattr(tables, "RESULTS", tmp_path / "results")
    return tables.PAGE


def test_tables_give_spread_and_paired_gains_beside_the_paper(tmp_path):
    study(tmp_path, {"none": [0.5, 0.6, 0.7], "sdc-linear-filter": [0.51, 0.63], "cutout": [0.4]})
    shutil.copy(tmp_path / "none-seed0.json", tmp_path / "none-seed0 (copy).json")
    main(["tables", str(tmp_path)])
    text = (tmp_path / "tables.md").read_text(encoding="utf-8")
    assert "| No regulariser | 3 | 60.00 ± 10.00 | - | 0.400 ± 0.100 | 100.00 ± 0.00 | 92.59 |" in text
    assert "| Structured DropConnect (linear) | 2 | 57.00 ± 8.49 | +2.00 ± 1.41 |" in text
    assert "| Dropout (linear) | 0 | not run | - | - | - | 92.83 |" in text
    assert "| Cutout | 1 | 40.00 | -10.00 | 0.600 | 100.00 | - |" in text
    assert "2,000 training and 1,000 test images from a test" in text
    with Image.open(tmp_path / "tables.png") as plot:
        assert (0x1F, 0x77, 0xB4) in {colour for _, colour in plot.convert("RGB").getcolors(1 << 24)}


def test_publishing_fills_each_region_and_leaves_the_rest(tmp_path, page):
    blank, sdc = tables.rewrite(page.read_text(encoding="utf-8"), []), {"sdc-linear-filter": [0.5]}
    tuning = {"model": "net", "resolution": 64, "epochs": 1, "batch_size": 2, "rate": 0.1}
    tuning["learning_rate"] = {"body": 1, "head": 2}
    ways = {"activation": {"plain": score(0.5), "exact": score(0.45), "images": 10}}
    folders = [
        study(tmp_path / "a", sdc, ways, processes=2),
        study(tmp_path / "b", sdc, backend="cpu"),
        study(tmp_path / "c", sdc, backend="masked"),
        study(tmp_path / "d", {"ramped": [0.5]}, {"recalibrated": score(0.6)}, experiment="finetune", recipe=tuning),
    ]
    main(["tables", *folders[:2], "--publish"])
    main(["tables", *folders[2:], "--publish"])
    text = page.read_text(encoding="utf-8")
    assert "### a\n" in text and "### b\n" not in text
    assert "| `sdc-linear-filter` | 0 | `masked` | 2.50000 | 50.00 | 7 |" in text
    assert "| `exact` (Eq. 1) | 45.00 | -5.00 | 0.550 |" in text
    assert "| `ramped` | 1 | 50.00 | 60.00 | +10.00 | - |" in text
    assert tables.rewrite(text, []) == blank

    with pytest.raises(SystemExit, match=r"a\.json holds a study with other settings"):
        main(["tables", study(tmp_path / "new/a", sdc), "--publish"])


def test_a_folder_without_results_is_named(tmp_path):
    with pytest.raises(SystemExit, match="holds no runs"):
        main(["tables", str(tmp_path)])
    with pytest.raises(SystemExit, match="holds no finished run"):
        main(["tables", study(tmp_path, {})])


def test_the_page_shows_the_committed_results():
    text = tables.PAGE.read_text(encoding="utf-8")
    assert text == tables.rewrite(text, tables.published())
