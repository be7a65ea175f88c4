"""Folders and files that were mixed up, edited or saved again by other programs."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from examples.cifar10 import ExampleError, summary, tables
from examples.cifar10.__main__ import main
from examples.cifar10.store import Study, read_published
from tests.examples.released.make import HERE as RELEASED

RUN = "sdc-linear-filter-seed0"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--epochs=3", "recipe epochs is 2 in the folder and 3 here"),
        ("--no-augment", "recipe augment is True"),
        ("--optimizer=adam", "learning_rate is 0.1 in the folder and 0.001 here"),
        ("--backend=masked", "backend is 'auto'"),
    ],
)
def test_a_folder_refuses_other_settings(command, option, message):
    command("train")
    with pytest.raises(SystemExit, match=f"{message}.*--out"):
        command("train", "--seed=1", option)


def test_a_folder_refuses_other_pixels(command, images):
    command("train")
    shutil.copy(images / "test/down/00.png", images / "test/down/01.png")
    with pytest.raises(SystemExit, match="data sha256"):
        command("train")


@pytest.mark.parametrize("suffix", [".json", ".pt"])
def test_a_file_from_another_study_is_refused(command, suffix):
    folder = command("train", "--method=none")
    shutil.copy(command("train", "--rate=0.2", out="other") / f"{RUN}{suffix}", folder)
    with pytest.raises(SystemExit, match=f"{RUN}{suffix} was made with other settings"):
        command("train")


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".pt", "", "is damaged"),
        (".pt", "PK\3\4", "is damaged"),
        (".pt", "text", "is damaged"),
        (".json", "[]", "is damaged"),
        (".json", '{"format": 3}', "has format 3"),
    ],
)
def test_an_unreadable_file_is_named_and_kept(command, suffix, content, message):
    path = command("train", "--method=none") / f"{RUN}{suffix}"
    path.write_text(content)
    with pytest.raises(SystemExit, match=f"{path.name} {message}"):
        command("train")
    assert path.read_text() == content


def test_a_folder_with_settings_but_no_run_takes_new_ones(command, tmp_path):
    (tmp_path / "study").mkdir()
    shutil.copy(RELEASED / "stopped/adam/settings.json", tmp_path / "study")
    assert Study.open(command("train")).settings["recipe"]["optimizer"] == "sgd"


def test_of_two_studies_that_start_in_one_folder_the_first_to_save_keeps_it(tmp_path):
    first, second = (Study.join(tmp_path, Study.open(RELEASED / "stopped" / name).settings) for name in ("sgd", "adam"))
    first.save_checkpoint("none", 0, {})
    with pytest.raises(ExampleError, match="holds runs with other settings"):
        second.save_checkpoint("none", 1, {})
    assert Study.open(tmp_path).settings == first.settings
    assert not second.checkpoint_path("none", 1).exists()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "unbroken/sgd", tmp_path / "sgd")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved_again_are_the_same(folder, encoding):
    published = Path(shutil.copy(RELEASED / "published/finetune.json", folder))
    before = Study.open(folder).results(), read_published(published)
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent="\t", sort_keys=True)
        path.write_text(text, encoding, newline="\r\n")
    assert (Study.open(folder).results(), read_published(published)) == before


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (RUN, '"train": {"accuracy"', '"train": {"acc"', "train.accuracy is missing"),
        (RUN, '"test": {"epoch": 4, "accuracy": ', '"test": {"accuracy": 93.2, "": ', "from 0 to 1, and is 93.2"),
        (RUN, '"seed": 0', '"seed": "0"', "seed must be a whole number"),
        (RUN, '"seed": 0', '"seed": 1', "are those of sdc-linear-filter-seed1.json"),
        (RUN, '"sdc-linear-filter"', '"combined-7-linear-filter"', "are those of combined-7-linear-filter-seed0.json"),
        (RUN, '"sdc-linear-filter"', '"mine"', "variant must be a variant's name"),
        (RUN, '"seed": 0,', '"seed": 0', "not JSON: .* line 5"),
        ("settings", '"depth": 8', '"depth": 9', "depth must be 6n"),
        ("settings", '"depth": 8', '"depth": 8, "deep": 1', "a recipe has no 'deep'"),
    ],
)
def test_an_edit_is_named(folder, name, old, new, message):
    path = folder / f"{name}.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=rf"{name}\.json is damaged .*{message}"):
        main(["tables", str(folder)])


def test_a_renamed_result_is_not_lost_in_silence(folder):
    (folder / f"{RUN}.json").rename(folder / f"{RUN} (1).json")
    with pytest.raises(SystemExit, match=f"are those of {RUN}.json"):
        main(["tables", str(folder)])


def test_a_run_that_is_published_twice_is_refused(tmp_path):
    study = json.loads((RELEASED / "published/finetune.json").read_bytes())
    (tmp_path / "twice.json").write_text(json.dumps({**study, "runs": study["runs"] + study["runs"][:1]}))
    with pytest.raises(ExampleError, match="constant with seed 0 more than once"):
        read_published(tmp_path / "twice.json")


def edits(value):
    """Yield the value with one part of it left out or replaced, for each part. Of a list, take the first item."""
    yield from (None, "text", -1, float("nan"), [], {})
    for key in value if isinstance(value, dict) else [0] if isinstance(value, list) and value else []:
        shorter = copy.copy(value)
        del shorter[key]
        yield shorter
        for inner in edits(value[key]):
            edited = copy.copy(value)
            edited[key] = inner
            yield edited


def count_refusals(path, content, render):
    """Each edit of the file must give tables with no NaN, or an error that names a file."""
    refusals = 0
    for edited in edits(content):
        path.write_text(json.dumps(edited))
        try:
            assert not re.search(r"\bnan\b", render())
        except ExampleError as error:
            assert str(path.parent) in str(error)
            refusals += 1
    return refusals


@pytest.mark.parametrize("name", ["reduced", "finetune"])
def test_no_edit_of_a_published_file_gives_a_traceback(tmp_path, name):
    content = json.loads((RELEASED / f"published/{name}.json").read_bytes())
    content["runs"] = [run for run in content["runs"] if "activation" in run or name == "finetune"][:2]
    path = tmp_path / "edited.json"

    def render():
        study = read_published(path)
        twin = {**study, "settings": {**study["settings"], "backend": "other"}}
        return tables.page([study]) + tables.page([study, twin])

    assert 100 < count_refusals(path, content, render) < len(list(edits(content)))


@pytest.mark.parametrize("name", [RUN, "settings"])
def test_no_edit_of_a_file_in_a_folder_gives_a_traceback(folder, name):
    path = folder / f"{name}.json"

    def render():
        study = Study.open(folder)
        return summary.method_tables({"settings": study.settings, "runs": study.results()})

    assert count_refusals(path, json.loads(path.read_bytes()), render) > 100


@pytest.mark.parametrize("key", ["model", "optimizer", "decay", "rates", "log"])
def test_a_checkpoint_that_lacks_a_part_is_named(command, key):
    path = command("train", "--epochs=1") / f"{RUN}.pt"
    path.with_suffix(".json").unlink()
    torch.save({name: part for name, part in torch.load(path).items() if name != key}, path)
    with pytest.raises(SystemExit, match=rf"{RUN}\.pt is damaged \({key} is missing"):
        command("train", "--epochs=1")
