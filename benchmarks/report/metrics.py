"""What tables and plots derive from measured cases."""

import statistics
from collections.abc import Callable, Iterable
from typing import TypeVar

from benchmarks.cases.workloads import MODEL_TITLES, ROWS, Network
from benchmarks.results import Record
from benchmarks.run.timing import holds_floor

Key = TypeVar("Key")
SECTIONS = {"training": "Training a layer", "evaluation": "Evaluating a layer", "models": "Whole models"}


def measured(results: Record, rows: Iterable[str]) -> list[Record]:
    """Return the rows' cases that have times, row by row."""
    return [case for row in rows for case in all_cases(results) if case["row"] == row and "sides" in case]


def all_cases(results: Record) -> list[Record]:
    """Return the cases that compare implementations. The sweep and `host` have none."""
    return [] if results["size"].startswith(("sweep", "host")) else list(results["cases"].values())


def grouped(cases: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for case in cases:
        groups.setdefault(key(case), []).append(case)
    return groups


def setting(case: Record) -> str:
    """Name the mode and the precision, such as "Eager, float32"."""
    return f"{case['mode'].capitalize()}, {case['precision'].removeprefix('autocast-')}"


def section(case: Record) -> str:
    """Return the key in `SECTIONS` of a case of the workloads."""
    row = ROWS[case["row"]]
    return "models" if isinstance(row.shapes[0], Network) else "evaluation" if row.evaluation_batches else "training"


def title(case: Record) -> str:
    """Name the line of a summary that the case counts towards."""
    if section(case) == "models":
        name: str = case["shape"].partition(" ")[0]
        return MODEL_TITLES.get(name, name)
    return ROWS[case["row"]].title


def series(case: Record) -> str:
    """Name the column of a summary that the case counts towards."""
    row = ROWS[case["row"]]
    if section(case) == "models" and not row.evaluation_batches:
        return f"Training after {'convert' if row.via == 'layer' else row.via}"
    prefix = "Evaluation, batch" if section(case) == "models" else "Batch"
    return f"{prefix} {case['batch']}" if row.evaluation_batches else "Speed-up"


def layouts(case: Record) -> list[str]:
    return sorted({side["layout"] for side in case["sides"]})


def best(case: Record, role: str | None = None, **fields: str) -> Record:
    """Return the fastest implementation with this role and these fields, or an empty record."""
    found = [side for side in case["sides"] if role in (None, side["role"]) and fields.items() <= side.items()]
    return min(found, key=lambda side: side["median"], default={})


def speedup(case: Record, **fields: str) -> float:
    return best(case, "baseline", **fields)["median"] / best(case, "ours", **fields)["median"]


def over(case: Record, role: str | None = None, **fields: str) -> float | None:
    """Return our speed over that of another implementation, if the case has it."""
    other = best(case, role, **fields)
    return other["median"] / best(case, "ours")["median"] if other else None


def kernel_speedups(case: Record) -> dict[str, float]:
    """Return each named backend's speed-up. Where `auto` ran one backend for every pass, that is its figure too."""
    times: dict[str, float] = {}
    for side in case["sides"]:
        names = backends(side) if side["role"] == "ours" else [side["name"]] * (side["role"] == "kernel")
        if len(names) == 1 and names != ["masked"]:
            times[names[0]] = min(side["median"], times.get(names[0], side["median"]))
    return {name: best(case, "baseline")["median"] / time for name, time in times.items()}


def backends(side: Record) -> list[str]:
    return list(dict.fromkeys(name for counts in (side.get("backends") or {}).values() for name in counts))


def under_floor(case: Record) -> list[str]:
    """Return the layouts in which `auto` is slower than the floor allows."""
    return [
        layout
        for layout in layouts(case)
        if not holds_floor(*(best(case, role, layout=layout)["median"] for role in ("ours", "baseline")))
    ]


def control(case: Record) -> float | None:
    """Return the baseline's speed-up over itself."""
    again = best(case, "control")
    first = again and best(case, "baseline", name=again["name"], layout=again["layout"])
    return first["median"] / again["median"] if first else None


def last_tested(results: Record) -> Record:
    """Return the last run that ran the GPU tests, whose verdict replaces earlier ones, or an empty record."""
    return next((run for run in reversed(results["runs"].values()) if run.get("tests")), {})


def peaks(results: Record) -> Record:
    """Return the highest that any of the file's runs measured, or an empty record."""
    found = [run["peaks"] for run in results["runs"].values() if run.get("peaks")]
    flops = {name: max(each["flops"].get(name, 0) for each in found) for run in found for name in run["flops"]}
    return {"bytes": max(each["bytes"] for each in found), "flops": flops} if found else {}


def mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


def host_times(results: Record) -> dict[str, float]:
    """Return each path's seconds, if these are results of `host`."""
    is_host = results["size"].startswith("host")
    return {key: case["seconds"]["median"] for key, case in results["cases"].items()} if is_host else {}
