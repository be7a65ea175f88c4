"""One search for one problem on a GPU: compile the candidates, check them, and time those that are right."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import candidates, timer
from sdc_fast._dispatch.candidates import Candidate, Combination, parts
from sdc_fast._dispatch.plan import Radii, passes_of
from sdc_fast._dispatch.record import Record
from sdc_fast._dispatch.timer import Timing
from sdc_fast._dispatch.trial import Trial
from sdc_fast.backends.base import Needs

# A first call should take under ten seconds. Beyond the first turn of untried candidates, no compilation begins later
# than COMPILE_SECONDS into a search, and no check or timing later than TIMING_SECONDS.
COMPILE_SECONDS = 3.0
TIMING_SECONDS = 7.0
# Triton holds Python's lock for about a quarter of a compilation, so more threads would only wait.
MAX_COMPILE_THREADS = 8

# What this process has found out about compiled code, by `code_key`: None if it was right, and otherwise its fault.
verdicts: dict[Hashable, str | None] = {}


def code_key(problem: Problem, needs: Needs, part: Combination) -> Hashable:
    """Name the code that a part runs. Image sizes that share their programs share the name."""
    return candidates.without_sizes(problem), needs[2], part, candidates.programs(problem, part)


class Search:
    """Adds what it learns to ``record``. Without masked among ``names`` a backend was named, and any fault raises."""

    def __init__(
        self, names: Sequence[str], problem: Problem, needs: Needs, radii: Radii | None, record: Record
    ) -> None:
        self._names, self._problem, self._needs, self._radii, self._record = names, problem, needs, radii, record
        self._passes = passes_of(needs)
        self._began = timer.now()
        self._passed: set[Combination] = set()
        # Why each combination that is wrong or fails is out, and those for which memory did not suffice.
        self.faults: dict[Combination, str] = {}
        self._too_large: set[Combination] = set()

    @functools.cached_property
    def _trial(self) -> Trial:
        return Trial(self._problem, self._needs, self._radii)

    def by_rule(self, steps: Iterable[Combination]) -> Combination:
        """Return the first step that passes its check."""
        for step in steps:
            if self._check(parts(step)):
                return step
            if self._too_large:  # A rule must not depend on how much memory is free.
                break
        raise self._nothing_ran()

    def by_time(self, patient: bool) -> None:
        """Time what the record lacks, and leave in it only steps whose best have passed their checks here."""
        record, problem = self._record, self._problem
        for combination, fault in list(record.wrong.items()):
            self._reject(combination, fault)
        turns = candidates.in_turns(self._names, problem, self._passes)
        untried = (
            [(each,) for each in turn if each not in record.passes and not self._is_out((each,))] for turn in turns
        )
        first, *others = [turn for turn in untried if turn] or [[]]
        later = [each for turn in others for each in turn]
        if patient:
            first, later = first + later, []
        self._check(first, later)
        for alone in first + later:
            in_time = alone in first or self._seconds() < TIMING_SECONDS
            if in_time and (alone in self._passed or candidates.is_masked(alone)):
                for timing in self._time(self._trial.passes, alone):
                    record.passes[alone[0]] = timing
                    record.steps.clear()  # Steps are compared only with those that the same process timed.
        while True:
            self._time_finalists()
            if self._check([part for step in record.winners(problem) for part in parts(step)]):
                return

    def _time_finalists(self) -> None:
        record = self._record
        record.passes = {each: timing for each, timing in record.passes.items() if not self._is_out((each,))}
        any_size = {
            each: timing for each, timing in record.passes.items() if candidates.serves_any_size(self._problem, each)
        }
        timed, record.steps = record.steps, {}
        for field in (record.passes, any_size):
            for step in candidates.finalists(field, self._passes):
                if step not in record.steps and not any(map(self._is_out, (step, *parts(step)))):
                    for timing in [timed[step]] if step in timed else self._time(self._trial.step, step):
                        record.steps[step] = timing
        if not record.steps:
            raise self._nothing_ran()

    def _time(self, bind: Callable[[Combination], Callable[[], object]], combination: Combination) -> list[Timing]:
        """Return one timing, or none if the combination fails."""
        with self._dropping_failure(combination):
            return [timer.measure(bind(combination))]
        return []

    def _check(self, due: Sequence[Combination], later: Sequence[Combination] = ()) -> bool:
        """Compile and check those that are due, and later ones as time allows. Say whether all due ones are right."""
        due = [each for each in due if not candidates.is_masked(each)]
        pending = [
            each for each in dict.fromkeys((*due, *later)) if each not in self._passed and not self._is_out(each)
        ]
        for each in pending:
            if fault := verdicts.get(self._key(each)):
                self._reject(each, fault)
        right = self._compile([each for each in pending if not self._is_out(each)], due)
        for each, compare in self._trial.comparisons(tuple(right)) if right else ():
            if each in right:
                fault, compared = None, False
                if each in due or self._seconds() < TIMING_SECONDS:
                    with self._dropping_failure(each):
                        fault, compared = compare(), True
                if fault or not compared:
                    right.remove(each)
                if fault:
                    self._record.wrong[each] = verdicts[self._key(each)] = f"is wrong: {fault}"
                    self._reject(each, self._record.wrong[each])
        self._passed.update(right)
        verdicts.update({self._key(each): None for each in right})
        return self._passed.issuperset(due)

    def _compile(self, combinations: Sequence[Combination], due: Sequence[Combination]) -> list[Combination]:
        """Compile side by side, in the order given, and return the combinations that are ready."""
        compiled: set[Hashable] = set()
        begun: set[Hashable] = set()

        def compile_unless_late(job: tuple[str, Hashable], deadline: float) -> None:
            if job not in compiled and self._seconds() < deadline:
                begun.add(job)
                candidates.backend_of(job[0]).precompile(job[1])
                compiled.add(job)

        needed = {each: candidates.programs(self._problem, each) for each in combinations}
        urgent = {job for each in due for job in needed.get(each, ())}
        with ThreadPoolExecutor(min(MAX_COMPILE_THREADS, os.cpu_count() or 1)) as pool:
            for job in dict.fromkeys(job for jobs in needed.values() for job in jobs):
                pool.submit(compile_unless_late, job, math.inf if job in urgent else COMPILE_SECONDS)
        ready = []
        for each in (each for each, jobs in needed.items() if begun.issuperset(jobs)):
            # Only a failure outside the pool counts: before Python 3.11.8, `ast.parse` can fail in threads.
            with self._dropping_failure(each):
                for job in needed[each]:
                    compile_unless_late(job, math.inf)
                ready.append(each)
            if each in self.faults:  # Another image size would only fail again.
                verdicts[self._key(each)] = self.faults[each]
        return ready

    @contextlib.contextmanager
    def _dropping_failure(self, combination: Combination) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Only its text is kept: its traceback would pin the candidate's tensors.
            if is_out_of_memory(error):
                self._too_large.add(combination)
                return
            fault = f"failed with {type(error).__name__}: {error}"
        else:
            return
        if is_gpu_lost(self._problem.device):  # Every other candidate would now fail too, through no fault of its own.
            self._record.wrong[combination] = fault
            names = ",".join(dict.fromkeys(each.backend for each in combination if each.backend != "masked"))
            remedy = f" SDC_FAST_DISABLE={names} keeps backend='auto' from trying it." if names else ""
            raise RuntimeError(f"{describe(combination)} {fault}\nThis process cannot use the GPU any more.{remedy}")
        self._reject(combination, fault)

    def _reject(self, combination: Combination, fault: str) -> None:
        self.faults[combination] = fault
        if "masked" not in self._names:
            raise RuntimeError(
                f"backend={self._names[0]!r} cannot run this convolution: {describe(combination)} {fault}"
            )

    def _key(self, part: Combination) -> Hashable:
        return code_key(self._problem, self._needs, part)

    def _is_out(self, combination: Combination) -> bool:
        return combination in self.faults or combination in self._too_large

    def _seconds(self) -> float:
        return timer.now() - self._began

    def _nothing_ran(self) -> RuntimeError:
        causes = [f"{describe(each)} {fault}" for each, fault in self.faults.items()]
        causes += [f"{describe(each)} ran out of memory" for each in self._too_large]
        kind = torch.OutOfMemoryError if self._too_large else RuntimeError
        return kind("\n".join(("no kernel could run this convolution", *causes)))


def describe(combination: Iterable[Candidate]) -> str:
    return " with ".join(map(str, combination))


def is_gpu_lost(device: torch.device) -> bool:
    """Say whether a kernel has made an illegal access, after which every call on the device fails."""
    try:
        torch.cuda.current_stream(device).synchronize()
    except RuntimeError:
        return True
    return False


def is_out_of_memory(error: Exception) -> bool:
    """A full card also stops a kernel from loading, which Triton and the driver report as a plain RuntimeError."""
    text = str(error).lower().replace("_", " ")
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "alloc failed" in text
