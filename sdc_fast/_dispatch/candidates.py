"""One contest among the variants of some backends, for one problem on a GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

import torch

from sdc_fast._core.problem import Problem
from sdc_fast.backends import registry, stopwatch
from sdc_fast.backends.base import Pass
from sdc_fast.backends.plan import Plan
from sdc_fast.backends.stopwatch import Timing

# Beyond each backend's favourite, no variant of a pass is begun after this long. That aims at a first step of ten
# seconds: three passes, each overrun by the compilation under way.
BUDGET_SECONDS = 2.0
# Eager times this close count as a tie, which goes to the plan that leaves the device more time for other layers.
TIE_RATIO = 1.03
TIE_SECONDS = 3e-6

Passes = tuple[Pass, ...]
Run = Callable[[Plan, Passes], object]
Timings = dict[Plan, Timing]

GRADIENTS = (Pass.INPUT_GRADIENT, Pass.WEIGHT_GRADIENT)


class Decision(NamedTuple):
    eager: Plan
    replayed: Plan  # For graph capture, after which the host's time is not paid again.
    reason: str
    notes: tuple[tuple[int, str, str], ...] = ()  # A pass, a backend, and how that backend fared at it.


class Contest:
    """``run`` runs some passes of a plan on the problem's operands. A plan that raises is dropped."""

    def __init__(self, problem: Problem, names: Sequence[str], run: Run) -> None:
        self._problem, self._names, self._run = problem, names, run
        self._notes: list[tuple[int, str, str]] = []
        self._out_of_memory = False
        self._lost_a_backend = False

    @property
    def lasting(self) -> bool:
        """False if something failed that a later process may not meet: a full card, or a missing compiler."""
        return not (self._out_of_memory or self._lost_a_backend)

    def by_time(self, passes: Passes) -> Decision:
        timings = [self._time_variants(which) for which in passes]
        final = timings[0] if len(passes) == 1 else self._play_off(*timings)
        return Decision(_fastest_eager(final), _fastest_replayed(final), "the fastest when timed", tuple(self._notes))

    def by_rule(self, passes: Passes, reason: str) -> Decision:
        """Take the first variant that runs, of the first backend that has one."""
        plans = [self._first_that_runs(which) for which in passes]
        plan = plans[0] if len(passes) == 1 else _join(*plans)
        return Decision(plan, plan, reason, tuple(self._notes))

    def confirms(self, decision: Decision, passes: Passes) -> bool:
        """Say whether an earlier decision's plans still run. This also warms them up, as graph capture needs."""
        with self._dropping_failure(decision.eager, passes[-1]):
            for plan in {decision.eager, decision.replayed}:
                self._run(plan, passes)
            return True
        return False

    def _entries(self, which: Pass) -> Iterator[tuple[int, Plan]]:
        for name in self._names:
            for rank, variant in enumerate(registry.load(name).variants(self._problem, which)):
                yield rank, Plan.of(name, which, variant)

    def _first_that_runs(self, which: Pass) -> Plan:
        for _, plan in self._entries(which):
            with self._dropping_failure(plan, which):
                self._run(plan, (which,))
                return plan
            if self._out_of_memory:  # A rule must not depend on how much memory is free.
                break
        raise self._nothing_ran()

    def _time_variants(self, which: Pass) -> Timings:
        timings: Timings = {}
        began = perf_counter()
        # In turns, likeliest first, so that the budget cuts off every backend's long shots and no backend's favourite.
        entries = sorted(self._entries(which), key=lambda entry: entry[0])
        for plan in self._warm_up([plan for rank, plan in entries if rank == 0], which):
            self._time(plan, (which,), timings)
        for plan in (plan for rank, plan in entries if rank):
            if timings and perf_counter() - began > BUDGET_SECONDS:
                break
            self._time(plan, (which,), timings)
        if not timings:
            raise self._nothing_ran()
        for name in self._names:
            if own := _of_backend(timings, which, name):
                best = _fastest_eager(own)
                host, device = (f"{seconds * 1e6:.0f} us" for seconds in own[best])
                self._notes.append((which, name, f"{best[which].variant} took {host} to launch and {device} to run"))
            else:
                self._lost_a_backend = True
        return timings

    def _warm_up(self, plans: Sequence[Plan], which: Pass) -> list[Plan]:
        """Run each plan once, and return those that ran.

        A backend that can compile without operands does so in a second thread, while this one compiles the others.
        Its errors come again when it is run. Nothing is timed until that thread has ended.
        """
        ran = []
        with ThreadPoolExecutor(1) as pool:
            for name, variant in (plan[which] for plan in plans):
                if load_kernels := getattr(registry.load(name), "load_kernels", None):
                    pool.submit(load_kernels, self._problem, which, variant)
            for plan in plans:
                with self._dropping_failure(plan, which):
                    self._run(plan, (which,))
                    ran.append(plan)
        return ran

    def _play_off(self, for_input: Timings, for_weight: Timings) -> Timings:
        """Time the two gradients together: one backend shares work between them, and may so beat the best mixture."""
        fields = [(for_input, for_weight)] + [
            (_of_backend(for_input, Pass.INPUT_GRADIENT, name), _of_backend(for_weight, Pass.WEIGHT_GRADIENT, name))
            for name in self._names
        ]
        finalists = dict.fromkeys(
            _join(fastest(first), fastest(second))
            for first, second in fields
            if first and second
            for fastest in (_fastest_eager, _fastest_replayed)
        )
        timings: Timings = {}
        for plan in finalists:
            self._time(plan, GRADIENTS, timings)
        if not timings:
            raise self._nothing_ran()
        return timings

    def _time(self, plan: Plan, passes: Passes, timings: Timings) -> None:
        with self._dropping_failure(plan, passes[-1]):
            timings[plan] = stopwatch.measure(functools.partial(self._run, plan, passes))

    @contextlib.contextmanager
    def _dropping_failure(self, plan: Plan, which: Pass) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Only its text is kept: its traceback would pin the candidate's tensors.
            self._out_of_memory |= _is_out_of_memory(error)
            backend, variant = plan[which]
            self._notes.append((which, backend, f"{variant} failed with {type(error).__name__}: {error}"))

    def _nothing_ran(self) -> RuntimeError:
        lines = ("no kernel could run this convolution", *(f"{name}: {note}" for _, name, note in self._notes))
        return (torch.OutOfMemoryError if self._out_of_memory else RuntimeError)("\n".join(lines))


def _is_out_of_memory(error: Exception) -> bool:
    """A full card also stops a kernel from loading, which Triton and the driver report as a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower().replace("_", " ")


def _of_backend(timings: Timings, which: Pass, name: str) -> Timings:
    return {plan: timing for plan, timing in timings.items() if plan[which].backend == name}


def _join(for_input: Plan, for_weight: Plan) -> Plan:
    return for_input._replace(for_weight=for_weight.for_weight)


def _fastest_replayed(timings: Timings) -> Plan:
    return min(timings, key=lambda plan: timings[plan].device)


def _fastest_eager(timings: Timings) -> Plan:
    limit = min(timing.eager for timing in timings.values()) * TIE_RATIO + TIE_SECONDS
    return _fastest_replayed({plan: timing for plan, timing in timings.items() if timing.eager <= limit})
