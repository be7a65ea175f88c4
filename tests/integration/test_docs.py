"""The manual's code runs, and its reference matches the package."""

import ast
import doctest
import importlib
import inspect
import operator
import re

import pytest
import torch

import sdc_fast
from tests.integration.pages import ROOT, run_blocks

MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "sdc_fast").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/pytorch.md"])
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    assert run_blocks(page)


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_docstring_examples(name):
    torch.manual_seed(0)
    names = {"torch": torch, "nn": torch.nn, "sdc_fast": sdc_fast}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names, verbose=False)
    assert result.attempted and not result.failed


def test_the_reference_gives_every_public_name_its_true_signature():
    headings = dict(re.findall(r"^### `([\w.]+)(\(.*\))`$", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M))
    assert {name.split(".")[0] for name in headings} == set(sdc_fast.__all__)
    for name, written in headings.items():
        signature = inspect.signature(operator.attrgetter(name)(sdc_fast))
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
        assert ast.dump(ast.parse(f"def f{written}: ...")) == ast.dump(ast.parse(f"def f{bare}: ...")), name
