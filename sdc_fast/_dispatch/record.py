"""What searches have found for one problem, and how that is kept on disk for later processes."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sdc_fast._core.problem import Problem
from sdc_fast._dispatch import cache, candidates
from sdc_fast._dispatch.candidates import Candidate, Combination
from sdc_fast._dispatch.timer import Timing
from sdc_fast.backends.base import Needs, Pass

SOURCE_SUFFIXES = (".py", ".cu", ".cuh")


class Winners(NamedTuple):
    eager: Combination
    captured: Combination
    # The best of the steps that need no new compilation for another image size. It may be empty.
    any_size: Combination


@dataclasses.dataclass
class Record:
    """A candidate that is neither timed nor wrong is still to be tried: time or memory ran out, or it failed to run."""

    passes: dict[Candidate, Timing] = dataclasses.field(default_factory=dict)
    steps: dict[Combination, Timing] = dataclasses.field(default_factory=dict)
    wrong: dict[Combination, str] = dataclasses.field(default_factory=dict)

    def winners(self, problem: Problem) -> Winners:
        eager = candidates.best_for_eager(self.steps)
        any_size = {
            step: timing
            for step, timing in self.steps.items()
            if all(candidates.serves_any_size(problem, candidate) for candidate in step)
        }
        return Winners(
            eager,
            candidates.best_for_capture(self.steps, eager),
            candidates.best_for_eager(any_size) if any_size else (),
        )

    def encode(self) -> bytes:
        return json.dumps([list(table.items()) for table in (self.passes, self.steps, self.wrong)]).encode()


def read(key: str) -> Record:
    def candidate(fields: Any) -> Candidate:
        return Candidate(Pass(fields[0]), *fields[1:])

    passes, steps, wrong = json.loads(cache.read(key) or Record().encode())
    return Record(
        {candidate(each): Timing(*timing) for each, timing in passes},
        {tuple(map(candidate, step)): Timing(*timing) for step, timing in steps},
        {tuple(map(candidate, combination)): fault for combination, fault in wrong},
    )


def key_for(names: Sequence[str], problem: Problem, needs: Needs, flags: Sequence[bool]) -> str:
    """Name everything that a check or a timing depends on. Cards of one model share their records."""
    card = torch.cuda.get_device_properties(problem.device)
    timed = problem._asdict() | {"device": (card.name, card.multi_processor_count)}
    compilers = [candidates.backend_of(name).compilers() for name in names if name != "masked"]
    versions = (torch.__version__, torch.version.cuda, compilers, _source_digest())
    return repr(("record", timed, needs, flags, candidates.in_turns(names, problem, list(Pass)), versions))


@functools.cache
def _source_digest() -> str:
    """Identify the kernels, the code around them and this file's format."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources())).hexdigest()


def sources() -> list[Path]:
    package = Path(__file__).parents[1]
    # A wheel holds the CUDA sources inside the package, and a clone beside it.
    folders = (package / "_core", package / "_dispatch", package / "backends", package.parent / "csrc" / "cuda")
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in SOURCE_SUFFIXES)
