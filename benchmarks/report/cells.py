"""How times, ratios and backends are written in a table's cells."""

from collections.abc import Iterable

from benchmarks.report.metrics import best, layouts, mean, speedup
from benchmarks.results import Record


def milliseconds(timing: Record) -> str:
    """Write the median and, if there were several rounds, half the distance between the quartiles."""
    if not timing:
        return ""
    median, spread = timing["median"] * 1e3, (timing["upper"] - timing["lower"]) / 2 / timing["median"]
    return f"{median:{'.3g' if median < 100 else '.0f'}}" + f" ±{spread:.0%}" * (timing["rounds"] > 1)


def ratio(values: Iterable[float | None]) -> str:
    """Write the geometric mean, or nothing if a value is missing."""
    values = list(values)
    return f"{mean(filter(None, values)):.2f}x" if values and None not in values else ""


def extent(values: list[float]) -> str:
    return f"{min(values):.2f}-{max(values):.2f}" if len(values) > 1 else ""


def named(ratios: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f}x" for name, value in ratios.items())


def by_layout(case: Record) -> Record:
    return {name: f"{speedup(case, layout=name):.2f}x" if name in layouts(case) else "" for name in ("NCHW", "NHWC")}


def trace(side: Record) -> str:
    """Write one backend's name, or forward / input gradient / weight gradient where they differ."""
    steps = ["+".join(sorted(counts)) or "torch" for counts in (side.get("backends") or {}).values()]
    return steps[0] if len(set(steps)) == 1 else " / ".join(steps)


def mebibytes(*sides: Record) -> str:
    return " / ".join(f"{side['peak_bytes'] / 2**20:.1f}" for side in sides if side.get("peak_bytes") is not None)


def of_peak(case: Record, peaks: Record) -> str:
    """Write our arithmetic or our memory traffic, whichever is nearer its peak."""
    if "flops" not in case or not peaks:
        return ""
    flops, traffic = (case[name] / best(case, "ours")["median"] for name in ("flops", "bytes"))
    peak = peaks["flops"].get(case["precision"])
    if peak is None:
        return f"{flops / 1e9:,.0f} GFLOP/s"
    if flops / peak >= traffic / peaks["bytes"]:
        return f"{flops / 1e9:,.0f} GFLOP/s, {flops / peak:.0%}"
    return f"{traffic / 1e9:,.1f} GB/s, {traffic / peaks['bytes']:.0%}"
