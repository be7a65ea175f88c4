import json
import math
from unittest import mock

import pytest

from benchmarks.run.timing import Timing
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep import fit, networks, passes, shapes, steps
from benchmarks.sweep.leads import Race, fit_leads, worth
from sdc_fast.backends.cpu import rule


@pytest.fixture
def small_shapes():
    with mock.patch.multiple(shapes, MAX_MULTIPLICATIONS=1e6), mock.patch.object(passes, "SECONDS", 0):
        yield


def clock_giving(ours):
    def clock(steps, *_, **__):
        for step in steps.values():
            step()
        return {name: Timing(*[ours if name == "auto" else 1.0] * 3, 3) for name in steps}

    return mock.patch.object(steps, "in_turns", mock.Mock(side_effect=clock))


@pytest.mark.parametrize(("ours", "status"), [(0.5, 0), (2.0, 1)])
def test_the_sweep_records_each_shape_and_fails_below_the_floor(ours, status, tmp_path, small_shapes):
    output = tmp_path / "sweep.json"
    with clock_giving(ours):
        assert sweep.main(["--count", "12", "--variants", "--output", str(output)]) == status
    cases = json.loads(output.read_text())["cases"].values()
    assert [case["seconds"]["auto"] for case in cases] == [ours] * 12
    assert all("masked 2" in case["seconds"] and len(case["seconds"]) >= 8 for case in cases)


def test_retiming_takes_only_shapes_that_are_missing_or_below_the_floor(tmp_path, small_shapes):
    arguments = ["--retime", "--output", str(tmp_path / "sweep.json"), "--count"]
    with clock_giving(0.5):
        sweep.main([*arguments, "2"])
    with clock_giving(2.0):
        assert sweep.main([*arguments, "3"]) == 1
    with clock_giving(0.5) as clock:
        assert sweep.main([*arguments, "3"]) == 0
    assert clock.call_count == 1


@pytest.mark.parametrize(
    ("copies", "median"),
    [
        ((3.0, 1.2, 1.1, 2.0, 1.5), 1.5),
        ((0.5, 3.0, 1.2, 1.1, 2.0, 1.5, 1.3), 1.3),
        ((3.0, 0.9, 0.8, 1.0, 0.7, 0.6, 0.5), 0.8),
        ((0.5, 2.0) * 12 + (1.1,), 1.1),
    ],
)
def test_a_doubtful_shape_gets_the_median_of_as_many_copies_as_it_takes_to_decide(small_shapes, copies, median):
    trials = [{"cpu": ours, "baseline": 1.0} for ours in (9.0, *copies)]
    with mock.patch.object(steps, "_medians", side_effect=trials) as medians:
        assert steps.time_choices(next(shapes.shapes(0, 1))) == {"cpu": median, "baseline": 1.0}
    assert medians.call_count == len(trials)


def test_the_shapes_reach_every_kind_of_layer_and_call():
    drawn = list(shapes.shapes(0, 500))
    assert {shape.per for shape in drawn} == {"filter", "sample", "connection"}
    assert {shape.dtype for shape in drawn} == {"float32", "bfloat16", "float16"}
    assert {(shape.rate is None, shape.training) for shape in drawn} == {(a, b) for a in (0, 1) for b in (0, 1)}
    assert max(shape.dilation for shape in drawn) > 100
    assert {len(shape.size) for shape in drawn} == {1, 2, 3}
    assert any(shape.size == (1, 1) for shape in drawn)


def made_up_times(shape):
    """Every kind of work costs a nanosecond, and twice that on `masked`."""
    ours, (_, masked) = rule.our_counts(shape.problem()).items(), rule.masked_counts(shape.problem())
    return {name: [1e-9 * sum(work.values())] * 3 for name, work in ours} | {
        "masked": [2e-9 * sum(masked.values())] * 3
    }


@pytest.fixture
def private_table():
    """The fit changes the prices of the process."""
    yield
    rule.table.cache_clear()
    rule.our_times.cache_clear()


def test_a_networks_layers_come_in_both_layouts_for_training_and_evaluation():
    with mock.patch.multiple(networks, MODELS=("resnet10t",), IMAGE_SIZES=(64,)):
        found = list(networks.network_shapes(0))
    stems = [shape for shape in found if rule.is_image_stem(shape.problem())]
    assert {(shape.filters, shape.size, shape.stride) for shape in stems} == {(24, (64, 64), 2)}
    assert len({(shape.channels_last, shape.training) for shape in stems}) == 4
    assert {shape.kernel for shape in found} == {(3, 3)}


def test_the_fit_finds_prices_that_give_the_times_and_keeps_its_timings(tmp_path, private_table):
    arguments = ["--calls", "40", "--times", str(tmp_path), "--output", str(tmp_path / "prices.json"), "--count"]
    timer = mock.Mock(side_effect=made_up_times)
    with (
        mock.patch.multiple(fit, time_passes=timer, time_choices=lambda shape: {"cpu": 1, "baseline": 2}),
        mock.patch.object(networks, "MODELS", ()),
    ):
        fit.main([*arguments, "3"])
        fit.main([*arguments, "30"])
    assert timer.call_count == len(set(fit.with_other_batches(shapes.shapes(0, 30))))
    table = json.loads((tmp_path / "prices.json").read_text())
    assert table.keys() == rule.Table.__annotations__.keys()
    for shape in shapes.shapes(0, 30):
        work = rule.our_counts(shape.problem())["direct"]
        assert work.keys() <= table["prices"]["direct"].keys()
        assert math.isclose(rule.estimate(table["prices"]["direct"], work)[0], sum(work.values()), rel_tol=0.1)


def test_each_trait_gets_the_lead_that_separates_its_wins_from_its_losses():
    def races(trait, level):
        """Our kernels are level with the baseline where they are estimated to be this many times as fast."""
        gains = [step / 1000 for step in range(500, 2000)]
        return [Race([trait], True, 1e9, gain * 1e9, worth(level / gain, 1)) for gain in gains]

    leads, _ = fit_leads(races("flattered", 1.5) + races("underrated", 0.8))
    assert 1.4 < leads["flattered"] < 1.65 and 0.75 < leads["underrated"] < 0.9


def test_a_call_on_the_kernels_is_timed_beside_the_baseline(small_shapes):
    with clock_giving(1.0):
        assert steps.time_choices(next(shapes.shapes(0, 1))) == {"cpu": 1.0, "baseline": 1.0}
