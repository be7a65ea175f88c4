"""1-D and 3-D convolutions on a GPU backend's 2-D kernels.

1-D is 2-D with a height of 1. 3-D is a sum over the depth taps of 2-D convolutions, with all slices as one batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdc_fast._core.levels import RingTable
from sdc_fast._core.problem import Problem
from sdc_fast.backends.base import Backward, Forward, Gradients, Needs, Pass, Picks, ceil_div
from sdc_fast.rings import scale_dtype


class AnyRank:
    """A `Backend` for every rank, made from a module that takes 2-D problems. Other attributes are the module's."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def refusal(self, problem: Problem) -> str | None:
        return self._module.refusal(planar(problem))

    def variants(self, problem: Problem, which: Pass) -> Sequence[str]:
        return self._module.variants(planar(problem), which)

    def programs(self, problem: Problem, which: Pass, variant: str) -> Any:
        return self._module.programs(planar(problem), which, variant)

    def any_size_variant(self, problem: Problem, which: Pass) -> Any:
        return self._module.any_size_variant(planar(problem), which)

    def plan_forward(self, problem: Problem, variant: str) -> Forward:
        forward = self._module.plan_forward(planar(problem), variant)
        if problem.rank == 2:
            return forward
        return _row_forward(forward) if problem.rank == 1 else _Slices(problem).forward(forward)

    def plan_backward(self, problem: Problem, picks: Picks, needs: Needs) -> Backward:
        if problem.rank == 3:
            return _Slices(problem).backward(self._module.plan_backward(planar(problem), picks, (*needs[:2], False)))
        backward = self._module.plan_backward(planar(problem), picks, needs)
        return backward if problem.rank == 2 else _row_backward(backward)


def planar(problem: Problem) -> Problem:
    """Return the 2-D problem that kernels run for this one."""
    p = problem
    if p.rank == 2:
        return p
    # Each field's value along an axis that does nothing.
    idle = {"in_size": 1, "out_size": 1, "kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
    fields: dict[str, Any] = {name: (value, *getattr(p, name))[-2:] for name, value in idle.items()}
    return p._replace(**fields) if p.rank == 1 else p._replace(**fields, batch=p.batch * p.out_size[0], bias=False)


def _row_forward(forward: Forward) -> Forward:
    # Squeezing in place keeps a result from being a view, which autograd would not let its user write to.
    return lambda x, w, bias, levels, rings: forward(
        x.unsqueeze(2), w.unsqueeze(2), bias, levels.unsqueeze(-1), rings
    ).squeeze_(2)


def _row_backward(backward: Backward) -> Backward:
    def run(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
        dx, dw, db = backward(dy.unsqueeze(2), x.unsqueeze(2), w.unsqueeze(2), levels.unsqueeze(-1), rings)
        return None if dx is None else dx.squeeze_(2), None if dw is None else dw.squeeze_(2), db

    return run


class _Slices:
    """A 3-D problem's passes. Slices are stacked depth first, so that those of each depth tap are one run of memory."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._sum_dtype = problem, scale_dtype(problem.dtype)
        self._depth, self._out_depth, taps, self._stride, self._padding, dilation = (
            sizes[0]
            for sizes in (
                problem.in_size,
                problem.out_size,
                problem.kernel_size,
                problem.stride,
                problem.padding,
                problem.dilation,
            )
        )
        # The first slice of the padded input that each depth tap reads.
        self._starts = range(0, taps * dilation, dilation)

    def forward(self, convolve: Forward) -> Forward:
        problem = self._problem

        def run(x: Tensor, w: Tensor, bias: Tensor | None, levels: Tensor, rings: RingTable) -> Tensor:
            by_tap = self._by_tap(x, w, levels, rings)
            parts = (convolve(slices, kernel, None, each, table) for slices, kernel, each, table in by_tap)
            total = next(parts).to(self._sum_dtype)
            for part in parts:
                total += part
            y = problem.empty(problem.output_shape)
            if bias is None:
                return y.copy_(self._unstack(total))
            return torch.add(self._unstack(total), bias[:, None, None, None], out=y)

        return run

    def backward(self, differentiate: Backward) -> Backward:
        problem = self._problem

        def run(dy: Tensor, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable) -> Gradients:
            dy, dx, dw = self._stack(dy, 0).flatten(0, 1), None, None
            for tap, operands in enumerate(self._by_tap(x, w, levels, rings)):
                dx_part, dw_part, _ = differentiate(dy, *operands)
                if dx_part is not None:
                    if dx is None:
                        dx = problem._replace(dtype=self._sum_dtype).empty(problem.input_shape).zero_()
                    outputs, inputs = self._overlap(self._starts[tap])
                    dx[:, :, inputs].add_(self._unstack(dx_part)[:, :, outputs])
                if dw_part is not None:
                    dw = problem.empty(problem.weight_shape) if dw is None else dw
                    dw[:, :, tap].copy_(dw_part)
            return None if dx is None else dx.to(problem.dtype), dw, None

        return run

    def _by_tap(
        self, x: Tensor, w: Tensor, levels: Tensor, rings: RingTable
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, RingTable]]:
        """Yield the 2-D input, weight, levels and ring table of each depth tap."""
        slices, levels = self._stack(x, self._padding), levels[..., 0]
        if self._problem.per in ("sample", "both"):
            levels = levels.repeat(self._out_depth, 1, 1, 1, 1)
        # From the centre of a slice outwards along its longer side, taps lie in each of its rings in turn. Their
        # cutoffs and factors are those of their 3-D rings, so a filter whose radius is below the slice's has no taps.
        _, height, width = self._problem.kernel_size
        line = (
            (..., slice(height // 2, None), width // 2)
            if height > width
            else (..., height // 2, slice(width // 2, None))
        )
        tables = torch.stack([values[line] for values in rings.by_tap(self._problem.kernel_size)], 1)
        span = (self._out_depth - 1) * self._stride + 1
        for start, kernel, table in zip(self._starts, w.unbind(2), tables, strict=True):
            yield (
                slices[start : start + span : self._stride].flatten(0, 1),
                kernel,
                levels,
                RingTable(table, rings.scaled),
            )

    def _stack(self, maps: Tensor, padding: int) -> Tensor:
        """Return (N, C, D, H, W) as (D, N, C, H, W), between slices of zeros, with D and N in that order in memory."""
        batch, channels, depth, *size = maps.shape
        by_depth = maps.permute(2, 0, 1, 3, 4)
        if batch == 1 and not padding:
            return by_depth
        stacked = (
            planar(self._problem).empty(((depth + 2 * padding) * batch, channels, *size)).unflatten(0, (-1, batch))
        )
        stacked[padding : padding + depth].copy_(by_depth)
        if padding:
            stacked[:padding].zero_()
            stacked[-padding:].zero_()
        return stacked

    def _unstack(self, slices: Tensor) -> Tensor:
        return slices.unflatten(0, (self._out_depth, -1)).permute(1, 2, 0, 3, 4)

    def _overlap(self, start: int) -> tuple[slice, slice]:
        """Return the output slices for which a depth tap reads no padding, and the input slices that it reads."""
        offset = start - self._padding
        first = max(ceil_div(-offset, self._stride), 0)
        count = max(min(ceil_div(self._depth - offset, self._stride), self._out_depth) - first, 0)
        source = first * self._stride + offset
        return slice(first, first + count), slice(source, source + count * self._stride, self._stride)
