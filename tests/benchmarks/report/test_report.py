import json
import re

import pytest

from benchmarks import results
from benchmarks.report import pages, tables
from benchmarks.report.__main__ import main
from benchmarks.run import machine


def side(role, layout, ms, **more):
    timing = {"median": ms / 1e3, "lower": 0.9 * ms / 1e3, "upper": 1.1 * ms / 1e3, "rounds": 3}
    name = {"ours": "auto", "kernel": "cpu", "plain": "plain"}.get(role, "mask")
    return {"role": role, "name": name, "layout": layout, **timing, **more}


def case(row, label, ours, baseline, backend="cpu", others=(), **more):
    ran = {"backends": {"forward": {backend: 1}}, "peak_bytes": 2**20 * min(ours)}
    sides = [side("ours", layout, ms, **ran) for layout, ms in zip(("NCHW", "NHWC"), ours, strict=True)]
    sides += [side("baseline", layout, ms) for layout, ms in zip(("NCHW", "NHWC"), baseline, strict=True)]
    sides += [side("control", "NHWC", baseline[1]), side("plain", "NHWC", 10), *others]
    settings = {"row": row, "shape": label, "label": label, "batch": 1, "mode": "eager", "precision": "float32"}
    work = {"flops": 1e8, "bytes": 1e3, "ceiling": 1.1}
    return {**settings, **work, "run": "r", "status": "measured", "sides": sides, "declined": {}, "errors": [], **more}


@pytest.fixture
def found():
    """Results in format 1, which every later version must read."""
    cases = [
        case("convnext", "a", (2, 4), (30, 16)),
        case("convnext", "b", (40, 5), (20, 10), "masked", [side("kernel", "NCHW", 20)]),
        case("threads", "t", (9, 9), (12, 12), threads=1),
        case("threads", "t", (5, 5), (6, 6), threads=2),
        case("memory", "m", (2, 2), (4, 4), layer=[8, 1]),
        case("memory", "m10", (24, 24), (40, 40), layer=[8, 1], flops=1e9),
        case("small", "fast", (1, 1), (3, 3)),
        case("large", "slow", (1, 4), (3, 3)),
        *(case("rate", "r", (1, 1), (2, 2), rate=rate) for rate in (0.1, 0.5)),
        {"row": "dense", "run": "r", "status": "failed", "reason": "it broke"},
        {"row": "dense", "run": "r", "status": "skipped", "reason": "no card"},
    ]
    hardware = {"device": "cpu", "cpu": "Abacus", "instructions": "AVX2", "onednn_limit": None, "threads": 2}
    run = {"commit": "abc", "software": {"torch": "2.14"}, "peaks": {"bytes": 1e10, "flops": {"float32": 1e11}}}
    named = {str(index): entry for index, entry in enumerate(cases)}
    return {"format": 1, "size": "full", "hardware": hardware, "runs": {"r": run}, "cases": named}


def lines(table):
    header, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines() if "|" in row)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_summary_is_the_geometric_mean_of_best_against_best(found):
    (line,) = lines(tables.summary(found))
    assert (line["Speed-up"], line["Range"], line["Shapes"]) == ("**4.00x**", "2.00-8.00", "2 of 4")
    assert (line["Target"], line["Floor"], line["Control"]) == ("5x (missed)", "1 UNDER", "1.00x")
    assert (line["Ran on"], line["Kernel alone"]) == ("cpu, masked", "cpu 2.00x")


def test_shapes_show_spread_floor_and_peak(found):
    first, second = lines(tables.shapes(found))
    assert (first["Ours, ms"], first["Of peak"]) == ("2 ±10% NCHW", "50 GFLOP/s, 50%")
    assert (second["NCHW"], second["NHWC"], second["Kernel alone"]) == ("0.50x UNDER", "2.00x", "cpu 0.50x")


def test_studies(found):
    assert lines(tables.threads(found))[0]["Ours over one thread"] == "**1.80x**"
    grown = lines(tables.memory(found))[1]
    assert (grown["Work"], grown["Our time"], grown["Our memory"]) == ("10.0x", "12.0x", "12.0x")


def test_surface_puts_the_worst_layout_first(found):
    assert [line["Call"] for line in lines(tables.surface(found))] == ["slow", "fast"]
    assert tables.surface(found).startswith("1 of 2 calls are under the floor")


def test_problems(found):
    assert tables.problems(found) == "- FAILED, 10: it broke\n- Skipped: no card (cases: 1)"


def test_regions_are_rewritten_and_nothing_else(found, tmp_path):
    results.save(tmp_path / "data/cpu.json", found)
    page = tmp_path / "page.md"
    regions = ("data/cpu.json summary", "data/cpu.json rate", "data/gpu.json summary")
    page.write_text("".join(f"Before\n<!-- results: {region} -->\nstale\n<!-- end -->\n" for region in regions))
    main([str(page)])
    text = page.read_text(encoding="utf-8")
    assert text.count("Before") == 3 and "stale" not in text
    assert tables.summary(found) in text and "(data/cpu-rate.png)" in text and "Not measured." in text
    assert (tmp_path / "data/cpu-rate.png").read_bytes().startswith(b"\x89PNG")
    assert pages.refreshed(page, draw=False) == text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "{", "not a result file"),
        ("a.json", "[]", "not a result file"),
        ("a.json", json.dumps({"format": 2, "cases": {}}), "has format 2"),
        ("a.md", "<!-- results: a.json sumary -->\n<!-- end -->", "'sumary', which is none of"),
        ("a.md", "<!-- results: a.json rate -->\nText\n<!-- results: a.json rate -->\n<!-- end -->", "no <!-- end -->"),
    ],
)
def test_bad_files_are_named_and_left_alone(tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit):
        main([str(tmp_path / name)])
    assert message in capsys.readouterr().err
    assert (tmp_path / name).read_text() == text


def test_other_hardware_or_another_size_never_shares_a_file(found, tmp_path):
    results.save(path := tmp_path / "cpu.json", found)
    assert results.extend(path, "full", found["hardware"]) == found
    for size, hardware in (("quick", found["hardware"]), ("full", found["hardware"] | {"threads": 1})):
        with pytest.raises(ValueError, match="choose another --output"):
            results.extend(path, size, hardware)


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md"])
def test_published_figures_are_those_of_the_result_files(name):
    page = machine.ROOT / name
    text = page.read_text(encoding="utf-8")
    assert pages.refreshed(page, draw=False) == text, f"run: python -m benchmarks.report {name}"
    assert all((page.parent / image).exists() for image in re.findall(r"!\[Plot: \w+\]\((\S+)\)", text))
