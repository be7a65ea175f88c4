"""The GPU programs that cases will need, found without running a kernel and compiled on all cores."""

import importlib
import multiprocessing
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast
from unittest import mock

import torch

from benchmarks.cases.implementations import Implementations, implementations
from benchmarks.cases.suites import Case
from benchmarks.run import machine
from sdc_fast._core import memo
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import candidates, plan, select
from sdc_fast.backends.base import Needs

# A backend's name, and one of its programs.
Job = tuple[str, Hashable]


def problems(ways: Implementations, layout: str) -> list[tuple[Problem, Needs]]:
    """List what our module asks the backends for, from a forward pass in which every convolution gives zeros."""
    found = []

    def note(name: str, problem: Problem, needs: Needs, *_: Any) -> plan.Plan:
        found.append((problem, needs))
        masked = plan.bind(problem, plan.first_choices("masked", problem), needs)
        return masked._replace(forward=lambda *_: problem.empty(problem.output_shape).zero_(), plain=False)

    module, gradients = ways.ours("auto", layout), ways.case.gradients
    x = ways.input(layout).detach().requires_grad_(gradients and ways.differentiates_input)
    memo.forget()
    try:
        with mock.patch.object(select, "select", note), ways.autocast(), torch.set_grad_enabled(gradients):
            module(x)
    finally:
        memo.forget()
    return found


def jobs_for(problem: Problem, needs: Needs) -> Iterator[Job]:
    """Yield the programs that the tuner would compile. A backend that is named needs no others."""
    for turn in candidates.in_turns(select.candidates("auto", problem), problem, plan.passes_of(needs)):
        yield from cast("tuple[Job, ...]", candidates.programs(problem, tuple(turn)))


def jobs(cases: Iterable[Case], device: torch.device, end: float) -> list[Job]:
    """List the cases' programs in the order in which they are first needed, as far as the time ``end`` allows."""
    found: list[Job] = []
    for case in dict.fromkeys(replace(case, mode="eager") for case in cases):
        # Whatever goes wrong here goes wrong again in the case itself, which reports it.
        with suppress(Exception), machine.configured(case.precision):
            torch.backends.cudnn.benchmark = False  # A model's other convolutions need no tuning here.
            if time.time() < end:
                ways = implementations(case, device)
                for layout in case.layouts:
                    for problem, needs in problems(ways, layout):
                        found += jobs_for(problem, needs)
    torch.cuda.empty_cache()
    return list(dict.fromkeys(found))


def compile_all(todo: Sequence[Job], end: float) -> str:
    """Fill the backends' disk caches until the time ``end``, and say how far that got."""
    began = time.time()
    if not todo:
        return "no programs"
    # Processes, because Triton's front end holds Python's lock.
    with multiprocessing.get_context("spawn").Pool(min(machine.cores(), len(todo))) as pool:
        started = [
            pool.apply_async(importlib.import_module(f"sdc_fast.backends.{name}").precompile, [program])
            for name, program in todo
        ]
        for job in started:
            job.wait(max(end - time.time(), 0))
        outcomes = [job.successful() for job in started if job.ready()]
    failures = f", and {outcomes.count(False)} failed" * (False in outcomes)
    return f"{sum(outcomes)} of {len(todo)} programs in {time.time() - began:.0f} s{failures}"
