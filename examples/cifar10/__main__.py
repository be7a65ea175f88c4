"""Train the Structured DropConnect paper's network on CIFAR-10, and make its tables. See docs/paper.md."""

import argparse
import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from examples.cifar10 import ExampleError, activation, cli, datasets, methods, tables, train
from examples.cifar10.settings import CHOICES, LEARNING_RATES, METHODS, PROTOCOLS, VARIANTS, Protocol, Recipe, Variant
from examples.cifar10.store import Study


def _train(options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in CHOICES if getattr(options, name) is not None}
    for name in given:
        if name not in METHODS[options.method].options:
            raise ExampleError(f"{_flag(name)} does not apply to --method {options.method}")
    _train_all(options, [(Variant(options.method, **given), options.seed)])


def _sweep(options: argparse.Namespace) -> None:
    protocol = PROTOCOLS[options.protocol]
    names = []
    for pattern in options.variants or protocol.variants:
        if not (matches := fnmatch.filter(VARIANTS, pattern)):
            raise ExampleError(f"no variant matches {pattern!r}; the variants are {', '.join(VARIANTS)}")
        names += matches
    seeds = range(options.seeds or protocol.seeds)
    _train_all(options, [(VARIANTS[name], seed) for seed in seeds for name in dict.fromkeys(names)])


def _train_all(options: argparse.Namespace, runs: list[tuple[Variant, int]]) -> None:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Recipe)}
    if options.optimizer and options.learning_rate is None:
        given["learning_rate"] = LEARNING_RATES[options.optimizer]
    recipe = dataclasses.replace(
        PROTOCOLS[options.protocol].recipe, **{k: v for k, v in given.items() if v is not None}
    )
    device = cli.choose_device(options.device)
    for per in dict.fromkeys(variant.per for variant, _ in runs):
        methods.check_backend(options.backend, per, device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    data = datasets.load(options.data, recipe.train_size, recipe.test_size, device)
    settings = train.study_settings(recipe, data, options.backend)
    study = Study.join(options.out or Path("runs", options.protocol), settings)
    graph = device.type == "cuda" and not dist.is_initialized() and not options.no_graph
    for variant, seed in runs:
        train.train_if_needed(study, variant, seed, data, graph)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _activation(options: argparse.Namespace) -> None:
    study = Study.open(options.folder)
    results, recipe = activation.measurable(study), study.settings["recipe"]
    data = datasets.load(options.data, recipe["train_size"], recipe["test_size"], cli.choose_device(options.device))
    activation.measure_study(study, results, data, options.images)


def _tables(options: argparse.Namespace) -> None:
    if not options.studies and not options.publish:
        raise ExampleError("give a folder of runs, such as runs/paper, or --publish")
    tables.report(options.studies, options.publish)


def _by_protocol(value_of: Callable[[Protocol], object]) -> str:
    """Describe a default that the protocol sets."""
    words = {}
    for name, protocol in PROTOCOLS.items():
        value = value_of(protocol)
        words[name] = " ".join(map(str, value)) if isinstance(value, tuple) else "all" if value is None else str(value)
    if len(set(words.values())) == 1:
        return words["paper"]
    return ", ".join(f"{value} for {name}" for name, value in words.items())


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    cli.add_data_options(parser)
    add = functools.partial(cli.add, parser)
    add("--protocol", "the recipe that the options below change", choices=PROTOCOLS, default="paper")
    add("--backend", "sdc_fast's backend for the 3x3 convolutions", choices=cli.BACKENDS, default="auto")
    add("--out", "the folder for results and checkpoints", "runs/<protocol>", type=Path, metavar="FOLDER")
    add("--no-graph", "run each step eagerly", "one process on a GPU replays it as a CUDA graph", action="store_true")

    def change(name: str, meaning: str, **details: Any) -> None:
        add(_flag(name), meaning, _by_protocol(lambda protocol: getattr(protocol.recipe, name)), **details)

    whole, real = {"type": int, "metavar": "N"}, {"type": float, "metavar": "X"}
    change("depth", "the ResNet's layers, 6n + 2", **whole)
    change("width", "the channels of its first stage", **whole)
    change("epochs", "passes over the training images", **whole)
    change("batch_size", "the images in a step, over all processes", **whole)
    change("train_size", "how many training images to take, from each class in turn", **whole)
    change("test_size", "how many test images to take, likewise", **whole)
    change("rate", "the regulariser's final rate", **real)
    change("optimizer", "sgd has momentum 0.9", choices=LEARNING_RATES)
    rates = ", ".join(f"{rate} for {name}" for name, rate in LEARNING_RATES.items())
    add("--learning-rate", "its value at the start", rates, **real)
    change("decay_at", "where in the run the learning rate falls tenfold", type=int, nargs="*", metavar="PERCENT")
    change("weight_decay", "applied to every parameter", **real)
    change("augment", "crop and flip the training images", action=argparse.BooleanOptionalAction)
    change("padding", "how far the crop may move; 0 leaves only the flip", type=int, metavar="PIXELS")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.cifar10", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name: str, meaning: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=meaning, description=f"{meaning.capitalize()}.")
        subparser.set_defaults(command=run)
        return subparser

    one = command("train", "train or resume one run", _train)
    cli.add(one, "--method", "the regulariser; sdc is Structured DropConnect", choices=METHODS, default="sdc")
    meanings = {
        "block_size": "the side of DropBlock's squares",
        "schedule": "how the rate moves; cooled is linear, but 0 for the last 5%% of the steps",
        "per": "what gets a radius of its own",
    }
    for name, values in CHOICES.items():
        cli.add(one, _flag(name), meanings[name], str(values[0]), type=type(values[0]), choices=values)
    cli.add(one, "--seed", "sets the first weights, the batches and the draws", type=cli.at_least(0), default=0)
    _add_training_options(one)

    sweep = command("sweep", "do a protocol's unfinished runs, seed by seed", _sweep)
    cli.add(sweep, "--variants", "the variants to run, such as 'sdc-*'", "the protocol's", nargs="+", metavar="GLOB")
    cli.add(sweep, "--seeds", "how many seeds", _by_protocol(lambda protocol: protocol.seeds), type=cli.at_least(1))
    _add_training_options(sweep)

    compare = command("activation", "compare expected_activation with plain evaluation", _activation)
    compare.add_argument("folder", type=Path, help="holds finished runs of --method sdc")
    cli.add(compare, "--images", "how many test images to score", "all", type=cli.at_least(1), metavar="N")
    cli.add_data_options(compare)

    report = command("tables", "print the tables, and write each folder's tables.md and tables.png", _tables)
    report.add_argument("studies", type=Path, nargs="*", help="folders of runs, or published result files")
    publish = "copy the results into examples/cifar10/results/, and rewrite docs/paper.md from the files there"
    cli.add(report, "--publish", publish, "off", action="store_true")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = make_parser().parse_args(arguments)
    cli.run(options.command, options)


if __name__ == "__main__":
    main()
