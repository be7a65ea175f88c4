"""Plots a study: a row for each table, with our accuracies on the left and the paper's on their own scale."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from examples.cifar10.markdown import accuracies, runs_of, tables_of
from examples.cifar10.settings import VARIANTS
from examples.cifar10.store import Record


def plot(study: Record, path: Path) -> None:
    tables = tables_of(study)
    heights = [len(names) for _, names in tables]
    figure = Figure(figsize=(11, 0.8 + 0.3 * sum(heights) + 0.5 * len(tables)), layout="constrained")
    grid = figure.subplots(len(tables), 2, sharex="col", squeeze=False, height_ratios=heights, width_ratios=[3, 2])
    for (table, names), (ours, papers) in zip(tables, grid, strict=True):
        for row, name in enumerate(names):
            values = [100 * value for value in accuracies(runs_of(study, name))]
            if values:
                deviation = statistics.stdev(values) if len(values) > 1 else None
                ours.errorbar(statistics.fmean(values), row, xerr=deviation, fmt="o", color="C0", capsize=3)
                ours.plot(values, [row] * len(values), "|", color="black")
            if name in table.accuracy:
                papers.plot(100 * table.accuracy[name], row, "D", color="C1")
        ours.set_title(table.title, loc="left", fontsize="medium")
        ours.set_yticks(range(len(names)), [VARIANTS[name].title for name in names])
        papers.set_yticks([])
        for axes in (ours, papers):
            axes.set_ylim(len(names) - 0.5, -0.5)
            axes.grid(axis="x", alpha=0.3)
    grid[-1, 0].set_xlabel(f"Test % in '{study['name']}': mean, deviation, each seed")
    grid[-1, 1].set_xlabel("Test % in the paper, by its full protocol")
    figure.savefig(path, dpi=90)
