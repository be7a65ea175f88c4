import argparse
import dataclasses

import pytest

from examples import finetune
from examples.cifar10.__main__ import make_parser
from examples.cifar10.settings import Recipe

(COMMANDS,) = (action.choices for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
PARSERS = {**COMMANDS, "finetune": finetune.make_parser()}


@pytest.mark.parametrize("name", PARSERS)
def test_every_option_has_a_meaning_and_a_default(name):
    parser = PARSERS[name]
    options = [action for action in parser._actions if action.option_strings and action.dest != "help"]
    for option in options:
        meaning, default = (option.help % vars(option)).split(" (default: ")
        assert meaning
        assert default not in ("None)", ")")
    assert " ".join(parser.format_help().split()).count("(default: ") == len(options) > 0


def test_the_recipes_defaults_are_the_protocols():
    helps = {action.dest: action.help for action in COMMANDS["sweep"]._actions}
    assert helps.keys() >= {field.name for field in dataclasses.fields(Recipe)}
    assert helps["train_size"].endswith("(default: all for paper, 4000 for small, 1280 for reduced)")
    assert helps["rate"].endswith("(default: 0.1)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --depth=9", "depth must be 6n"),
        ("train --epochs=0", "epochs must be a positive"),
        ("train --rate=nan", "rate must be at least 0"),
        ("train --padding=-1", "padding must be at least 0"),
        ("train --decay-at 50 150", "decay_at must be percentages"),
        ("train --batch-size=25", "exceeds the 24 training images"),
        ("train --train-size=25", "--train-size is 25, but the data has 24"),
        ("train --method=dropout --per=sample", "--per does not apply"),
        ("train --learning-rate=1e30 --batch-size=2", "diverged in epoch"),
        ("train --backend=cuda", "backend='cuda' cannot run.*choose another --backend"),
        ("sweep --backend=cuda", "backend='cuda' cannot run.*choose another --backend"),
        ("sweep --variants=sdc", "no variant matches 'sdc'.*sdc-linear-filter"),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_folder_free(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(*arguments.split())
    assert (command("train", "--epochs=1") / "sdc-linear-filter-seed0.json").exists()
