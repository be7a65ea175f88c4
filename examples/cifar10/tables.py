"""Reports studies, and publishes them to results/ and docs/paper.md."""

import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from benchmarks.report.markdown import refreshed
from examples.cifar10 import ExampleError, summary
from examples.cifar10.plots import plot
from examples.cifar10.store import Record, Study, read_published, write_atomically, write_record

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "paper.md"
UNMEASURED = "No result has been published."


def report(paths: Sequence[Path], publish: bool) -> None:
    """Print the tables of folders of runs and of published files. A folder also gets tables.md and tables.png."""
    studies = [read_published(path) if path.is_file() else _collect(Study.open(path)) for path in paths]
    for path, study in zip(paths, studies, strict=True):
        if _is_finetune(study):
            text = summary.finetune_table(study)
        else:
            text = f"{summary.method_tables(study)}\n\n{summary.activation_tables(study)}".strip()
        print(f"## {study['name']}\n\n{text}\n")
        if path.is_dir():
            write_atomically(path / "tables.md", f"{text}\n".encode())
            if not _is_finetune(study):
                plot(study, path / "tables.png")
    for group in _by_backend(studies):
        print(f"## Backends\n\n{summary.backend_table(group)}\n")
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
        if path.exists() and read_published(path)["settings"] != study["settings"]:
            raise ExampleError(f"{path} holds a study with other settings: rename the folder, or delete that file")
        write_record(path, study)
    everything = published()
    for study in _tabled(everything):
        plot(study, RESULTS / f"{study['name']}.png")
    write_atomically(PAGE, page(everything).encode())


def published() -> list[Record]:
    return [read_published(path) for path in sorted(RESULTS.glob("[!.]*.json"))]


def page(studies: Sequence[Record]) -> str:
    """Return the text of docs/paper.md, with its tables made from these studies."""
    regions = {
        "tables": [
            f"### {study['name']}\n\n{summary.method_tables(study)}\n\n"
            f"![Test accuracy and gain by method](../examples/cifar10/results/{quote(study['name'])}.png)"
            for study in _tabled(studies)
        ],
        "backends": [summary.backend_table(group) for group in _by_backend(studies)],
        "activation": [summary.activation_tables(study) for study in studies if not _is_finetune(study)],
        "finetune": [summary.finetune_table(study) for study in studies if _is_finetune(study)],
    }
    try:
        return refreshed(PAGE, lambda name: "\n{}\n".format("\n\n".join(filter(None, regions[name])) or UNMEASURED))
    except ValueError as error:
        raise ExampleError(error) from error


def _is_finetune(study: Record) -> bool:
    return study["settings"]["experiment"] == "finetune"


def _tabled(studies: Sequence[Record]) -> list[Record]:
    """The studies that get tables of methods: all but those of one variant that only serve to compare backends."""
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
