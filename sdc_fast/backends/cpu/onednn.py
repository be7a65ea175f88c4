"""The work of `masked`, which is nearly all oneDNN's. Each kind of layer has its own kernels there, and prices."""

import math

import torch

from sdc_fast._core.problem import Problem
from sdc_fast.backends import aten, masked
from sdc_fast.backends.base import Pass, ceil_div
from sdc_fast.backends.cpu.work import LARGEST_CACHE_BYTES, Work, is_ragged, measure


def has_narrow_products(problem: Problem) -> bool:
    """Say whether oneDNN multiplies in the problem's 16-bit dtype. Our kernels widen it to float32."""
    return problem.dtype != torch.float32 and not aten.needs_float32(problem)


def _is_small(p: Problem) -> bool:
    """Say whether torch keeps one small image from oneDNN, for a matrix product of its own. It ignores a third axis."""
    small = p.batch == p.groups == 1 and p.in_channels * math.prod(p.in_size[:2]) <= 20480
    return small and min(p.kernel_size[-2:]) <= 3 and not has_narrow_products(p)


def kind(problem: Problem) -> str:
    """Name the set of prices for the problem."""
    p = problem
    if p.per == "sample":
        return f"masked per-sample {masked.variants(p, Pass.FORWARD)[0]}"
    if _is_small(p):
        return f"masked small{' 3-D' * (p.rank == 3)}"
    if p.group_channels == 1 < min(p.groups, p.group_filters):
        return "masked multiplied"  # A depthwise layer with several filters a channel.
    layer = "dense" if p.groups == 1 else "depthwise" if p.group_channels == p.group_filters == 1 else "grouped"
    if layer == "grouped" and p.taps == 1 and not (p.channels_last or has_narrow_products(p)):
        return "masked grouped pointwise"  # Matrix products on the planes as they lie, with nothing to unfold.
    layout = "3-D" if p.rank == 3 else "channels-last" if p.channels_last else "contiguous"
    return f"masked {layer} {layout}{' 16-bit' * (has_narrow_products(p) and (p.rank < 3 or p.groups == 1))}"


def counts(problem: Problem, lanes: int) -> dict[str, float]:
    p, w = problem, measure(problem, lanes)
    # Depthwise layers have groups in the lanes.
    share = ceil_div(p.groups, lanes) / p.groups if w.channels == 1 else 1
    elements = w.inputs * w.channels + w.outputs * w.filters
    rows, products = share * w.outputs / p.out_size[-1], share * w.reads * w.filters * w.channel_vectors
    return {
        "filter product": share * w.reads * w.channels * w.filter_vectors,
        "channel product": products,
        "strided product": products * (max(p.stride) > 1),
        "wide product": products * (p.kernel_size[-1] > 5),
        "ragged product": products * is_ragged(p, lanes),
        "padded product": share * w.reads * w.channel_vectors * w.filter_vectors * (lanes if w.channels > 4 else 0),
        "padding product": share * (w.outputs * p.taps - w.reads) * w.channels * w.filter_vectors,
        "run": share * w.reads * (w.channel_vectors + w.filter_vectors),
        "input": share * w.inputs * w.channel_vectors,
        "output": share * w.outputs * w.filter_vectors,
        # A dense or grouped layer's last, partial vector of each pixel is read or written under a mask.
        "partial input": w.inputs * (w.channels % lanes > 0) * (w.channels > 1),
        "partial output": w.outputs * (w.filters % lanes > 0) * (w.channels > 1),
        "ragged run": w.reads * is_ragged(p, lanes) * (w.channels > 1),
        "row": rows * (w.channel_vectors + w.filter_vectors),
        "row tap": rows * p.taps * w.channel_vectors * w.filter_vectors,
        "row weight": rows * p.taps * w.channels * w.filter_vectors,
        "image weight": p.batch * w.weights,
        "element": elements,
        # A 1x1 kernel is a matrix product, which has its own code.
        "spatial element": elements * (p.taps > 1),
        "spatial call": p.taps > 1,
        "reordered": elements * (not p.channels_last),
        "widening": elements * aten.needs_float32(p),
        "memory": w.uncached_maps,
        "far memory": max(elements * p.dtype.itemsize - LARGEST_CACHE_BYTES, 0),
        "weight": w.weights,
        "weight from memory": w.uncached_weights,
        "mask": w.weights * (not p.whole),
        "mask call": not p.whole,
        "group": share * p.groups,
        "call": 1,
        **_slow_paths(p, w, lanes),
    }


def _slow_paths(p: Problem, w: Work, lanes: int) -> dict[str, float]:
    """Where oneDNN has no kernel for a pass, it unfolds each group of each image and multiplies matrices."""
    dilated = any(gap > 1 < size for gap, size in zip(p.dilation, p.kernel_size, strict=True))
    # Its depthwise kernels take no more padding than the pixels that they hold in registers.
    padded = p.padding[-1] > min(6 if lanes > 8 else 4, p.out_size[-1])
    reasons = {
        "unfolded": True,
        "dilated": dilated,
        "padded": padded,
        "dilated, padded": dilated and padded,
        "wide": p.kernel_size[-1] > 3,
        "long stride": max(p.stride) > 2,
        "dilated, strided": dilated and max(p.stride) > 1,
        # It reorders planes into blocks of 4, 8 or 16 channels, and cannot fill up the last block of each group.
        "planes": not p.channels_last,
        "ragged planes": not p.channels_last and is_ragged(p, lanes),
        "unblocked planes": not p.channels_last and is_ragged(p, 4),
    }
    work = {"column": w.outputs * p.taps * w.channels, "matrix": p.batch * p.groups}
    return {f"{reason} {kind}": count * holds for reason, holds in reasons.items() for kind, count in work.items()}
