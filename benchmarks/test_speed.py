"""One benchmark a case. It fails on a wrong result or an error, and never on a time."""

from typing import Any

import pytest

from benchmarks.cases.suites import Case
from benchmarks.run.measure import measure
from benchmarks.run.timing import Turns

_our_seconds = 0.0


def our_clock() -> float:
    """A clock that runs only during our side's step, so that pytest-benchmark's own figures are of that step."""
    return _our_seconds


@pytest.mark.benchmark(timer=our_clock, disable_gc=True)
def test_speed(benchmark: Any, benchmark_run: Any, case: Case) -> None:
    def drive(turns: Turns, rounds: int, ours: str) -> None:
        def one_round() -> None:
            global _our_seconds
            turns.round()
            _our_seconds += turns.samples[ours][-1]

        benchmark.pedantic(one_round, rounds=rounds)

    benchmark.group = case.row
    figures = measure(case, benchmark_run.device, benchmark_run.seconds, drive)
    benchmark.extra_info.update(figures)
    reason = "; ".join(figures["errors"])
    outcome = {"status": "failed", "reason": reason} if reason else {"status": "measured"}
    benchmark_run.record(case, **figures, **outcome)
    assert not reason
