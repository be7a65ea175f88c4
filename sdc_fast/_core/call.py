"""The way in for every function and layer. A call that has been met before costs one lookup."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast._compat import any_autocast, never_compiled
from sdc_fast._core import memo, ranks
from sdc_fast._core.arguments import autocast_dtype, describe_call, settle, with_flags
from sdc_fast._core.autograd import differentiable, gradients_wanted
from sdc_fast._core.gate import signature
from sdc_fast._core.levels import RingTable, rings_of_taps, whole_kernel
from sdc_fast._core.passes import Passes
from sdc_fast._core.problem import Problem, Settings, Sizes
from sdc_fast._core.watchers import is_traced, needs_plain_ops
from sdc_fast._dispatch import select
from sdc_fast.backends import aten, masked
from sdc_fast.backends.base import Forward, Pass
from sdc_fast.rings import scale_dtype

# `convolve` without its last argument.
Bound = Callable[[Tensor, Tensor, Tensor | None, Any, Any], Tensor]


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    levels: Tensor | None,
    rings: RingTable | None,
    settings: tuple[Any, ...],
) -> Tensor:
    """Convolve in one to three dimensions, with the checks and the autocast of torch's convolutions.

    Args:
        levels: See `sdc_fast._core.levels`. None, and None for ``rings``, keeps the whole kernel. That is torch's plain
            convolution wherever no kernel of ours runs.
        settings: The fields of `Settings`, hashable, with one stride for each axis. They are checked when a call is
            first met.
    """
    if is_traced():
        return _bind(input, weight, bias, levels, rings, settings)[0](input, weight, bias, levels, rings)
    return _convolve_eagerly(input, weight, bias, levels, rings, settings)


@never_compiled
def _convolve_eagerly(
    input: Tensor, weight: Tensor, bias: Tensor | None, levels: Any, rings: Any, settings: tuple[Any, ...]
) -> Tensor:
    key = (
        settings,
        signature(input),
        signature(weight),
        None if bias is None else signature(bias),
        None if levels is None else (type(levels), levels.shape, rings.values.dtype),
        gradients_wanted(input, weight, bias),
        any_autocast() and autocast_dtype(input.device.type),
        memo.flags(input),
    )
    bound = memo.find(key) or memo.keep(key, *_bind(input, weight, bias, levels, rings, settings))
    return bound(input, weight, bias, levels, rings)


def _bind(
    input: Tensor, weight: Tensor, bias: Tensor | None, levels: Tensor | None, rings: RingTable | None, raw: Any
) -> tuple[Bound, int | None]:
    """Check and plan a call. Return the function that runs it, and how many calls that `Plan.lasts`."""
    settings = settle(len(raw[0]), *raw)
    table = None if rings is None else rings.values
    watched = needs_plain_ops(settings.backend, input, weight, bias, levels, table)
    if watched and levels is None:
        return _torchs_own(settings), None
    problem, uneven = describe_call(input, weight, bias, levels, settings)
    planar, needs = ranks.planar(problem), gradients_wanted(input, weight, bias)
    if problem.rank == 3:
        needs = (needs[0], needs[1], False)
    kernels, variant, lasts = None, masked.variants(problem, Pass.FORWARD)[0], None
    if watched:
        pass
    elif torch.compiler.is_compiling():
        from sdc_fast._core import compile

        kernels = compile.operator_or_none(settings.backend, planar, needs)
    else:
        for kernel_size in (problem.kernel_size, planar.kernel_size):
            rings_of_taps(kernel_size, problem.device, keep=True)
        planar = with_flags(planar)
        radii = None if levels is None or rings is None or problem.rank != 2 else (levels, rings)
        plan = select.select(settings.backend, planar, needs, radii)
        lasts = plan.lasts
        if not plan.plain:
            kernels = differentiable(Passes(settings.backend, planar, needs, plan))
        elif problem.rank < 3:
            variant = plan.choices[Pass.FORWARD].variant
    if kernels is None and problem.whole and not aten.needs_channels_first(problem):
        return _torchs_own(settings), lasts
    run = masked.plan_forward(problem, variant) if kernels is None else ranks.lift(problem, kernels)
    return _adapt(run, problem, uneven, input, weight, bias, levels, rings, kernels is not None), lasts


def _torchs_own(settings: Settings) -> Bound:
    convolution, options = masked.CONVOLUTIONS[len(settings.stride) - 1], settings[:4]
    return lambda input, weight, bias, levels, rings: convolution(input, weight, bias, *options)


def _adapt(
    run: Forward,
    problem: Problem,
    uneven: Sizes,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    levels: Tensor | None,
    rings: RingTable | None,
    on_kernels: bool,
) -> Bound:
    """Put in front of ``run`` the steps that make such operands the problem's. The usual call needs none."""
    dtype = problem.dtype
    if levels is None or rings is None:
        run = _with_whole_kernel(run, problem)
    elif rings.values.dtype != scale_dtype(dtype) or (levels.dim() > weight.dim() and problem.batch == 1):
        run = _with_plain_levels(run, problem)
    if input.dtype != dtype or weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
        run = _with_casts(run, dtype, on_kernels)
    if max(uneven):
        run = _with_padding(run, [amount for more in reversed(uneven) for amount in (0, more)])
    return _unbatched(run) if input.dim() < weight.dim() else run


def _with_whole_kernel(run: Forward, problem: Problem) -> Bound:
    description = (problem.out_channels, problem.kernel_size, problem.dtype, problem.device)
    if is_traced() or (problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return lambda x, w, bias, levels, rings: run(x, w, bias, *whole_kernel(*description))
    whole_levels, whole_rings = whole_kernel(*description)
    return lambda x, w, bias, levels, rings: run(x, w, bias, whole_levels, whole_rings)


def _with_plain_levels(run: Forward, problem: Problem) -> Bound:
    """Serve levels for each sample of a batch of one, and a table that was made for another dtype."""

    def adapted(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
        if rings.values.dtype != scale_dtype(problem.dtype):
            rings = RingTable(rings.values.to(scale_dtype(problem.dtype)), rings.scaled)
        return run(x, w, bias, levels[0] if levels.dim() > w.dim() and problem.batch == 1 else levels, rings)

    return adapted


def _with_casts(run: Forward, dtype: torch.dtype, cast_weight: bool) -> Bound:
    """Apply autocast. `masked` narrows the weight itself, after scaling it."""
    return lambda x, w, bias, levels, rings: run(
        x.to(dtype), w.to(dtype) if cast_weight else w, None if bias is None else bias.to(dtype), levels, rings
    )


def _with_padding(run: Forward, amounts: list[int]) -> Bound:
    return lambda x, w, bias, levels, rings: run(F.pad(x, amounts), w, bias, levels, rings)


def _unbatched(run: Forward) -> Bound:
    return lambda x, w, bias, levels, rings: run(x.unsqueeze(0), w, bias, levels, rings).squeeze(0)
