"""The figures that tables and plots derive from a measured case."""

import statistics
from collections.abc import Iterable

from benchmarks.cases.workloads import ROWS
from benchmarks.results import Record
from benchmarks.run.timing import holds_floor

LAYOUTS = ("NCHW", "NHWC")


def measured(results: Record, rows: Iterable[str]) -> list[Record]:
    """Return the rows' cases that have figures, row by row."""
    return [case for row in rows for case in results["cases"].values() if case["row"] == row and "sides" in case]


def by_setting(results: Record) -> dict[str, list[Record]]:
    """Group the cases of the target table by mode and precision, such as "eager, float32"."""
    groups: dict[str, list[Record]] = {}
    for case in measured(results, ROWS):
        groups.setdefault(f"{case['mode']}, {case['precision'].removeprefix('autocast-')}", []).append(case)
    return groups


def best(case: Record, role: str, **fields: str) -> Record:
    """Return the fastest side with this role and these fields, or an empty record."""
    found = [side for side in case["sides"] if side["role"] == role and fields.items() <= side.items()]
    return min(found, key=lambda side: side["median"], default={})


def speedup(case: Record, **fields: str) -> float:
    return best(case, "baseline", **fields)["median"] / best(case, "ours", **fields)["median"]


def kernel_speedups(case: Record) -> dict[str, float]:
    """Return each named kernel's speed-up. Where `auto` ran one kernel for every pass, that is its figure too."""
    times: dict[str, float] = {}
    for side in case["sides"]:
        names = backends(side) if side["role"] == "ours" else [side["name"]] * (side["role"] == "kernel")
        if len(names) == 1 and names != ["masked"]:
            times[names[0]] = min(side["median"], times.get(names[0], side["median"]))
    return {name: best(case, "baseline")["median"] / time for name, time in times.items()}


def backends(side: Record) -> list[str]:
    return list(dict.fromkeys(name for counts in side["backends"].values() for name in counts))


def under_floor(case: Record) -> list[str]:
    """Return the layouts in which `auto` is slower than the floor allows."""
    return [
        layout
        for layout in LAYOUTS
        if not holds_floor(*(best(case, role, layout=layout)["median"] for role in ("ours", "baseline")))
    ]


def control(case: Record) -> float:
    """Return the baseline's speed-up over itself."""
    again = best(case, "control")
    return best(case, "baseline", name=again["name"], layout=again["layout"])["median"] / again["median"]


def mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)
