import json
import re

import pytest

from benchmarks import results
from benchmarks.report import pages, review, tables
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
    work = {"flops": 1e8, "bytes": 1e3, "ceiling": 1.1, "layer": [8, 1], "rate": 0.1}
    return {**settings, **work, "run": "r", "status": "measured", "sides": sides, "declined": {}, "errors": [], **more}


@pytest.fixture
def found():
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
        *(case("convnext-eval", "e", (n, n), (8, 8), others=[side("peer", "NCHW", 2)], batch=n) for n in (1, 4)),
        case("network-steps", "convnext_tiny 224x224", (4, 4), (5, 5)),
        case("accelerated-eval", "convnext_tiny 224x224", (4, 4), (6, 6)),
        case("depthwise", "d", (4, 4), (8, 8), others=[side("usual rate", "NCHW", 6)]),
        {"row": "dense", "run": "r", "status": "failed", "reason": "it broke", "errors": ["line 1\nit broke"]},
        {"row": "dense", "run": "r", "status": "skipped", "reason": "no card"},
    ]
    hardware = {"device": "cpu", "cpu": "Abacus", "instructions": "AVX2", "onednn_limit": None, "threads": 2}
    run = {"commit": "abc", "software": {"torch": "2.14"}, "peaks": {"bytes": 1e10, "flops": {"float32": 1e11}}}
    named = {str(index): entry for index, entry in enumerate(cases)}
    return {"format": 1, "size": "full", "hardware": hardware, "runs": {"r": run}, "cases": named}


def lines(table):
    header, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines() if "|" in row)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_a_workloads_figure_is_the_geometric_mean_of_best_against_best(found):
    line = {"Training a layer": "Depthwise 7x7 (ConvNeXt-T)", "Speed-up": "**4.00x**", "Range": "2.00-8.00"}
    assert lines(tables.speedups(found, "training"))[0] == line


def test_evaluation_and_whole_models_have_tables_of_their_own(found):
    assert lines(tables.speedups(found, "evaluation")) == [
        {"Evaluating a layer": "Depthwise 7x7 (ConvNeXt-T)", "Batch 1": "**8.00x**", "Batch 4": "**2.00x**"}
    ]
    assert lines(tables.speedups(found, "models")) == [
        {"Whole models": "ConvNeXt-T", "Training after convert": "**1.25x**", "Evaluation, batch 1": "**1.50x**"}
    ]
    assert list(lines(tables.onnx_runtime(found))[0].values())[1:] == ["2.00x", "0.50x"]
    assert list(lines(tables.skipping(found))[0].values())[1:3] == ["rate 0", "**1.50x**"]


def test_a_run_reports_its_targets(found):
    line = lines(review.targets(found))[0]
    assert (line["Shapes"], line["Target"], line["Floor"]) == ("2 of 4", "6x (missed)", "1 UNDER")
    assert (line["Ran on"], line["Backend alone"], line["Control"]) == ("cpu, masked", "cpu 2.00x", "1.00x")


def test_shapes_show_spread_layouts_and_peak(found):
    first, second = lines(tables.shapes(found).partition("Evaluating")[0])[:2]
    assert (first["Ours, ms"], first["Of peak"]) == ("2 ±10% NCHW", "50 GFLOP/s, 50%")
    assert (second["NCHW"], second["NHWC"], second["Backend alone"]) == ("0.50x", "2.00x", "cpu 0.50x")


def test_host_time_is_set_beside_its_baseline(found):
    times = {"mask": 100e-6, "cpu": 70e-6, "scheduler": 20e-6}
    found |= {"size": "host", "cases": {key: {"seconds": {"median": time}} for key, time in times.items()}}
    assert [list(line.values())[1:] for line in lines(tables.host(found))] == [
        ["100.0", ""],
        ["70.0", "0.70"],
        ["20.0", ""],
    ]
    assert [line["Target, µs"] for line in lines(review.targets(found))] == ["60 (missed)", "100"]


def test_studies(found):
    assert lines(tables.threads(found))[0]["Ours over one thread"] == "**1.80x**"
    grown = lines(tables.memory(found))[1]
    assert (grown["Work"], grown["Our time"], grown["Our memory"]) == ("10.0x", "12.0x", "12.0x")


def test_surface_puts_the_worst_layout_first(found):
    assert [line["Call"] for line in lines(tables.surface(found))] == ["slow", "fast"]
    assert tables.surface(found).startswith("1 of 2 calls are more than 5% and 25 µs slower")


def test_problems_are_listed_and_their_tracebacks_kept(found):
    found["runs"]["r"] |= {"tests": "1 failed", "failures": {"test_since_mended": "wrong"}}
    found["runs"]["later"] = {"tests": "1 failed", "failures": {"test_a": "first\nlast"}}
    listed = ["- Skipped: no card (cases: 1)", "- FAILED, test_a: last", "- FAILED, 15: it broke"]
    assert review.problems(found).splitlines() == listed
    assert "first\nlast" in review.tracebacks(found) and "line 1\nit broke" in review.tracebacks(found)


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


@pytest.mark.parametrize("name", ["README.md", "docs/benchmarks.md"])
def test_published_figures_are_those_of_the_result_files(name):
    page = machine.ROOT / name
    text = page.read_text(encoding="utf-8")
    assert pages.refreshed(page, draw=False) == text, f"run: python -m benchmarks.report {name}"
    assert all((page.parent / image).exists() for image in re.findall(r"!\[Plot: \w+\]\((\S+)\)", text))
    assert not re.findall(r"(?<!-)\b(?:targets?|floor|held|missed|control)\b", text, re.I)
