"""From a backend's name to a plan: by a fixed rule on a CPU, and through `autotune` on a GPU."""

import functools
import importlib
import os
import warnings
from pathlib import Path
from typing import Protocol, cast

import torch

from sdc_fast import backends
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch.plan import Decision, Plan, Radii, bind, first_choices
from sdc_fast.backends.base import Needs, Pass
from sdc_fast.backends.masked import Mask

# The backends that `auto` weighs against masked, each with the type of device on which it does so.
DEVICE_TYPES = {"triton": "cuda", "cuda": "cuda", "fft": "cuda", "cpu": "cpu"}
TUNED_DEVICE_TYPE = "cuda"


class _Ruled(Protocol):
    def pays(self, problem: Problem, needs: Needs) -> bool: ...


def select(name: str, problem: Problem, needs: Needs, radii: Radii | None = None) -> Plan:
    """Return the plan for a forward pass and the gradients in ``needs``, or raise the named backend's refusal.

    The caller keeps it, under torch's present flags. ``radii`` are the call's own levels and table, if there is a call.
    """
    decision = decide(name, problem, needs, radii)
    return bind(problem, decision.choices, needs)._replace(lasts=decision.lasts)


def decide(name: str, problem: Problem, needs: Needs, radii: Radii | None = None, patient: bool = False) -> Decision:
    """Choose a backend and a variant for each pass. A ``patient`` caller lifts the limits on tuning time."""
    names = candidates(name, problem)
    if problem.batch == 0:
        return Decision(first_choices("masked", problem), "the batch is empty")
    one_way = names == ["masked"] and len(backends.load("masked").variants(problem, Pass.FORWARD)) == 1
    if problem.device.type == TUNED_DEVICE_TYPE and not one_way:
        from sdc_fast._dispatch import autotune  # It runs steps through the core, which imports this module.

        return autotune.decide(names, problem, needs, radii, patient)
    if len(names) == 1:
        return Decision(first_choices(names[0], problem), "the only candidate")
    pays = cast(_Ruled, backends.load("cpu")).pays(problem, needs)
    return Decision(first_choices("cpu" if pays else "masked", problem), "the rule for the CPU")


def native_mask(problem: Problem, weight_dtype: torch.dtype) -> Mask | None:
    """Return the CPU extension's way to mask a weight for `masked`, or None if it may not or cannot do that."""
    if problem.device.type != "cpu" or problem.per == "sample" or problem.whole or "cpu" in _disabled():
        return None
    if backends.load("cpu").refusal(problem):
        return None
    from sdc_fast.backends.cpu import mask

    return mask.plan(problem, weight_dtype)


def candidates(name: str, problem: Problem) -> list[str]:
    """Return the backends that may serve. For `auto`, masked is the last."""
    if name == "auto":
        out = declined(problem)
        return [*(each for each in DEVICE_TYPES if each not in out), "masked"]
    reason = backends.load(name).refusal(problem)
    if reason is not None:
        raise RuntimeError(f"backend={name!r} cannot run this convolution: {reason}")
    return [name]


def declined(problem: Problem) -> dict[str, str]:
    """Say why each backend that is no candidate for `auto` is not."""
    disabled, reasons = _disabled(), {}
    for name, device_type in DEVICE_TYPES.items():
        # The backend is asked last, so that a CPU run imports no GPU toolchain and a disabled one is not touched.
        if problem.device.type != device_type:
            reasons[name] = f"auto uses it only for {device_type} tensors"
        elif name in disabled:
            reasons[name] = "SDC_FAST_DISABLE names it"
        elif (refusal := backends.load(name).refusal(problem)) is not None:
            reasons[name] = refusal
            if name == "cpu":
                _warn_of_a_missing_extension()
    return reasons


def _disabled() -> list[str]:
    names = os.environ.get("SDC_FAST_DISABLE", "").replace(",", " ").split()
    if unknown := [name for name in names if name not in DEVICE_TYPES]:
        raise ValueError(f"SDC_FAST_DISABLE takes names among {tuple(DEVICE_TYPES)}, got {unknown[0]!r}")
    return names


@functools.cache
def _warn_of_a_missing_extension() -> None:
    try:
        importlib.import_module("sdc_fast.backends.cpu.launch").extension()
    except ImportError as error:
        root = Path(__file__).parents[2]
        remedy = (
            f"sdc_fast was imported from the source tree {root}, which hides any installed copy: run from another "
            "folder, or build it there with `pip install -e .`"
            if (root / "csrc" / "cpu").is_dir()
            else "Reinstall sdc_fast with a C++17 compiler that has OpenMP"
        )
        message = f"sdc_fast's C++ extension is missing ({error}), so CPU convolutions are no faster than torch's."
        warnings.warn(f"{message} {remedy}.", RuntimeWarning, stacklevel=1)
