"""Train the Structured DropConnect paper's network on CIFAR-10, and make its tables. See docs/paper.md."""

import argparse
import dataclasses
import fnmatch
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from examples.cifar10 import ExampleError, activation, cli, data, tables, train
from examples.cifar10.settings import CHOICES, LEARNING_RATES, METHODS, PROTOCOLS, VARIANTS, Recipe, Variant
from examples.cifar10.store import Study


def _train(options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in CHOICES if getattr(options, name) is not None}
    for name in given:
        if name not in METHODS[options.method].options:
            raise ExampleError(f"--{name.replace('_', '-')} does not apply to --method {options.method}")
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
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    images = data.load(options.data, recipe.train_size, recipe.test_size, device)
    settings = train.study_settings(recipe, images, options.backend)
    study = Study.join(options.out or Path("runs", options.protocol), settings)
    for variant, seed in runs:
        train.train_if_needed(study, variant, seed, images)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _activation(options: argparse.Namespace) -> None:
    activation.measure_study(Study(options.folder), options.data, cli.choose_device(options.device), options.images)


def _tables(options: argparse.Namespace) -> None:
    if not options.folders and not options.publish:
        raise ExampleError("give a folder of runs, such as runs/paper, or --publish")
    tables.report([Study(folder) for folder in options.folders], options.publish)


def _training_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    cli.add_data_options(parser)
    parser.add_argument("--protocol", choices=PROTOCOLS, default="paper", help="default: paper")
    parser.add_argument("--backend", choices=cli.BACKENDS, default="auto", help="for the structured layers")
    parser.add_argument("--out", type=Path, help="the folder for results and checkpoints (default: runs/<protocol>)")
    recipe = parser.add_argument_group("changes to the protocol's recipe")
    recipe.add_argument("--decay-at", type=int, nargs="*")
    for name in ("padding", "depth", "width", "epochs", "batch-size", "train-size", "test-size"):
        recipe.add_argument(f"--{name}", type=int, metavar="N")
    for name in ("rate", "learning-rate", "weight-decay"):
        recipe.add_argument(f"--{name}", type=float, metavar="X")
    recipe.add_argument("--optimizer", choices=LEARNING_RATES, help="adam makes the default learning rate 0.001")
    recipe.add_argument("--augment", action=argparse.BooleanOptionalAction, help="pad-4 crop and flip")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.cifar10", description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("train", parents=[_training_options()], help="train or resume one run")
    command.add_argument("--method", choices=METHODS, default="sdc", help="default: sdc")
    for name, values in CHOICES.items():
        flag = f"--{name.replace('_', '-')}"
        command.add_argument(flag, type=type(values[0]), choices=values, help=f"default: {values[0]}")
    command.add_argument("--seed", type=cli.at_least(0), default=0)
    command.set_defaults(command=_train)

    command = commands.add_parser("sweep", parents=[_training_options()], help="do a protocol's unfinished runs")
    command.add_argument("--variants", nargs="+", metavar="GLOB", help="such as 'sdc-*' (default: the protocol's)")
    command.add_argument("--seeds", type=cli.at_least(1), help="how many (default: the protocol's)")
    command.set_defaults(command=_sweep)

    command = commands.add_parser("activation", help="compare expected_activation with plain evaluation")
    command.add_argument("folder", type=Path, help="holds finished runs of --method sdc")
    command.add_argument("--images", type=cli.at_least(1), help="how many test images (default: all)")
    cli.add_data_options(command)
    command.set_defaults(command=_activation)

    command = commands.add_parser("tables", help="write each folder's tables.md and tables.png")
    command.add_argument("folders", type=Path, nargs="*")
    command.add_argument("--publish", action="store_true", help="copy into results/, and rewrite docs/paper.md from it")
    command.set_defaults(command=_tables)

    options = parser.parse_args(arguments)
    cli.run(options.command, options)


if __name__ == "__main__":
    main()
