"""Make tables and plots from result files, or bring the marked regions of Markdown files up to date.

A region runs from ``<!-- results: FILE NAME -->`` to ``<!-- end -->``. FILE is a result file, relative to the Markdown
file, and NAME is a table or a plot.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.plots import PLOTS
from benchmarks.results import Record
from benchmarks.tables import TABLES

_REGION = re.compile(r"^(<!-- results: (\S+) (\S+) -->\n)(?:(?!<!-- results:).)*?^(<!-- end -->)", re.M | re.S)


def write_report(path: Path) -> Path:
    """Write every table and plot of a result file beside it, and return the Markdown file."""
    found = results.load(path)
    parts = {name: _part(found, name, path, Path(path.name)) for name in (*TABLES, *PLOTS) if name != "surface-worst"}
    sections = [f"## {name.capitalize()}\n\n{text}\n" for name, text in parts.items() if text]
    page = path.with_suffix(".md")
    page.write_text("\n".join([f"# Results in {path.name}\n", *sections]), encoding="utf-8")
    return page


def refreshed(page: Path, draw: bool = True) -> str:
    """Return a Markdown file's text with each region made anew. ``draw`` also saves the plots that it shows."""

    def fill(region: re.Match[str]) -> str:
        start, link, name, end = region.groups()
        if name not in TABLES and name not in PLOTS:
            raise ValueError(f"{page} asks for {name!r}, which is none of {', '.join((*TABLES, *PLOTS))}")
        path = page.parent / link
        text = _part(results.load(path), name, path if draw else None, Path(link)) if path.exists() else "Not measured."
        return f"{start}{text or ('None.' if name == 'problems' else 'Not measured.')}\n{end}"

    text, regions = _REGION.subn(fill, page.read_text(encoding="utf-8"))
    if regions != len(re.findall("^<!-- results:", text, re.M)):
        raise ValueError(f"{page} has a region with no FILE and NAME, or no <!-- end -->")
    return text


def _part(found: Record, name: str, path: Path | None, link: Path) -> str:
    if name in TABLES:
        return TABLES[name](found)
    figure = PLOTS[name](found)
    if figure is None:
        return ""
    image = f"{link.stem}-{name}.png"
    if path is not None:
        figure.savefig(path.with_name(image), dpi=110)
    return f"![Plot: {name}]({link.with_name(image).as_posix()})"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="result files (.json) or Markdown files (.md)")
    try:
        for path in parser.parse_args(arguments).files:
            if path.suffix == ".md":
                path.write_text(refreshed(path), encoding="utf-8")
            print("Wrote", path if path.suffix == ".md" else write_report(path))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
