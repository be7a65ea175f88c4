"""The result file: plain JSON that runs add to, case by case. `_FILE` and the descriptions above it are its format.

Times are in seconds. A case of the sweep or of `host` holds only its ``seconds``. Any other holds its settings, a
``status``, and a ``reason`` or its ``sides``, which are the implementations that were timed.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
# More digits than this are noise, and would double the size of a file.
DIGITS = 4
Record = dict[str, Any]


class _Number(NamedTuple):
    """A finite number that is not negative."""

    may_be_zero: bool


_POSITIVE, _AMOUNT = _Number(False), _Number(True)
# A description is a type, a number, a set of allowed values, a list of one description, or a dictionary of them. There
# the key "*" stands for every key, and a key that ends in "?" may be missing or null.
_TIMING = {"median": _POSITIVE, "lower": _POSITIVE, "upper": _POSITIVE, "rounds": _POSITIVE}
_SIDE = _TIMING | {
    "role": {"ours", "baseline", "kernel", "plain", "control", "usual rate", "peer"},
    "name": str,
    "layout": {"NCHW", "NHWC"},
    "backends?": {"*": {"*": _AMOUNT}},
    "peak_bytes?": _AMOUNT,
    "passes?": dict.fromkeys(("forward", "input gradient", "weight gradient"), _TIMING),
}
_ANY_CASE = {"run": str, "row": str, "status": {"measured", "failed", "skipped"}, "errors?": [str]}
_TIMED_CASE = _ANY_CASE | {
    **dict.fromkeys(("shape", "label", "mode", "precision"), str),
    "batch": _POSITIVE,
    "rate": _AMOUNT,
    "threads?": _POSITIVE,
    "sides": [_SIDE],
    "declined": {"*": str},
}
_LAYER_CASE = {"flops": _POSITIVE, "bytes": _POSITIVE, "ceiling": _POSITIVE, "layer": [_POSITIVE]}
_FILE = {
    "size": str,
    "hardware": {
        "device": {"cpu", "cuda"},
        "cpu": str,
        "instructions": str,
        "onednn_limit?": str,
        "threads": _POSITIVE,
        "gpu?": str,
    },
    "runs": {
        "*": {
            "commit": str,
            "software": {"*": str},
            "peaks?": {"bytes": _POSITIVE, "flops": {"*": _POSITIVE}},
            "compiled?": str,
            "tests?": str,
            "failures?": {"*": str},
        }
    },
    "cases": {"*": {"run": str}},
}
# What the cases of a study hold besides.
_STUDIES = {"rate": {}, "memory": {}, "kernel": {"kernel": _POSITIVE}, "threads": {"threads": _POSITIVE}}


def load(path: Path) -> Record:
    """Read a result file, or raise a ValueError that says what is wrong with it, and where."""
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a result file: {error}") from None
    if not isinstance(results, dict) or "format" not in results:
        raise ValueError(f"{path} is not a result file: it has no 'format'")
    if results["format"] != FORMAT:
        raise ValueError(f"{path} has format {results['format']!r}, and this version reads format {FORMAT}")
    _check(results, _FILE, str(path))
    for name, case in results["cases"].items():
        _check_case(case, results["size"], f"{path}, case {name!r}")
    return results


def _check_case(case: Record, size: str, place: str) -> None:
    if size.startswith(("sweep", "host")):
        names = ("auto", "baseline") if size.startswith("sweep") else ("median",)
        return _check(case, {"seconds": dict.fromkeys(names, _POSITIVE)}, place)
    _check(case, _ANY_CASE, place)
    if case["status"] != "measured":
        _check(case, {"reason": str}, place)
    if case["status"] == "measured" or "sides" in case:
        is_layer = case["row"] in _STUDIES or _LAYER_CASE.keys() & case.keys()
        _check(case, _TIMED_CASE | (_LAYER_CASE if is_layer else {}) | _STUDIES.get(case["row"], {}), place)
        present = {(side["role"], side["layout"]) for side in case["sides"]}
        for layout in {"NCHW"} | {layout for _, layout in present}:
            for role in ("ours", "baseline"):
                if (role, layout) not in present:
                    raise ValueError(f"{place} has no side with the role {role!r} in {layout}")


def _check(value: Any, description: Any, place: str) -> None:
    if isinstance(description, _Number):
        wanted = "a number that is not negative" if description.may_be_zero else "a positive number"
        right = type(value) in (int, float) and 0 <= value < math.inf and (value or description.may_be_zero)
    elif isinstance(description, set):
        wanted, right = f"one of {sorted(description)}", isinstance(value, str) and value in description
    else:
        kind: Any = description if isinstance(description, type) else type(description)
        wanted, right = {str: "text", list: "a list", dict: "an object"}[kind], isinstance(value, kind)
    if not right:
        raise ValueError(f"{place} must be {wanted}, got {value!r:.60}")
    if isinstance(description, list):
        for index, item in enumerate(value):
            _check(item, description[0], f"{place}[{index}]")
    elif isinstance(description, dict):
        for pattern, inner in description.items():
            for key in value if pattern == "*" else [pattern.rstrip("?")]:
                if pattern.endswith("?") and value.get(key) is None:
                    continue
                if key not in value:
                    raise ValueError(f"{place} has no {key!r}")
                _check(value[key], inner, f"{place}[{key!r}]")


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
    """Replace the file in one step, so that a killed run leaves a whole one. Each case takes one line."""
    used = {case["run"] for case in results["cases"].values()} | set(list(results["runs"])[-1:])
    runs = {name: run for name, run in results["runs"].items() if name in used or "tests" in run}

    def lines(records: Record) -> str:
        rounded = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.{DIGITS}g}"))
        entries = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in rounded.items())
        return ",\n".join(entries)

    head = lines({key: value for key, value in results.items() if key not in ("runs", "cases")})
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    text = f'{{\n{head},\n"runs":{{\n{lines(runs)}\n}},\n"cases":{{\n{lines(results["cases"])}\n}}\n}}\n'
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
