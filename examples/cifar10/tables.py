"""Writes a study's report into its folder, and publishes studies to results/ and docs/paper.md."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from examples.cifar10 import ExampleError, markdown
from examples.cifar10.plots import plot
from examples.cifar10.store import Record, Study, read_record, write_atomically, write_record

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "paper.md"
UNMEASURED = "No result has been published."


def report(folders: Sequence[Study], publish: bool) -> None:
    studies = [_collect(folder) for folder in folders]
    for folder, study in zip(folders, studies, strict=True):
        if _is_finetune(study):
            text = markdown.finetune_table(study)
        else:
            text = f"{markdown.paper_tables(study)}\n\n{markdown.activation_table(study)}".strip()
            plot(study, folder.folder / "tables.png")
        write_atomically(folder.folder / "tables.md", f"{text}\n".encode())
        print(f"## {study['name']}\n\n{text}\n")
    for group in _by_backend(studies):
        print(f"## Backends\n\n{markdown.backend_table(group)}\n")
    if publish:
        _publish(studies)


def _collect(study: Study) -> Record:
    if not (runs := study.results()):
        raise ExampleError(f"{study.folder} holds no finished run")
    return {"name": study.folder.resolve().name, "settings": study.settings, "runs": runs}


def _publish(studies: Sequence[Record]) -> None:
    RESULTS.mkdir(exist_ok=True)
    for study in studies:
        path = RESULTS / f"{study['name']}.json"
        if path.exists() and read_record(path)["settings"] != study["settings"]:
            raise ExampleError(f"{path} holds a study with other settings: rename the folder, or delete that file")
        write_record(path, study)
    everything = published()
    for study in _tabled(everything):
        plot(study, RESULTS / f"{study['name']}.png")
    write_atomically(PAGE, rewrite(PAGE.read_text(encoding="utf-8"), everything).encode())


def published() -> list[Record]:
    return [read_record(path) for path in sorted(RESULTS.glob("*.json"))]


def rewrite(page: str, studies: Sequence[Record]) -> str:
    """Return the page with the text between each ``<!-- begin NAME -->`` and ``<!-- end NAME -->`` made anew."""
    link = "../examples/cifar10/results/{}".format
    regions = {
        "tables": [
            f"### {study['name']}\n\n{markdown.paper_tables(study)}\n\n"
            f"![Test accuracy by method]({link(study['name'])}.png)"
            for study in _tabled(studies)
        ],
        "backends": [markdown.backend_table(group) for group in _by_backend(studies)],
        "activation": [markdown.activation_table(study) for study in studies],
        "finetune": [markdown.finetune_table(study) for study in studies if _is_finetune(study)],
    }
    for name, parts in regions.items():
        match = re.search(f"<!-- begin {name} -->(.*?)<!-- end {name} -->", page, re.DOTALL)
        if not match:
            raise ExampleError(f"{PAGE} lacks the marks <!-- begin {name} --> and <!-- end {name} -->")
        text = "\n\n".join(filter(None, parts)) or UNMEASURED
        page = f"{page[: match.start(1)]}\n\n{text}\n\n{page[match.end(1) :]}"
    return page


def _is_finetune(study: Record) -> bool:
    return study["settings"]["experiment"] == "finetune"


def _tabled(studies: Sequence[Record]) -> list[Record]:
    """The studies that get Tables 1 to 4: all but those of one variant that only serve to compare backends."""
    compared = [study for group in _by_backend(studies) for study in group]
    return [
        study
        for study in studies
        if not _is_finetune(study) and (study not in compared or len({run["variant"] for run in study["runs"]}) > 1)
    ]


def _by_backend(studies: Sequence[Record]) -> list[list[Record]]:
    """Group the studies whose settings differ in the backend alone."""
    groups: dict[str, list[Record]] = {}
    for study in studies:
        if not _is_finetune(study):
            groups.setdefault(json.dumps({**study["settings"], "backend": None}, sort_keys=True), []).append(study)
    return [group for group in groups.values() if len({study["settings"]["backend"] for study in group}) > 1]
