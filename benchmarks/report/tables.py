"""The tables of a result file. Each function returns "" if the file has nothing for it."""

import functools
from collections.abc import Callable, Iterable

from benchmarks.cases.suites import SURFACE_ROWS
from benchmarks.cases.workloads import HOST_PATHS, ROWS
from benchmarks.report import cells, metrics, review
from benchmarks.report.cells import milliseconds
from benchmarks.report.markdown import table
from benchmarks.report.metrics import SECTIONS, best, grouped, mean, measured, over, speedup
from benchmarks.results import Record
from benchmarks.run.timing import FLOOR_RATIO, FLOOR_SECONDS, holds_floor

_SLOWER = f"more than {1 - FLOOR_RATIO:.0%} and {FLOOR_SECONDS * 1e6:.0f} µs slower than the baseline"


def machine(results: Record) -> str:
    hardware, runs = results["hardware"], results["runs"].values()
    limit = f", oneDNN limited to {hardware['onednn_limit']}" if hardware.get("onednn_limit") else ""
    cpu = f"{hardware['cpu']} ({hardware['instructions']}{limit}), threads: {hardware['threads']}"
    gpu = f"{hardware['gpu']}, with " if hardware.get("gpu") else ""
    lines = [f"- Hardware: {gpu}{cpu}. Size: {results['size']}."]
    for software in dict.fromkeys(", ".join(map(" ".join, run["software"].items())) for run in runs):
        lines.append(f"- Software: {software}.")
    lines.append(f"- Commit: {', '.join(dict.fromkeys(run['commit'] for run in runs))}.")
    if peaks := metrics.peaks(results):
        flops = "".join(f"{value / 1e9:,.0f} GFLOP/s in {name}, " for name, value in peaks["flops"].items())
        lines.append(f"- Measured peaks: {flops}{peaks['bytes'] / 1e9:,.0f} GB/s from main memory.")
    lines += [f"- Compiled beforehand: {run['compiled']}." for run in runs if run.get("compiled")]
    if tested := metrics.last_tested(results):
        lines.append(f"- GPU tests: {tested['tests']}.")
    return "\n".join(lines)


def speedups(results: Record, section: str) -> str:
    """One line a workload or model: geometric means of best layout against best layout."""

    def lines(cases: list[Record]) -> Iterable[Record]:
        columns = list(grouped(cases, metrics.series))
        for title, members in grouped(cases, metrics.title).items():
            line: Record = {SECTIONS[section]: title}
            for column in columns:
                gains = [speedup(case) for case in members if metrics.series(case) == column]
                line[column] = f"**{mean(gains):.2f}x**" if gains else ""
                if section == "training":
                    line["Range"] = cells.extent(gains)
                elif len(gains) > 1:
                    line[column] += f" ({cells.extent(gains)})"
            yield line

    return _per_setting([case for case in measured(results, ROWS) if metrics.section(case) == section], lines)


def summary(results: Record) -> str:
    return "\n\n".join(filter(None, (speedups(results, section) for section in SECTIONS)))


def onnx_runtime(results: Record) -> str:
    """Our speed over ONNX Runtime's in evaluation."""
    cases = [case for case in measured(results, ROWS) if best(case, "peer")]
    batches = sorted({case["batch"] for case in cases})
    return table(
        {"Our speed over ONNX Runtime's": title}
        | {f"Batch {n}": cells.ratio(over(case, "peer") for case in members if case["batch"] == n) for n in batches}
        for title, members in grouped(cases, metrics.title).items()
    )


def skipping(results: Record) -> str:
    """What a high rate gains over our own layer at a lower one."""

    def lines(cases: list[Record]) -> Iterable[Record]:
        for title, members in grouped(cases, metrics.title).items():
            gains = [gain for case in members if (gain := over(case, "usual rate"))]
            yield {
                "Workload": title,
                "Against our own": f"rate {ROWS[members[0]['row']].other_rate or 0:g}",
                "Speed-up": f"**{mean(gains):.2f}x**",
                "Range": cells.extent(gains),
                "All taps over live taps": cells.ratio(case.get("ceiling") for case in members),
            }

    return _per_setting([case for case in measured(results, ROWS) if best(case, "usual rate")], lines)


def shapes(results: Record) -> str:
    """One line a shape."""

    def line(case: Record) -> Record:
        ours, baseline = best(case, "ours"), best(case, "baseline")
        return {
            "Shape": case["label"],
            "Ours, ms": f"{milliseconds(ours)} {ours['layout']}",
            "Baseline, ms": f"{milliseconds(baseline)} {baseline['layout']} {baseline['name']}",
            "Plain, ms": milliseconds(best(case, name="plain")) * (baseline["name"] != "plain"),
            "ONNX Runtime, ms": milliseconds(best(case, "peer")),
            "Speed-up": f"**{speedup(case):.2f}x**",
            **cells.by_layout(case),
            "Ran on": cells.trace(ours),
            "Backend alone": cells.named(metrics.kernel_speedups(case)) if best(case, "kernel") else "",
            "Of peak": cells.of_peak(case, metrics.peaks(results)),
            "MiB, ours / baseline": cells.mebibytes(ours, baseline),
        }

    sections = grouped(measured(results, ROWS), metrics.section)
    return "\n\n".join(
        f"{SECTIONS[name]}:\n\n{_per_setting(cases, lambda cases: map(line, cases))}"
        for name, cases in sections.items()
    )


def passes(results: Record) -> str:
    """Each pass alone: our milliseconds and speed-up."""

    def line(case: Record) -> Record:
        ours, baseline = (best(case, role)["passes"] for role in ("ours", "baseline"))
        return {"Shape": case["label"]} | {
            name.capitalize(): f"{milliseconds(ours[name])} ms, {baseline[name]['median'] / ours[name]['median']:.2f}x"
            for name in ("forward", "input gradient", "weight gradient")
        }

    cases = [case for case in measured(results, ROWS) if all(best(case, r).get("passes") for r in ("ours", "baseline"))]
    return _per_setting(cases, lambda cases: map(line, cases))


def threads(results: Record) -> str:
    """Each implementation's gain over itself on one thread."""
    cases = measured(results, ["threads"])
    alone = {(case["shape"], case["batch"]): case for case in cases if case["threads"] == 1}
    return table(
        {
            "Shape": f"{case['shape']} n{case['batch']}",
            "Threads": case["threads"],
            "Ours, ms": milliseconds(best(case, "ours")),
            "Ours over one thread": f"**{best(one, 'ours')['median'] / best(case, 'ours')['median']:.2f}x**",
            "Baseline over one thread": f"{best(one, 'baseline')['median'] / best(case, 'baseline')['median']:.2f}x",
            "Ran on": cells.trace(best(case, "ours")),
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
        known = ours.get("peak_bytes") and start.get("peak_bytes")
        return {
            "Shape": case["label"],
            "Work": f"{case['flops'] / first['flops']:.1f}x",
            "Our time": f"{ours['median'] / start['median']:.1f}x",
            "Our memory": f"{ours['peak_bytes'] / start['peak_bytes']:.1f}x" if known else "",
            "MiB, ours / baseline": cells.mebibytes(ours, best(case, "baseline")),
            "Speed-up": f"{speedup(case):.2f}x",
            "Ran on": cells.trace(ours),
        }

    return table(map(line, cases))


def surface(results: Record, worst: int | None = None) -> str:
    """Every way of calling, the lowest ratio first."""
    cases = measured(results, SURFACE_ROWS)
    cases.sort(key=lambda case: min(speedup(case, layout=layout) for layout in metrics.layouts(case)))
    lines = table(
        {
            "Call": case["label"],
            "Mode": case["mode"],
            "Precision": case["precision"],
            **cells.by_layout(case),
            "Ours, ms": milliseconds(best(case, "ours")),
            "Baseline, ms": milliseconds(best(case, "baseline")),
            "Ran on": cells.trace(best(case, "ours")),
        }
        for case in cases[:worst]
    )
    slower = sum(bool(metrics.under_floor(case)) for case in cases)
    return lines and f"{slower} of {len(cases)} calls are {_SLOWER} in a layout.\n\n{lines}"


def sweep(results: Record) -> str:
    """The random shapes in one line."""
    times = [case["seconds"] for case in results["cases"].values()] if results["size"].startswith("sweep") else []
    gains = [each["baseline"] / each["auto"] for each in times]
    if not gains:
        return ""
    slower = sum(not holds_floor(each["auto"], each["baseline"]) for each in times)
    line = {"Shapes": len(gains), "Seed": results["size"].removeprefix("sweep "), "Speed-up": f"**{mean(gains):.2f}x**"}
    return table([line | {"Range": cells.extent(gains), _SLOWER.capitalize(): slower}])


def host(results: Record) -> str:
    """Microseconds a call on tiny tensors."""
    times = metrics.host_times(results)
    return table(
        {
            "Path": path.title,
            "µs": f"{times[key] * 1e6:.1f}",
            "Of the baseline's time": f"{times[key] / times[path.beside]:.2f}" if path.beside in times else "",
        }
        for key, path in HOST_PATHS.items()
        if key in times
    )


def _per_setting(cases: list[Record], lines: Callable[[list[Record]], Iterable[Record]]) -> str:
    """Make a table for each mode and precision. The usual ones need no caption if there are no others."""
    tables = {setting: table(lines(members)) for setting, members in grouped(cases, metrics.setting).items()}
    if list(tables) == ["Eager, float32"]:
        return tables["Eager, float32"]
    return "\n\n".join(f"{setting}:\n\n{text}" for setting, text in tables.items())


# A run's own report has these, in this order.
REPORT: dict[str, Callable[[Record], str]] = {
    "machine": machine,
    "problems": review.problems,
    "targets": review.targets,
    "summary": summary,
    "onnx-runtime": onnx_runtime,
    "skipping": skipping,
    "shapes": shapes,
    "passes": passes,
    "threads": threads,
    "memory": memory,
    "surface": surface,
    "sweep": sweep,
    "host": host,
    "tracebacks": review.tracebacks,
}
# A page may also show a part of one.
TABLES: dict[str, Callable[[Record], str]] = {
    **REPORT,
    **{section: functools.partial(speedups, section=section) for section in SECTIONS},
    "surface-worst": functools.partial(surface, worst=12),
}
