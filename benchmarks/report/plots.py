"""Plots from a result file. Each function returns None if the file has nothing for it."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.cases.workloads import ROWS
from benchmarks.report.metrics import backends, best, by_setting, kernel_speedups, mean, measured, speedup
from benchmarks.results import Record

_GAIN = "Speed-up of a training step over the fastest masking"


def speedups(results: Record) -> Figure | None:
    """A bar for each workload and a dot for each of its shapes, in one panel for each mode and precision."""
    settings = by_setting(results)
    if not settings:
        return None
    rows = {setting: list(dict.fromkeys(case["row"] for case in cases)) for setting, cases in settings.items()}
    heights = [0.34 * len(names) + 0.9 for names in rows.values()]
    figure = _figure(results, 10, sum(heights) + 0.7)
    panels = figure.subplots(len(settings), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (setting, cases) in zip(panels, settings.items(), strict=True):
        for place, row in enumerate(rows[setting]):
            members = [case for case in cases if case["row"] == row]
            gains = [speedup(case) for case in members]
            masked = any("masked" in backends(best(case, "ours")) for case in members)
            colour, label = ("#c9d6e3", "partly through masked") if masked else ("#6fa8dc", "on our kernels")
            axes.barh(place, mean(gains) - 1, left=1, color=colour, label=f"Geometric mean, {label}")
            axes.plot(gains, [place] * len(gains), "o", color="#17375e", markersize=3.5, label="One shape")
            axes.text(1.01, place, f"{mean(gains):.2f}x", va="center", transform=axes.get_yaxis_transform())
            if results["hardware"]["device"] == "cpu" and members[0]["precision"] == "float32":
                axes.plot(ROWS[row].cpu_target, place, "|", color="#c0392b", markersize=16, mew=2, label="Target")
        axes.set_yticks(range(len(rows[setting])), [ROWS[row].title for row in rows[setting]])
        axes.set(title=setting.capitalize(), xscale="log", ylim=(len(rows[setting]) - 0.4, -0.6))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        _ratio_ticks(axes)
    panels[-1].set_xlabel(_GAIN)
    handles = {
        label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def rate(results: Record) -> Figure | None:
    return _curves(results, "rate", "Rate", lambda case: f"{case['shape']} n{case['batch']}")


def kernel(results: Record) -> Figure | None:
    return _curves(results, "kernel", "Kernel size", lambda case: case["label"].replace(f" k{case['kernel']} ", " "))


PLOTS: dict[str, Callable[[Record], Figure | None]] = {"speedups": speedups, "rate": rate, "kernel": kernel}


def _curves(results: Record, study: str, label: str, series: Callable[[Record], str]) -> Figure | None:
    """Speed-up against the field that a study varies, in one panel a shape."""
    cases = sorted(measured(results, [study]), key=lambda case: case[study])
    names = list(dict.fromkeys(map(series, cases)))
    if not names:
        return None
    figure = _figure(results, max(3.6 * len(names), 7), 3.9)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        members = [case for case in cases if series(case) == name]
        places, kernels = [case[study] for case in members], [kernel_speedups(case) for case in members]
        axes.plot(places, [speedup(case) for case in members], "o-", label="auto")
        named = (side["name"] for case in members for side in case["sides"] if side["role"] == "kernel")
        for backend in dict.fromkeys(named):
            axes.plot(places, [found.get(backend, float("nan")) for found in kernels], "x--", label=f"{backend} alone")
        axes.plot(places, [case["ceiling"] for case in members], ":", color="grey", label="skipping alone")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=name, xlabel=label, xticks=places, ylim=(0, None))
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.legend(frameon=False)
    figure.supylabel("Speed-up over the fastest masking", fontsize="medium")
    return figure


def _figure(results: Record, width: float, height: float) -> Figure:
    hardware = results["hardware"]
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(hardware.get("gpu") or f"{hardware['cpu']}, threads: {hardware['threads']}", fontsize="medium")
    return figure


def _ratio_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
