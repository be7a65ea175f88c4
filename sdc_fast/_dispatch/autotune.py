"""The choice on a GPU: when a contest is held, what it is held on, and how its result is remembered."""

import collections
import functools
import hashlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sdc_fast._core.problem import Problem
from sdc_fast.backends import registry, store
from sdc_fast.backends.base import Gradients, Needs, Pass
from sdc_fast.backends.contest import GRADIENTS, Contest, Decision, Passes
from sdc_fast.backends.plan import Choice, Plan
from sdc_fast.rings import sample_radius

FORWARD = (Pass.FORWARD,)
SOURCE_SUFFIXES = (".py", ".cu", ".cuh")
# A contest costs seconds and saves microseconds a call, so a model whose images keep changing size must not hold one
# for each. A layer's first shapes are tuned at once, and a later one when it has come this often.
PROMPT_SHAPES = 16
RECURRING_CALLS = 1000

# Contests in several threads, as under DataParallel, would each time the others' work, and store what they found.
_one_contest = threading.Lock()


class Call(NamedTuple):
    """The operands on which candidates are tried."""

    x: Tensor
    w: Tensor
    radius: Tensor
    scale: Tensor | None
    bias: Tensor | None = None
    dy: Tensor | None = None
    needs_bias: bool = False


class Tuner:
    """A `Runner` for one problem, which decides each pass at its first call.

    ``names`` are the backends that take the problem, in the order that the rule for determinism prefers them.
    """

    def __init__(self, problem: Problem, names: Sequence[str]) -> None:
        self._problem, self._names = problem, names
        # Where nothing may be tried, masked is the one backend that needs no compiler.
        self._untried = Plan.of("masked" if "masked" in names else names[0])
        self._decisions: dict[tuple[Passes, tuple[bool, ...]], Decision] = {}
        self._calls: collections.Counter[Passes] = collections.Counter()

    def forward(
        self, problem: Problem, x: Tensor, w: Tensor, radius: Tensor, bias: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        decision = self.decide(FORWARD, lambda: Call(x, w, radius, scale, bias))
        return _current_plan(decision).forward(problem, x, w, radius, bias, scale)

    def backward(
        self, problem: Problem, dy: Tensor, x: Tensor, w: Tensor, radius: Tensor, scale: Tensor | None, needs: Needs
    ) -> Gradients:
        passes = GRADIENTS[0 if needs[0] else 1 : 2 if needs[1] else 1]
        plan = self._untried
        if passes:
            plan = _current_plan(self.decide(passes, lambda: Call(x, w, radius, scale, None, dy, needs[2])))
        return plan.backward(problem, dy, x, w, radius, scale, needs)

    def decide(self, passes: Passes, call: Callable[[], Call], at_once: bool = False) -> Decision:
        """Return the decision for these passes under torch's present flags, making it if it is due or ``at_once``."""
        flags = _flags()
        decision = self._decisions.get((passes, flags))
        if decision is not None:
            return decision
        deterministic = flags[0]
        if not (deterministic or at_once or self._is_due(passes)):
            return Decision(self._untried, self._untried, "the rule for a layer with many shapes")
        with _one_contest, torch.cuda.device(self._problem.device), torch.no_grad():
            key = self._key(passes, flags)
            stored = None if deterministic else _read(key)
            if torch.cuda.is_current_stream_capturing():  # A trial would become part of the graph.
                return stored or Decision(self._untried, self._untried, "the rule for capture with no warm-up")
            run = functools.partial(self._try, self._at_tuning_rate(call()))
            contest = Contest(self._problem, self._names, run)
            if deterministic:
                decision = contest.by_rule(passes, "the rule under determinism")
            elif stored is not None and contest.confirms(stored, passes):
                decision = stored
            else:
                decision = contest.by_time(passes)
                if contest.lasting:
                    store.write(key, json.dumps(decision).encode())
        self._decisions[passes, flags] = decision
        return decision

    def _is_due(self, passes: Passes) -> bool:
        shapes = _prompt_shapes(self._problem._replace(batch=0, in_size=(0, 0), out_size=(0, 0)), tuple(self._names))
        if len(shapes) < PROMPT_SHAPES:
            shapes.add(self._problem)
        self._calls[passes] += 1
        return self._problem in shapes or self._calls[passes] >= RECURRING_CALLS

    def _at_tuning_rate(self, call: Call) -> Call:
        """A scheduled layer's first radii are all full, which says little about the rest of its training."""
        problem = self._problem
        if problem.tuning_rate is None:
            return call
        generator = torch.Generator("cpu").manual_seed(0)
        radius = sample_radius(call.radius.shape, problem.kernel_size, problem.tuning_rate, generator=generator)
        return call._replace(radius=(radius + problem.radius_offset).to(problem.device))

    def _try(self, call: Call, plan: Plan, passes: Passes) -> object:
        x, w, radius, scale, bias, dy, needs_bias = call
        if dy is None:
            return plan.forward(self._problem, x, w, radius, bias, scale)
        needs_weight = Pass.WEIGHT_GRADIENT in passes
        needs = (Pass.INPUT_GRADIENT in passes, needs_weight, needs_weight and needs_bias)
        return plan.backward(self._problem, dy, x, w, radius, scale, needs)

    def _key(self, passes: Passes, flags: tuple[bool, ...]) -> str:
        """Name everything that a timing depends on. Cards of one model share entries, as do a layer and `explain`."""
        problem = self._problem
        entrants = [(name, registry.load(name).variants(problem, which)) for name in self._names for which in passes]
        timed = problem._asdict() | {"device": torch.cuda.get_device_name(problem.device), "radius_offset": None}
        versions = (torch.__version__, torch.version.cuda, _source_digest())
        return repr(("choice", timed, passes, flags, entrants, versions))


@functools.lru_cache(maxsize=1024)
def _prompt_shapes(layer: Problem, names: tuple[str, ...]) -> set[Problem]:
    """Return the set, filled by its callers, of a layer's problems that are tuned at their first call."""
    return set()


def _flags() -> tuple[bool, ...]:
    """The flags that change which plan is right or fastest, determinism first.

    Every call reads them, and the properties of `torch.backends.cudnn` cost several times what these getters do.
    """
    return (
        torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_benchmark(),
        torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32",
    )


def _current_plan(decision: Decision) -> Plan:
    differ = decision.eager != decision.replayed
    return decision.replayed if differ and torch.cuda.is_current_stream_capturing() else decision.eager


def _read(key: str) -> Decision | None:
    data = store.read(key)
    if data is None:
        return None
    *plans, reason, notes = json.loads(data)
    eager, replayed = (Plan(*(Choice(*choice) for choice in plan)) for plan in plans)
    return Decision(eager, replayed, f"{reason}, read from the cache", tuple(map(tuple, notes)))


@functools.cache
def _source_digest() -> str:
    """Identify the backends' code, this file's format included: a change to any of it makes old timings stale."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in _sources())).hexdigest()


def _sources() -> list[Path]:
    walk = os.walk(Path(__file__).parent, followlinks=True)  # In a checkout the CUDA sources lie behind a link.
    return sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(SOURCE_SUFFIXES))
