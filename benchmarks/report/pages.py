"""Pages made from result files: a run's own report, and the marked regions of the docs."""

from pathlib import Path

from benchmarks import results
from benchmarks.report import markdown
from benchmarks.report.plots import PLOTS
from benchmarks.report.tables import REPORT, TABLES
from benchmarks.results import Record


def write_report(path: Path) -> Path:
    """Write every table and plot of a result file beside it, and return the Markdown file."""
    found = results.load(path)
    parts = {name: _part(found, name, path, Path(path.name)) for name in (*REPORT, *PLOTS)}
    sections = [f"## {name.capitalize()}\n\n{text}\n" for name, text in parts.items() if text]
    page = path.with_suffix(".md")
    page.write_text("\n".join([f"# Results in {path.name}\n", *sections]), encoding="utf-8")
    return page


def refreshed(page: Path, draw: bool = True) -> str:
    """Return a Markdown file's text with each region made anew. ``draw`` also saves the plots that it shows."""

    def render(*words: str) -> str:
        if len(words) != 2:
            raise ValueError(f"{page} has a region marked {' '.join(words)!r}, which is not a FILE and a NAME")
        link, name = words
        if name not in TABLES and name not in PLOTS:
            raise ValueError(f"{page} asks for {name!r}, which is none of {', '.join((*TABLES, *PLOTS))}")
        path = page.parent / link
        if not path.exists():
            return "Not measured."
        text = _part(results.load(path), name, path if draw else None, Path(link))
        return text or ("None." if name == "problems" else "Not measured.")

    return markdown.refreshed(page, render)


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
