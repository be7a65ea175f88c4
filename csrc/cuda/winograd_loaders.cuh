// The loader warps of the Winograd kernels, which take operands from global memory to their points in shared memory.

#include "winograd.cuh"

// Where a thread's squares go: one slot in neighbouring k; neighbouring slots, as one vector; or a slot for each, named
// by the bytes of one word.
enum Spread { ALONG_K, ADJACENT, SCATTERED };

// A thread's share of one chunk: COUNT squares of N x N values, on their way to the points.
template <int N, int COUNT>
struct Squares {
  // Whether the loads mostly hit L2. They then start later, and keep out of the way of those that have further to go.
  static constexpr bool CACHED = false;
  float loaded[COUNT][N][N];
  float columns[COUNT][N][SIDE];  // Each column, at the points of the vertical axis.

  INLINE void clear() {
    UNROLLED for (int at = 0; at < COUNT * N * N; ++at) loaded[at / (N * N)][at / N % N][at % N] = 0.0f;
  }

  // `load_below`, for a vector whose i-th value belongs in `home(i)`.
  template <int VECTOR, class Home>
  static INLINE void fill(const T* from, unsigned at, unsigned limit, Home home) {
    float values[VECTOR];
    UNROLLED for (int i = 0; i < VECTOR; ++i) values[i] = home(i);
    load_below<VECTOR>(values, from, at, limit);
    UNROLLED for (int i = 0; i < VECTOR; ++i) home(i) = values[i];
  }

  // Free `loaded` for the next chunk.
  INLINE void transform_columns() {
    UNROLLED for (int square = 0; square < COUNT; ++square) {
      UNROLLED for (int across = 0; across < N; ++across) {
        float column[N];
        UNROLLED for (int down = 0; down < N; ++down) column[down] = loaded[square][down][across];
        to_points<0>(column, columns[square][across]), to_points<1>(column, columns[square][across] + 3);
      }
    }
  }

  // Finish the points of one half, and write them. `memory` is where the operand's first k of this thread starts.
  template <int HALF, Spread SPREAD>
  INLINE void write(float* memory, unsigned slot, bool with_outer) const {
    constexpr int VECTOR = SPREAD == ADJACENT ? COUNT : 1;
    const auto write_points = [&](bool inner) {
      UNROLLED for (int first = 0; first < COUNT; first += VECTOR) {
        float* const start = memory + (SPREAD == SCATTERED ? afresh(slot) >> 8 * first & 0xff : slot + first * PITCH);
        UNROLLED for (int down = 0; down < 3; ++down) {
          float points[VECTOR][SIDE];
          UNROLLED for (int i = 0; i < VECTOR; ++i) {
            float row[N];
            UNROLLED for (int at = 0; at < N; ++at) row[at] = columns[first + i][at][3 * HALF + down];
            to_points<0>(row, points[i]), to_points<1>(row, points[i] + 3);
          }
          UNROLLED for (int across = 0; across < SIDE; ++across) {
            if ((point_index(down, across) < INNER_POINTS) != inner) continue;
            float values[VECTOR];
            UNROLLED for (int i = 0; i < VECTOR; ++i) values[i] = points[i][across];
            write_shared<VECTOR, VECTOR>(start + operand_index(HALF, 0, point_index(down, across), 0), values);
          }
        }
      }
    };
    write_points(true);
    if (with_outer) write_points(false);
  }
};

// The windows under one tile in two source channels. RUN neighbouring lanes have neighbouring tiles. A thread loads
// only the four columns under its own tile, and gets the other two from its neighbours where it can: a load costs a
// cycle for each 32-byte sector that it touches, however little it takes from there.
template <int RUN>
struct Windows : Squares<SIDE, 2> {
  static constexpr int TOP = TRANSPOSED ? 2 - PADDING_H : PADDING_H, LEFT = TRANSPOSED ? 2 - PADDING_W : PADDING_W;
  static constexpr bool PAIRED = CHANNELS_LAST && (TRANSPOSED ? GROUP_FILTERS : GROUP_CHANNELS) % 2 == 0;
  static_assert(TOP >= 0 && TOP <= 2 && LEFT >= 0 && LEFT <= 2);
  const int in_run = lane_index() % RUN;
  bool has_left, has_right;  // Whether the neighbouring lane has the neighbouring tile.
  Offset corner;             // Of the window's top row, under the tile's first column, in channel 0.
  unsigned top;              // That row. Rows of padding wrap around to large numbers.
  unsigned heights[SIDE];  // For each column of the window: the source's height if this thread loads it, or else 0.

  // Choose the tile for the loads that follow, and fill in its padding. `ends_run` says that the next lane has no tile.
  INLINE void aim(const Arguments& args, Corner tile, bool exists, bool ends_run) {
    has_left = in_run > 0 && tile.column > 0;
    has_right = in_run < RUN - 1 && tile.column + TILE < Target::width(args) && !ends_run;
    corner = Source::offset(args, tile.sample, 0, tile.row - TOP, tile.column), top = tile.row - TOP;
    UNROLLED for (int across = 0; across < SIDE; ++across) {
      const bool lent = across < LEFT ? has_left : across >= LEFT + TILE && has_right;
      const bool needed = exists && !lent && Source::has_column(args, tile.column - LEFT + across);
      heights[across] = needed ? Source::height(args) : 0;
    }
    clear();
  }

  // If PAIRED, the channels are neighbours. The inner points need neither the first row nor the last. What is not
  // loaded keeps the values of an earlier channel, which are as harmless as this one's when their weights are zero.
  INLINE void load(const Arguments& args, const int (&channels)[2], bool wanted, bool with_outer) {
    constexpr unsigned NOWHERE = 1u << 31;
    const unsigned inner_top = wanted ? top : NOWHERE, outer_top = with_outer ? inner_top : NOWHERE;
    with_pixel_vector(Source::width(args), [&](auto vector) {
      UNROLLED for (int square = 0; square < (PAIRED ? 1 : 2); ++square) {
        const T* start = args.source + (corner + channels[square] * Source::offset(args, 0, 1, 0, 0));
        UNROLLED for (int down = 0; down < SIDE; ++down) {
          start = anchor(start, down == 0 ? 0 : Source::offset(args, 0, 0, 1, 0));
          const unsigned row = (down == 0 || down == SIDE - 1 ? outer_top : inner_top) + down;
          const auto load_at = [&](auto count, int across) {
            const auto home = [&](int i) -> float& { return loaded[PAIRED ? i : square][down][across + !PAIRED * i]; };
            const T* const from = start + (across - LEFT) * Source::PIXEL_PITCH;
            fill<PAIRED ? 2 : decltype(count)::VALUE>(from, row, heights[across], home);
          };
          UNROLLED for (int own = 0; own < TILE; own += decltype(vector)::VALUE) load_at(vector, LEFT + own);
          UNROLLED for (int across = 0; across < LEFT; ++across) load_at(Constant<1>(), across);
          UNROLLED for (int across = LEFT + TILE; across < SIDE; ++across) load_at(Constant<1>(), across);
        }
      }
    });
  }

  // Complete the windows, once their loads have arrived.
  INLINE void prepare() {
    UNROLLED for (int square = 0; square < 2; ++square) {
      UNROLLED for (int down = 0; down < SIDE; ++down) {
        float* const row = loaded[square][down];
        UNROLLED for (int across = 0; across < LEFT; ++across) {
          const float lent = __shfl_up_sync(ALL_LANES, row[across + TILE], 1);
          if (has_left) row[across] = lent;
        }
        UNROLLED for (int across = LEFT + TILE; across < SIDE; ++across) {
          const float lent = __shfl_down_sync(ALL_LANES, row[across - TILE], 1);
          if (has_right) row[across] = lent;
        }
      }
    }
  }
};

// Passes a loader's chunks to the multipliers, in step with `multiply` and `drain`. A chunk's second half is
// written only after the next chunk's loads have started, also from one unit to the next, so memory is never idle.
template <class Loaded, Spread SPREAD, int ROUNDS>
struct Feed {
  float* const memory;
  const bool active;  // A warp that has nothing but unused slots only keeps step.
  Loaded next;
  unsigned slot;
  bool with_outer, started = false;

  INLINE Feed(float* memory, bool active) : memory(memory), active(active) {}

  // `load(next)` starts the chunk's loads.
  template <class Load>
  INLINE void push(bool starts_unit, unsigned new_slot, bool new_with_outer, Load load) {
    if (active && !Loaded::CACHED) load(next);
    if (started) meet(FIRST_HALF_WRITTEN);
    if (active && Loaded::CACHED) load(next);
    if (started) write_second_half(starts_unit);
    if (active) next.prepare(), next.transform_columns();
    started = true, slot = new_slot, with_outer = new_with_outer;
    if (active) next.template write<0, SPREAD>(memory, slot, with_outer);
  }

  INLINE void finish() { meet(FIRST_HALF_WRITTEN), write_second_half(true); }

  // The end of a unit needs all of shared memory, so the loaders then wait for `drain`.
  INLINE void write_second_half(bool ends_unit) {
    if (active) next.template write<1, SPREAD>(memory, slot, with_outer);
    meet(SECOND_HALF_WRITTEN);
    if (!ends_unit) return;
    meet(OPERANDS_READ);
    ROLLED for (int round = 0; round < ROUNDS; ++round) meet(SUMS_WRITTEN), meet(SUMS_READ);
  }
};
