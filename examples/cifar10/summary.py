"""Sums studies up in Markdown. A study here is a record with a ``name``, its ``settings`` and its ``runs``."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.report.markdown import table
from examples.cifar10.settings import EVALUATIONS, PAPER_TABLES, PLANS, VARIANTS, Recipe
from examples.cifar10.store import Record

BASELINE = "none"


class Estimate(NamedTuple):
    mean: float
    error: float | None  # The standard error. One value has none.


def estimate(values: Sequence[float]) -> Estimate:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(statistics.fmean(values), error)


def _cell(values: Sequence[float], seeds: int, form: str = ".2f") -> str:
    """Return the mean ± its standard error, and the number of values if that is not the row's number of seeds."""
    if not values:
        return ""
    mean, error = estimate(values)
    text = f"{mean:{form}}" if error is None else f"{mean:{form}} ± {error:{form.lstrip('+')}}"
    return text if len(values) == seeds else f"{text} ({len(values)} of {seeds})"


def runs_of(study: Record, variant: str) -> list[Record]:
    return [run for run in study["runs"] if run["variant"] == variant]


def variants_of(study: Record) -> list[str]:
    return [name for name in VARIANTS if runs_of(study, name)]


def accuracies(runs: Sequence[Record], score: str) -> list[float]:
    """Return the percentages of the runs that have this score."""
    return [100 * run[score]["accuracy"] for run in runs if score in run]


def _changes(runs: Sequence[Record], before: str, after: str) -> list[float]:
    return [100 * (run[after]["accuracy"] - run[before]["accuracy"]) for run in runs if after in run]


def gains(study: Record, variant: str, score: str) -> list[float]:
    """Return the gain over the baseline, seed by seed: runs of one seed share their first weights and their batches."""
    baseline = {run["seed"]: run[score]["accuracy"] for run in runs_of(study, BASELINE) if score in run}
    paired = [run for run in runs_of(study, variant) if score in run and run["seed"] in baseline]
    return [100 * (run[score]["accuracy"] - baseline[run["seed"]]) for run in paired if variant != BASELINE]


def _scores(study: Record, variant: str) -> dict[str, object]:
    runs = runs_of(study, variant)
    return {
        "Seeds": len(runs),
        "Test %": _cell(accuracies(runs, "test"), len(runs)),
        "Gain": _cell(gains(study, variant, "test"), len(runs), "+.2f"),
        "Test % after `update_bn`": _cell(accuracies(runs, "recalibrated"), len(runs)),
        "Change by `update_bn`": _cell(_changes(runs, "test", "recalibrated"), len(runs), "+.2f"),
        "Gain after `update_bn`": _cell(gains(study, variant, "recalibrated"), len(runs), "+.2f"),
        "Test loss": _cell([run["test"]["loss"] for run in runs], len(runs), ".3f"),
        "Train %": _cell(accuracies(runs, "train"), len(runs)),
    }


def _provenance(studies: Sequence[Record]) -> str:
    data = studies[0]["settings"]["data"]
    runs = [run for study in studies for run in study["runs"]]
    machines = {"{device}, {threads} thread(s), torch {torch}".format(**run["machine"]) for run in runs}
    return (
        f"{data['train']:,} training and {data['test']:,} test images from {data['source']}, "
        f"fingerprint `{data['sha256']}`. {'; '.join(sorted(machines))}."
    )


def _recipe(study: Record) -> str:
    recipe = Recipe(**study["settings"]["recipe"])
    decay = ", ".join(f"{percent}%" for percent in recipe.decay_at)
    augmentation = "no augmentation" if not recipe.augment else "flips"
    if recipe.augment and recipe.padding:
        augmentation = f"pad-{recipe.padding} crops and flips"
    return (
        f"ResNet-{recipe.depth} of width {recipe.width}, {recipe.epochs} epoch(s), batch {recipe.batch_size}, "
        f"{recipe.optimizer} at {recipe.learning_rate}{decay and f' (cut tenfold at {decay} of the run)'}, "
        f"weight decay {recipe.weight_decay}, final rate {recipe.rate}, {augmentation}."
    )


def _has_papers_size(study: Record) -> bool:
    recipe = study["settings"]["recipe"]
    return all(recipe[name] == getattr(Recipe, name) for name in ("depth", "width", "epochs", "train_size"))


def method_tables(study: Record) -> str:
    """Give a study of the paper's size each of the paper's tables that it fills. One table takes all other runs."""
    ran, settings = variants_of(study), study["settings"]
    papers = PAPER_TABLES if _has_papers_size(study) else ()

    def row(name: str, accuracy: float | None) -> dict[str, object]:
        reported = "" if accuracy is None else f"{100 * accuracy:.2f}"
        return {"Method": VARIANTS[name].title, **_scores(study, name), "Paper's test %": reported}

    how = f"Backend `{settings['backend']}`, {settings['processes']} process(es)."
    parts = [f"{_recipe(study)} {_provenance([study])} {how}"]
    filled = [paper for paper in papers if paper.accuracy.keys() <= set(ran)]
    for paper in filled:
        parts += [f"**{paper.title}**", table(row(*entry) for entry in paper.accuracy.items())]
    if others := [name for name in ran if not any(name in paper.accuracy for paper in filled)]:
        first_reported = {name: value for paper in reversed(papers) for name, value in paper.accuracy.items()}
        parts += ["**Other runs**"] if filled else []
        parts.append(table(row(name, first_reported.get(name)) for name in others))
    return "\n\n".join(parts)


def activation_tables(study: Record) -> str:
    groups: dict[tuple[str, int], list[Record]] = {}
    for run in study["runs"]:
        if "activation" in run:
            groups.setdefault((run["variant"], run["activation"]["images"]), []).append(run["activation"])
    parts = []
    for (name, images), runs in groups.items():
        rows = (
            {
                "Evaluation": title,
                "Test %": _cell(accuracies(runs, way), len(runs)),
                "Gain over plain": "" if way == "plain" else _cell(_changes(runs, "plain", way), len(runs), "+.2f"),
                "Test loss": _cell([run[way]["loss"] for run in runs if way in run], len(runs), ".3f"),
            }
            for way, title in EVALUATIONS.items()
            if accuracies(runs, way)
        )
        rate = study["settings"]["recipe"]["rate"]
        parts += [
            f"**{VARIANTS[name].title}** at rate {rate}, from `{study['name']}`: {len(runs)} seed(s), "
            f"{images:,} test images.",
            table(rows),
        ]
    return "\n\n".join(parts)


def backend_table(studies: Sequence[Record]) -> str:
    """Compare the runs that studies have in common, which differ only in their backend."""
    keyed = [{(run["variant"], run["seed"]): run for run in study["runs"]} for study in studies]
    rows = (
        {
            "Run": f"`{variant}`",
            "Seed": seed,
            "Backend": f"`{study['settings']['backend']}`",
            "First losses": ", ".join(f"{loss:.5f}" for loss in runs[variant, seed]["first_losses"][:5]),
            "Test %": _cell(accuracies([runs[variant, seed]], "test"), 1),
        }
        for variant, seed in sorted(set(keyed[0]).intersection(*keyed))
        for study, runs in zip(studies, keyed, strict=True)
    )
    return f"{_recipe(studies[0])} {_provenance(studies)}\n\n{table(rows) or 'They have no run in common.'}"


def finetune_table(study: Record) -> str:
    protocol = (
        "`{model}` at {resolution}x{resolution}, {epochs} epoch(s), batch {batch_size}, AdamW peaking at "
        "{learning_rate[body]} ({learning_rate[head]} for the classifier), rate {rate}."
    ).format(**study["settings"]["recipe"])
    rows = ({"Plan": f"`{plan}`", **_scores(study, plan)} for plan in PLANS if runs_of(study, plan))
    return f"{protocol} {_provenance([study])}\n\n{table(rows)}"
