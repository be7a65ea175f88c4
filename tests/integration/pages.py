"""Runs the Python blocks of the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_blocks(page, containing=""):
    """Run in order the page's blocks that hold this text, and return the names that they define."""
    text, namespace = (ROOT / page).read_text(encoding="utf-8"), {}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if containing in block[1]:
            lines_above = "\n" * text.count("\n", 0, block.start(1))  # So that a traceback points into the page.
            exec(compile(lines_above + block[1], ROOT / page, "exec"), namespace)
    return namespace
