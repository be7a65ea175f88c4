// What the two depthwise_nhwc kernels share. They serve channels-last depthwise layers whose kernel fits in registers.
//
// The LANES lanes of a worker take neighbouring channels, VECTOR each, so every load and store is coalesced as it
// stands and no map passes through shared memory. A worker walks over tiles of TILE_H x TILE_W pixels, with one source
// row at a time in registers. These layers are bound by memory traffic, which a sort by radius would scatter: a block
// works to the largest radius among its channels, and a lane with no taps loads nothing.

#include "common.cuh"

constexpr int WORKERS = THREADS / LANES;
constexpr int BLOCK_CHANNELS = LANES * VECTOR;
constexpr int CHANNEL_BLOCKS = ceil_div(CHANNELS, BLOCK_CHANNELS);

using Tiles = Tiling<1, TILE_H, TILE_W>;
// What is known of the tiles if the sizes are.
constexpr bool WHOLE_TILES_DOWN = TARGET_H && TARGET_H % TILE_H == 0, ONE_DOWN = TARGET_H && TARGET_H <= TILE_H;
constexpr bool WHOLE_TILES_ACROSS = TARGET_W && TARGET_W % TILE_W == 0, ONE_ACROSS = TARGET_W && TARGET_W <= TILE_W;

struct Lane {
  int first_channel;  // The block's.
  int slot;           // This thread's first channel within the block.
  int worker;
  Offset split;

  INLINE Lane()
      : first_channel(blockIdx.x % CHANNEL_BLOCKS * BLOCK_CHANNELS),
        slot(threadIdx.x % LANES * VECTOR),
        worker(threadIdx.x / LANES),
        split(blockIdx.x / CHANNEL_BLOCKS) {}

  INLINE int channel() const { return first_channel + slot; }

  // Call visit(covered, tile) for each of the worker's tiles. Choosing the radius outside the loop keeps the compiler
  // from merging the copies' loads, which would overflow the registers.
  template <class Visit>
  INLINE void for_tiles(const Arguments& args, int radius, Visit visit) const {
    const Offset tiles = channel() < CHANNELS ? Tiles(args).count(args) : 0, step = Offset(args.splits) * WORKERS;
    with_radius(greater(radius, 0), [&](auto covered) {
      ROLLED for (Offset tile = split * WORKERS + worker; tile < tiles; tile += step) {
        visit(covered, Tiles(args).corner(tile));
      }
    });
  }

  // Put the radii of the block's channels into `radii`, and return the largest.
  INLINE int share_radii(const Arguments& args, int* radii) const {
    const int thread = threadIdx.x;
    if (thread < BLOCK_CHANNELS) {
      radii[thread] = first_channel + thread < CHANNELS ? radius_of(args, first_channel + thread) : -1;
    }
    __syncthreads();  // The radii are there.
    int largest = -1;
    for (int i = 0; i < BLOCK_CHANNELS; ++i) largest = greater(largest, radii[i]);
    return largest;
  }

  INLINE bool has_taps(const int* radii) const { return radii[slot] >= 0 || radii[slot + VECTOR - 1] >= 0; }
};

INLINE void read_channels(float* values, const T* address, bool wanted) {
  const Pack<T, VECTOR> pack = fetch<VECTOR>(address, 0, wanted);
  UNROLLED for (int v = 0; v < VECTOR; ++v) values[v] = widen(pack.at[v]);
}

// A row that is `down` from `base`. If the width is not known, its pixels need an anchor of their own.
template <class Tensor, class Element>
INLINE Element* row_at(const Arguments& args, Element* base, int down) {
  const Offset offset = Tensor::offset(args, 0, 0, down, 0);
  return TARGET_W ? base + offset : anchor(base, afresh(offset));
}

// Call visit(row, column, address, inside) for each pixel of a tile in one channel of the target.
template <class Element, class Visit>
INLINE void for_pixels(const Arguments& args, Element* target, Corner tile, int channel, Visit visit) {
  Element* const base = anchor(target, Target::offset(args, tile.sample, channel, tile.row, tile.column));
  UNROLLED for (int row = 0; row < TILE_H; ++row) {
    Element* const first = row_at<Target>(args, base, row);
    UNROLLED for (int column = 0; column < TILE_W; ++column) {
      const bool inside = (row == 0 || WHOLE_TILES_DOWN || Target::has_row(args, tile.row + row)) &&
                          (column == 0 || WHOLE_TILES_ACROSS || Target::has_column(args, tile.column + column));
      visit(row, column, first + column * Target::PIXEL_PITCH, inside);
    }
  }
}

// Say whether position `at` of a tile that starts at `shift` is on the source. If the target's size is known, most are
// in every tile, up to the last, and then take no test.
template <class Along>
constexpr bool on_source(int at, int shift, int source, int known_target, int tile) {
  const bool always = known_target && at >= 0 && Along::shift((known_target - 1) / tile * tile) + at < source;
  return always || unsigned(shift + at) < unsigned(source);
}

// Call product(row, column, tap, v, value) for each pixel of a tile, each tap that RADIUS keeps and each of the
// thread's channels v. Loads of values that go unused are compiled away, and so are products with padding that is
// known.
template <int RADIUS, class Product>
INLINE void slide(Constant<RADIUS>, const Arguments& args, Corner tile, int channel, bool wanted, Product product) {
  constexpr int TOP = Rows::lowest(0), BOTTOM = Rows::highest(TILE_H - 1);
  constexpr int LEFT = Columns::lowest(0), WINDOW = greater(1, Columns::highest(TILE_W - 1) + 1 - LEFT);
  const int row_shift = Rows::shift(tile.row), column_shift = Columns::shift(tile.column);
  const T* const base = anchor(args.source, Source::offset(args, tile.sample, channel, row_shift, column_shift));
  UNROLLED for (int from = TOP; from <= BOTTOM; ++from) {
    if (ONE_DOWN && !Source::has_row(args, from)) continue;
    const T* const first = row_at<Source>(args, base, from);
    float window[WINDOW][VECTOR];
    UNROLLED for (int i = 0; i < WINDOW; ++i) {
      const bool inside = wanted && on_source<Rows>(from, row_shift, Source::height(args), TARGET_H, TILE_H) &&
                          on_source<Columns>(LEFT + i, column_shift, Source::width(args), TARGET_W, TILE_W);
      read_channels(window[i], first + (LEFT + i) * Source::PIXEL_PITCH, inside);
    }
    UNROLLED for (int row = 0; row < TILE_H; ++row) {
      const int reach = TRANSPOSED ? row + PADDING_H - from * STRIDE_H : from + PADDING_H - row * STRIDE_H;
      const int down = reach / DILATION_H;
      if (reach % DILATION_H || down < Rows::first_live(RADIUS) || down > Rows::last_live(RADIUS)) continue;
      UNROLLED for (int across = Columns::first_live(RADIUS); across <= Columns::last_live(RADIUS); ++across) {
        UNROLLED for (int column = 0; column < TILE_W; ++column) {
          const int at = Columns::source(column, across);
          if (!Columns::meets(column, across) || (ONE_ACROSS && !Source::has_column(args, at))) continue;
          UNROLLED for (int v = 0; v < VECTOR; ++v) {
            product(row, column, down * KERNEL_W + across, v, window[at - LEFT][v]);
          }
        }
      }
    }
  }
}

static_assert(CHANNELS_LAST && GROUP_CHANNELS == 1 && GROUP_FILTERS == 1 && VECTOR <= 2 && BLOCK_CHANNELS <= THREADS);
