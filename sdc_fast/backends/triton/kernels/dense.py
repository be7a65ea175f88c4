"""Dense and grouped layers as implicit matrix products, on tensor cores where the dtype allows.

With per-sample radii a tile of pixels stays within one sample, so that its radii are again one vector.
"""

import triton
import triton.language as tl

from sdc_fast.backends.triton.kernels.parts import (
    channel_offsets,
    cutoff_of,
    empty_sum,
    factor_of,
    filters_at,
    index,
    live_range,
    load_levels,
    load_radii,
    multiply_add,
    peel,
    peel_by_reciprocal,
    peel_in_loop,
    phase_origin,
    pixel_offsets,
    spread,
    tap_ring,
    turn,
    uniform,
    within,
)

# A ring whose factor is this far below an outer ring's adds nothing that even float64 could hold.
NEGLIGIBLE = tl.constexpr(2.0**-60)


@triton.jit
def pixel_tile(
    tile: tl.tensor, batch: tl.tensor, plane: tl.tensor, size: tl.constexpr, abreast: tl.constexpr, layer: tl.constexpr
) -> tl.tuple:
    """Return the samples (one scalar if radii vary by sample) and pixels of a tile, and which of them exist.

    Each pixel is taken in `abreast` samples together, which divides the batch, and they share its index arithmetic.
    """
    if layer.per_sample:
        part, sample = peel_in_loop(tile, tl.cdiv(plane, size), layer)
        pixel = part * size + tl.arange(0, size)
        exists = pixel < plane
    else:
        number = tile * (size // abreast) + tl.arange(0, size) // abreast
        pixel, sample = peel_in_loop(number, plane, layer)
        sample, exists = sample * abreast + tl.arange(0, size) % abreast, number < batch // abreast * plane
    return sample, pixel, exists


@triton.jit
def window(radius: tl.tensor, firsts: tl.tuple, strided: tl.constexpr, layer: tl.constexpr) -> tl.tuple:
    """Return top, bottom, left and right of the taps within a radius; if `strided`, of those in one phase."""
    rows: tl.constexpr = layer.rows
    columns: tl.constexpr = layer.columns
    top, bottom = live_range(radius, firsts[0], rows.period if strided else 1, rows)
    left, right = live_range(radius, firsts[1], columns.period if strided else 1, columns)
    return top, bottom, left, right


@triton.jit
def ring_sides(ring: tl.tensor, firsts: tl.tuple, strided: tl.constexpr, layer: tl.constexpr) -> tl.tuple:
    """Number a ring's taps along its top, bottom, left and right, each one tap thick or absent.

    Returns the number at which each side ends, the ring's window, and the row where the left and right sides start.
    """
    top, bottom, left, right = window(ring, firsts, strided, layer)
    inner_top, inner_bottom, inner_left, inner_right = window(ring - 1, firsts, strided, layer)
    top_end = (inner_top - top) * (right - left)
    bottom_end = top_end + (bottom - inner_bottom) * (right - left)
    left_end = bottom_end + (inner_left - left) * (inner_bottom - inner_top)
    right_end = left_end + (right - inner_right) * (inner_bottom - inner_top)
    return (top_end, bottom_end, left_end, right_end), (top, bottom, left, right, inner_top)


@triton.jit
def ring_tap(number: tl.tensor, ends: tl.tuple, edges: tl.tuple) -> tl.tuple:
    """Return the row and column of a tap that `ring_sides` numbered."""
    top, bottom, left, right, inner_top = edges
    level = number < ends[1]
    first = number < tl.where(level, ends[0], ends[2])
    along = number - tl.where(level, tl.where(first, 0, ends[0]), tl.where(first, ends[1], ends[2]))
    row = tl.where(level, tl.where(first, top, bottom - 1), inner_top + along)
    return row, tl.where(level, left + along, tl.where(first, left, right - 1))


@triton.jit
def tile_pointers(
    maps: tl.tensor, pixels: tl.tensor, channels: tl.tensor, plane: tl.tensor, layer: tl.constexpr
) -> tl.tensor:
    """Return a `spread` tile of pointers, from `pixel_offsets` and channel numbers."""
    pixels, channels = spread(pixels, channel_offsets(channels, plane, layer), layer)
    return maps + (pixels + channels)


@triton.jit
def tile_mask(pixels: tl.tensor, channels: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    pixels, channels = spread(pixels, channels, layer)
    return pixels & channels


@triton.jit
def in_block(block: tl.tensor, size: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """Mark the members of a block that lie below `count`, at no cost if all blocks are whole."""
    return tl.full((size,), True, tl.int1) if count % size == 0 else block * size + tl.arange(0, size) < count


@triton.jit
def dense_forward(
    x: tl.tensor,
    w: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
    weight_channels_last: tl.constexpr,
) -> None:
    """y[pixel, filter] = sum over live taps and channels of x[pixel + tap, channel] * w[filter, tap, channel] * factor.

    A program owns a tile of pixels by filters, and goes from the largest radius among them inwards, ring by ring. Dead
    weights are masked out of the loads. The sums are kept in units of the current ring's factor, as in Horner's rule,
    so both operands go from memory to the tensor cores untouched and no launch is spent on scaling the weight.
    With `tile.packed`, w comes from `pack_weight`, scaled already. With `tile.restored`, y is left in sorted order.
    """
    filter_tile, rest = peel(index(tl.program_id(0), layer), (layer.filters + tile.filters - 1) // tile.filters)
    group, rest = peel(rest, layer.groups)
    plane, out_plane = index(height, layer) * width, index(out_height, layer) * out_width
    sample, pixel, exists = pixel_tile(rest, batch, out_plane, tile.pixels, 1, layer)
    out_column, out_row = peel_in_loop(pixel, out_width, layer)
    top = out_row * layer.rows.stride - layer.rows.padding
    left = out_column * layer.columns.stride - layer.columns.padding
    corner = pixel_offsets(sample, top * width + left, plane, layer.groups * layer.channels, layer)
    channels = index(tl.arange(0, tile.channels), layer)
    x = tile_pointers(x, corner, group * layer.channels + channels, plane, layer)
    top = tl.where(exists, top, height)  # A pixel that does not exist sees nothing but padding.

    if layer.per_sample:
        levels += sample * (layer.groups * layer.filters)
    slots = filter_tile * tile.filters + tl.arange(0, tile.filters)
    filters = group * layer.filters + filters_at(slots, levels + group * layer.filters, table, layer, tile.sort)
    if layer.per_connection:
        radii = tl.where(slots < layer.filters, layer.outer_ring, -1)
    else:
        radii = load_radii(levels + filters, slots < layer.filters, table, layer)
    reach = uniform(tl.max(radii, 0))
    slab: tl.constexpr = layer.groups * layer.channels * layer.filters  # One tap of a packed weight.
    tap_step: tl.constexpr = slab if tile.packed else layer.channels if weight_channels_last else 1
    channel_step: tl.constexpr = layer.filters if tile.packed else 1 if weight_channels_last else layer.taps
    if tile.packed:
        members = filters - group * layer.filters if layer.per_sample else slots
        w += (group * layer.channels + channels)[:, None] * channel_step + members[None, :]
    else:
        w += filters[:, None] * (layer.taps * layer.channels) + channels[None, :] * channel_step

    blocks: tl.constexpr = (layer.channels + tile.channels - 1) // tile.channels
    unit, peak = empty_sum(y), empty_sum(y)
    sums = tl.full((tile.pixels, tile.filters), 0, unit.dtype)
    for passed in range(layer.outer_ring + 1):
        ring = layer.outer_ring - passed
        cutoff, live = cutoff_of(table, ring), radii >= ring
        if not tile.packed:
            factor = tl.where(ring <= reach, factor_of(table, ring, layer), 0)
            negligible = tl.abs(factor) <= peak * NEGLIGIBLE
            peak = tl.maximum(peak, tl.abs(factor))
            live = tl.where(negligible, -1, radii) >= ring
            sums *= tl.where(negligible, 1, unit) / tl.where(negligible, 1, factor)
            unit = tl.where(negligible, unit, factor)
        ends, edges = ring_sides(ring, (0, 0), False, layer)
        # One flat loop over taps and blocks of channels keeps the pipeline of loads full.
        for step in range(tl.where(ring <= reach, ends[3] * blocks, 0)):
            block, number = peel(step, blocks)
            row, column = ring_tap(number, ends, edges)
            first, real = index(block, layer) * tile.channels, in_block(block, tile.channels, layer.channels)
            down, right = index(row, layer) * layer.rows.dilation, index(column, layer) * layer.columns.dilation
            shift = pixel_offsets(0, down * width + right, plane, layer.groups * layer.channels, layer)
            inside = tile_mask(within(top + down, height) & within(left + right, width), real, layer)
            inputs = turn(tl.load(x + (shift + channel_offsets(first, plane, layer)), inside, 0.0), layer)

            tap = index(row, layer) * layer.columns.kernel + column
            taps = w + (tap * tap_step + first * channel_step)
            if tile.packed:
                kept = live if layer.per_sample else slots < layer.filters
                weights = tl.load(taps, real[:, None] & kept[None, :], 0.0)
            else:
                used = live[:, None] & real[None, :]
                weights = tl.load(taps, used, 0.0)
                if layer.per_connection:
                    connections = levels + first + (filters[:, None] * layer.channels + channels[None, :])
                    weights = tl.where(load_levels(connections, used) >= cutoff, weights, 0.0)
                weights = tl.trans(weights)
            sums = multiply_add(inputs, weights, sums, layer)

    if not tile.packed:
        sums *= unit
    if bias is not None:
        sums += tl.load(bias + filters, slots < layer.filters, 0.0).to(sums.dtype)[None, :]
    if layer.channels_last and not layer.per_sample:
        # The same addresses without a division each, which a sorted tile, stored element by element, cannot afford.
        sample, pixel = 0, rest * tile.pixels + tl.arange(0, tile.pixels)
    at = pixel_offsets(sample, pixel, out_plane, layer.groups * layer.filters, layer)
    y = tile_pointers(y, at, group * layer.filters + slots if tile.restored else filters, out_plane, layer)
    tl.store(y, turn(sums.to(y.dtype.element_ty), layer), tile_mask(exists, slots < layer.filters, layer))


@triton.jit
def dense_input_gradient(
    dy: tl.tensor,
    packed: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    dx: tl.tensor,
    bias: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
    survey: tl.constexpr,
    dy_layer: tl.constexpr,
) -> None:
    """dx[pixel, channel] = sum over live taps and filters of dy[pixel - tap, filter] * packed[tap, channel, filter].

    A program owns a tile of pixels by channels. Its pixels lie whole strides apart, so they meet the same taps and no
    product is spent on the gaps of a stride. Each ring stops at its last live filter; when dy and the packed weight
    are sorted, no dead one comes before that. `survey` is a power of two that covers the group's filters, or 0 to
    run through them all. `dy_layer` has the layout of dy. With `tile.packed`, the weight's channels are adjacent.
    """
    channel_tile, rest = peel(index(tl.program_id(0), layer), (layer.channels + tile.channels - 1) // tile.channels)
    group, rest = peel(rest, layer.groups)
    column_phase, rest = peel(rest, tl.minimum(width, layer.columns.stride) if layer.columns.stride > 1 else 1)
    row_phase, rest = peel(rest, tl.minimum(height, layer.rows.stride) if layer.rows.stride > 1 else 1)
    phase_height = tl.cdiv(index(height, layer), layer.rows.stride)
    phase_width = tl.cdiv(index(width, layer), layer.columns.stride)
    sample, pixel, exists = pixel_tile(rest, batch, phase_height * phase_width, tile.pixels, 1, layer)
    phase_column, phase_row = peel_in_loop(pixel, phase_width, layer)
    rows: tl.constexpr = layer.rows
    columns: tl.constexpr = layer.columns
    first_row, top = phase_origin(row_phase, rows)
    first_column, left = phase_origin(column_phase, columns)
    top, left = top + phase_row, left + phase_column
    plane, out_plane = index(height, layer) * width, index(out_height, layer) * out_width
    corner = pixel_offsets(sample, top * out_width + left, out_plane, layer.groups * layer.filters, dy_layer)
    top = tl.where(exists, top, -1)  # A pixel that does not exist is reached by no output.
    channels = channel_tile * tile.channels + tl.arange(0, tile.channels)
    slots = tl.arange(0, tile.filters)
    dy = tile_pointers(dy, corner, group * layer.filters + slots, out_plane, dy_layer)
    slot_step: tl.constexpr = layer.channels if tile.packed else 1
    channel_step: tl.constexpr = 1 if tile.packed else layer.filters
    packed += group * (layer.channels * layer.filters) + channels[:, None] * channel_step + slots[None, :] * slot_step

    levels += group * layer.filters
    if layer.per_sample:
        levels += sample * (layer.groups * layer.filters)
    if survey:
        everyone = tl.arange(0, survey)
        radii = load_radii(levels + everyone, everyone < layer.filters, table, layer)

    sums = tl.full((tile.pixels, tile.channels), 0, empty_sum(dx).dtype)
    for ring in range(layer.outer_ring + 1):
        if tile.sort:
            extent = tl.sum((radii >= ring).to(tl.int32), 0)
        elif survey:
            extent = tl.max(tl.where(radii >= ring, everyone + 1, 0), 0)
        else:
            extent = layer.filters
        cutoff = cutoff_of(table, ring)
        blocks = uniform(tl.cdiv(extent, tile.filters))
        ends, edges = ring_sides(ring, (first_row, first_column), True, layer)
        for step in range(ends[3] * blocks):
            block, number = peel_in_loop(step, tl.maximum(blocks, 1), layer)
            row, column = ring_tap(number, ends, edges)
            first, real = index(block, layer) * tile.filters, in_block(block, tile.filters, layer.filters)
            up, back = index(row, layer) * layer.rows.hop, index(column, layer) * layer.columns.hop
            shift = pixel_offsets(0, up * out_width + back, out_plane, layer.groups * layer.filters, dy_layer)
            inside = tile_mask(within(top - up, out_height) & within(left - back, out_width), real, dy_layer)
            gradients = turn(tl.load(dy + (channel_offsets(first, out_plane, dy_layer) - shift), inside, 0.0), dy_layer)

            row, column = first_row + row * layer.rows.period, first_column + column * layer.columns.period
            at = (row * layer.columns.kernel + column) * (layer.groups * layer.channels * layer.filters)
            weights = tl.load(
                packed + (at + first * slot_step), (channels < layer.channels)[:, None] & real[None, :], 0.0
            )
            if layer.per_sample:
                live = (load_levels(levels + first + slots, real) >= cutoff)[None, :]
                weights = tl.where(live, weights, 0.0)
            sums = multiply_add(gradients, tl.trans(weights), sums, layer)

    in_row, in_column = phase_row * layer.rows.stride + row_phase, phase_column * layer.columns.stride + column_phase
    at = pixel_offsets(sample, in_row * width + in_column, plane, layer.groups * layer.channels, layer)
    dx = tile_pointers(dx, at, group * layer.channels + channels, plane, layer)
    inside = tile_mask(exists & (in_row < height) & (in_column < width), channels < layer.channels, layer)
    tl.store(dx, turn(sums.to(dx.dtype.element_ty), layer), inside)


@triton.jit
def load_gradients(
    dy: tl.tensor, pixels: tl.tuple, plane: tl.tensor, group: tl.tensor, slots: tl.tensor, layer: tl.constexpr
) -> tl.tensor:
    """Load dy for a `pixel_tile` and a group's slots, as pixels by filters."""
    at = pixel_offsets(pixels[0], pixels[1], plane, layer.groups * layer.filters, layer)
    dy = tile_pointers(dy, at, group * layer.filters + slots, plane, layer)
    return turn(tl.load(dy, tile_mask(pixels[2], slots < layer.filters, layer), 0.0), layer)


@triton.jit
def dense_weight_gradient(
    dy: tl.tensor,
    staged: tl.tensor,
    x: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    span: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
    pitch: tl.constexpr,
    abreast: tl.constexpr,
    with_bias: tl.constexpr,
    staged_layer: tl.constexpr,
) -> None:
    """partials[split, filter, tap, channel] = sum over its pixels of dy[pixel, filter] * x[pixel + tap, channel].

    A program owns a tile of (tap, channel) pairs by filters, and `span` tiles of pixels; it ends at once if none of
    its taps is live. Taps lie `pitch` pairs apart, so a narrow layer fills a tile with several taps, which then share
    one load of dy. That comes from `staged`, in the tile's order of filters and the layout of `staged_layer`. One
    more program for each tile of filters sums dy itself for the bias. See `sum_partials` for the layout.
    """
    pair_tiles: tl.constexpr = (layer.taps * pitch + tile.channels - 1) // tile.channels
    pair_tile, rest = peel_by_reciprocal(tl.program_id(0), pair_tiles + with_bias)
    pair_tile = index(pair_tile, layer)
    filter_tile, rest = peel(index(rest, layer), (layer.filters + tile.filters - 1) // tile.filters)
    group, split = peel(rest, layer.groups)
    plane, out_plane = index(height, layer) * width, index(out_height, layer) * out_width
    tiles = batch * tl.cdiv(out_plane, tile.pixels) if layer.per_sample else tl.cdiv(batch * out_plane, tile.pixels)
    begin = split * span
    end = tl.minimum(begin + span, tiles)

    slots = filter_tile * tile.filters + tl.arange(0, tile.filters)
    filters = group * layer.filters + filters_at(slots, levels + group * layer.filters, table, layer, tile.sort)
    filter_size: tl.constexpr = layer.taps * layer.channels
    partials += split.to(tl.int64) * (layer.groups * layer.filters * (filter_size + 1))

    if with_bias and pair_tile == pair_tiles:
        totals = tl.full((tile.pixels // 2, tile.filters), 0, empty_sum(dy).dtype)
        halves = batch * tl.cdiv(out_plane, tile.pixels // 2) if layer.per_sample else 2 * tiles
        for half in range(2 * begin, tl.minimum(2 * end, halves)):
            pixels = pixel_tile(index(half, layer), batch, out_plane, tile.pixels // 2, 1, layer)
            totals += load_gradients(dy, pixels, out_plane, group, slots, layer).to(totals.dtype)
        tl.store(
            partials + layer.groups * layer.filters * filter_size + group * layer.filters + slots,
            tl.sum(totals, 0),
            slots < layer.filters,
        )
        return

    channels, taps = peel(pair_tile * tile.channels + tl.arange(0, tile.channels), pitch)
    pairs = (taps < layer.taps) & (channels < layer.channels)
    ring = tl.min(tl.where(pairs, tap_ring(taps, layer), layer.outer_ring), 0)
    per_filter: tl.constexpr = not (layer.per_sample or layer.per_connection)
    cutoff = cutoff_of(table, ring)
    if per_filter and tl.max(load_levels(levels + filters, slots < layer.filters), 0) < cutoff:
        return
    column, row = peel(taps, layer.columns.kernel)
    down = row * layer.rows.dilation - layer.rows.padding
    right = column * layer.columns.dilation - layer.columns.padding
    shift = pixel_offsets(0, down * width + right, plane, layer.groups * layer.channels, layer)
    shift += channel_offsets(group * layer.channels + channels, plane, layer)

    sums = tl.full((tile.channels, tile.filters), 0, empty_sum(dy).dtype)
    for step in range(begin, end):
        sample, pixel, exists = pixel_tile(index(step, layer), batch, out_plane, tile.pixels, abreast, layer)
        gradients = load_gradients(staged, (sample, pixel, exists), out_plane, group, slots, staged_layer)
        if layer.per_sample:
            own = load_levels(levels + sample * (layer.groups * layer.filters) + filters, slots < layer.filters)
            gradients = tl.where((own >= cutoff)[None, :], gradients, 0.0)
        out_column, out_row = peel_in_loop(pixel, out_width, layer)
        top, left = out_row * layer.rows.stride, out_column * layer.columns.stride
        corner = pixel_offsets(sample, top * width + left, plane, layer.groups * layer.channels, layer)
        at, depth = spread(corner, shift, layer)
        tops, downs = spread(top, down, layer)
        lefts, rights = spread(left, right, layer)
        inside = tile_mask(exists, pairs, layer) & within(tops + downs, height) & within(lefts + rights, width)
        inputs = tl.load(x + (at + depth), inside, 0.0)
        sums = multiply_add(tl.trans(inputs) if layer.channels_last else inputs, gradients, sums, layer)

    at = filters[None, :] * filter_size + (taps * layer.channels + channels)[:, None]
    tl.store(partials + at, sums, pairs[:, None] & (slots < layer.filters)[None, :])
