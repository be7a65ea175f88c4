// What the two direct kernels share: the patch in shared memory, a strip's window on it, and the sort by radius.
//
// A strip is STRIP neighbouring target pixels of one row. A block's tile is TILE_SAMPLES x TILE_ROWS x TILE_STRIPS
// strips, and its patch is the source pixels under that tile. The patch holds no rows of padding: threads leave those
// taps out. When one strip spans the whole row it holds no columns of padding either, and the products with them are
// dropped when compiling. That is most of the work of a 27x27 kernel on a 14x14 map.

#include "common.cuh"

constexpr int TILE_COLUMNS = TILE_STRIPS * STRIP;
constexpr int TILE_SLOTS = TILE_SAMPLES * TILE_ROWS * TILE_STRIPS;
constexpr bool WHOLE_ROW = TARGET_W && STRIP >= TARGET_W;
// A block serves TEAMS x DEPTH target channels. A team is whole warps, and each of its threads serves the same DEPTH.
constexpr int TEAM_THREADS = THREADS / TEAMS;
constexpr int BLOCK_DEPTH = TEAMS * DEPTH;
// The teams share one group and its patch, unless they are SIDE_BY_SIDE: each then has a channel of a channels-last
// depthwise layer to itself, so that between them they use whole sectors of memory.
constexpr int BLOCK_GROUPS = SIDE_BY_SIDE ? TEAMS : 1, GROUP_RUNS = ceil_div(GROUPS, BLOCK_GROUPS);
static_assert(!SIDE_BY_SIDE || (GROUP_CHANNELS == 1 && GROUP_FILTERS == 1));

// In a strided input gradient, a row meets only some kernel rows. A block takes every ROW_PHASES-th row of a tile, so
// that all its threads meet the same ones.
using Tiles = Tiling<TILE_SAMPLES, TILE_ROWS * ROW_PHASES, TILE_COLUMNS>;

// A block's work: one of KINDS kinds, at some position in the other dimensions. The kinds differ in cost, and so do the
// teams of a block, each of which stays on one scheduler. The card deals blocks out to its multiprocessors in turn, so
// both move on with each round of that deal. Every scheduler then has a mix, and a team that waits for a wider one
// leaves its scheduler to the wide team of another block.
template <int KINDS>
struct Job {
  unsigned position, kind, widest_team;

  INLINE Job(const Arguments& args) : position(blockIdx.x / KINDS) {
    const unsigned multiprocessors = args.multiprocessors, round = position * KINDS / multiprocessors;
    kind = (blockIdx.x + (multiprocessors % KINDS == 0 ? round : 0)) % KINDS;
    widest_team = SIDE_BY_SIDE ? 0 : round % TEAMS;
  }
};

// A box of TILE_SAMPLES x ROWS x COLUMNS pixels in each of COUNT channels of `Tensor`, kept as float32 in shared
// memory. The pitches, and a gap after each pair of rows, keep the lanes of a warp on different banks. VECTOR pixels
// are fetched at once, and ALIGNED floats can be read or written at once.
template <class Tensor, int COUNT, int ROWS, int COLUMNS, int ROW_PITCH, int PAIR_GAP, int SAMPLE_PITCH,
          int CHANNEL_PITCH, int VECTOR, int ALIGNED>
struct Box {
  static constexpr int FLOATS = ceil_div(COUNT * CHANNEL_PITCH, 4) * 4;
  static constexpr int ACROSS = COLUMNS / VECTOR;
  static constexpr int PER_CHANNEL = TILE_SAMPLES * ROWS * ACROSS;
  // A thread starts several loads before it waits for the first; each costs a register or more. As many as can be are
  // for the same pixel in a bundle of channels, and share its index arithmetic. Channels-last, eight lanes stay on
  // neighbouring channels, which fills a 32-byte sector.
  static constexpr int LOADS = VECTOR * sizeof(T) > 8 ? 4 : 8;
  static constexpr int BUNDLE = gcd(CHANNELS_LAST ? COUNT / gcd(COUNT, 8) : COUNT, LOADS), BUNDLES = COUNT / BUNDLE;
  static constexpr int ITEMS = BUNDLES * PER_CHANNEL;
  static constexpr int ROUNDS = ceil_div(ITEMS, THREADS * LOADS / BUNDLE);
  static constexpr int IN_FLIGHT = ceil_div(ITEMS, THREADS * ROUNDS);

  static constexpr int index(int channel, int sample, int row, int column) {
    return channel * CHANNEL_PITCH + sample * SAMPLE_PITCH + row * ROW_PITCH + (row >> 1) * PAIR_GAP + column;
  }

  // Fill the box from `corner` on, with zeros outside the maps. `channel_at` gives -1 for a channel that is not wanted.
  template <class ChannelAt>
  static INLINE void stage(float* box, const Arguments& args, const T* maps, Corner corner, ChannelAt channel_at) {
    ROLLED for (unsigned round = 0; round < ROUNDS; ++round) {
      Pack<T, VECTOR> packs[IN_FLIGHT][BUNDLE];
      int places[IN_FLIGHT];
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
        // Neighbouring threads take neighbouring addresses.
        const unsigned item = (round * IN_FLIGHT + i) * THREADS + threadIdx.x;
        const unsigned pixel = CHANNELS_LAST ? item / BUNDLES : item % PER_CHANNEL;
        const int slot = CHANNELS_LAST ? item % BUNDLES : lesser(item / PER_CHANNEL, BUNDLES - 1);
        const int across = pixel % ACROSS * VECTOR, down = pixel / ACROSS % ROWS, deep = pixel / (ACROSS * ROWS);
        const int row = corner.row + down, column = corner.column + across;
        const bool inside = item < ITEMS && corner.sample + deep < Offset(args.batch) &&
                            Tensor::has_row(args, row) && Tensor::has_column(args, column);
        const Offset offset = Tensor::offset(args, corner.sample + deep, 0, row, column);
        UNROLLED for (int b = 0; b < BUNDLE; ++b) {
          const int channel = channel_at(slot + b * BUNDLES);
          packs[i][b] = fetch<VECTOR>(maps, offset + Tensor::offset(args, 0, channel, 0, 0), inside && channel >= 0);
        }
        places[i] = item < ITEMS ? index(slot, deep, down, across) : -1;
      }
      UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) {
        if (places[i] < 0) continue;
        UNROLLED for (int b = 0; b < BUNDLE; ++b) {
          float values[VECTOR];
          UNROLLED for (int j = 0; j < VECTOR; ++j) values[j] = widen(packs[i][b].at[j]);
          write_shared<VECTOR, lesser(VECTOR, ALIGNED)>(box + places[i] + b * BUNDLES * CHANNEL_PITCH, values);
        }
      }
    }
  }
};

using Patch = Box<Source, CHUNK * BLOCK_GROUPS, PATCH_ROWS, PATCH_COLUMNS, PATCH_ROW_PITCH, PATCH_PAIR_GAP,
                  PATCH_SAMPLE_PITCH, PATCH_CHANNEL_PITCH, PATCH_VECTOR, PATCH_ALIGNED>;

INLINE Corner patch_corner(Corner tile) {
  return {tile.sample, greater(0, Rows::lowest(tile.row)), Columns::shift(tile.column) + PATCH_LEFT};
}

// Call product(pixel, tap, value) for each pixel of a strip and each tap of one kernel row that RADIUS keeps. The
// window is read into registers once and slides under the taps.
template <int RADIUS, class Product>
INLINE void slide(const float* patch_row, Product product) {
  float window[WINDOW];
  read_shared<WINDOW, PATCH_ALIGNED>(window, patch_row);
  UNROLLED for (int tap = Columns::first_live(RADIUS); tap <= Columns::last_live(RADIUS); ++tap) {
    UNROLLED for (int pixel = 0; pixel < STRIP; ++pixel) {
      const int column = Columns::source(pixel, tap);
      const bool padding = WHOLE_ROW && (pixel >= TARGET_W || column < 0 || column >= SOURCE_W);
      if (Columns::meets(pixel, tap) && !padding) product(pixel, tap, window[column - PATCH_LEFT]);
    }
  }
}

// List the filters that take places `first` to `first + BLOCK_DEPTH` when a group is sorted by falling radius, and
// their radii. The list starts at `widest_team` and wraps around. Places past the group's end get -1 for both. Each
// block sorts for itself, which spares a launch; the sort is a stable counting sort by one warp. A barrier must follow.
INLINE void sort_filters(const Arguments& args, int group, int first, int widest_team, int* filters, int* radii) {
  if (threadIdx.x >= WARP) return;
  const int lane = threadIdx.x, base = group * GROUP_FILTERS;
  const auto list = [&](unsigned place, int filter, int radius) {
    const int at = (place + widest_team * DEPTH) % BLOCK_DEPTH;
    filters[at] = filter, radii[at] = radius;
  };
  const int count = SIDE_BY_SIDE ? GROUPS - group : GROUP_FILTERS - first;
  if (lane < BLOCK_DEPTH && lane >= count) list(lane, -1, -1);
  if constexpr (GROUP_FILTERS == 1) {
    if (lane < BLOCK_DEPTH && lane < count) list(lane, base + lane, radius_of(args, base + lane));
  } else {
    int placed = -first;
    ROLLED for (int radius = OUTER_RING; radius >= -1 && placed < BLOCK_DEPTH; --radius) {
      ROLLED for (int start = 0; start < GROUP_FILTERS && placed < BLOCK_DEPTH; start += WARP) {
        const bool mine = start + lane < GROUP_FILTERS && radius_of(args, base + start + lane) == radius;
        const unsigned found = __ballot_sync(~0u, mine);
        const int place = placed + __popc(found & ((1u << lane) - 1));
        if (mine && place >= 0 && place < BLOCK_DEPTH) list(place, base + start + lane, radius);
        placed += __popc(found);
      }
    }
  }
}

static_assert(BLOCK_DEPTH <= WARP && CHUNK <= WARP && TEAM_THREADS % WARP == 0);
