"""The C++ kernels of csrc/cpu: direct, Winograd and depthwise. They compute in float32."""

import math

from torch import Tensor

from sdc_fast._core.problem import Problem
from sdc_fast.backends import _unported
from sdc_fast.backends.base import Gradients, Needs, Pass, Picks
from sdc_fast.backends.cpu import launch
from sdc_fast.backends.cpu.rule import pays, variants

__all__ = ["backward", "forward", "pays", "refusal", "variants"]


def refusal(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return f"it needs CPU tensors, and these are on {problem.device}"
    if problem.dtype not in launch.DTYPES:
        return f"it takes float32, bfloat16 and float16, not {problem.dtype}"
    if problem.per not in launch.PERS:
        return "the radius varies by sample and by connection at once"
    padded = math.prod(size + 2 * padding for size, padding in zip(problem.in_size, problem.padding, strict=True))
    if padded > 16 * (math.prod(problem.in_size) + math.prod(problem.out_size)) + 2**16:
        return "the padding dwarfs the input and the output, and the kernels would hold it in memory"
    try:
        launch.entry_point()
    except ImportError as error:
        return f"its C++ extension is missing ({error}); reinstall sdc_fast with a C++17 compiler that has OpenMP"
    return None


def forward(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    variant: str | None = None,
) -> Tensor:
    y, w = problem.empty(problem.output_shape), launch.evenly_spaced(w)
    launch.run(problem, variant or variants(problem, Pass.FORWARD)[0], radius, scale, x, y, w, bias)
    return y


def backward(
    problem: Problem,
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    radius: Tensor,
    scale: Tensor | None,
    needs: Needs,
    picks: Picks = (None, None),
) -> Gradients:
    for_dx = picks[0] or variants(problem, Pass.INPUT_GRADIENT)[0]
    for_dw = picks[1] or variants(problem, Pass.WEIGHT_GRADIENT)[0]
    w = launch.evenly_spaced(w)
    dx = problem.empty(x.shape) if needs[0] else None
    dw = problem.empty(w.shape) if needs[1] else None
    fused_dbias = dy.new_empty(problem.out_channels) if needs[1] and needs[2] and for_dw == "depthwise" else None
    if needs[1]:
        launch.run(problem, for_dw, radius, scale, x, dy, w, None, dx if for_dx == for_dw else None, dw, fused_dbias)
    if needs[0] and not (needs[1] and for_dx == for_dw):
        launch.run(problem, for_dx, radius, scale, x, dy, w, None, dx)
    return dx, dw, dy.sum((0, 2, 3)) if needs[2] and fused_dbias is None else fused_dbias


plan_forward, plan_backward = _unported.plans(forward, backward)
