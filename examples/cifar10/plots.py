"""Plots a study: each variant's accuracy and its gain over no regulariser, as it is and after `update_bn`."""

from pathlib import Path

from matplotlib.figure import Figure

from examples.cifar10.settings import VARIANTS
from examples.cifar10.store import Record
from examples.cifar10.summary import accuracies, estimate, gains, runs_of, variants_of

# Each score's label, marker, colour and distance from the middle of its row.
STYLES = {"test": ("As it is", "o", "C0", -0.15), "recalibrated": ("After update_bn", "s", "C1", 0.15)}


def plot(study: Record, path: Path) -> None:
    names = variants_of(study)
    figure = Figure(figsize=(11, 1.3 + 0.5 * len(names)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    legend = {}
    for row, name in enumerate(names):
        for score, (label, marker, colour, shift) in STYLES.items():
            for axes, values in (left, accuracies(runs_of(study, name), score)), (right, gains(study, name, score)):
                if values:
                    mean, error = estimate(values)
                    axes.plot(values, [row + shift] * len(values), "|", color=colour, alpha=0.5)
                    legend[label] = axes.errorbar(mean, row + shift, xerr=error, fmt=marker, color=colour, capsize=3)
    left.set_yticks(range(len(names)), [VARIANTS[name].title for name in names])
    left.set_ylim(len(names) - 0.5, -0.5)
    left.set_xlabel("Test accuracy, %")
    right.set_xlabel("Gain over no regulariser, points")
    right.axvline(0, color="black", linewidth=0.8)
    for axes in left, right:
        axes.grid(axis="x", alpha=0.3)
    title = "Mean ± standard error; a tick for each seed"
    figure.legend(legend.values(), legend, loc="outside upper right", ncols=2, title=title, frameon=False)
    figure.savefig(path, dpi=90)
