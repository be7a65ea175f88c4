"""What the tuner tries, and which of the timed steps it prefers. Nothing here runs a kernel."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from sdc_fast import backends
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch.plan import Choice, Choices
from sdc_fast._dispatch.timer import Timing
from sdc_fast.backends.base import GpuBackend, Pass

# Each variant costs a compilation, so a search takes at most this many of a backend for a pass.
MAX_VARIANTS = 8
# A step may replace masked's only if it is no slower, both in eager mode and on the device alone, than this ratio or
# these margins allow. Differences within a margin are lost in the rest of a model's step.
MAX_SLOWDOWN = 1.05
EAGER_MARGIN_SECONDS = 25e-6
DEVICE_MARGIN_SECONDS = 10e-6


class Candidate(NamedTuple):
    """One way to run one pass."""

    which: Pass
    backend: str
    variant: str

    def __str__(self) -> str:
        return f"{self.backend} ({self.variant}) for the {self.which.name.lower().replace('_', ' ')} pass"


# Candidates that run together, in the order of their passes: one alone, both gradients, or a whole step.
Combination = tuple[Candidate, ...]
Timings = Mapping[Combination, Timing]


def backend_of(name: str) -> GpuBackend:
    """Masked compiles nothing, and has only the functions of `Backend`."""
    return cast(GpuBackend, backends.load(name))


def in_turns(names: Sequence[str], problem: Problem, passes: Sequence[Pass]) -> list[list[Candidate]]:
    """Return the candidates in the order in which they get their time, so that no backend's long shots delay another.

    The first turn has each backend's likeliest variant, its variant for any image size, and all of masked's.
    """
    turns: list[list[Candidate]] = [[] for _ in range(MAX_VARIANTS)]
    for name in names:
        for which in passes:
            for turn, variant in enumerate(backend_of(name).variants(problem, which)[:MAX_VARIANTS]):
                candidate = Candidate(which, name, variant)
                turns[0 if name == "masked" or serves_any_size(problem, candidate) else turn].append(candidate)
    return turns


def without_sizes(problem: Problem) -> Problem:
    """Return what the problems of one layer have in common."""
    return problem._replace(batch=0, in_size=(), out_size=())


def for_any_size(name: str, problem: Problem, which: Pass) -> Candidate | None:
    """Return the backend's candidate that needs no new compilation for a new image size, if it has one."""
    backend = backend_of(name)
    variant = backend.variants(problem, which)[0] if name == "masked" else backend.any_size_variant(problem, which)
    return None if variant is None else Candidate(which, name, variant)


def serves_any_size(problem: Problem, candidate: Candidate) -> bool:
    return candidate == for_any_size(candidate.backend, problem, candidate.which)


def programs(problem: Problem, combination: Combination) -> tuple[tuple[str, Hashable], ...]:
    """Return the compilations that the combination needs, each as its backend's name and a program."""
    try:
        return tuple(
            (name, program)
            for which, name, variant in combination
            if name != "masked"
            for program in backend_of(name).programs(problem, which, variant)
        )
    except Exception:  # What cannot be planned fails again when it is checked, and is reported there.
        return ()


def parts(step: Combination) -> list[Combination]:
    """Return what must be checked before a step may serve. Two gradients on one backend share work, and may differ."""
    ours = [candidate for candidate in step if candidate.backend != "masked"]
    gradients = tuple(candidate for candidate in ours if candidate.which != Pass.FORWARD)
    together = len(gradients) == 2 and gradients[0].backend == gradients[1].backend
    return [*((candidate,) for candidate in ours), *([gradients] if together else [])]


def as_choices(combination: Combination) -> Choices:
    """A pass that the combination leaves out will not run, and just repeats the first."""
    by_pass = {which: Choice(name, variant) for which, name, variant in combination}
    return tuple(by_pass.get(which, by_pass[combination[0].which]) for which in Pass)


def finalists(timings: Mapping[Candidate, Timing], passes: Sequence[Pass]) -> list[Combination]:
    """Return the whole steps that are worth timing, given the time of each pass alone.

    Passes do not simply add up: a backend shares work between its gradients, and a step that is all masked's needs no
    autograd function of ours. So each backend's own best step meets the best mixture.
    """
    fields: dict[Hashable, list[Candidate]] = {}
    for candidate in timings:
        own = candidate[1:] if candidate.backend == "masked" else candidate.backend
        fields.setdefault(own, []).append(candidate)
    steps = []
    for field in (*fields.values(), list(timings)):
        by_pass = [[candidate for candidate in field if candidate.which == which] for which in passes]
        if all(by_pass):
            steps.append(tuple(min(each, key=lambda c: timings[c].device) for each in by_pass))
            steps.append(tuple(min(each, key=lambda c: (timings[c].eager, timings[c].device)) for each in by_pass))
    return list(dict.fromkeys(steps))


def best_for_eager(steps: Timings) -> Combination:
    """Return the step that loses least in its worse regime, among those that are not slower than masked's in either.

    A layer cannot tell whether its model waits for the host, so that launches set the pace, or for the device.
    """
    baseline = _masked_timing(steps)
    allowed = [step for step, timing in steps.items() if baseline is None or _keeps_up(timing, baseline)]
    least_eager = min(steps[step].eager for step in allowed)
    least_device = min(steps[step].device for step in allowed)

    def losses(step: Combination) -> list[float]:
        on_device = (steps[step].device + DEVICE_MARGIN_SECONDS) / (least_device + DEVICE_MARGIN_SECONDS)
        return sorted((steps[step].eager / least_eager, on_device), reverse=True)

    return min(allowed, key=losses)


def best_for_capture(steps: Timings, eager: Combination) -> Combination:
    """Return the step with the least device time, among those that a warm-up with ``eager`` prepares.

    cuDNN chooses its kernels anew in each thread, and with `cudnn.benchmark` it cannot do so during capture.
    """
    prepared = [step for step in steps if all(each.backend != "masked" or each in eager for each in step)]
    return min(prepared, key=lambda step: steps[step].device)


def wins_on_host_only(steps: Timings, step: Combination) -> bool:
    baseline = _masked_timing(steps)
    return baseline is not None and baseline.device <= steps[step].device


def is_masked(combination: Iterable[Candidate]) -> bool:
    return all(candidate.backend == "masked" for candidate in combination)


def _masked_timing(steps: Timings) -> Timing | None:
    masked = {step: timing for step, timing in steps.items() if is_masked(step)}
    return min(masked.values(), key=lambda timing: timing.eager, default=None)


def _keeps_up(timing: Timing, baseline: Timing) -> bool:
    eager_limit = max(baseline.eager * MAX_SLOWDOWN, baseline.eager + EAGER_MARGIN_SECONDS)
    device_limit = max(baseline.device * MAX_SLOWDOWN, baseline.device + DEVICE_MARGIN_SECONDS)
    return timing.eager <= eager_limit and timing.device <= device_limit
