"""The way in for every function and layer. A call that has been met before costs one lookup."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdc_fast._compat import any_autocast, matcher, never_compiled
from sdc_fast._core import memo
from sdc_fast._core.arguments import autocast_dtype, describe_call, settle, with_flags
from sdc_fast._core.autograd import differentiable, gradients_wanted
from sdc_fast._core.levels import RingTable, is_capturing, rings_of_taps, whole_kernel
from sdc_fast._core.passes import Passes, radius_gates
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
            convolution wherever no kernel of ours runs, and wherever something is watching, whatever the backend.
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
    return lookup(input, weight, bias, levels, rings, settings)(input, weight, bias, levels, rings)


def lookup(
    input: Tensor, weight: Tensor, bias: Tensor | None, levels: Any, rings: Any, settings: tuple[Any, ...]
) -> Bound:
    """Return the function that runs an eager call, and plan it if no such call has been met."""
    if input is weight:  # A matcher takes each tensor once.
        input = input.view_as(input)
    tensors: tuple[Tensor, ...] = (input, weight) if bias is None else (input, weight, bias)
    if levels is not None:
        tensors += (levels, rings.values)
    autocast = any_autocast() and autocast_dtype(input.device.type)
    key = (
        settings,
        input.shape,
        input.stride(),
        weight.shape,
        len(tensors),
        torch.is_grad_enabled(),
        autocast,
        memo.flags(input),
    )
    for matches, bound in memo.find(key, ()):
        if matches(*tensors):
            return bound
    return memo.keep(key, matcher(*tensors), *_bind(input, weight, bias, levels, rings, settings))


def _bind(
    input: Tensor, weight: Tensor, bias: Tensor | None, levels: Tensor | None, rings: RingTable | None, raw: Any
) -> tuple[Bound, int | None]:
    """Check and plan a call. Return the function that runs it, and how many calls that `Plan.lasts`."""
    settings = settle(len(raw[0]), *raw)
    table = None if rings is None else rings.values
    watched = needs_plain_ops("auto" if levels is None else settings.backend, input, weight, bias, levels, table)
    if watched and levels is None:
        return _torchs_own(settings), None
    try:
        problem, uneven = describe_call(input, weight, bias, levels, settings)
    except RuntimeError:
        if levels is not None or settings.backend != "auto":
            raise
        return _torchs_own(settings), None  # It takes more dtypes than we do, and has its own errors for the rest.
    needs = gradients_wanted(input, weight, bias)
    kernels, mask, variant, lasts = None, None, masked.variants(problem, Pass.FORWARD)[0], None
    if torch.compiler.is_dynamo_compiling() and not watched:
        from sdc_fast._core import compile

        kernels = compile.operator_or_none(settings.backend, problem, needs, input)
    elif not watched:
        rings_of_taps(problem.kernel_size, problem.device, keep=True)
        problem = with_flags(problem)
        radii = None if levels is None or rings is None else (levels, rings)
        plan = select.select(settings.backend, problem, needs, radii)
        variant, lasts = plan.choices[Pass.FORWARD].variant, plan.lasts
        kernels = None if plan.plain else differentiable(Passes(settings.backend, problem, needs, plan))
        mask = select.native_mask(problem, weight.dtype) if plan.plain else None
    if kernels is None and problem.whole and not aten.is_faulty(problem, needs):
        return _torchs_own(settings), lasts
    run = masked.plan_forward(problem, variant, mask) if kernels is None else kernels
    if (kernels is not None or mask is not None) and levels is not None and table is not None and not is_traced():
        run = _with_gated_radii(run, problem, levels, table.to(scale_dtype(problem.dtype)))
    return _adapt(run, problem, uneven, input, weight, bias, rings, kernels is not None), lasts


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
    rings: RingTable | None,
    on_kernels: bool,
) -> Bound:
    """Put in front of ``run`` the steps that make such operands the problem's. The usual call needs none."""
    dtype = problem.dtype
    if rings is None:
        run = _with_whole_kernel(run, problem)
    elif rings.values.dtype != scale_dtype(dtype):
        run = _with_table_in(run, scale_dtype(dtype))
    if input.dtype != dtype or weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
        run = _with_casts(run, dtype, on_kernels)
    if max(uneven):
        run = _with_padding(run, [amount for more in reversed(uneven) for amount in (0, more)])
    return _unbatched(run) if input.dim() < weight.dim() else run


def _with_whole_kernel(run: Forward, problem: Problem) -> Bound:
    description = (problem.out_channels, problem.kernel_size, problem.dtype, problem.device)
    if is_traced() or is_capturing(problem.device):
        return lambda x, w, bias, levels, rings: run(x, w, bias, *whole_kernel(*description))
    whole_levels, whole_rings = whole_kernel(*description)
    return lambda x, w, bias, levels, rings: run(x, w, bias, whole_levels, whole_rings)


def _with_gated_radii(run: Forward, problem: Problem, levels: Tensor, table: Tensor) -> Bound:
    """Radii that pass their gates untouched need not be looked at again, since the lookup matches their kind."""
    admit_levels, admit_table = radius_gates(problem)
    if admit_levels(levels).contiguous() is levels and admit_table(table).contiguous() is table:
        return run
    return lambda x, w, bias, levels, rings: run(
        x, w, bias, admit_levels(levels).contiguous(), RingTable(admit_table(rings.values).contiguous(), rings.scaled)
    )


def _with_table_in(run: Forward, dtype: torch.dtype) -> Bound:
    """Serve a layer whose weight changed its dtype without the layer's knowledge."""
    return lambda x, w, bias, levels, rings: run(x, w, bias, levels, RingTable(rings.values.to(dtype), rings.scaled))


def _with_casts(run: Forward, dtype: torch.dtype, cast_weight: bool) -> Bound:
    """Apply autocast. `masked` narrows the weight itself, after scaling it."""
    return lambda x, w, bias, levels, rings: run(
        x.to(dtype), w.to(dtype) if cast_weight else w, None if bias is None else bias.to(dtype), levels, rings
    )


def _with_padding(run: Forward, amounts: list[int]) -> Bound:
    return lambda x, w, bias, levels, rings: run(F.pad(x, amounts), w, bias, levels, rings)


def _unbatched(run: Forward) -> Bound:
    return lambda x, w, bias, levels, rings: run(x.unsqueeze(0), w, bias, levels, rings).squeeze(0)
