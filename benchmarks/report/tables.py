"""Markdown tables from a result file, padded so that they also read well in a terminal."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from benchmarks.cases.suites import SURFACE_ROWS
from benchmarks.cases.workloads import ROWS
from benchmarks.report.metrics import (
    LAYOUTS,
    backends,
    best,
    by_setting,
    control,
    kernel_speedups,
    mean,
    measured,
    speedup,
    under_floor,
)
from benchmarks.results import Record


def progress(case: Record) -> str:
    """Describe one finished case in a line."""
    if "sides" not in case:
        return f"{case['status']}: {case['reason']}"
    ours, baseline = best(case, "ours"), best(case, "baseline")
    words = f"{speedup(case):.2f}x, {_ms(ours)} against {_ms(baseline)} ms, on {_route(ours)}"
    flags = [f"UNDER THE FLOOR in {layout}" for layout in under_floor(case)]
    return "; ".join([words, *flags, *case["errors"]])


def machine(results: Record) -> str:
    hardware = results["hardware"]
    held = f", oneDNN held to {hardware['onednn_limit']}" if hardware["onednn_limit"] else ""
    cpu = f"{hardware['cpu']} ({hardware['instructions']}{held}), threads: {hardware['threads']}"
    lines = [f"- Hardware: {hardware['gpu'] + ', with ' if 'gpu' in hardware else ''}{cpu}. Size: {results['size']}."]
    runs = results["runs"].values()
    for software in dict.fromkeys(", ".join(map(" ".join, run["software"].items())) for run in runs):
        lines.append(f"- Software: {software}.")
    lines.append(f"- Commit: {', '.join(dict.fromkeys(run['commit'] for run in runs))}.")
    peaks = _peaks(results)
    flops = "".join(f"{value / 1e9:,.0f} GFLOP/s in {name}, " for name, value in peaks["flops"].items())
    lines.append(f"- Measured peaks: {flops}{peaks['bytes'] / 1e9:,.0f} GB/s from main memory.")
    return "\n".join(lines + [f"- GPU tests: {run['tests']}." for run in runs if "tests" in run])


def summary(results: Record) -> str:
    """One line a workload: geometric means of best layout against best layout."""
    gpu = results["hardware"]["device"] == "cuda"

    def line(cases: list[Record]) -> Record:
        row, gains = ROWS[cases[0]["row"]], [speedup(case) for case in cases]
        kernels = [kernel_speedups(case) for case in cases]
        named = any(best(case, "kernel") for case in cases)
        everywhere = [name for name in kernels[0] if named and all(name in found for found in kernels)]
        target = f"{row.cpu_target:g}x" + " (missed)" * (mean(gains) < row.cpu_target)
        return {
            "Workload": row.title,
            "Shapes": f"{len(cases)} of {len(row.shapes)}",
            "Speed-up": f"**{mean(gains):.2f}x**",
            "Range": f"{min(gains):.2f}-{max(gains):.2f}" if len(gains) > 1 else "",
            "Target": row.gpu_target if gpu else target * (cases[0]["precision"] == "float32"),
            "Ran on": ", ".join(dict.fromkeys(name for case in cases for name in backends(best(case, "ours")))),
            "Kernel alone": _named({name: mean(found[name] for found in kernels) for name in everywhere}),
            "Skipping alone": _ratio([case.get("ceiling") for case in cases]),
            "Over nn.Conv2d": _ratio([_over(case, "plain") for case in cases]),
            "Over rate 0.1": _ratio([_over(case, "usual rate") for case in cases]),
            "Control": _ratio([control(case) for case in cases]),
            "Floor": f"{sum(bool(under_floor(case)) for case in cases)} UNDER"
            if any(map(under_floor, cases))
            else "held",
        }

    def lines(cases: list[Record]) -> Iterable[Record]:
        return (line([case for case in cases if case["row"] == row]) for row in dict.fromkeys(c["row"] for c in cases))

    return _per_setting(results, lines)


def shapes(results: Record) -> str:
    """One line a shape."""

    def line(case: Record) -> Record:
        ours, baseline = best(case, "ours"), best(case, "baseline")
        return {
            "Row": case["row"],
            "Shape": case["label"],
            "Ours, ms": f"{_ms(ours)} {ours['layout']}",
            "Baseline, ms": f"{_ms(baseline)} {baseline['layout']} {baseline['name']}",
            "nn.Conv2d, ms": _ms(best(case, "plain")),
            "Speed-up": f"**{speedup(case):.2f}x**",
            **_by_layout(case),
            "Ran on": _route(ours),
            "Kernel alone": _named(kernel_speedups(case)) if best(case, "kernel") else "",
            "Of peak": _of_peak(case, _peaks(results)),
            "MiB, ours / baseline": _mebibytes(ours, baseline),
        }

    return _per_setting(results, lambda cases: map(line, cases))


def passes(results: Record) -> str:
    """Each pass alone: our milliseconds and speed-up."""

    def line(case: Record) -> Record:
        ours, baseline = (best(case, role)["passes"] for role in ("ours", "baseline"))
        cells = {name: f"{_ms(ours[name])} ms, {baseline[name]['median'] / ours[name]['median']:.2f}x" for name in ours}
        return {"Row": case["row"], "Shape": case["label"], **{name.capitalize(): cells[name] for name in cells}}

    return _per_setting(results, lambda cases: (line(case) for case in cases if "passes" in best(case, "ours")))


def threads(results: Record) -> str:
    """Each side's gain over itself on one thread."""
    cases = measured(results, ["threads"])
    alone = {(case["shape"], case["batch"]): case for case in cases if case["threads"] == 1}
    return _table(
        {
            "Shape": f"{case['shape']} n{case['batch']}",
            "Threads": case["threads"],
            "Ours, ms": _ms(best(case, "ours")),
            "Ours over one thread": f"**{best(one, 'ours')['median'] / best(case, 'ours')['median']:.2f}x**",
            "Baseline over one thread": f"{best(one, 'baseline')['median'] / best(case, 'baseline')['median']:.2f}x",
            "Ran on": _route(best(case, "ours")),
        }
        for case in cases
        if case["threads"] > 1 and (one := alone.get((case["shape"], case["batch"])))
    )


def memory(results: Record) -> str:
    """Time and memory at ten times the batch and the image area."""
    cases = measured(results, ["memory"])

    def line(case: Record) -> Record:
        first = min((other for other in cases if other["layer"] == case["layer"]), key=lambda other: other["flops"])
        ours, start = best(case, "ours"), best(first, "ours")
        return {
            "Shape": case["label"],
            "Work": f"{case['flops'] / first['flops']:.1f}x",
            "Our time": f"{ours['median'] / start['median']:.1f}x",
            "Our memory": f"{ours['peak_bytes'] / start['peak_bytes']:.1f}x" if start["peak_bytes"] else "",
            "MiB, ours / baseline": _mebibytes(ours, best(case, "baseline")),
            "Speed-up": f"{speedup(case):.2f}x",
            "Ran on": _route(ours),
        }

    return _table(map(line, cases))


def surface(results: Record, worst: int | None = None) -> str:
    """Every way of calling, the lowest ratio first."""
    cases = measured(results, SURFACE_ROWS)
    cases.sort(key=lambda case: min(speedup(case, layout=layout) for layout in LAYOUTS))
    table = _table(
        {
            "Call": case["label"],
            "Mode": case["mode"],
            "Precision": case["precision"],
            **_by_layout(case),
            "Ours, ms": _ms(best(case, "ours")),
            "Baseline, ms": _ms(best(case, "baseline")),
            "Ran on": _route(best(case, "ours")),
        }
        for case in cases[:worst]
    )
    under = sum(bool(under_floor(case)) for case in cases)
    return table and f"{under} of {len(cases)} calls are under the floor in a layout.\n\n{table}"


def problems(results: Record) -> str:
    """What failed, what was skipped, and what the named kernels declined."""
    cases = results["cases"]
    failed = [f"- FAILED, {name}: {case['reason']}" for name, case in cases.items() if case["status"] == "failed"]
    reasons = Counter(f"Skipped: {case['reason']}" for case in cases.values() if case["status"] == "skipped")
    reasons.update(
        f"`{name}` declined: {why}" for case in cases.values() for name, why in case.get("declined", {}).items()
    )
    return "\n".join(failed + [f"- {reason} (cases: {count})" for reason, count in reasons.items()])


TABLES: dict[str, Callable[[Record], str]] = {
    "machine": machine,
    "summary": summary,
    "shapes": shapes,
    "passes": passes,
    "threads": threads,
    "memory": memory,
    "surface": surface,
    "surface-worst": lambda results: surface(results, 12),
    "problems": problems,
}


def _table(lines: Iterable[Record]) -> str:
    """Lay records out under their keys, without the columns that are empty."""
    lines = list(lines)
    names = [name for name in (lines[0] if lines else ()) if any(line[name] != "" for line in lines)]
    rows = [names, *([str(line[name]) for name in names] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows) if lines else ""


def _per_setting(results: Record, lines: Callable[[list[Record]], Iterable[Record]]) -> str:
    tables = {setting: _table(lines(cases)) for setting, cases in by_setting(results).items()}
    return "\n\n".join(f"{setting.capitalize()}:\n\n{table}" for setting, table in tables.items() if table)


def _ms(timing: Record) -> str:
    """The median, and half the distance between the quartiles."""
    if not timing:
        return ""
    median, spread = timing["median"] * 1e3, (timing["upper"] - timing["lower"]) / 2 / timing["median"]
    return f"{median:{'.3g' if median < 100 else '.0f'}} ±{spread:.0%}"


def _ratio(values: Sequence[float | None]) -> str:
    return "" if None in values else f"{mean(filter(None, values)):.2f}x"


def _over(case: Record, role: str) -> float | None:
    return other["median"] / best(case, "ours")["median"] if (other := best(case, role)) else None


def _named(ratios: dict[str, float]) -> str:
    return ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items())


def _by_layout(case: Record) -> Record:
    return {
        layout: f"{speedup(case, layout=layout):.2f}x" + " UNDER" * (layout in under_floor(case)) for layout in LAYOUTS
    }


def _route(side: Record) -> str:
    """One backend's name, or forward / input gradient / weight gradient where they differ."""
    steps = ["+".join(sorted(counts)) or "torch" for counts in side["backends"].values()]
    return steps[0] if len(set(steps)) == 1 else " / ".join(steps)


def _mebibytes(*sides: Record) -> str:
    sizes = [side["peak_bytes"] for side in sides if side.get("peak_bytes") is not None]
    return " / ".join(f"{size / 2**20:.1f}" for size in sizes)


def _peaks(results: Record) -> Record:
    """The highest that any of the file's runs measured."""
    found = [run["peaks"] for run in results["runs"].values()]
    flops = {name: max(peaks["flops"].get(name, 0) for peaks in found) for run in found for name in run["flops"]}
    return {"bytes": max((peaks["bytes"] for peaks in found), default=0), "flops": flops}


def _of_peak(case: Record, peaks: Record) -> str:
    """Our arithmetic or our memory traffic, whichever is nearer its peak."""
    if "flops" not in case:
        return ""
    flops, traffic = (case[name] / best(case, "ours")["median"] for name in ("flops", "bytes"))
    peak = peaks["flops"].get(case["precision"])
    if peak is None:
        return f"{flops / 1e9:,.0f} GFLOP/s"
    if flops / peak >= traffic / peaks["bytes"]:
        return f"{flops / 1e9:,.0f} GFLOP/s, {flops / peak:.0%}"
    return f"{traffic / 1e9:,.1f} GB/s, {traffic / peaks['bytes']:.0%}"
