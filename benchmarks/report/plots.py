"""Plots from a result file. Each function returns None if the file has nothing for it."""

import itertools
from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.cases.workloads import ROWS
from benchmarks.report import metrics
from benchmarks.report.metrics import SECTIONS, grouped, kernel_speedups, mean, measured, speedup
from benchmarks.results import Record

_GAIN = "Speed-up over the fastest way in PyTorch"
_COLOURS = ("#3d85c6", "#e69138", "#6aa84f", "#8e7cc3")


def speedups(results: Record) -> Figure | None:
    """A bar for each workload and a dot for each of its shapes. Each mode and precision has a column of panels."""
    cases = measured(results, ROWS)
    if not cases:
        return None
    sections, settings = grouped(cases, metrics.section), list(grouped(cases, metrics.setting))
    # A panel is as high as its bars, with a gap after each workload.
    heights = [
        0.17 * len(grouped(members, lambda case: (metrics.title(case), metrics.series(case))))
        + 0.1 * len(grouped(members, metrics.title))
        + 0.3
        for members in sections.values()
    ]
    figure = _figure(results, 5 + 5 * len(settings), sum(heights) + 0.4 * len(heights) + 0.8)
    grid = figure.subplots(len(sections), len(settings), squeeze=False, sharex=True, height_ratios=heights)
    for panels, (section, members) in zip(grid, sections.items(), strict=True):
        for axes, setting in zip(panels, settings, strict=True):
            _bars(axes, members, setting, labelled=axes is panels[0], with_legend=axes is panels[-1])
            axes.set_title(f"{SECTIONS[section]} ({setting.lower()})", loc="left", fontsize="medium", weight="bold")
    figure.supxlabel(f"{_GAIN}. Bars and figures are geometric means; a dot is one shape.", fontsize="medium")
    return figure


def _bars(axes: Axes, cases: list[Record], setting: str, labelled: bool, with_legend: bool) -> None:
    colours = dict(zip(grouped(cases, metrics.series), itertools.cycle(_COLOURS)))
    place, ticks = 0.0, {}
    for title, members in grouped(cases, metrics.title).items():
        columns = grouped(members, metrics.series)
        ticks[place + (len(columns) - 1) / 2] = title
        for series, column in columns.items():
            if gains := [speedup(case) for case in column if metrics.setting(case) == setting]:
                axes.barh(place, mean(gains) - 1, 0.9, left=1, color=colours[series])
                if len(gains) > 1:
                    axes.plot(gains, [place] * len(gains), "o", color="#222222", markersize=2.5)
                margin = axes.get_yaxis_transform()
                axes.text(1.01, place, f"{mean(gains):.2f}x", transform=margin, va="center", color=colours[series])
            place += 1
        place += 0.6
    axes.set(xscale="log", ylim=(place - 0.7, -0.9))
    axes.set_yticks(list(ticks), list(ticks.values()) if labelled else [""] * len(ticks))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.03)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelbottom=True)
    axes.spines[["top", "right"]].set_visible(False)
    if with_legend and len(colours) > 1:
        axes.legend([Patch(color=colour) for colour in colours.values()], list(colours), frameon=False)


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
    figure.supylabel("Speed-up over the fastest in PyTorch", fontsize="medium")
    return figure


def _figure(results: Record, width: float, height: float) -> Figure:
    hardware = results["hardware"]
    cpu = f"{hardware['cpu']} ({hardware['instructions']}), threads: {hardware['threads']}"
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(hardware.get("gpu") or cpu, fontsize="medium")
    return figure
