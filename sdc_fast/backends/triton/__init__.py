"""Triton kernels for NVIDIA GPUs of compute capability 8.0 and up. Triton is imported at the first problem."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Backward, Forward, Needs, Pass, Picks
from sdc_fast.backends.triton import device, launch, plans
from sdc_fast.backends.triton.launch import Kernel, Program
from sdc_fast.backends.triton.planner import Planner


def refusal(problem: Problem) -> str | None:
    if problem.per == "both":
        return "its kernels take radii that vary by sample or by connection, but not by both"
    return device.refusal(problem.device, problem.dtype)


def variants(problem: Problem, which: Pass) -> Sequence[str]:
    return tuple(plans.offers(problem, which))


def any_size_variant(problem: Problem, which: Pass) -> str:
    """Name the variant that a new batch or image size does not compile again."""
    return plans.any_size(problem, which).name


def plan_forward(problem: Problem, variant: str) -> Forward:
    return _on_its_device(problem, lambda planner: plans.forward(planner, variant))


def plan_backward(problem: Problem, picks: Picks, needs: Needs) -> Backward:
    return _on_its_device(problem, lambda planner: plans.backward(planner, picks, needs))


def compilers() -> str:
    """Name the versions of Triton and of the assembler that it runs for the current GPU."""
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (8, 0)
    return f"Triton {triton.__version__}, ptxas {get_ptxas(10 * major + minor).version}"


def programs(problem: Problem, which: Pass, variant: str) -> Sequence[Program]:
    """List the compilations that a pass needs when it runs alone. Nothing is compiled."""
    found = []

    def note(program: Program) -> Kernel:
        found.append(program)
        return Kernel()

    planner = Planner(problem, note)
    if which == Pass.FORWARD:
        plans.forward(planner, variant)
    else:
        of_weight = which == Pass.WEIGHT_GRADIENT
        plans.backward(planner, (variant, variant), (not of_weight, of_weight, of_weight and problem.bias))
    return found


def precompile(program: Program) -> None:
    """Compile a program into Triton's disk cache. It takes no GPU, and is safe in threads and worker processes."""
    launch.compile_program(program)


def _on_its_device(problem: Problem, plan: Callable[[Planner], Callable[..., Any]]) -> Callable[..., Any]:
    """Plan a pass. Kernels load and start on the current device, so with several GPUs both steps first switch to it."""
    planner = Planner(problem, functools.partial(launch.load, problem.device))
    if problem.device.type != "cuda" or torch.cuda.device_count() == 1:
        return plan(planner)
    index = problem.device.index
    with torch.cuda.device(index):
        run = plan(planner)

    def switched(*operands: Any) -> Any:
        with torch.cuda.device(index):
            return run(*operands)

    return switched
