"""Tilings for csrc/cuda/depthwise_nhwc*, which take channels-last depthwise layers with small kernels."""

from sdc_fast.backends.base import ceil_div, round_up
from sdc_fast.backends.cuda.geometry import THREADS, WARP, Axis, Tiling, View, resident_blocks

# A thread keeps every tap of its channels in registers: one channel of 9x9, or two of 5x5.
MAX_TAPS = 81
MAX_PAIRED_TAPS = 25
# With more taps than this, a large tile leaves too few registers for sizes that are known only at run time.
MAX_ANY_SIZE_TAPS = 49
# Larger steps leave neighbouring pixels too few values in common.
MAX_STEP = 2
MAX_PADDING = 16
# Registers for addresses and loads in flight.
SPARE_REGISTERS = 48
# And for the addresses of rows, when their distance is known only at run time.
ANY_SIZE_REGISTERS = 24

# The most rows and columns of a tile. Common map sizes are multiples of 7 or 8. A large tile loads each value fewer
# times; a small one leaves room for more threads, unless the taps fill the registers anyway.
STYLES = {"depthwise_nhwc": (4, 8), "depthwise_nhwc-small": (2, 8)}
ANY_SIZE_STYLE = (4, 8)


def tiling(view: View, most: tuple[int, int], for_weight: bool) -> Tiling | None:
    """Tile a pass, or return None if the layer is not of this kind."""
    rows, columns = view.rows, view.columns
    if not view.is_depthwise_nhwc or view.taps > MAX_TAPS:
        return None
    for axis in (rows, columns):
        if max(axis.stride, axis.dilation) > MAX_STEP or max(axis.padding, axis.reach) > MAX_PADDING:
            return None
    if view.taps > MAX_PAIRED_TAPS:
        most = STYLES["depthwise_nhwc" if columns.fixed or view.taps <= MAX_ANY_SIZE_TAPS else "depthwise_nhwc-small"]
    # Pairs of 16-bit values fill a whole 128-byte line with one warp's load.
    vector = 2 if view.element_bytes == 2 and view.groups % 2 == 0 and view.taps <= MAX_PAIRED_TAPS else 1
    # Half a warp of lanes still reads whole sectors, and wastes less on a channel count such as 144.
    lanes = min((WARP, WARP // 2), key=lambda count: round_up(view.groups, count * vector))
    # A forward stride doubles the window, and pairs double everything.
    halved = vector == 2 or columns.shift(1) > 1
    height, width = _length(rows, most[0]), _length(columns, most[1] // 2 if halved else most[1])
    registers = vector * (view.taps + height * width + 2 * columns.span(width)) + SPARE_REGISTERS
    registers += 0 if columns.fixed else ANY_SIZE_REGISTERS
    constants = {
        "THREADS": THREADS,
        "MIN_BLOCKS": resident_blocks(THREADS, registers),
        "LANES": lanes,
        "VECTOR": vector,
        "TILE_H": height,
        "TILE_W": width,
    }
    blocks = ceil_div(view.groups, lanes * vector)
    kernel = "depthwise_nhwc_weight_gradient" if for_weight else "depthwise_nhwc_convolve"
    return Tiling(kernel, constants, (1, height, width), blocks, THREADS // lanes, overhead=1.0, terms=height * width)


def _length(axis: Axis, most: int) -> int:
    """Return the tile length that covers an axis with the fewest products and loads."""
    lengths = [n for n in range(min(most, axis.target), 0, -1) if axis.allows(n)]
    return min(lengths, key=lambda n: ceil_div(axis.target, n) * (n * axis.size + axis.span(n)))
