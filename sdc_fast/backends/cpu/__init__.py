"""The C++ kernels of csrc/cpu: direct, Winograd, depthwise and FFT. They add in float32."""

import math

from sdc_fast._core.problem import Problem
from sdc_fast.backends.cpu import launch
from sdc_fast.backends.cpu.launch import plan_backward, plan_forward
from sdc_fast.backends.cpu.rule import pays, variants

__all__ = ["pays", "plan_backward", "plan_forward", "refusal", "variants"]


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
        launch.extension()
    except ImportError as error:
        return f"its C++ extension is missing ({error}); reinstall sdc_fast with a C++17 compiler that has OpenMP"
    return None
