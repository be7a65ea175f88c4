"""Large depthwise layers as matrix products on tensor cores. Stride and dilation are 1.

One row of taps turns a row of inputs into a row of outputs by a banded Toeplitz matrix. So each channel is a matrix
product of its own:

    y[block, (j, column)] = sum over steps of x[block, (i, input column)] * T[(i, input column), (j, column)]

A block is `tile.rows` by `tile.columns` outputs of one sample. It reads a window of inputs that starts `tile.lead`
columns to its left, in steps of `tile.in_rows` by `tile.in_columns`, with `tile.chunks` steps side by side. T holds the
tap that joins each input to each output, or 0. Blocks are rows of the product, and so never mix.

Maps must be planar, with rows that start on a vector's boundary. Others are first copied, to [channel, sample, row,
column] with zeros at the end of each row.
"""

import triton
import triton.language as tl

from sdc_fast.backends.triton.kernels.parts import (
    axis_ring,
    channel_offsets,
    cutoff_of,
    factor_of,
    index,
    live_range,
    multiply_add,
    peel,
    peel_in_loop,
    pixel_offsets,
    radii_of,
    spread,
    uniform,
    within,
)


@triton.jit
def round_up(number: tl.tensor, multiple: tl.constexpr) -> tl.tensor:
    """Round up. On a multiple this changes nothing, but proves to the compiler that it may load vectors."""
    return (number + (multiple - 1)) // multiple * multiple


@triton.jit
def at_least_once(steps: tl.tensor) -> tl.tensor:
    """A branch around a loop of products can make the assembler wait after each of Hopper's matrix instructions."""
    return tl.maximum(steps, 1)


@triton.jit
def copy_to_planes(
    piece: tl.tensor, maps: tl.tensor, planes: tl.tensor, shape: tl.tuple, layer: tl.constexpr, copy: tl.constexpr
) -> None:
    """Copy one piece. `shape` is the batch, the height and the width."""
    batch, height, width = shape
    span: tl.constexpr = copy.pixels
    depth: tl.constexpr = copy.channels
    channel_tile, pixel_tile = peel(piece, (layer.groups + depth - 1) // depth)
    channels = channel_tile * depth + tl.arange(0, depth)
    places = pixel_tile * span + tl.arange(0, span)
    pitch, plane = round_up(index(width, layer), copy.vector), index(height, layer) * width
    column, rest = peel_in_loop(places, pitch, layer)
    row, sample = peel_in_loop(rest, height, layer)
    pixels = pixel_offsets(sample, row * width + column, plane, layer.groups, layer)
    pixels, offsets = spread(pixels, channel_offsets(channels, plane, layer), layer)
    inside, real = spread((sample < batch) & (column < width), channels < layer.groups, layer)
    values = tl.load(maps + (pixels + offsets), inside & real, 0.0)
    total = pitch * height * batch
    places, channels = spread(places, channels, layer)
    tl.store(planes + (channels * total + places), values, (places < total) & real)


@triton.jit
def toeplitz_prepare(
    source: tl.tensor,
    w: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    bands: tl.tensor,
    planes: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
    length: tl.constexpr,
    flipped: tl.constexpr,
    deep: tl.constexpr,
    wide: tl.constexpr,
    copy: tl.constexpr,
) -> None:
    """bands[channel, row of taps, shift, :length] = the row's live, scaled weights amid zeros, moved right by `shift`.

    Each column of T is a slice of a padded row of taps. With a copy for each shift within a vector, every slice starts
    on a vector's boundary. A program writes `deep` lines by `wide` places. Those after them copy the source to
    `planes`, if that is given.
    """
    rows: tl.constexpr = layer.rows
    columns: tl.constexpr = layer.columns
    lines: tl.constexpr = rows.kernel * tile.copies
    across: tl.constexpr = (length + wide - 1) // wide
    pieces: tl.constexpr = (lines + deep - 1) // deep * across
    program = index(tl.program_id(0), layer)
    if program < layer.groups * pieces:
        piece, channel = peel(program, pieces)
        place = piece % across * wide + tl.arange(0, wide)[None, :]
        line = piece // across * deep + tl.arange(0, deep)[:, None]
        shift, row = peel(line, tile.copies)
        column = place - shift + (columns.padding - tile.lead - tile.columns + tile.copies)
        is_tap = (line < lines) & within(column, columns.kernel)
        ring = tl.where(is_tap, tl.maximum(axis_ring(row, rows), axis_ring(column, columns)), 0)
        live = is_tap & (tl.load(levels + channel) >= cutoff_of(table, ring))
        tap = row * columns.kernel + column
        weights = tl.load(w + channel * layer.taps + (layer.taps - 1 - tap if flipped else tap), live, 0.0)
        weights = tl.where(live, weights.to(tl.float32) * factor_of(table, ring, layer), 0.0)
        at = (channel.to(tl.int64) * lines + line) * length + place
        tl.store(bands + at, weights.to(w.dtype.element_ty), (line < lines) & (place < length))
    elif planes is not None:
        copy_to_planes(program - layer.groups * pieces, source, planes, (batch, height, width), layer, copy)


@triton.jit
def toeplitz_planes(
    x: tl.tensor,
    dy: tl.tensor,
    x_planes: tl.tensor,
    dy_planes: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    x_pieces: tl.tensor,
    layer: tl.constexpr,
    copy: tl.constexpr,
) -> None:
    """Copy both operands of the weight gradient in one launch."""
    program = index(tl.program_id(0), layer)
    if program < x_pieces:
        copy_to_planes(program, x, x_planes, (batch, height, width), layer, copy)
    else:
        copy_to_planes(program - x_pieces, dy, dy_planes, (batch, out_height, out_width), layer, copy)


@triton.jit
def block_corners(
    first: tl.tensor, offsets: tl.tensor, batch: tl.tensor, across: tl.tensor, layer: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    """Return the sample, top row and left column of blocks `first + offsets`. `across` blocks lie side by side.

    Samples run fastest, so a tile's blocks lie in few rows of the map, and meet the padding together. `tile.abreast`
    divides both the batch and `first`, and that many blocks share the divisions.
    """
    team, rest = peel_in_loop(first // tile.abreast + offsets // tile.abreast, batch // tile.abreast, layer)
    column, row = peel_in_loop(rest, across, layer)
    return team * tile.abreast + offsets % tile.abreast, row * tile.rows, column * tile.columns


@triton.jit
def locate_patches(
    shape: tl.tuple,
    channel: tl.tensor,
    corners: tl.tuple,
    pixels: tl.tensor,
    columns: tl.constexpr,
    copied: tl.constexpr,
    layer: tl.constexpr,
) -> tl.tuple:
    """Return the offsets, rows and columns of the `pixels` of a patch that is `columns` wide, at each corner."""
    batch, height, pitch = shape
    sample, top, left = corners
    column, row = peel(pixels, columns)
    plane = channel * batch + sample if copied else sample * layer.groups + channel
    return (plane * height + top) * pitch + left + (row * pitch + column), top + row, left + column


@triton.jit
def load_patches(
    maps: tl.tensor,
    shape: tl.tuple,
    channel: tl.tensor,
    corners: tl.tuple,
    pixels: tl.tensor,
    columns: tl.constexpr,
    layer: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    at, row, column = locate_patches(shape, channel, corners, pixels, columns, tile.copied, layer)
    return tl.load(maps + at, within(row, shape[1]) & within(column, shape[2]), 0.0)


@triton.jit
def toeplitz_product(
    source: tl.tensor,
    bands: tl.tensor,
    levels: tl.tensor,
    table: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    scratch: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
    length: tl.constexpr,
) -> None:
    """Compute y from x, or dx from dy with flipped bands and the opposite padding.

    A program owns `tile.blocks` blocks. It steps only through the rows of the window that meet a live row of taps and
    lie within the map. Where the target's rows cannot take vectors, the results go through the program's own part of
    `scratch`. In channels-last it collects `tile.channels` channels there, one by one, to store them side by side.
    """
    rows: tl.constexpr = layer.rows
    outputs: tl.constexpr = tile.rows * tile.columns
    pitch = round_up(index(width, layer), tile.in_vector)
    out_width = round_up(index(out_width, layer), tile.out_vector)
    across = tl.cdiv(out_width, tile.columns)
    blocks_in_row = across * batch
    count = blocks_in_row * tl.cdiv(index(out_height, layer), tile.rows)
    block_tile, channel_tile = peel(index(tl.program_id(0), layer), tl.cdiv(count, tile.blocks))
    first_block, first_channel = block_tile * tile.blocks, channel_tile * tile.channels
    sample, top, left = block_corners(first_block, tl.arange(0, tile.blocks)[:, None], batch, across, layer, tile)
    exists = top < out_height
    # The rows of the window in which some block of the tile meets the map.
    last_top = (tl.minimum(first_block + tile.blocks, count) - 1) // blocks_in_row * tile.rows
    nearest, farthest = rows.padding - last_top, rows.padding + height - first_block // blocks_in_row * tile.rows

    in_pixels, out_pixels = tl.arange(0, tile.in_rows * tile.in_columns)[None, :], tl.arange(0, outputs)[None, :]
    # T is loaded as outputs by inputs, since tensor cores want the summed axis adjacent in memory.
    column, out_row = peel(tl.arange(0, outputs)[:, None], tile.columns)
    in_column, in_row = peel(in_pixels, tile.in_columns)
    shift, vector = peel(column, tile.copies)
    slices = (shift - out_row * tile.copies) * length + (tile.columns - tile.copies - vector * tile.copies)
    slices += in_row * (tile.copies * length) + in_column

    for member in range(tl.minimum(layer.groups - first_channel, tile.channels) if layer.channels_last else 1):
        channel = first_channel + member
        radius = radii_of(tl.load(levels + channel), table, layer)
        low, high = live_range(radius, 0, 1, rows)
        begin, end = tl.maximum(low, nearest), tl.minimum(high + tile.rows - 1, farthest)
        steps = tl.where((radius >= 0) & (end > begin), tl.cdiv(end - begin, tile.in_rows) * tile.chunks, 0)
        corners = (sample, top - rows.padding, left - tile.lead)
        at, in_rows, in_columns = locate_patches(
            (batch, height, pitch), channel, corners, in_pixels, tile.in_columns, tile.copied, layer
        )
        band = bands + channel.to(tl.int64) * (rows.kernel * tile.copies * length)
        sums = tl.full((tile.blocks, outputs), 0, tl.float32)
        for step in range(at_least_once(uniform(steps.to(tl.int32)))):
            chunk, passed = peel(step, tile.chunks)
            down, right = begin + passed * tile.in_rows, chunk * tile.in_columns
            inside = exists & (steps > 0) & within(in_rows + down, height) & within(in_columns + right, pitch)
            inputs = tl.load(source + (at + (down * pitch + right)), inside, 0.0)
            joined = within(in_row - out_row + down, rows.kernel)
            weights = tl.load(band + (slices + (down * (tile.copies * length) + right)), joined, 0.0)
            sums = multiply_add(inputs, tl.trans(weights), sums, layer)
        if bias is not None:
            sums += tl.load(bias + channel).to(tl.float32)
        results = sums.to(target.dtype.element_ty)
        if scratch is not None:
            own = scratch + (tl.program_id(0).to(tl.int64) * tile.channels + member) * (tile.blocks * outputs)
            tl.store(own + (tl.arange(0, tile.blocks)[:, None] * outputs + out_pixels), results)
        else:
            at, out_rows, out_columns = locate_patches(
                (batch, out_height, out_width), channel, (sample, top, left), out_pixels, tile.columns, False, layer
            )
            tl.store(target + at, results, (out_rows < out_height) & (out_columns < out_width))

    if scratch is not None:
        tl.debug_barrier()  # Each thread reads what others of this program wrote.
        unload_scratch(scratch, target, (batch, out_height, out_width), first_block, first_channel, layer, tile)


@triton.jit
def unload_scratch(
    scratch: tl.tensor,
    target: tl.tensor,
    shape: tl.tuple,
    first_block: tl.tensor,
    first_channel: tl.tensor,
    layer: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Move a program's results from scratch[channel, block, output] to the target, an eighth at a time."""
    batch, height, width = shape
    outputs: tl.constexpr = tile.rows * tile.columns
    together: tl.constexpr = tile.blocks // 8
    members, places = tl.arange(0, tile.channels)[None, None, :], tl.arange(0, outputs)[None, :, None]
    column, row = peel(places, tile.columns)
    real = first_channel + members < layer.groups
    scratch += tl.program_id(0).to(tl.int64) * (tile.channels * tile.blocks * outputs)
    for part in range(8):
        blocks = part * together + tl.arange(0, together)[:, None, None]
        values = tl.load(scratch + ((members * tile.blocks + blocks) * outputs + places), real, 0.0)
        sample, top, left = block_corners(first_block, blocks, batch, tl.cdiv(width, tile.columns), layer, tile)
        at = pixel_offsets(sample, (top + row) * width + left + column, height * width, layer.groups, layer)
        inside = (top + row < height) & (left + column < width) & real
        tl.store(target + (at + channel_offsets(first_channel + members, height * width, layer)), values, inside)


@triton.jit
def sum_diagonals(sums: tl.tensor, offsets: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Return, as [j, i, offset], the sum over columns of sums[(j, column), (i, column + offset)]."""
    lines: tl.constexpr = tile.rows * tile.columns * tile.in_rows
    places = (tl.arange(0, lines) // tile.in_rows % tile.columns)[:, None] + offsets[None, :]
    skewed = tl.gather(tl.reshape(sums, (lines, tile.in_columns)), places & (tile.in_columns - 1), 1)
    skewed = tl.where(within(places, tile.in_columns), skewed, 0.0)
    return tl.sum(tl.reshape(skewed, (tile.rows, tile.columns, tile.in_rows, offsets.shape[0])), 1)


@triton.jit
def toeplitz_weight_gradient(
    dy: tl.tensor,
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
    """Compute the gradient of T, a product over blocks, and add up the entries that hold the same tap.

    A program owns one step of a channel's window and `span` tiles of blocks. It ends at once if none of its taps is
    live. Each chunk and each row of a block meet every tap once, so each writes partial sums of its own, as a split
    does: see `sum_partials`. One more program for each channel and chunk sums dy for the bias.
    """
    rows: tl.constexpr = layer.rows
    columns: tl.constexpr = layer.columns
    row_steps: tl.constexpr = (rows.kernel + tile.rows - 1 + tile.in_rows - 1) // tile.in_rows
    split_size: tl.constexpr = layer.groups * (layer.taps + 1)
    row_step, rest = peel(index(tl.program_id(0), layer), row_steps + with_bias)
    chunk, rest = peel(rest, tile.chunks)
    channel, split = peel(rest, layer.groups)
    x_shape = (batch, height, round_up(index(width, layer), tile.in_vector))
    dy_shape = (batch, out_height, round_up(index(out_width, layer), tile.out_vector))
    across, block_rows = tl.cdiv(index(out_width, layer), tile.columns), tl.cdiv(index(out_height, layer), tile.rows)
    out_row = tl.arange(0, tile.rows)
    partials += ((split * tile.chunks + chunk) * tile.rows + out_row).to(tl.int64) * split_size
    skipped = split * span * tile.blocks
    out_pixels = tl.arange(0, tile.rows * tile.columns)[None, :]

    if with_bias and row_step == row_steps:
        totals = tl.full((tile.blocks // 2, tile.rows * tile.columns), 0, tl.float32)
        stop = tl.where(chunk == 0, tl.minimum(block_rows * across * batch, skipped + span * tile.blocks), 0)
        for start in range(skipped, stop, tile.blocks // 2):
            corners = block_corners(start, tl.arange(0, tile.blocks // 2)[:, None], batch, across, layer, tile)
            totals += load_patches(dy, dy_shape, channel, corners, out_pixels, tile.columns, layer, tile).to(tl.float32)
        by_row = tl.sum(tl.reshape(tl.sum(totals, 0), (tile.rows, tile.columns)), 1)
        tl.store(partials + (layer.groups * layer.taps + channel), by_row)
        return

    down = row_step * tile.in_rows
    radius = radii_of(tl.load(levels + channel), table, layer)
    low, high = live_range(radius, 0, 1, rows)
    if (radius < 0) | (down + tile.in_rows <= low) | (down >= high + tile.rows - 1):
        return
    # The other rows of blocks meet only padding at this step.
    first_row = tl.cdiv(tl.maximum(rows.padding - down - tile.in_rows + 1, 0), tile.rows)
    end_row = tl.minimum(tl.cdiv(tl.maximum(rows.padding - down + height, 0), tile.rows), block_rows)
    begin = first_row * across * batch + skipped
    steps = tl.minimum(tl.cdiv(tl.maximum(end_row * across * batch - begin, 0), tile.blocks), span)

    sums = tl.full((tile.in_rows * tile.in_columns, tile.rows * tile.columns), 0, tl.float32)
    blocks, in_pixels = tl.arange(0, tile.blocks), tl.arange(0, tile.in_rows * tile.in_columns)[:, None]
    for step in range(at_least_once(steps)):
        corners = block_corners(begin + step * tile.blocks, blocks[:, None], batch, across, layer, tile)
        gradients = load_patches(dy, dy_shape, channel, corners, out_pixels, tile.columns, layer, tile)
        sample, top, left = block_corners(begin + step * tile.blocks, blocks[None, :], batch, across, layer, tile)
        # A block past the end has no dy, and must not bring in x either: zero times infinity is NaN.
        top = tl.where(top < out_height, top + down - rows.padding, height)
        window = (sample, top, left + (chunk * tile.in_columns - tile.lead))
        inputs = load_patches(x, x_shape, channel, window, in_pixels, tile.in_columns, layer, tile)
        sums = multiply_add(inputs, gradients, sums, layer)

    together: tl.constexpr = min(triton.next_power_of_2(columns.kernel), tile.in_columns // 2)
    row = down + tl.arange(0, tile.in_rows)[None, :, None] - out_row[:, None, None]
    for first in range(0, columns.kernel, together):
        column = first + tl.arange(0, together)
        offsets = (column + (tile.lead - columns.padding - chunk * tile.in_columns)).to(tl.int32)
        at = channel * layer.taps + row * columns.kernel + column[None, None, :]
        is_tap = within(row, rows.kernel) & (column < columns.kernel)[None, None, :]
        tl.store(partials[:, None, None] + at, sum_diagonals(tl.trans(sums), offsets, tile), is_tap)
