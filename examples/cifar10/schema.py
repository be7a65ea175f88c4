"""What the stored files hold, and a check that names the first value that is missing or wrong."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from examples.cifar10 import ExampleError
from examples.cifar10.settings import EVALUATIONS, LEARNING_RATES, PLANS, VARIANTS, Recipe


class Value(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


# A list of one schema stands for a list of such items. In a dictionary, a key that ends in "?" may be absent.
Schema = Value | list["Schema"] | dict[str, "Schema"]


def check(value: Any, schema: Schema, where: str = "") -> None:
    if isinstance(schema, Value):
        if not schema.accepts(value):
            raise ExampleError(f"{where} must be {schema.description}, and is {value!r:.40}")
    elif isinstance(schema, list):
        check(value, Value("a list", lambda x: isinstance(x, list)), where)
        for index, item in enumerate(value):
            check(item, schema[0], f"{where}[{index}]")
    else:
        check(value, Value("an object", lambda x: isinstance(x, dict)), where)
        for key, inner in schema.items():
            name = key.removesuffix("?")
            place = f"{where}.{name}" if where else name
            if name in value:
                check(value[name], inner, place)
            elif name == key:
                raise ExampleError(f"{place} is missing")


def _one_of(names: list[str], description: str = "") -> Value:
    return Value(description or f"one of {', '.join(names)}", lambda x: x in names)


TEXT = Value("text", lambda x: isinstance(x, str))
FILE_NAME = Value("a file's name, with no folder", lambda x: isinstance(x, str) and x == os.path.basename(x) != "")
FLAG = Value("true or false", lambda x: isinstance(x, bool))
COUNT = Value("a whole number, at least 0", lambda x: type(x) is int and x >= 0)
NUMBER = Value("a finite number, at least 0", lambda x: type(x) in (int, float) and 0 <= x < math.inf)
SHARE = Value("a number from 0 to 1", lambda x: NUMBER.accepts(x) and x <= 1)
LIMIT = Value("a whole number or null", lambda x: x is None or COUNT.accepts(x))

SCORE: dict[str, Schema] = {"accuracy": SHARE, "loss": NUMBER}
LOG: dict[str, Schema] = {"first_losses": [NUMBER], "epoch_losses": [NUMBER], "tests": [SCORE]}
CHECKPOINT: Schema = {"log": {**LOG, "seconds": NUMBER, "cpu_seconds": NUMBER}}

_SETTINGS: dict[str, Schema] = {
    "data": {"source": TEXT, "train": COUNT, "test": COUNT, "sha256": TEXT},
    "device": TEXT,
}
SETTINGS: dict[str, Schema] = {
    "cifar10": {
        **_SETTINGS,
        "backend": TEXT,
        "processes": COUNT,
        "recipe": {
            **dict.fromkeys(("depth", "width", "epochs", "batch_size", "padding"), COUNT),
            **dict.fromkeys(("learning_rate", "weight_decay", "rate"), NUMBER),
            **dict.fromkeys(("train_size", "test_size"), LIMIT),
            "optimizer": _one_of(list(LEARNING_RATES)),
            "decay_at": [COUNT],
            "augment": FLAG,
        },
    },
    "finetune": {
        **_SETTINGS,
        "recipe": {
            **dict.fromkeys(("resolution", "batch_size", "epochs"), COUNT),
            "model": TEXT,
            "learning_rate": {"body": NUMBER, "head": NUMBER},
            "rate": SHARE,
        },
    },
}

_RESULT: dict[str, Schema] = {
    "seed": COUNT,
    "test": SCORE,
    "machine": {"device": TEXT, "threads": COUNT, "torch": TEXT},
}
RESULT: dict[str, Schema] = {
    "cifar10": {
        "variant": _one_of(list(VARIANTS), "a variant's name, such as sdc-linear-filter"),
        **_RESULT,
        **LOG,
        "train": SCORE,
        "recalibrated?": SCORE,
        "activation?": {"images": COUNT, **{way if way == "plain" else f"{way}?": SCORE for way in EVALUATIONS}},
    },
    "finetune": {"variant": _one_of(list(PLANS)), **_RESULT, "recalibrated": SCORE},
}


def check_settings(settings: Any, where: str = "") -> None:
    check(settings, {"experiment": _one_of(list(SETTINGS))}, where)
    check(settings, SETTINGS[settings["experiment"]], where)
    if settings["experiment"] == "cifar10":
        if unknown := settings["recipe"].keys() - {field.name for field in dataclasses.fields(Recipe)}:
            raise ExampleError(f"a recipe has no {min(unknown)!r}")
        Recipe(**settings["recipe"])  # Checks the ranges.


def check_published(study: dict[str, Any]) -> None:
    check(study, {"name": FILE_NAME, "settings": {}})
    check_settings(study["settings"], "settings")
    check(study, {"runs": [RESULT[study["settings"]["experiment"]]]})
    runs = [(run["variant"], run["seed"]) for run in study["runs"]]
    if not runs:
        raise ExampleError("runs is empty")
    if repeated := [run for run in runs if runs.count(run) > 1]:
        raise ExampleError("runs has {} with seed {} more than once".format(*repeated[0]))
