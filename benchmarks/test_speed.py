"""The cases as pytest-benchmark tests, to compare commits. One fails on a wrong result or an error, never on a time."""

from typing import Any

import pytest

from benchmarks.cases.suites import Case
from benchmarks.run.session import Session
from benchmarks.run.timing import time_once


def test_speed(benchmark: Any, benchmark_session: Session, case: Case) -> None:
    if reason := benchmark_session.obstacle(case):
        benchmark_session.skip([case])
        pytest.skip(reason)
    benchmark.group = case.row
    # `time_once` waits for the GPU to finish the step.
    record = benchmark_session.run_case(case, lambda step: benchmark(time_once, step))
    benchmark.extra_info.update(record)
    assert record["status"] == "measured", "\n".join(record["errors"])
