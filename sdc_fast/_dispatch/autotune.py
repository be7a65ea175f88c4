"""The choice on a GPU: when a search is worth its time, what serves when it is not, and what the process remembers."""

import collections
import dataclasses
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from sdc_fast import _compat
from sdc_fast._core import memo
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import cache, candidates, record, search, timer
from sdc_fast._dispatch.candidates import Combination, as_choices
from sdc_fast._dispatch.plan import Decision, Radii, passes_of
from sdc_fast._dispatch.record import Record
from sdc_fast._dispatch.search import Search
from sdc_fast.backends.base import Needs, Pass

Result = TypeVar("Result")

# A search costs seconds and saves microseconds a call, so a model whose images keep changing size must not have one for
# each. A layer's first size always gets one, and further sizes do until the process has spent this long on tuning.
BUDGET_SECONDS = 30.0
# A layer with no more sizes than this, as in a feature pyramid, is not a changing one. A size that had to wait gets its
# search after about STOPGAP_CALLS * STOPGAP_RENEWALS calls.
MAX_STEADY_SIZES = 8
STOPGAP_CALLS = 100
STOPGAP_RENEWALS = 10
# From this size on, the rule for determinism prefers our depthwise kernels: torch's own are tuned for 3x3.
LARGE_DEPTHWISE_KERNEL = 5

_UNCHECKED = "is unchecked"


class _Request(NamedTuple):
    names: Sequence[str]
    problem: Problem
    needs: Needs
    radii: Radii | None

    @property
    def is_named(self) -> bool:
        """There is no masked to fall back on."""
        return "masked" not in self.names

    def any_size_step(self, backends: Sequence[str]) -> Combination:
        """Give each pass to a backend's variant for any image size. The step is empty if some backend has none."""
        pairs = zip(backends, passes_of(self.needs), strict=False)
        step = tuple(candidates.for_any_size(name, self.problem, which) for name, which in pairs)
        return () if None in step else tuple(filter(None, step))

    def verdicts(self, step: Combination) -> list[str | None]:
        """Say what speaks against each part of the step, if anything, from checks at this image size or another."""
        keys = (search.code_key(self.problem, self.needs, part) for part in candidates.parts(step))
        return [search.verdicts.get(key, _UNCHECKED) for key in keys]


@dataclasses.dataclass
class _Layer:
    """What is known of the problems that differ only in batch and image size."""

    decisions: dict[Problem, Decision] = dataclasses.field(default_factory=dict)
    # For each timed size, the backends whose variants for any size were fastest.
    any_size: dict[Problem, list[str]] = dataclasses.field(default_factory=dict)
    # How often each size has asked. It stops counting at one size more than is steady.
    visits: collections.Counter[Problem] = dataclasses.field(default_factory=collections.Counter)


@dataclasses.dataclass
class _Memory:
    layers: dict[Hashable, _Layer] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    warned: set[Hashable] = dataclasses.field(default_factory=set)


_memory = _Memory()
# Searches in several threads, as under DataParallel, would each time the others' work.
_one_search = threading.Lock()


def forget() -> None:
    """Know only what a new process would."""
    global _memory
    _memory = _Memory()
    search.verdicts.clear()
    memo.forget()


def decide(names: Sequence[str], problem: Problem, needs: Needs, radii: Radii | None, patient: bool) -> Decision:
    """Choose among the backends in ``names``. No kernel of ours is chosen before it has passed its check."""
    request = _Request(names, problem, needs, radii)
    *flags, capturing = _compat.gpu_flags()
    deterministic = flags[0]
    with _one_search:
        kind = (*names, candidates.without_sizes(problem), needs, *flags)
        layer = _memory.layers.setdefault(kind, _Layer())
        if decision := layer.decisions.get(problem):
            return decision._replace(choices=decision.captured) if capturing and decision.captured else decision
        if deterministic:
            return _deterministic(request, layer, capturing)
        if capturing:  # A trial would become part of the graph.
            stored = None if problem in layer.visits else _stored(request, flags)  # Else a stopgap was warmed up.
            return (stored or _stopgap(request, layer, "the rule for capture with no warm-up", True))._replace(lasts=1)
        reason = "the rule for a layer with many sizes"
        if _compat.in_forward_mode():  # It holds in every thread, and sends steps down another path.
            reason = "the rule for forward-mode differentiation"
        elif patient or _is_due(layer, problem):
            try:
                return _by_time(request, layer, flags, patient)
            except RuntimeError as error:  # masked needs less memory than a search does, and no float64.
                if request.is_named or search.is_gpu_lost(problem.device):
                    raise
                reason = f"tuning failed with {type(error).__name__}: {error}"
                if not search.is_out_of_memory(error):
                    _warn("sdc_fast could not tune a convolution, and leaves it to torch:", {"tuning": reason})
        lasts = STOPGAP_CALLS if len(layer.visits) <= MAX_STEADY_SIZES else None
        return _stopgap(request, layer, reason, False)._replace(lasts=lasts)


def _is_due(layer: _Layer, problem: Problem) -> bool:
    if len(layer.visits) <= MAX_STEADY_SIZES:
        layer.visits[problem] += 1
    renewals = layer.visits[problem] - 1
    if renewals > 0:
        return len(layer.visits) <= MAX_STEADY_SIZES and renewals % STOPGAP_RENEWALS == 0
    return len(layer.visits) == 1 or _memory.seconds < BUDGET_SECONDS


def _by_time(request: _Request, layer: _Layer, flags: Sequence[bool], patient: bool) -> Decision:
    problem = request.problem
    key = record.key_for(*request[:3], flags)
    found = record.read(key)
    stored = found.encode()
    try:
        _, faults = _run_search(request, found, lambda search: search.by_time(patient), charged=not patient)
    except BaseException:
        found.steps.clear()  # The best of them may not have been checked.
        raise
    finally:
        if found.encode() != stored:
            cache.write(key, found.encode())
    eager, captured, any_size = found.winners(problem)
    layer.any_size[problem] = [candidate.backend for candidate in any_size]
    layer.decisions[problem] = Decision(
        as_choices(eager),
        "the fastest when timed" + (", read from the cache" if found.encode() == stored else ""),
        _notes(found, faults),
        as_choices(captured),
        candidates.wins_on_host_only(found.steps, eager),
    )
    if patient and layer.visits:  # A stopgap may be bound.
        memo.forget()
    _warn_of_faults(faults)
    return layer.decisions[problem]


def _deterministic(request: _Request, layer: _Layer, capturing: bool) -> Decision:
    """Choose from the problem alone, so that runs repeat bit for bit."""
    p, reason = request.problem, "the rule under determinism"
    large_depthwise = p.group_channels == 1 < p.groups and min(p.kernel_size) >= LARGE_DEPTHWISE_KERNEL
    if not (request.is_named or large_depthwise or p.per == "sample"):
        return Decision(as_choices(request.any_size_step(["masked"] * len(Pass))), reason)
    if capturing or _memory.seconds >= BUDGET_SECONDS:
        return _first_right(request, reason, capturing)._replace(lasts=1 if capturing else None)
    layer.decisions[p] = _first_right(request, reason, capturing, at_this_size=True)
    return layer.decisions[p]


def _first_right(request: _Request, reason: str, capturing: bool, at_this_size: bool = False) -> Decision:
    """Take the first backend whose variants for any size are right. Earlier checks count, unless ``at_this_size``."""
    steps = [step for name in request.names if (step := request.any_size_step([name] * len(Pass)))]
    for step in () if at_this_size else steps:
        verdicts = request.verdicts(step)
        if not any(verdicts):
            return Decision(as_choices(step), reason)
        if all(verdict in (None, _UNCHECKED) for verdict in verdicts) and not capturing:
            break
    if capturing:
        raise RuntimeError(
            f"backend={request.names[0]!r} cannot check its kernels during graph capture: run the same step once first"
        )
    step, faults = _run_search(request, Record(), lambda search: search.by_rule(steps))
    _warn_of_faults(faults)
    return Decision(as_choices(step), reason, _notes(Record(), faults))


def _stopgap(request: _Request, layer: _Layer, reason: str, capturing: bool) -> Decision:
    """Follow the nearest size that was timed, as far as that needs no compilation and no check."""
    if request.is_named:
        return _first_right(request, reason, capturing)

    def distance(other: Problem) -> float:
        return abs(math.log(math.prod(other.output_shape) / math.prod(request.problem.output_shape)))

    step = request.any_size_step(layer.any_size[min(layer.any_size, key=distance)] if layer.any_size else [])
    if not step or any(request.verdicts(step)):
        step = request.any_size_step(["masked"] * len(Pass))
    return Decision(as_choices(step), reason)


def _stored(request: _Request, flags: Sequence[bool]) -> Decision | None:
    """Return what an earlier process checked and chose for capture."""
    found = record.read(record.key_for(*request[:3], flags))
    step = found.winners(request.problem).captured if found.steps else ()
    if not step or any(candidate.backend == "fft" for candidate in step):  # cuFFT cannot make a plan during capture.
        return None
    return Decision(as_choices(step), "the fastest when timed, read from the cache")


def _run_search(
    request: _Request, found: Record, work: Callable[[Search], Result], charged: bool = True
) -> tuple[Result, dict[Combination, str]]:
    """Return the result of ``work`` and the faults that it met.

    It runs in a new thread, because torch keeps nearly all that could disturb it for each thread: grad and inference
    mode, autocast, saved-tensor hooks, dispatch and function modes, the compiler's tracing, and the memory pool of a
    CUDA graph that is warming up.
    """
    device = request.problem.device
    stream = torch.cuda.current_stream(device)

    def run() -> tuple[Result, dict[Combination, str]]:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(stream)
        stream.synchronize()  # The caller's earlier work, and its errors, are no candidate's.
        # Backward passes stay in this thread: autograd's own may be the caller, and is then waiting.
        with torch.autograd.set_multithreading_enabled(False):
            began = timer.now()
            try:
                one = Search(*request, found)
                return work(one), one.faults
            finally:
                _memory.seconds += charged * (timer.now() - began)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _warn_of_faults(faults: dict[Combination, str]) -> None:
    lines = {
        frozenset(candidate[1:] for candidate in combination): f"{search.describe(combination)} {fault}"
        for combination, fault in reversed(faults.items())
    }
    _warn("sdc_fast leaves out a faulty GPU kernel:", lines)


def _warn(title: str, lines: Mapping[Any, str]) -> None:
    """Give one warning with the lines whose keys are new to this process, if there are any."""
    new = [line for key, line in lines.items() if key not in _memory.warned]
    _memory.warned.update(lines)
    if new:
        warnings.warn("\n".join((title, *new)), RuntimeWarning, stacklevel=1)


def _notes(found: Record, faults: dict[Combination, str]) -> dict[tuple[Pass, str], str]:
    """Say, for `explain`, how each variant fared."""
    notes = collections.defaultdict(list)
    for (which, name, variant), (host, device) in found.passes.items():
        notes[which, name].append(f"{variant} took {host * 1e6:.0f} us to launch and {device * 1e6:.0f} us to run")
    for combination, fault in faults.items():
        for which, name, variant in combination:
            notes[which, name].append(f"{variant} {fault}")
    return {key: "; ".join(lines) for key, lines in notes.items()}
