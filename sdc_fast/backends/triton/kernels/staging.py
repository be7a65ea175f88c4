"""The copies before a pass and the sum after one. All are bound by memory, and none does a convolution's arithmetic."""

import triton
import triton.language as tl

from sdc_fast.backends.triton.kernels.parts import (
    channel_offsets,
    cutoff_of,
    empty_sum,
    factor_of,
    filters_at,
    index,
    largest_levels,
    load_levels,
    peel,
    pixel_offsets,
    slots_of,
    spread,
    tap_ring,
)


@triton.jit
def pack_weight(
    w: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    packed: tl.tensor,
    layer: tl.constexpr,
    tile_filters: tl.constexpr,
    tile_elements: tl.constexpr,
    sort: tl.constexpr,
    by_channel: tl.constexpr,
) -> None:
    """packed[tap, group, channel, slot] = the scaled weight of the slot's filter if the tap is live, else 0.

    Filters become adjacent, or with `by_channel` the last two axes are swapped. Per-sample radii are left to the kernel
    that reads the copy. A program moves a tile of filters by a filter's elements.
    """
    filter_size: tl.constexpr = layer.taps * layer.channels
    filter_tile, rest = peel(index(tl.program_id(0), layer), (layer.filters + tile_filters - 1) // tile_filters)
    group, element_tile = peel(rest, layer.groups)
    slots = filter_tile * tile_filters + tl.arange(0, tile_filters)
    filters = (group * layer.filters + filters_at(slots, levels + group * layer.filters, table, layer, sort))[:, None]
    elements = (element_tile * tile_elements + tl.arange(0, tile_elements))[None, :]
    if layer.channels_last:
        channels, taps = peel(elements, layer.channels)
    else:
        taps, channels = peel(elements, layer.taps)
    exists = (slots < layer.filters)[:, None] & (elements < filter_size)
    rings = tl.minimum(tap_ring(taps, layer), layer.outer_ring)

    weights = tl.load(w + (filters * filter_size + elements), exists, 0.0).to(empty_sum(w).dtype)
    if layer.per_connection:
        own = load_levels(levels + (filters * layer.channels + channels), exists)
        weights = tl.where(own >= cutoff_of(table, rings), weights, 0.0)
    elif not layer.per_sample:
        own = load_levels(levels + filters, (slots < layer.filters)[:, None])
        weights = tl.where(own >= cutoff_of(table, rings), weights, 0.0)
    weights *= factor_of(table, rings, layer)
    at = (taps * layer.groups + group) * (layer.channels * layer.filters)
    at += slots[:, None] * layer.channels + channels if by_channel else channels * layer.filters + slots[:, None]
    tl.store(packed + at, weights.to(packed.dtype.element_ty), exists)


@triton.jit
def reorder_filters(
    source: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    target: tl.tensor,
    batch: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    span: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
    restore: tl.constexpr,
    clear: tl.constexpr,
    target_layer: tl.constexpr,
) -> None:
    """target[pixel, slot] = source[pixel, the slot's filter], or with `restore` the other way round.

    With `clear`, a filter that has no taps gets 0. The target has the layout of `target_layer`. Gathering once here
    lets the products load and store whole vectors.

    A program owns a tile of the target's channels and `span` tiles of pixels, over which it spreads its sort's cost.
    """
    filter_tile, rest = peel(index(tl.program_id(0), layer), (layer.filters + tile.filters - 1) // tile.filters)
    group, split = peel(rest, layer.groups)
    plane, first = index(out_height, layer) * out_width, group * layer.filters
    filter_count: tl.constexpr = layer.groups * layer.filters
    members = filter_tile * tile.filters + tl.arange(0, tile.filters)
    real = members < layer.filters
    if restore:
        origins = first + slots_of(members, levels + first, table, layer, tile.sort)
    else:
        origins = first + filters_at(members, levels + first, table, layer, tile.sort)
    kept = real
    if clear and not layer.per_sample:
        count: tl.constexpr = layer.channels if layer.per_connection else 1
        kept = largest_levels(levels + origins * count, real, count, 1, layer) >= cutoff_of(table, 0)
    for step in range(split * span, tl.minimum((split + 1) * span, tl.cdiv(batch * plane, tile.pixels))):
        pixel, sample = peel(index(step, layer) * tile.pixels + tl.arange(0, tile.pixels), plane)
        at = pixel_offsets(sample, pixel, plane, filter_count, layer)
        at, read = spread(at, channel_offsets(origins, plane, layer), layer)
        to = pixel_offsets(sample, pixel, plane, filter_count, target_layer)
        to, written = spread(to, channel_offsets(first + members, plane, target_layer), layer)
        exists, reals = spread(sample < batch, real, layer)
        exists, keeps = spread(sample < batch, kept, layer)
        if clear and layer.per_sample:
            samples, filters = spread(sample, origins, layer)
            keeps = load_levels(levels + (samples * filter_count + filters), exists & reals) >= cutoff_of(table, 0)
        values = tl.load(source + (at + read), exists & reals, 0.0)
        tl.store(target + (to + written), tl.where(keeps, values, 0.0), exists & reals)


@triton.jit
def sum_partials(
    partials: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    dw: tl.tensor,
    db: tl.tensor,
    batch: tl.tensor,
    splits: tl.tensor,
    layer: tl.constexpr,
    lanes: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """dw = the ring's factor * the sum of the splits' partial sums where a tap is live, else exactly 0; db likewise.

    A split holds [filter, tap, channel] and then [filter]. Those of dead taps and of an absent db may never have
    been written, and are selected away. A program owns `size` elements, and adds the splits in `lanes` interleaved
    sums, in an order that is the same on every run.
    """
    filter_count: tl.constexpr = layer.groups * layer.filters
    weight_size: tl.constexpr = filter_count * layer.taps * layer.channels
    split_size: tl.constexpr = weight_size + filter_count
    elements = index(tl.program_id(0), layer) * size + tl.arange(0, size)
    sums = tl.full((lanes, size), 0, empty_sum(partials).dtype)
    for first in range(0, splits, lanes):
        split = (first + tl.arange(0, lanes)).to(tl.int64)[:, None]
        sums += tl.load(
            partials + split * split_size + elements[None, :], (split < splits) & (elements < split_size)[None, :], 0.0
        )
    totals = tl.sum(sums, 0)
    if db is not None:
        tl.store(
            db + (elements - weight_size),
            totals.to(db.dtype.element_ty),
            (elements >= weight_size) & (elements < split_size),
        )

    exists = elements < weight_size
    channels, rest = peel(elements, layer.channels)
    taps, filters = peel(rest, layer.taps)
    rings = tap_ring(taps, layer)
    totals *= factor_of(table, rings, layer)
    if not layer.per_sample:
        own = levels + (filters * layer.channels + channels if layer.per_connection else filters)
        totals = tl.where(load_levels(own, exists) >= cutoff_of(table, rings), totals, 0.0)
    elif tl.max((totals != totals).to(tl.int32), 0) != 0:
        # A tap that is dead in every sample has summed only zeros, unless one of them met an infinite input.
        largest = largest_levels(levels + filters, exists, batch, filter_count, layer)
        totals = tl.where(largest >= cutoff_of(table, rings), totals, 0.0)
    at = elements if layer.channels_last else (filters * layer.channels + channels) * layer.taps + taps
    tl.store(dw + at, totals.to(dw.dtype.element_ty), exists)
