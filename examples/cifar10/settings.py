"""What a run is: a recipe, shared by all the runs that are compared, and a variant, which says how it regularises."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from examples.cifar10 import ExampleError

SIZE = 32  # The side of an image.
SCHEDULES = ("linear", "piecewise", "exponential", "constant", "cooled")
PERS = ("filter", "sample", "connection")
BLOCK_SIZES = (7, 5, 3)
LEARNING_RATES = {"sgd": 0.1, "adam": 1e-3}
PLANS = ("none", "constant", "ramped")  # What examples/finetune.py compares.
DRAWS = 8
EVALUATIONS = {  # What the activation command compares.
    "plain": "Plain (Eq. 3)",
    "exact": "`exact` (Eq. 1)",
    "moments": "`moments`",
    "sampled": f"Mean of {DRAWS} draws",
    "recalibrated": "Plain, after `update_bn`",
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The network and its training. The defaults are the paper's; a size of None takes every image."""

    depth: int = 32
    width: int = 16
    epochs: int = 250
    batch_size: int = 128
    optimizer: str = "sgd"
    learning_rate: float = LEARNING_RATES["sgd"]
    weight_decay: float = 2e-4
    decay_at: Sequence[int] = (40, 60, 80)  # Where the learning rate falls tenfold, in percent of the run.
    rate: float = 0.1
    augment: bool = True
    padding: int = 4  # How far augmentation's crop may move, in pixels. 0 leaves only the flip.
    train_size: int | None = None
    test_size: int | None = None

    def __post_init__(self) -> None:
        if self.depth < 8 or self.depth % 6 != 2:
            raise ExampleError(f"depth must be 6n + 2 (8, 14, 20, 26, 32, ...), got {self.depth}")
        for name in ("width", "epochs", "batch_size", "learning_rate", "train_size", "test_size"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ExampleError(f"{name} must be a positive number, got {value}")
        if not 0 <= self.weight_decay < math.inf:
            raise ExampleError(f"weight_decay must be at least 0, got {self.weight_decay}")
        if not 0 <= self.rate < 1:
            raise ExampleError(f"rate must be at least 0 and below 1, got {self.rate}")
        if not 0 <= self.padding < SIZE:
            raise ExampleError(f"padding must be at least 0 and below {SIZE}, got {self.padding}")
        if not all(0 < percent < 100 for percent in self.decay_at):
            raise ExampleError(f"decay_at must be percentages above 0 and below 100, got {list(self.decay_at)}")


def milestones(percents: Sequence[int], steps: int) -> list[int]:
    """Return the first step at which each percentage of a run is done."""
    return [math.ceil(steps * percent / 100) for percent in percents]


class Method(NamedTuple):
    title: str
    options: tuple[str, ...] = ()


METHODS = {
    "none": Method("No regulariser"),
    "dropout": Method("Dropout", ("schedule",)),
    "dropconnect": Method("DropConnect", ("schedule",)),
    "dropfilterplus": Method("DropFilterPlus", ("schedule",)),
    "spatial": Method("SpatialDropout", ("schedule",)),
    "cutout": Method("Cutout"),
    "dropblock": Method("DropBlock", ("block_size", "schedule")),
    "pooling": Method("Stochastic pooling"),
    "sdc": Method("Structured DropConnect", ("schedule", "per")),
    "literal": Method("Structured DropConnect, unscaled", ("schedule", "per")),
    "combined": Method("Structured DropConnect + DropBlock", ("block_size", "schedule", "per")),
}
CHOICES: dict[str, tuple[Any, ...]] = {"block_size": BLOCK_SIZES, "schedule": SCHEDULES, "per": PERS}


@dataclasses.dataclass(frozen=True)
class Variant:
    """A method and its options."""

    method: str
    block_size: int = BLOCK_SIZES[0]
    schedule: str = SCHEDULES[0]
    per: str = PERS[0]

    @property
    def name(self) -> str:
        """Such as ``dropblock-7-linear``. Result files are stored under it, so it never changes."""
        return "-".join([self.method, *(str(getattr(self, option)) for option in METHODS[self.method].options)])

    @property
    def title(self) -> str:
        method = METHODS[self.method]
        words = {"block_size": f"block {self.block_size}", "schedule": self.schedule, "per": f"per {self.per}"}
        shown = [words[option] for option in method.options if option != "per" or self.per != PERS[0]]
        return f"{method.title} ({', '.join(shown)})" if shown else method.title


def _variants() -> list[Variant]:
    return [
        dataclasses.replace(Variant(name), **dict(zip(method.options, values, strict=True)))
        for name, method in METHODS.items()
        for values in itertools.product(*(CHOICES[option] for option in method.options))
    ]


VARIANTS = {variant.name: variant for variant in _variants()}


class PaperTable(NamedTuple):
    title: str
    accuracy: dict[str, float]


PAPER_TABLES = (
    PaperTable(
        "Table 1: DropBlock's block size",
        {"dropblock-3-linear": 0.9293, "dropblock-5-linear": 0.9308, "dropblock-7-linear": 0.9319},
    ),
    PaperTable("Table 2: schedules", {"sdc-linear-filter": 0.9317, "sdc-piecewise-filter": 0.9321}),
    PaperTable(
        "Table 3: methods",
        {
            "none": 0.9259,
            "dropout-linear": 0.9283,
            "spatial-linear": 0.9302,
            "dropblock-7-linear": 0.9319,
            "sdc-linear-filter": 0.9321,
        },
    ),
    PaperTable(
        "Table 4: with DropBlock, each at half the rate",
        {"combined-3-linear-filter": 0.9338, "combined-5-linear-filter": 0.9329, "combined-7-linear-filter": 0.9347},
    ),
)


class Protocol(NamedTuple):
    """A recipe, and the variants and number of seeds that a sweep runs with it."""

    recipe: Recipe
    variants: list[str]
    seeds: int


PROTOCOLS = {
    "paper": Protocol(Recipe(), list(dict.fromkeys(name for table in PAPER_TABLES for name in table.accuracy)), 4),
    "small": Protocol(
        Recipe(depth=8, epochs=30, batch_size=64, decay_at=(60, 80, 90), padding=0, train_size=4000),
        ["none", "sdc-linear-filter", "sdc-cooled-filter", "spatial-linear", "dropblock-7-linear"],
        6,
    ),
    # Without augmentation, so that a network this small overfits in a minute or two on one core.
    "reduced": Protocol(
        Recipe(depth=8, width=8, epochs=75, batch_size=32, augment=False, train_size=1280),
        [*PAPER_TABLES[2].accuracy, "literal-linear-filter", "combined-7-linear-filter"],
        3,
    ),
}
