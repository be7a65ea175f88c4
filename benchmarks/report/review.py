"""What a run tells those who work on the code: figures beside their targets, and what went wrong."""

from collections import Counter

from benchmarks.cases.workloads import HOST_PATHS, ROWS
from benchmarks.report import cells, metrics
from benchmarks.report.markdown import table
from benchmarks.report.metrics import best, grouped, mean, measured, over, speedup, under_floor
from benchmarks.results import Record

# A list of failures names this many. The tracebacks have them all.
MAX_LISTED = 20


def progress(case: Record) -> str:
    """Describe one finished case in a line."""
    words = []
    if "sides" in case:
        ours, baseline = best(case, "ours"), best(case, "baseline")
        times = f"{cells.milliseconds(ours)} against {cells.milliseconds(baseline)} ms ({baseline['name']})"
        words.append(f"{speedup(case):.2f}x, {times}, on {cells.trace(ours)}")
        words += [f"UNDER THE FLOOR in {layout}" for layout in under_floor(case)]
    return "; ".join(words if case["status"] == "measured" else [*words, f"{case['status']}: {case['reason']}"])


def targets(results: Record) -> str:
    """One line a workload, with what it aims at and how noisy the run was."""
    gpu = results["hardware"]["device"] == "cuda"

    def beside(value: float, target: float) -> str:
        return f"{target:g}x" + " (missed)" * (value < target)

    def line(cases: list[Record]) -> Record:
        first, gains = cases[0], [speedup(case) for case in cases]
        row, kernels = ROWS[first["row"]], [metrics.kernel_speedups(case) for case in cases]
        named = any(best(case, "kernel") for case in cases)
        everywhere = [name for name in kernels[0] if named and all(name in found for found in kernels)]
        target = row.gpu_target if gpu else beside(mean(gains), row.cpu_target) * (first["precision"] == "float32")
        own = [ratio for case in cases if (ratio := over(case, "usual rate"))]
        under = sum(bool(under_floor(case)) for case in cases)
        return {
            "Row": first["row"] + f", batch {first['batch']}" * bool(row.evaluation_batches),
            "Shapes": f"{len(cases)} of {len(row.shapes)}",
            "Speed-up": f"{mean(gains):.2f}x",
            "Range": cells.extent(gains),
            "Target": target,
            "Ran on": ", ".join(dict.fromkeys(name for case in cases for name in metrics.backends(best(case, "ours")))),
            "Backend alone": cells.named({name: mean(found[name] for found in kernels) for name in everywhere}),
            "Over a lower rate": f"{mean(own):.2f}x, target {beside(mean(own), row.other_rate_target)}" if own else "",
            "Over ONNX Runtime": cells.ratio(over(case, "peer") for case in cases),
            "Control": cells.ratio(map(metrics.control, cases)),
            "Floor": f"{under} UNDER" if under else "held",
        }

    parts = [
        f"{setting}:\n\n" + table(map(line, grouped(cases, lambda c: (c["row"], metrics.series(c))).values()))
        for setting, cases in grouped(measured(results, ROWS), metrics.setting).items()
    ]
    return "\n\n".join(parts) or _host_targets(results)


def _host_targets(results: Record) -> str:
    times, lines = metrics.host_times(results), []
    for key, path in HOST_PATHS.items():
        unit = times.get(path.beside) if path.beside else 1.0
        if key in times and path.target and unit:
            limit = path.target * unit
            target = f"{limit * 1e6:.0f}" + " (missed)" * (times[key] > limit)
            lines.append({"Path": key, "µs": f"{times[key] * 1e6:.0f}", "Target, µs": target})
    return table(lines)


def _failures(results: Record) -> dict[str, tuple[str, str]]:
    """Return the last line and the whole text of each failed test and case."""
    tests = metrics.last_tested(results).get("failures") or {}
    found = {name: (text.strip().rpartition("\n")[2], text) for name, text in tests.items()}
    for name, case in results["cases"].items() if metrics.all_cases(results) else ():
        if case["status"] == "failed":
            found[name] = case["reason"], "\n".join(case.get("errors") or ())
    return found


def problems(results: Record) -> str:
    """What failed, what was skipped, and what the named backends declined."""
    failed = [f"- FAILED, {name}: {reason:.300}" for name, (reason, _) in _failures(results).items()]
    if len(failed) > MAX_LISTED:
        failed[MAX_LISTED:] = [f"- FAILED: {len(failed) - MAX_LISTED} more"]
    cases = metrics.all_cases(results)
    reasons = Counter(f"Skipped: {case['reason']}" for case in cases if case["status"] == "skipped")
    reasons.update(
        f"`{name}` declined: {why}" for case in cases if "sides" in case for name, why in case["declined"].items()
    )
    return "\n".join([*(f"- {reason} (cases: {count})" for reason, count in reasons.items()), *failed])


def tracebacks(results: Record) -> str:
    return "\n\n".join(
        f"### {name}\n\n```\n{text or reason}\n```" for name, (reason, text) in _failures(results).items()
    )
