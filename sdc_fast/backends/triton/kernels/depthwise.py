"""Depthwise layers, directly, with a sliding window in registers.

The unit of work is a strip: `tile.run` consecutive outputs of one channel, held by one thread as a tuple of values.
For one line of taps a strip loads each input once and uses it under every tap of the line, all unrolled. Strips lie
`along` the width in channels-last and along the height in NCHW, so a warp's lanes are always adjacent in memory.
Lines follow each other `across`, and those outside the tile's largest radius are left out.

On a small map most taps of a large kernel meet padding. A `fitted` strip spans the map and knows its length, so those
products are left out at compile time. Its stride and dilation are 1.
"""

import triton
import triton.language as tl

from sdc_fast.backends.triton.kernels.parts import (
    axis_ring,
    channel_offsets,
    empty_sum,
    factor_of,
    index,
    live_range,
    load_radii,
    peel,
    peel_in_loop,
    phase_origin,
    spread,
    within,
)


@triton.jit
def oriented(height: tl.tensor, width: tl.tensor, depth: tl.constexpr, layer: tl.constexpr) -> tl.tuple:
    """Return the shape of maps: their sizes along and across the strips, and their number of channels."""
    height, width = index(height, layer), index(width, layer)
    if layer.channels_last:
        height, width = width, height
    return height, width, index(depth, layer)


@triton.jit
def tap_number(along: tl.tensor, across: tl.tensor, layer: tl.constexpr) -> tl.tensor:
    return across * layer.columns.kernel + along if layer.channels_last else along * layer.columns.kernel + across


@triton.jit
def locate(
    maps: tl.tensor, shape: tl.tuple, place: tl.tuple, channel: tl.tensor, layer: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    """Return pointers to a `place` (sample, along, across), and the step along. `shape` is (along, across, depth)."""
    length, breadth, depth = shape
    plane = length * breadth
    if layer.channels_last:
        at, step = (place[0] * plane + place[2] * length + place[1]) * depth, depth
    elif tile.stacked:
        at, step, plane = place[1] * breadth * depth + place[2], breadth * depth, breadth
    else:
        at, step = place[0] * plane * depth + place[1] * breadth + place[2], breadth
    return maps + (at + channel_offsets(channel, plane, layer)), step


@triton.jit
def load_line(
    maps: tl.tensor,
    shape: tl.tuple,
    place: tl.tuple,
    channel: tl.tensor,
    mask: tl.tensor,
    count: tl.constexpr,
    layer: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Load `count` values along from `place`, widened for summing, with zeros outside the map."""
    pointers, step = locate(maps, shape, place, channel, layer, tile)
    mask = mask & within(place[2], shape[1])
    zero = empty_sum(maps)
    line: tl.tuple = ()
    for i in tl.static_range(count):
        inside = mask if tile.fitted else mask & within(place[1] + i, shape[0])
        line += (tl.load(pointers + index(i, layer) * step, inside, 0.0).to(zero.dtype),)
    return line


@triton.jit
def depthwise_direct(
    source: tl.tensor,
    w: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    """Compute y from x, or if `transposed` dx from dy. `height` and `width` are the source's.

    A program owns a tile of strips by channels. With `tile.packed`, w comes from `pack_weight`. When transposed, the
    strips of a tile lie whole strides apart in both directions, so they meet the same taps: which tap serves which
    output is known at compile time along the strip and once for the tile across it, and no product is wasted.
    """
    along: tl.constexpr = layer.columns if layer.channels_last else layer.rows
    across: tl.constexpr = layer.rows if layer.channels_last else layer.columns
    run: tl.constexpr = tile.run
    line_taps: tl.constexpr = along.kernel
    filter_count: tl.constexpr = layer.groups * layer.filters
    source_depth: tl.constexpr = filter_count if transposed else layer.groups
    target_depth: tl.constexpr = layer.groups if transposed else filter_count
    sign: tl.constexpr = -1 if transposed else 1
    phases: tl.constexpr = across.stride if transposed else 1
    # The source positions that a strip reads, relative to its own start: `count` of them, from `lead` before it.
    extent: tl.constexpr = (line_taps - 1) * along.dilation
    lead: tl.constexpr = (extent + along.stride - 1) // along.stride if transposed else along.padding
    count: tl.constexpr = (
        (run - 1 + along.padding % along.stride) // along.stride + lead + 1
        if transposed
        else (run - 1) * along.stride + extent + 1
    )
    source_shape = oriented(height, width, source_depth, layer)
    target_shape = oriented(out_height, out_width, target_depth, layer)

    phase, rest = peel(index(tl.program_id(0), layer), phases)
    channel_tile, strip_tile = peel(rest, (target_depth + tile.channels - 1) // tile.channels)
    strips, channels = spread(
        strip_tile * tile.strips + tl.arange(0, tile.strips),
        channel_tile * tile.channels + tl.arange(0, tile.channels),
        layer,
    )
    line, rest = peel_in_loop(strips, tl.cdiv(target_shape[1], phases), layer)
    block, sample = peel_in_loop(rest, tl.cdiv(target_shape[0], run), layer)
    real = channels < target_depth
    exists = (sample < batch) & real
    if transposed:
        first, origin = phase_origin(phase, across)
        start, origin = block * (run // along.stride) + along.padding // along.stride - lead, origin + line
    else:
        first = 0
        start, origin = block * (run * along.stride) - lead, line * across.stride - across.padding

    zeros = tl.full(exists.shape, 0, empty_sum(source).dtype)
    if bias is not None:
        zeros += tl.load(bias + channels, real, 0.0).to(zeros.dtype)
    sums = (zeros,) * run
    members: tl.constexpr = layer.filters if transposed else 1  # The filters that feed one result.
    for member in tl.static_range(members):
        filters = channels * layer.filters + member if transposed else channels
        if layer.per_sample:
            radii = load_radii(levels + (sample * filter_count + filters), exists, table, layer)
        else:
            radii = load_radii(levels + filters, real, table, layer)
        before = sums
        low, high = live_range(tl.max(radii), first, across.period if transposed else 1, across)
        steps = high - low
        if tile.fitted:  # Each strip starts at its own first line of taps that meets the map.
            nearest = origin - source_shape[1] + 1 if transposed else -origin
            low, high = tl.maximum(low, nearest), tl.minimum(high, nearest + source_shape[1])
            steps = tl.max(high - low)
        for step in range(steps):
            j = low + index(step, layer)
            tap_across = first + j * across.period if transposed else j
            position = origin - j * across.hop if transposed else origin + j * across.dilation
            source_channels = filters if transposed else filters // layer.filters
            if tile.fitted:
                used = exists & (j < high)
                place = (sample, 0, position)
                values = load_line(source, source_shape, place, source_channels, used, tile.fitted, layer, tile)
            else:
                used = real
                place = (sample, start, position)
                values = load_line(source, source_shape, place, source_channels, exists, count, layer, tile)
            ring_across = axis_ring(tap_across, across)
            for k in tl.static_range(line_taps):
                ring = tl.maximum(ring_across, max(2 * k - line_taps + 1, line_taps - 1 - 2 * k) // 2)
                tap = tap_number(k, tap_across, layer)
                at = tap * filter_count + filters if tile.packed else filters * layer.taps + tap
                weights = tl.load(w + at, used, 0.0).to(zeros.dtype)
                if layer.per_sample or not tile.packed:
                    weights = tl.where(ring <= radii, weights, 0.0)
                if not tile.packed:
                    weights *= factor_of(table, ring, layer)
                updated: tl.tuple = ()
                for i in tl.static_range(run):
                    total = sums[i]
                    if tile.fitted:
                        if i + sign * (k - along.padding) >= 0 and i + sign * (k - along.padding) < tile.fitted:
                            total = tl.fma(values[i + sign * (k - along.padding)], weights, total)
                    elif not transposed:
                        total = tl.fma(values[i * along.stride + k * along.dilation], weights, total)
                    elif (i + along.padding - k * along.dilation) % along.stride == 0:
                        value = values[(i + along.padding % along.stride - k * along.dilation) // along.stride + lead]
                        total = tl.fma(value, weights, total)
                    updated += (total,)
                sums = updated
        if transposed and source.dtype.element_ty == tl.float16:
            # The gradient at a filter with no taps may have overflowed, and zero times that is NaN.
            kept: tl.tuple = ()
            for i in tl.static_range(run):
                kept += (tl.where(radii >= 0, sums[i], before[i]),)
            sums = kept

    line = line * phases + phase
    pointers, pitch = locate(target, target_shape, (sample, block * run, line), channels, layer, tile)
    exists &= line < target_shape[1]
    for i in tl.static_range(run):
        inside = exists & (block * run + i < target_shape[0])
        tl.store(pointers + index(i, layer) * pitch, sums[i].to(target.dtype.element_ty), inside)


@triton.jit
def depthwise_weight_gradient(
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
    with_bias: tl.constexpr,
) -> None:
    """partials[split, filter, tap] = sum over the split's strips of dy[pixel, filter] * x[pixel + tap, channel].

    A program owns a tile of filters, `tile.lines` lines of taps and `span` tiles of strips. Each thread keeps one sum
    for each tap, and threads are added up once, at the end. Lines outside the tile's largest radius load nothing. The
    program with the middle line also sums dy for the bias. See `sum_partials` for the layout.
    """
    along: tl.constexpr = layer.columns if layer.channels_last else layer.rows
    across: tl.constexpr = layer.rows if layer.channels_last else layer.columns
    run: tl.constexpr = tile.run
    line_taps: tl.constexpr = along.kernel
    filter_count: tl.constexpr = layer.groups * layer.filters
    count: tl.constexpr = (
        tile.fitted if tile.fitted else (run - 1) * along.stride + (line_taps - 1) * along.dilation + 1
    )
    lines: tl.constexpr = tile.lines
    strip_axis: tl.constexpr = 0 if layer.channels_last else 1
    in_shape = oriented(height, width, layer.groups, layer)
    out_shape = oriented(out_height, out_width, filter_count, layer)
    blocks = tl.cdiv(out_shape[0], run)

    band, rest = peel(index(tl.program_id(0), layer), (across.kernel + lines - 1) // lines)
    filter_tile, split = peel(rest, (filter_count + tile.channels - 1) // tile.channels)
    lanes, filters = spread(tl.arange(0, tile.strips), filter_tile * tile.channels + tl.arange(0, tile.channels), layer)
    real = filters < filter_count
    reach = layer.outer_ring if layer.per_sample else tl.max(load_radii(levels + filters, real, table, layer))
    low, high = live_range(reach, 0, 1, across)
    first = band * lines
    sums_bias = (band == across.kernel // 2 // lines) & (with_bias == 1)
    if ((first >= high) | (first + lines <= low) | (reach < 0)) & ~sums_bias:
        return
    # The band's taps meet only padding from the other lines of dy.
    top = tl.cdiv(tl.maximum(across.padding - (first + lines - 1) * across.dilation, 0), across.stride)
    bottom = tl.cdiv(tl.maximum(in_shape[1] + across.padding - first * across.dilation, 0), across.stride)
    top, bottom = tl.where(sums_bias, 0, top), tl.where(sums_bias, out_shape[1], tl.minimum(bottom, out_shape[1]))
    breadth = tl.maximum(bottom - top, 0)

    totals = tl.full((lanes + filters).shape, 0, empty_sum(dy).dtype)
    taps: tl.constexpr = lines * line_taps
    sums = (totals,) * taps
    for step in range(split * span, tl.minimum((split + 1) * span, tl.cdiv(batch * blocks * breadth, tile.strips))):
        line, stack = peel_in_loop(index(step, layer) * tile.strips + lanes, tl.maximum(breadth, 1), layer)
        block, sample = peel_in_loop(stack, blocks, layer)
        line, exists = top + line, (sample < batch) & real
        gradients = load_line(dy, out_shape, (sample, block * run, line), filters, exists, run, layer, tile)
        if with_bias:
            for i in tl.static_range(run):
                totals += gradients[i]
        if layer.per_sample:
            radii = load_radii(levels + (sample * filter_count + filters), exists, table, layer)
        start = 0 if tile.fitted else block * (run * along.stride) - along.padding
        updated: tl.tuple = ()
        for j in tl.static_range(lines):
            place = (sample, start, line * across.stride - across.padding + (first + j) * across.dilation)
            live = exists & within(first + j - low, high - low)
            values = load_line(x, in_shape, place, filters // layer.filters, live, count, layer, tile)
            for k in tl.static_range(line_taps):
                total = sums[j * line_taps + k]
                for i in tl.static_range(run):
                    if not tile.fitted:
                        total = tl.fma(gradients[i], values[i * along.stride + k * along.dilation], total)
                    elif i + k >= along.padding and i + k < along.padding + count:
                        total = tl.fma(gradients[i], values[i + k - along.padding], total)
                if layer.per_sample:
                    ring = tl.maximum(axis_ring(first + j, across), axis_ring(k, along))
                    total = tl.where(ring <= radii, total, sums[j * line_taps + k])
                updated += (total,)
        sums = updated

    partials += split.to(tl.int64) * (filter_count * (layer.taps + 1))
    # Rotating the sums through a real loop keeps the stores few: compile time grows faster than their number.
    for tap_across in range(first, tl.minimum(first + lines, across.kernel)):
        for k in tl.static_range(line_taps):
            at = filters * layer.taps + tap_number(k, tap_across, layer)
            tl.store(partials + at, tl.sum(sums[k], strip_axis, keep_dims=True), real)
        rotated: tl.tuple = ()
        for k in tl.static_range(taps):
            rotated += (sums[(k + line_taps) % taps],)
        sums = rotated
    if with_bias:
        total = tl.sum(totals, strip_axis, keep_dims=True)
        tl.store(partials + filter_count * layer.taps + filters, total, real & sums_bias)
