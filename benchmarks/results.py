"""The result file: plain JSON that runs add to, case by case.

``{"format": 1, "size": ..., "hardware": {...}, "runs": {run: {...}}, "cases": {case: {...}}}``. A run holds its
versions, commit and measured peaks. A case holds its settings, its ``run``, a ``status`` of "measured", "failed" or
"skipped", and either a ``reason`` or its ``sides``, with times in seconds.
"""

import json
from pathlib import Path
from typing import Any

FORMAT = 1
Record = dict[str, Any]


def load(path: Path) -> Record:
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not a result file: {error}") from None
    if not isinstance(results, dict) or not {"format", "cases"} <= results.keys():
        raise ValueError(f"{path} is not a result file")
    if results["format"] != FORMAT:
        raise ValueError(f"{path} has format {results['format']!r}, and this version reads format {FORMAT}")
    return results


def extend(path: Path, size: str, hardware: Record) -> Record:
    """Return the results to add to: the file's if it exists. Figures that cannot be compared never share a file."""
    if not path.exists():
        return {"format": FORMAT, "size": size, "hardware": hardware, "runs": {}, "cases": {}}
    results = load(path)
    for name, value in (("size", size), ("hardware", hardware)):
        if results[name] != value:
            raise ValueError(f"{path} is for {name} {results[name]}, not {value}: choose another --output")
    return results


def save(path: Path, results: Record) -> None:
    """Replace the file in one step, so that a killed run leaves a whole one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    used = {case["run"] for case in results["cases"].values()}
    runs = {name: run for name, run in results["runs"].items() if name in used or "tests" in run}
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps({**results, "runs": runs}, indent=1, default=str) + "\n", encoding="utf-8")
    draft.replace(path)
