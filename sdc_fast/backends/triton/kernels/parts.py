"""Device functions that the kernels share: radii, ring geometry and tiles of maps."""

import triton
import triton.language as tl

# A level that reaches no cutoff.
NO_LEVEL = tl.constexpr(float("-inf"))


@triton.jit
def index(value: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    """Give an integer the width that the layer's offsets need."""
    return tl.cast(value, tl.int64 if layer.wide else tl.int32)


@triton.jit
def peel(number: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Split off the fastest-running digit of a mixed-radix number: return it, and the rest."""
    return number % count, number // count


@triton.jit
def peel_by_reciprocal(number: tl.tensor, count: tl.tensor) -> tl.tuple:
    """`peel` for 32-bit numbers. Their product with a 32-bit reciprocal gives the quotient, or one less.

    Unlike `peel`, it hides from LLVM that the digit is small. LLVM would go on in pairs of 16 bits, which Triton's
    assembler can add wrongly on Hopper.
    """
    reciprocal = tl.full((), 0xFFFFFFFF, tl.uint32) // tl.cast(count, tl.uint32)
    rest = tl.umulhi(tl.cast(number, tl.uint32), reciprocal).to(tl.int32)
    digit = number - rest * count
    return tl.where(digit >= count, digit - count, digit), tl.where(digit >= count, rest + 1, rest)


@triton.jit
def peel_in_loop(number: tl.tensor, count: tl.tensor, layer: tl.constexpr) -> tl.tuple:
    """`peel` in a form whose division can be hoisted out of a loop."""
    if layer.wide:
        digit, rest = peel(number, count)
    else:
        digit, rest = peel_by_reciprocal(number, count)
    return digit, rest


@triton.jit
def within(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Say whether 0 <= position < size. As an unsigned number a negative one is too large, so one comparison does."""
    return tl.cast(position, tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def empty_sum(operand: tl.tensor) -> tl.tensor:
    """Return 0 in the dtype that an operand's elements are summed in: float64 for float64, and otherwise float32."""
    return tl.full((), 0, tl.float64 if operand.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    return tl.dot(left, right, sums, input_precision="tf32" if layer.tf32 else "ieee", out_dtype=sums.dtype)


@triton.jit
def uniform(count: tl.tensor) -> tl.tensor:
    """Return the same number, in a way that shows the assembler that a warp's lanes agree on it.

    A loop with such a bound keeps its counters and the tensor cores' descriptors in uniform registers.
    """
    return tl.max(tl.where(tl.arange(0, 32) == 0, count, -1), 0)


@triton.jit
def load_levels(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, NO_LEVEL)


@triton.jit
def cutoff_of(table: tl.tensor, ring: tl.tensor) -> tl.tensor:
    """Return the least level at which a ring is live."""
    return tl.load(table + ring).to(tl.float32)


@triton.jit
def factor_of(table: tl.tensor, ring: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    return tl.load(table + (layer.outer_ring + 1) + ring)


@triton.jit
def radii_of(levels: tl.tensor, table: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    """Return the last ring whose cutoff each level reaches, or -1."""
    radii = tl.full(levels.shape, -1, tl.int32)
    if layer.outer_ring < 16:  # Unrolled, the loads are in flight together.
        for ring in tl.static_range(layer.outer_ring + 1):
            radii = tl.where(levels >= cutoff_of(table, ring), ring, radii)
    else:
        for ring in range(layer.outer_ring + 1):
            radii = tl.where(levels >= cutoff_of(table, ring), ring, radii)
    return radii


@triton.jit
def load_radii(pointers: tl.tensor, mask: tl.tensor, table: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    """Load levels as radii, which are -1 where masked."""
    return radii_of(load_levels(pointers, mask), table, layer)


@triton.jit
def largest_levels(
    pointers: tl.tensor, mask: tl.tensor, count: tl.tensor, step: tl.constexpr, layer: tl.constexpr
) -> tl.tensor:
    """Return, for each pointer, the largest of `count` levels that lie `step` apart."""
    largest = tl.full((4, pointers.shape[0]), NO_LEVEL, tl.float32)
    for first in range(0, count, 4):
        position = index(first + tl.arange(0, 4), layer)[:, None]
        levels = load_levels(pointers[None, :] + position * step, mask[None, :] & (position < count))
        largest = tl.maximum(largest, levels)
    return tl.max(largest, 0)


@triton.jit
def count_by_radius(levels: tl.tensor, table: tl.tensor, layer: tl.constexpr, sort: tl.constexpr) -> tl.tensor:
    """Go through a group's filters once for each radius, largest first, and keep a running count of those that have it.

    This is a stable counting sort. Each program repeats it: that is cheaper than a launch, and leaves nothing to store.
    `sort` is a power of two that covers the group.
    """
    everyone = tl.arange(0, sort)
    radii = load_radii(levels + everyone, everyone < layer.filters, table, layer)
    rounds: tl.constexpr = triton.next_power_of_2(layer.outer_ring + 2)
    hits = radii[None, :] == layer.outer_ring - tl.arange(0, rounds)[:, None]
    return tl.cumsum(tl.reshape(hits.to(tl.int32), (rounds * sort,)), 0)


@triton.jit
def filters_at(
    slots: tl.tensor, levels: tl.tensor, table: tl.tensor, layer: tl.constexpr, sort: tl.constexpr
) -> tl.tensor:
    """Name the filter in each slot of the group whose levels start at `levels`. A `sort` of 0 keeps the given order."""
    filters = slots
    if sort:
        # Slot s belongs to the filter at which the count first exceeds s, and bisection finds that place.
        counts = count_by_radius(levels, table, layer, sort)
        places = tl.full(slots.shape, 0, tl.int32)
        leap = counts.shape[0] // 2
        while leap > 0:
            places += tl.where(tl.gather(counts, places + (leap - 1), 0) <= slots, leap, 0)
            leap //= 2
        filters = places % sort
    return filters


@triton.jit
def slots_of(
    filters: tl.tensor, levels: tl.tensor, table: tl.tensor, layer: tl.constexpr, sort: tl.constexpr
) -> tl.tensor:
    """Invert `filters_at`."""
    radii = load_radii(levels + filters, filters < layer.filters, table, layer)
    places = (layer.outer_ring - radii) * sort + filters.to(tl.int32)
    return tl.gather(count_by_radius(levels, table, layer, sort), places, 0) - 1


@triton.jit
def axis_ring(tap: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.maximum(2 * tap - (axis.kernel - 1), (axis.kernel - 1) - 2 * tap) >> 1


@triton.jit
def tap_ring(tap: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    """Return the ring of a tap, numbered row by row."""
    # Triton 3.6 passes a nested tuple on only under a name declared constexpr.
    rows: tl.constexpr = layer.rows
    columns: tl.constexpr = layer.columns
    column, row = peel_by_reciprocal(tap.to(tl.int32), columns.kernel)
    return tl.maximum(axis_ring(row, rows), axis_ring(column, columns))


@triton.jit
def live_range(radius: tl.tensor, first: tl.tensor, period: tl.constexpr, axis: tl.constexpr) -> tl.tuple:
    """Return the range of j for which tap `first + j * period` of an axis lies within the radius."""
    low = tl.maximum((axis.kernel - 1) // 2 - radius, 0)
    high = tl.maximum(axis.kernel - low, low)
    return tl.cdiv(tl.maximum(low - first, 0), period), tl.cdiv(tl.maximum(high - first, 0), period)


@triton.jit
def phase_origin(phase: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    """Return the first tap that reaches input position `phase`, and the output that it comes from.

    Positions a whole number of strides further on meet the same taps. With no such tap, it lies past the kernel.
    """
    first = tl.full((), axis.kernel, phase.dtype)
    for tap in tl.static_range(min(axis.period, axis.kernel)):
        first = tl.where((phase + axis.padding - tap * axis.dilation) % axis.stride == 0, tap, first)
    return first, (phase + axis.padding - first * axis.dilation) // axis.stride


@triton.jit
def pixel_offsets(
    sample: tl.tensor, pixel: tl.tensor, plane: tl.tensor, depth: tl.constexpr, layer: tl.constexpr
) -> tl.tensor:
    """Locate channel 0 of pixels in maps of `depth` channels with `plane` pixels each."""
    return (sample * plane + pixel) * depth if layer.channels_last else sample * plane * depth + pixel


@triton.jit
def channel_offsets(channel: tl.tensor, plane: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    return channel if layer.channels_last else channel * plane


@triton.jit
def spread(pixels: tl.tensor, channels: tl.tensor, layer: tl.constexpr) -> tl.tuple:
    """Lay two vectors along the axes of a tile, with the one that is adjacent in memory last.

    Where Triton cannot prove addresses consecutive it runs a warp along the last axis, so this keeps gathers coalesced.
    """
    if layer.channels_last:
        pixels, channels = pixels[:, None], channels[None, :]
    else:
        pixels, channels = pixels[None, :], channels[:, None]
    return pixels, channels


@triton.jit
def turn(tile: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    """Go between a `spread` tile and one of pixels by channels."""
    return tile if layer.channels_last else tl.trans(tile)
