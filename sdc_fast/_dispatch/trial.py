"""Runs candidates on seeded random operands: to compare them with torch's convolution, and to time them.

A call's own operands would not do, since they may be zero or infinite. Use this with gradients enabled, and outside
autocast and every mode and hook.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sdc_fast._core.autograd import differentiable
from sdc_fast._core.levels import RingTable, level_shape, rate_table, whole_kernel
from sdc_fast._core.passes import Passes
from sdc_fast._core.problem import Problem
from sdc_fast._dispatch.candidates import Combination, as_choices, backend_of
from sdc_fast._dispatch.plan import Radii, bind, bind_backward, first_choices
from sdc_fast.backends.base import Needs, Pass, ceil_div
from sdc_fast.rings import scale_dtype

# The largest error, over the largest expected magnitude.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
TF32_TOLERANCE = 2e-3
# The operands' standard deviation. It keeps a sum of a billion products within float16's range.
SPREAD = 0.25
# See `_magnitude`. From this many sums on, simulated TF32 products stay within their tolerance without its help.
FEW_SUMS = 256
# A layer with fewer filters than radii is checked on several sets of radii, up to this many.
MAX_RADIUS_SETS = 8
# The float64 convolution takes as many samples at a time as have about this many elements in a map.
CHUNK_ELEMENTS = 2**23
# Candidates are timed at this rate if neither a layer nor a call says what the radii will be.
USUAL_RATE = 0.1
# Checks use other seeds: timing leaves right results in freed memory, which a faulty kernel might just leave be.
TIMING_SEED = 0

RESULT_NAMES = ("output", "input gradient", "weight gradient", "bias gradient")
# In the order of RESULT_NAMES, with None for what was not computed.
Results = list[Tensor | None]


class Trial:
    """One problem's operands. ``radii`` are a call's own, for timing."""

    def __init__(self, problem: Problem, needs: Needs, radii: Radii | None) -> None:
        self._problem, self._needs = problem, needs
        self._x, self._w = problem.empty(problem.input_shape), problem.empty(problem.weight_shape)
        self._bias = self._w.new_empty(problem.out_channels) if problem.bias else None
        self._dy = problem.empty(problem.output_shape) if any(needs) else self._x.new_empty(0)
        self._level_shape = level_shape(problem.per, problem.batch, problem.weight_shape)
        self._usual_radii = self._radii_for_timing(radii)
        self._expected: Results = []
        self._expected_seed: int | None = None
        self._expected_passes: set[Pass] = set()
        self._refill(TIMING_SEED)

    def passes(self, combination: Combination) -> Callable[[], object]:
        """Return a function that runs the forward pass alone, or gradients alone."""
        return functools.partial(self._bind(combination), *self._usual_radii)

    def step(self, combination: Combination) -> Callable[[], object]:
        """Return a function that runs a whole step through autograd, built as `sdc_fast._core.call` builds it."""
        problem, needs = self._problem, self._needs
        plan = bind(problem, as_choices(combination), needs)
        # The name matters only to higher derivatives, which must not come back to the tuner from here.
        convolve = plan.forward if plan.plain else differentiable(Passes("masked", problem, needs, plan))
        x, w, bias = (
            None if operand is None else operand.detach().requires_grad_(needed)
            for operand, needed in zip((self._x, self._w, self._bias), needs, strict=True)
        )
        assert x is not None and w is not None
        wanted = [operand for operand in (x, w, bias) if operand is not None and operand.requires_grad]

        def run() -> object:
            y = convolve(x, w, bias, *self._usual_radii)
            return torch.autograd.grad(y, wanted, self._dy) if wanted else y

        return run

    def comparisons(
        self, combinations: Sequence[Combination]
    ) -> Iterator[tuple[Combination, Callable[[], str | None]]]:
        """Yield, for each set of radii, each combination with a function that runs it and says what is wrong."""
        passes = {candidate.which for combination in combinations for candidate in combination}
        for seed, radii in enumerate(self._every_radius(), start=TIMING_SEED + 1):
            self._refill(seed)
            # float64 is slow on most cards, and a search comes back for its winner, so the last results are kept.
            if self._expected_seed != seed or not passes <= self._expected_passes:
                self._expected_seed, self._expected = None, []
                self._expected = self._negated_exact_results(passes, radii)
                self._expected_seed, self._expected_passes = seed, passes
            for combination in combinations:
                yield combination, functools.partial(self._compare, combination, radii)
        self._refill(TIMING_SEED)

    def _refill(self, seed: int) -> None:
        generator = torch.Generator(self._problem.device).manual_seed(seed)
        for operand in (self._x, self._w, self._bias, self._dy):
            if operand is not None:
                operand.normal_(0, SPREAD, generator=generator)

    def _needs_of(self, passes: set[Pass]) -> Needs:
        for_weight = Pass.WEIGHT_GRADIENT in passes
        return Pass.INPUT_GRADIENT in passes, for_weight, for_weight and self._needs[2]

    def _bind(self, combination: Combination) -> Callable[[Tensor, RingTable], Results]:
        problem, (which, name, variant) = self._problem, combination[0]
        if which == Pass.FORWARD:
            forward = backend_of(name).plan_forward(problem, variant)
            return lambda *radii: [forward(self._x, self._w, self._bias, *radii), None, None, None]
        needs = self._needs_of({candidate.which for candidate in combination})
        backward = bind_backward(problem, as_choices(combination), needs)
        return lambda *radii: [None, *backward(self._dy, self._x, self._w, *radii)]

    def _radii_for_timing(self, radii: Radii | None) -> Radii:
        """Prefer the layer's rate: a scheduled layer's first radii are all full, unlike the rest of its training."""
        p = self._problem
        if p.whole:
            return whole_kernel(p.out_channels, p.kernel_size, p.dtype, p.device)
        if radii is not None and p.tuning_rate is None:
            levels = radii[0].reshape(self._level_shape).clone(memory_format=torch.contiguous_format)
            table = radii[1].values.to(scale_dtype(p.dtype), memory_format=torch.contiguous_format, copy=True)
            return levels, RingTable(table, radii[1].scaled)
        levels = torch.rand(self._level_shape, dtype=torch.float32, generator=_host_generator()).to(p.device)
        return levels, rate_table(
            USUAL_RATE if p.tuning_rate is None else p.tuning_rate, p.outer_ring, p.dtype, p.device
        )

    def _every_radius(self) -> Iterator[Radii]:
        """Yield sets of radii that together hold each from -1 to R equally often, with a factor for each ring."""
        p = self._problem
        if p.whole:
            yield self._usual_radii
            return
        count, kinds = math.prod(self._level_shape), p.outer_ring + 2
        slots = count * min(ceil_div(kinds, count), MAX_RADIUS_SETS)
        live_rings = kinds - 1 - torch.arange(slots) * kinds // slots
        # Half stay in order, so that whole tiles of filters are cut alike, and half are shuffled, so that others mix.
        order = torch.cat((torch.arange(0, slots, 2), 2 * torch.randperm(slots // 2, generator=_host_generator()) + 1))
        rings = rate_table(0.5, p.outer_ring, p.dtype, p.device)
        # Each level is exactly the last cutoff that it reaches.
        levels = torch.nn.functional.pad(rings.values[0].float(), (1, 0))
        for each in live_rings[order].view(-1, *self._level_shape):
            yield levels[each.to(p.device)], rings

    def _negated_exact_results(self, passes: set[Pass], radii: Radii) -> Results:
        """Run torch's convolution in float64, since in float32 cuDNN's own error may exceed the tolerance.

        Maps are made a few samples at a time and kept in the problem's dtype, to spare memory. All results are negated,
        so that their memory, once freed, holds no right answer for a later kernel that fails to write its own.
        """
        p, needs, (levels, rings) = self._problem, self._needs_of(passes), radii
        by_sample = p.per in ("sample", "both")
        largest = max(self._x[0].numel(), math.prod(p.output_shape[1:]), by_sample * self._w.numel())
        samples = max(1, CHUNK_ELEMENTS // largest)
        w, bias = _widen(self._w), None if self._bias is None else _widen(self._bias)
        y = p.empty(p.output_shape) if Pass.FORWARD in passes else None
        dx = p.empty(p.input_shape) if needs[0] else None
        dw = torch.zeros_like(w) if needs[1] else None
        db = w.new_zeros(p.out_channels) if needs[2] else None
        for first in range(0, p.batch, samples):
            chunk = slice(first, first + samples)
            x, own_levels = _widen(self._x[chunk]), levels[chunk] if by_sample else levels
            exact = p._replace(batch=len(x), dtype=torch.float64, channels_last=False, tf32=False)
            plan = bind(exact, first_choices("masked", exact), needs)
            if y is not None:
                y[chunk] = plan.forward(x, w, bias, own_levels, rings).neg_()
            if any(needs):
                dx_part, *sums = plan.backward(_widen(self._dy[chunk]), x, w, own_levels, rings)
                if dx is not None and dx_part is not None:
                    dx[chunk] = dx_part.neg_()
                for total, part in zip((dw, db), sums, strict=True):
                    if total is not None and part is not None:
                        total += part.neg_()
        return [None if result is None else result.to(p.dtype) for result in (y, dx, dw, db)]

    def _compare(self, combination: Combination, radii: Radii) -> str | None:
        p, passes = self._problem, {candidate.which for candidate in combination}
        asked = zip((Pass.FORWARD in passes, *self._needs_of(passes)), self._expected, strict=True)
        wanted = {index: result for index, (due, result) in enumerate(asked) if due and result is not None}
        run = self._bind(combination)
        # The allocator hands these blocks out next, so an element that the kernel does not write shows as NaN.
        poisoned = [torch.full_like(result, math.nan) for result in wanted.values()]
        del poisoned
        results = run(*radii)
        # The expected results were rounded too.
        tolerance = (TF32_TOLERANCE if p.tf32 else TOLERANCES[p.dtype]) + torch.finfo(p.dtype).eps / 2
        for index, negated in wanted.items():
            found = results[index]
            if found is None or found.shape != negated.shape or found.dtype != negated.dtype:
                return f"its {RESULT_NAMES[index]} is missing, or has the wrong shape or dtype"
            error = found.add_(negated).abs_().max().item() / _magnitude(negated, _deviations(p)[index])
            if not error <= tolerance:
                return f"its {RESULT_NAMES[index]} is off by {error:.2g}, where {tolerance:.2g} is allowed"
        return None


def _host_generator() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(0)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64, memory_format=torch.contiguous_format)


def _magnitude(result: Tensor, deviation: float) -> float:
    """Return the largest magnitude in a result whose sums have this standard deviation.

    Very few sums can all cancel to nearly nothing by chance, and then say nothing of the size of their terms. They are
    given the largest magnitude that many such sums would have.
    """
    few = result.numel() <= CHUNK_ELEMENTS and result.count_nonzero().item() < FEW_SUMS
    return max(torch.linalg.vector_norm(result, math.inf).item(), 4 * deviation if few else deviation)


def _deviations(p: Problem) -> list[float]:
    """Return the standard deviation of the sums in each result."""
    reads = math.prod(map(min, p.kernel_size, p.in_size))
    reaches = math.prod(map(min, map(ceil_div, p.kernel_size, p.stride), p.out_size))
    outputs = p.batch * math.prod(p.out_size)
    products = (p.group_channels * reads, p.group_filters * reaches, outputs)
    return [*(math.sqrt(count) * SPREAD**2 for count in products), math.sqrt(outputs) * SPREAD]
