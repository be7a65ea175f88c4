"""Renders studies as Markdown. A study here is a record with a ``name``, its ``settings`` and its ``runs``."""

import statistics
from collections.abc import Iterable, Sequence

from examples.cifar10.activation import WAYS
from examples.cifar10.settings import PAPER_TABLES, VARIANTS, PaperTable
from examples.cifar10.store import Record

BASELINE = "none"
BLANK = "-"


def spread(values: Sequence[float], scale: float = 100, form: str = ".2f") -> str:
    """Return the mean and, given several values, their sample standard deviation."""
    if not values:
        return BLANK
    mean = format(scale * statistics.fmean(values), form)
    return mean if len(values) == 1 else f"{mean} ± {scale * statistics.stdev(values):{form.lstrip('+')}}"


def runs_of(study: Record, variant: str) -> list[Record]:
    return [run for run in study["runs"] if run["variant"] == variant]


def accuracies(runs: Iterable[Record], key: str = "test") -> list[float]:
    return [run[key]["accuracy"] for run in runs]


def tables_of(study: Record) -> list[tuple[PaperTable, list[str]]]:
    """Return each table in which the study has a run, with its rows. Runs in none of the paper's get one more."""
    ran = {run["variant"] for run in study["runs"]}
    tables = [(table, list(table.accuracy)) for table in PAPER_TABLES if ran & table.accuracy.keys()]
    others = ran.difference(*(table.accuracy for table in PAPER_TABLES))
    if others:
        tables.append((PaperTable("Not in the paper's tables", {}), [name for name in VARIANTS if name in others]))
    return tables


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def _provenance(study: Record) -> str:
    data = study["settings"]["data"]
    machines = {"{device}, {threads} thread(s), torch {torch}".format(**run["machine"]) for run in study["runs"]}
    return (
        f"{data['train']:,} training and {data['test']:,} test images from {data['source']}, "
        f"fingerprint `{data['sha256']}`. {'; '.join(sorted(machines))}."
    )


def _protocol(study: Record) -> str:
    recipe = study["settings"]["recipe"]
    return (
        "ResNet-{depth} of width {width}, {epochs} epoch(s), batch {batch_size}, {optimizer} at {learning_rate}, "
        "weight decay {weight_decay}, final rate {rate}, ".format(**recipe)
        + (("crop and flip. " if recipe["padding"] else "flips. ") if recipe["augment"] else "no augmentation. ")
        + _provenance(study)
    )


def _gains(study: Record, variant: str, key: str = "test") -> str:
    """The gain over the baseline, seed by seed: runs of one seed share their first weights and their batches."""
    baseline = {run["seed"]: run[key]["accuracy"] for run in runs_of(study, BASELINE)}
    paired = [run for run in runs_of(study, variant) if run["seed"] in baseline and variant != BASELINE]
    return spread([run[key]["accuracy"] - baseline[run["seed"]] for run in paired], form="+.2f")


def paper_tables(study: Record) -> str:
    header = ["Method", "Seeds", "Test %", "Gain", "Test loss", "Train %", "Paper's test %"]
    settings = study["settings"]
    parts = [f"{_protocol(study)} Backend `{settings['backend']}`, {settings['processes']} process(es)."]
    for table, names in tables_of(study):
        rows = []
        for name in names:
            runs = runs_of(study, name)
            rows.append(
                [
                    VARIANTS[name].title,
                    len(runs),
                    spread(accuracies(runs)) if runs else "not run",
                    _gains(study, name),
                    spread([run["test"]["loss"] for run in runs], 1, ".3f"),
                    spread(accuracies(runs, "train")),
                    spread([table.accuracy[name]] if name in table.accuracy else []),
                ]
            )
        parts += [f"**{table.title}**", _table(header, rows)]
    return "\n\n".join(parts)


def activation_table(study: Record) -> str:
    groups: dict[tuple[str, int], list[Record]] = {}
    for run in study["runs"]:
        if "activation" in run:
            groups.setdefault((run["variant"], run["activation"]["images"]), []).append(run["activation"])
    parts = []
    for (name, images), runs in groups.items():
        rows = [
            [
                title,
                spread(accuracies(runs, way)),
                spread([r[way]["accuracy"] - r["plain"]["accuracy"] for r in runs if way != "plain"], form="+.2f"),
                spread([run[way]["loss"] for run in runs], 1, ".3f"),
            ]
            for way, title in WAYS.items()
            if way in runs[0]
        ]
        rate = study["settings"]["recipe"]["rate"]
        parts += [
            f"**{VARIANTS[name].title}** at rate {rate}, from `{study['name']}`: {len(runs)} seed(s), "
            f"{images:,} test images.",
            _table(["Evaluation", "Test %", "Gain over plain", "Test loss"], rows),
        ]
    return "\n\n".join(parts)


def backend_table(studies: Sequence[Record]) -> str:
    """Compare the runs that studies have in common, which differ only in their backend."""
    keyed = [{(run["variant"], run["seed"]): run for run in study["runs"]} for study in studies]
    rows = []
    for variant, seed in sorted(set(keyed[0]).intersection(*keyed)):
        for study, runs in zip(studies, keyed, strict=True):
            run = runs[variant, seed]
            losses = ", ".join(f"{loss:.5f}" for loss in run["first_losses"][:5])
            backend = f"`{study['settings']['backend']}`"
            rows.append([f"`{variant}`", seed, backend, losses, spread(accuracies([run])), f"{run['seconds']:.0f}"])
    return f"{_protocol(studies[0])}\n\n" + _table(
        ["Run", "Seed", "Backend", "First losses", "Test %", "Seconds"], rows
    )


def finetune_table(study: Record) -> str:
    rows = []
    for name in sorted({run["variant"] for run in study["runs"]}, key=lambda name: (name != BASELINE, name)):
        runs = runs_of(study, name)
        change = [run["recalibrated"]["accuracy"] - run["test"]["accuracy"] for run in runs]
        before, after = spread(accuracies(runs)), spread(accuracies(runs, "recalibrated"))
        gains = spread(change, form="+.2f"), _gains(study, name, "recalibrated")
        rows.append([f"`{name}`", len(runs), before, after, *gains])
    header = ["Plan", "Seeds", "Test %", "After `update_bn`", "Gain from `update_bn`", "Gain over `none`, both after"]
    protocol = (
        "`{model}` at {resolution}x{resolution}, {epochs} epoch(s), batch {batch_size}, AdamW peaking at "
        "{learning_rate[body]} ({learning_rate[head]} for the classifier), rate {rate}. "
    )
    return f"{protocol.format(**study['settings']['recipe'])}{_provenance(study)}\n\n{_table(header, rows)}"
