import json
from unittest import mock

import pytest

from benchmarks import sweep
from benchmarks.run.timing import Timing


@pytest.mark.parametrize(("ours", "status"), [(0.5, 0), (2.0, 1)])
def test_the_sweep_records_each_shape_and_fails_below_the_floor(ours, status, tmp_path):
    def clock(steps, *_, **__):
        for step in steps.values():
            step()
        return {name: Timing(*[ours if name == "auto" else 1.0] * 3, 3) for name in steps}

    output = tmp_path / "sweep.json"
    with mock.patch.multiple(sweep, in_turns=clock, MOST_MULTIPLICATIONS=1e6):
        assert sweep.main(["--count", "4", "--variants", "--output", str(output)]) == status
    cases = json.loads(output.read_text())["cases"].values()
    assert [case["seconds"]["auto"] for case in cases] == [ours] * 4
    assert all("direct 2" in case["seconds"] for case in cases)
