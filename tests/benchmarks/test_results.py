"""Result files: the released version's open whole, and a damaged one is refused with the place of the damage."""

import contextlib
import copy
import json
import re
from pathlib import Path

import pytest

from benchmarks import results
from benchmarks.report import tables

# Cut from the result files that version 0.1.0 published.
RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize(
    ("name", "table", "figures"),
    [
        ("full", "summary", ["**2.47x**", "2.37-2.57", "**1.65x**"]),
        ("full", "shapes", ["5.19 ±3% NHWC", "12.3 ±4% NHWC mask", "11.8 ±2%", "316 GFLOP/s, 154%", "8.0 / 8.1"]),
        ("full", "shapes", ["cpu+masked / cpu / cpu+masked", "cpu 1.55x"]),
        ("full", "passes", ["1.6 ±3% ms, 2.12x", "1.48 ±5% ms, 3.12x"]),
        ("full", "threads", ["**1.67x**", "1.92x"]),
        ("full", "memory", ["8.7x", "92.0 / 101.4"]),
        ("full", "machine", ["AMD EPYC (AVX2)", "32a62ce03817", "205 GFLOP/s"]),
        ("surface", "surface", ["1 of 2 calls", "0.79x", "0.437 ±1%", "torch"]),
        ("sweep", "sweep", ["0.99-6.40"]),
    ],
)
def test_released_files_give_the_figures_that_were_published(name, table, figures):
    path = RELEASED / f"{name}.json"
    found = results.load(path)
    assert found == json.loads(path.read_text(encoding="utf-8"))
    assert [figure for figure in figures if figure not in tables.TABLES[table](found)] == []


def test_saving_keeps_every_field_to_four_digits(tmp_path):
    def leaves(value):
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else None
        return {(): value} if items is None else {(k, *at): x for k, v in items for at, x in leaves(v).items()}

    found = results.load(RELEASED / "full.json")
    results.save(tmp_path / "again.json", found)
    expected = {at: pytest.approx(x, rel=5e-4) if isinstance(x, float) else x for at, x in leaves(found).items()}
    assert leaves(results.load(tmp_path / "again.json")) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    found = results.load(RELEASED / "surface.json")
    (tmp_path / "saved.json").write_text(json.dumps(found, indent=1), encoding=encoding, newline="\r\n")
    assert results.load(tmp_path / "saved.json") == found


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"hardware"', '"machine"', "has no 'hardware'"),
        ('"format": 1', '"format": 2', "has format 2"),
        ('"format": 1', '"format": ', "is not a result file"),
        ('"median": ', '"median": -', r"float32'\['sides'\]\[0\]\['median'\] must be a positive number, got -"),
        ('"measured"', '"done"', r"\['status'\] must be one of \['failed', 'measured', 'skipped'\], got 'done'"),
        ('"ours"', '"kernel"', "has no side with the role 'ours' in NCHW"),
    ],
)
def test_damage_is_named(tmp_path, old, new, message):
    path = tmp_path / "edited.json"
    path.write_text((RELEASED / "surface.json").read_text(encoding="utf-8").replace(old, new, 1), encoding="utf-8")
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{message}"):
        results.load(path)


def edits(holder):
    """Damage ``holder`` in place, in one way at a time, at every depth."""
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        whole, value = copy.copy(holder), holder[key]
        for wrong in (None, 0, "text", []):
            holder[key] = wrong
            yield
        del holder[key]
        yield
        holder.clear()
        holder.update(whole) if isinstance(holder, dict) else holder.extend(whole)
        if isinstance(value, dict | list):
            yield from edits(value)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        *(("full", row) for row in ("threads", "memory")),
        ("sweep", "Shape(batch=3"),
        *(
            pytest.param("full", row, marks=pytest.mark.exhaustive)
            for row in ("dense", "resnet32-step", "rate", "kernel")
        ),
    ],
)
def test_no_edit_gives_a_traceback(tmp_path, name, row):
    found, path = results.load(RELEASED / f"{name}.json"), tmp_path / "edited.json"
    found["cases"] = dict([item for item in found["cases"].items() if item[0].startswith(row)][-1:])
    outcomes = set()
    for _ in edits(found):
        path.write_text(json.dumps(found), encoding="utf-8")
        edited = None
        with contextlib.suppress(ValueError):
            edited = results.load(path)
        outcomes.add(edited and any([table(edited) for table in tables.REPORT.values()]))
    assert outcomes == {None, True}


def test_other_hardware_or_another_size_never_shares_a_file():
    found = results.load(path := RELEASED / "full.json")
    assert results.extend(path, "full", found["hardware"]) == found
    for size, hardware in (("quick", found["hardware"]), ("full", found["hardware"] | {"threads": 1})):
        with pytest.raises(ValueError, match="choose another --output"):
            results.extend(path, size, hardware)
