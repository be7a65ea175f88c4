"""Markdown tables, and the regions of a page that are made from result files."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

_REGION = re.compile(r"^(<!-- results: ([^\n]+) -->\n)(?:(?!<!-- results:).)*?^(<!-- end -->)", re.M | re.S)


def table(records: Iterable[Mapping[str, object]]) -> str:
    """Lay records out under their keys, without empty columns, and padded so that they read well in a terminal."""
    records = list(records)
    if not records:
        return ""
    names = [name for name in records[0] if any(record[name] != "" for record in records)]
    rows = [names, *([str(record[name]) for name in names] for record in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def refreshed(page: Path, render: Callable[..., str]) -> str:
    """Return the page with ``render(*words)`` between each ``<!-- results: WORD... -->`` and its ``<!-- end -->``."""
    text, regions = _REGION.subn(
        lambda region: f"{region[1]}{render(*region[2].split())}\n{region[3]}", page.read_text(encoding="utf-8")
    )
    if regions != len(re.findall("^<!-- results:", text, re.M)):
        raise ValueError(f"{page} has a region with no name, or no <!-- end -->")
    return text
