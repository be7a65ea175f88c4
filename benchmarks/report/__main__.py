"""Make tables and plots from result files, or bring the marked regions of Markdown files up to date.

A region runs from ``<!-- results: FILE NAME -->`` to ``<!-- end -->``. FILE is a result file, relative to the Markdown
file, and NAME is a table or a plot.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.report import pages


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="result files (.json) or Markdown files (.md)")
    try:
        for path in parser.parse_args(arguments).files:
            if path.suffix == ".md":
                path.write_text(pages.refreshed(path), encoding="utf-8")
            print("Wrote", path if path.suffix == ".md" else pages.write_report(path))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
