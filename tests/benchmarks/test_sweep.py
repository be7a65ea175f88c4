import json
import math
from unittest import mock

import pytest

from benchmarks.run.timing import Timing
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep import fit, passes, shapes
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

    return mock.patch.object(sweep, "in_turns", mock.Mock(side_effect=clock))


@pytest.mark.parametrize(("ours", "status"), [(0.5, 0), (2.0, 1)])
def test_the_sweep_records_each_shape_and_fails_below_the_floor(ours, status, tmp_path, small_shapes):
    output = tmp_path / "sweep.json"
    with clock_giving(ours):
        assert sweep.main(["--count", "12", "--variants", "--output", str(output)]) == status
    cases = json.loads(output.read_text())["cases"].values()
    assert [case["seconds"]["auto"] for case in cases] == [ours] * 12
    assert all("direct 2" in case["seconds"] for case in cases)


def test_retiming_takes_only_shapes_that_are_missing_or_below_the_floor(tmp_path, small_shapes):
    arguments = ["--retime", "--output", str(tmp_path / "sweep.json"), "--count"]
    with clock_giving(0.5):
        sweep.main([*arguments, "2"])
    with clock_giving(2.0):
        assert sweep.main([*arguments, "3"]) == 1
    with clock_giving(0.5) as clock:
        assert sweep.main([*arguments, "3"]) == 0
    assert clock.call_count == 1


def test_the_shapes_reach_every_kind_of_layer_and_call():
    drawn = list(shapes.shapes(0, 500))
    assert {shape.per for shape in drawn} == {"filter", "sample", "connection"}
    assert {shape.dtype for shape in drawn} == {"float32", "bfloat16", "float16"}
    assert {(shape.rate is None, shape.training) for shape in drawn} == {(a, b) for a in (0, 1) for b in (0, 1)}
    assert max(shape.dilation for shape in drawn) > 100
    assert any(shape.size == (1, 1) for shape in drawn)


def made_up_times(shape):
    """Every kind of work costs a nanosecond, and twice that on `masked`."""
    *ours, (_, masked) = rule.counts(shape.problem()).items()
    return {name: [1e-9 * sum(work.values())] * 3 for name, work in ours} | {
        "masked": [2e-9 * sum(masked.values())] * 3
    }


def test_the_fit_finds_prices_that_give_the_times_and_keeps_its_timings(tmp_path):
    arguments = ["--count", "30", "--times", str(tmp_path / "times"), "--output", str(tmp_path / "prices.json")]
    with mock.patch.object(fit, "time_passes", mock.Mock(side_effect=made_up_times)) as timer:
        fit.main([*arguments, "--count", "3"])
        fit.main(arguments)
    assert timer.call_count == 30
    prices = json.loads((tmp_path / "prices.json").read_text())["prices"]
    for shape in shapes.shapes(0, 30):
        work = rule.counts(shape.problem())["direct"]
        assert math.isclose(rule.estimate(prices["direct"], work)[0], sum(work.values()), rel_tol=0.1)


def test_a_lead_is_just_large_enough_to_leave_out_a_loss():
    wins = [fit.Outcome(gain, 1e6, gain * 1e6) for gain in (1.2, 1.4, 2, 3)]
    assert fit.fit_lead(wins) == fit.LEADS[0]
    assert 1.5 <= fit.fit_lead([*wins, fit.Outcome(1.5, 1e6, 0.8e6)]) < 1.6
