// What the two Winograd kernels share: the transforms, the stream of operands, and the products.
//
// F(4x4, 3x3) turns a tile of 4x4 pixels into 36 products for each pair of channels, where a direct sum takes 144. It
// takes a 6x6 window, a 3x3 kernel or a 4x4 tile of dy to 36 "points". Each point then has a matrix product of its own:
//
//     sums[point][row][column] += left[point][k][row] * right[point][k][column]
//
//                       left (a row is)        right (a column is)       k
//     output            weights (a filter)     windows of x (a tile)     channel
//     input gradient    weights (a channel)    windows of dy (a tile)    filter
//     weight gradient   tiles of dy (a filter) windows of x (a channel)  tile
//
// One block stays on each multiprocessor and walks over units of 32 rows by 32 columns. Its warps have different jobs.
// Three "loaders" read the next CHUNK values of k, transform them and put them into shared memory. Nine "multipliers"
// meanwhile keep the unit's 36 x 32 x 32 sums in registers, and transform them back at the end.
//
// Shared memory on Pascal is too small for two whole chunks. So the points come in two halves of 18, and the loaders
// write one half while the multipliers read the other.
//
// A filter of radius 0 needs only the 16 inner points, and one with no taps needs none.

#include "common.cuh"

constexpr int TILE = 4, SIDE = 6, HALF_POINTS = 18, INNER_POINTS = 8;  // The inner points of one half.
constexpr int CHUNK = 4, PANEL = 32;
constexpr unsigned ALL_LANES = ~0u;

static_assert(THREADS == (HALF_POINTS / 2 + 3) * WARP && KERNEL_H == 3 && KERNEL_W == 3);

// Transforms. Along an axis the points are 0, +NEAR, -NEAR, and then infinity, +FAR, -FAR. The first of each three is
// outer: it serves an outer tap alone. These values have a third of the rounding error of the usual 1 and 2.

constexpr float NEAR = 0.75f, FAR = 1.5f;

// Take N values along one axis to the three points of one half. A kernel or a tile is evaluated as a polynomial. A
// window is multiplied by the coefficients of the polynomial that is zero at every other point.
template <int HALF, int N>
INLINE void to_points(const float (&v)[N], float* points) {
  constexpr float ROOT = HALF ? FAR : NEAR, OTHER = HALF ? NEAR : FAR;
  float even, odd;
  if constexpr (N == SIDE) {
    points[0] = v[HALF + 4] - (NEAR * NEAR + FAR * FAR) * v[HALF + 2] + (NEAR * NEAR * FAR * FAR) * v[HALF];
    even = v[4] - OTHER * OTHER * v[2], odd = v[3] - OTHER * OTHER * v[1];
  } else {
    points[0] = v[HALF ? N - 1 : 0];
    even = v[0] + ROOT * ROOT * v[2], odd = N == 4 ? v[1] + ROOT * ROOT * v[N - 1] : v[1];
  }
  points[1] = even + ROOT * odd, points[2] = even - ROOT * odd;
}

// Take the sums at six points back to N values, and add `start` to each. The divisions that Lagrange's formula needs
// all happen here, once for each result, and not in the stream of operands.
template <int N>
INLINE void from_points(const float (&m)[SIDE], float (&v)[N], float start = -0.0f) {
  constexpr double A = NEAR, B = FAR;
  constexpr double AT_ZERO = 1 / (A * A * B * B), AT_A = 0.5 / (A * A * (A * A - B * B));
  constexpr double AT_B = 0.5 / (B * B * (B * B - A * A));
  const float even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[4] + m[5], odd_b = m[4] - m[5];
  v[0] = start + float(AT_ZERO) * m[0] + float(AT_A) * even_a + float(AT_B) * even_b;
  v[1] = start + float(AT_A * A) * odd_a + float(AT_B * B) * odd_b;
  if constexpr (N == 3) {
    v[2] = start + m[3] + float(AT_A * A * A) * even_a + float(AT_B * B * B) * even_b;
  } else {
    v[2] = start + float(AT_A * A * A) * even_a + float(AT_B * B * B) * even_b;
    v[3] = start + m[3] + float(AT_A * A * A * A) * odd_a + float(AT_B * B * B * B) * odd_b;
  }
}

// Where point (`down` of its half's three, `across` of six) lies within its half. The inner ones come first.
constexpr int point_index(int down, int across) {
  if (down == 0) return INNER_POINTS + across;
  if (across % 3 == 0) return INNER_POINTS + SIDE + (down - 1) * 2 + across / 3;
  return (down - 1) * 4 + across / 3 * 2 + across % 3 - 1;
}

// Shared memory. An operand lies as [half][k][point][slot], where a slot holds a row or a column. The padding puts the
// lanes that write different k on different banks.
constexpr int PITCH = HALF_POINTS * PANEL + 8, OPERAND_FLOATS = 2 * CHUNK * PITCH;
constexpr int LEFT_OPERAND = 0, RIGHT_OPERAND = OPERAND_FLOATS;
constexpr int operand_index(int half, int k, int point, int slot) {
  return (half * CHUNK + k) * PITCH + point * PANEL + slot;
}

// At the end of a unit the same memory holds sums, as [point][line][place], padded so that a warp's writes miss each
// other's banks.
constexpr int SUMS_LINE_PITCH = PANEL + 4, SUMS_POINT_PITCH = 8 * SUMS_LINE_PITCH + 16;
constexpr int SHARED_FLOATS = greater(2 * OPERAND_FLOATS, 2 * HALF_POINTS * SUMS_POINT_PITCH);

// A point's product is shared by 4 x 4 lanes. Each has eight rows and eight columns, in two vectors of four slots.
constexpr int slot_of(int lane, int own) { return own / 4 * 16 + lane * 4 + own % 4; }
// "Places" count the rows or columns as they are dealt out to the lanes in turn, which leaves each lane as few as can be
// when not all 32 are needed. The same function takes a slot back to its place.
constexpr int dealt_slot(unsigned place) { return slot_of(place % 4, place / 4); }

// What the warps of a block wait for at a barrier.
enum { FIRST_HALF_WRITTEN = 1, SECOND_HALF_WRITTEN, OPERANDS_READ, SUMS_WRITTEN, SUMS_READ };

// The multipliers have no registers to spare for what can be worked out again.
INLINE unsigned thread_index() { return afresh(threadIdx.x); }
INLINE int lane_index() { return thread_index() % WARP; }
INLINE int warp_index() { return thread_index() / WARP; }

INLINE Arguments with_sizes_afresh(Arguments args) {
  args.splits = afresh(int(args.splits));
  UNROLLED for (int i = 0; i < 4; ++i) args.sizes[i] = afresh(int(args.sizes[i]));
  return args;
}

// Warp w issues on scheduler w % 4. Scheduler 0 has three multipliers, and each other one has two and a loader. The
// loaders come first, since schedulers favour older warps, and a loader that falls behind has no one to hide its waits.
constexpr int FIRST_WINDOW_LOADER = 1, LEFT_LOADER = 3;

// Up to 32 neighbouring filters, one for each lane, in order of falling radius. Neighbours stay together in bundles of
// BUNDLE, at the radius of the larger.
template <int BUNDLE = 1>
struct Ranking {
  unsigned whole, live;  // The lanes whose filter has radius 1, and those whose filter has any tap.

  INLINE Ranking(const Arguments& args, int group, int first) {
    const int filter = first + lane_index();
    const int radius = filter < GROUP_FILTERS ? radius_of(args, group * GROUP_FILTERS + filter) : -1;
    whole = __ballot_sync(ALL_LANES, radius > 0), live = __ballot_sync(ALL_LANES, radius >= 0);
  }

  static constexpr unsigned bundled(unsigned lanes) {
    return BUNDLE == 1 ? lanes : ((lanes | lanes >> 1) & 0x55555555u) * 3;
  }
  INLINE int radius(int lane) const { return int(whole >> lane & 1) + int(live >> lane & 1) - 1; }
  // How many places it takes to hold all filters that have an outer point, or an inner one.
  INLINE int places(bool inner) const { return __popc(bundled(inner ? live : whole)); }

  INLINE int place(int lane) const {
    const unsigned first = bundled(whole), second = bundled(live), before = (1u << lane) - 1;
    if (first >> lane & 1) return __popc(first & before);
    return __popc(second >> lane & 1 ? first | (second & before) : second | before);
  }

  // Return the lane whose filter has the place of this lane's number.
  INLINE int inverse() const {
    const int own = place(lane_index());
    unsigned found = ALL_LANES;
    UNROLLED for (int bit = 1; bit < WARP; bit *= 2) {
      found &= __ballot_sync(ALL_LANES, own & bit) ^ (lane_index() & bit ? 0 : ALL_LANES);
    }
    return __popc(found - 1);
  }
};

// Counts a block's units. A unit is one of PANELS panels of rows, at some position in the other dimensions. Blocks that
// run together take the panels of the same few positions, and so find each other's operands in L2. Panels differ in
// their radii, so a block that would meet the same one every time moves on by one.
template <int PANELS>
struct Turn {
  Unsigned unit = blockIdx.x, rotation = 0;

  INLINE Unsigned position() const { return unit / PANELS; }
  INLINE int panel() const { return (unit + rotation) % PANELS; }
  INLINE Turn again() const { return {afresh(unit), afresh(rotation)}; }
  INLINE void operator++() { unit += gridDim.x, rotation += gridDim.x % PANELS == 0; }
};

using Tiles = Tiling<1, TILE, TILE>;

// Call body(Constant<V>()) with the most pixels of a tile's row that can move at once. The choice is made at run time,
// so that one program serves every image size.
template <class Body>
INLINE void with_pixel_vector(int width, Body body) {
  if (CHANNELS_LAST || width % 2 != 0) {
    body(Constant<1>());
  } else if (width % 4 != 0) {
    body(Constant<CHANNELS_LAST ? 1 : 2>());
  } else {
    body(Constant<CHANNELS_LAST ? 1 : 4>());
  }
}

// Loaders.

// Where a thread's squares go: one slot in neighbouring k; neighbouring slots, as one vector; or a slot for each, named
// by the bytes of one word.
enum Spread { ALONG_K, ADJACENT, SCATTERED };

// A thread's share of one chunk: COUNT squares of N x N values, on their way to the points.
template <int N, int COUNT>
struct Squares {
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
            UNROLLED for (int across = 0; across < N; ++across) row[across] = columns[first + i][across][3 * HALF + down];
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
  bool has_left, has_right;
  Offset corner;
  unsigned top;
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
    if (active) load(next);
    if (started) meet(FIRST_HALF_WRITTEN), write_second_half(starts_unit);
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

// Multipliers.

// Each half of a warp has one point in each half of the points, and each lane up to 8 rows by COLUMNS columns of both.
template <int COLUMNS>
struct Multiplier {
  float* const memory;
  float sums[2][8][COLUMNS];

  INLINE Multiplier(float* memory) : memory(memory) {}

  // Warps 0, 4, 7 and 8 take the inner points. When filters are cut, the windows' loaders gain the most room.
  static INLINE int point_of(unsigned thread) {
    return 2 * (thread < WARP ? 0 : 0x87632541u >> (thread / WARP - 4) * 4 & 15) + thread / 16 % 2;
  }
  // Shared memory serves vectors twice as fast if neighbouring lanes, or next neighbours, read the same one.
  static INLINE int column_lane_of(unsigned thread) { return (thread & 1) | (thread >> 1 & 2); }
  static INLINE int row_lane_of(unsigned thread) { return column_lane_of(thread >> 1); }
  static INLINE bool is_inner() { return point_of(thread_index()) < INNER_POINTS; }

  INLINE void clear() {
    UNROLLED for (int half = 0; half < 2; ++half) {
      UNROLLED for (int row = 0; row < 8; ++row) {
        UNROLLED for (int column = 0; column < COLUMNS; ++column) sums[half][row][column] = 0.0f;
      }
    }
  }

  // Add one half of a chunk to the first ROWS rows of each lane. The operands start at bytes `left` and `right`.
  //
  // The loop stays rolled. Unrolled, it is so short of registers that ptxas stops minding their banks, and half of the
  // products take an extra cycle on Pascal. So it is pipelined by hand: the first four rows and columns of the next k
  // are read as soon as those of this k have been used.
  template <int ROWS, int HALF>
  INLINE void multiply_half(int& left, int& right) {
    float a[8], b[8];
    const auto read = [&](float* values, int byte, int own) {
      const char* const base = reinterpret_cast<const char*>(memory + HALF * CHUNK * PITCH + slot_of(0, own));
      read_shared<4, 4>(values + own, reinterpret_cast<const float*>(base + byte));
    };
    const auto add = [&](int first_row, int first_column) {
      UNROLLED for (int row = first_row; row < lesser(ROWS, first_row + 4); ++row) {
        UNROLLED for (int column = first_column; column < lesser(COLUMNS, first_column + 4); ++column) {
          sums[HALF][row][column] = fmaf(a[row], b[column], sums[HALF][row][column]);
        }
      }
    };
    read(a, left, 0), read(b, right, 0);
    bool more;
    ROLLED do {
      if (COLUMNS > 4) read(b, right, 4);
      if (ROWS > 4) read(a, left, 4);
      left = afresh(left + 4 * PITCH), right = afresh(right + 4 * PITCH), more = left < 4 * CHUNK * PITCH;
      add(0, 0), add(0, 4);
      if (more) read(a, left, 0);
      add(4, 0);
      if (more) read(b, right, 0);
      add(4, 4);
    } while (more);
    left -= 4 * CHUNK * PITCH, right -= 4 * CHUNK * PITCH;
  }

  // Add one chunk or more to the first `rows` rows, of LEAST to MOST. Each count has its own copy of the loop.
  template <int LEAST, int MOST>
  INLINE void multiply(int rows, int chunks) {
    if constexpr (LEAST == MOST) {
      const int thread = thread_index(), point = point_of(thread);
      int left = 4 * (LEFT_OPERAND + operand_index(0, 0, point, slot_of(row_lane_of(thread), 0)));
      int right = 4 * (RIGHT_OPERAND + operand_index(0, 0, point, slot_of(column_lane_of(thread), 0)));
      ROLLED do {
        meet(FIRST_HALF_WRITTEN);
        if (MOST > 0) multiply_half<MOST, 0>(left, right);
        meet(SECOND_HALF_WRITTEN);
        if (MOST > 0) multiply_half<MOST, 1>(left, right);
      } while (--chunks > 0);
    } else if (rows <= (LEAST + MOST) / 2) {
      multiply<LEAST, (LEAST + MOST) / 2>(rows, chunks);
    } else {
      multiply<(LEAST + MOST) / 2 + 1, MOST>(rows, chunks);
    }
  }

  // Turn the sums into N x N results. A result needs all 36 points, so they pass through shared memory, eight "lines"
  // in each round. A line is a row if BY_ROWS, and otherwise a column; lanes lie along the other dimension, which
  // should be the one that is contiguous in the result. Each of eight warps takes one line.
  //
  // `open()` is called once the first round has freed some registers. It returns an object with these members:
  //     place               the place that this lane reads in each line
  //     live_rounds         the rounds from this one on hold nothing but zeros
  //     start(line)         what to add to this lane's results in the line with that place
  //     write(line, values) takes those results
  template <int N, bool BY_ROWS, int ROUNDS, class Open>
  INLINE void drain(Open open) {
    const unsigned thread = thread_index();
    const int line = int(thread / WARP) - 4, row_lane = row_lane_of(thread), column_lane = column_lane_of(thread);
    float* const own = memory + point_of(thread) * SUMS_POINT_PITCH +
                       (BY_ROWS ? row_lane * SUMS_LINE_PITCH + column_lane : column_lane * SUMS_LINE_PITCH + row_lane);
    const auto write_sums = [&](int round) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        UNROLLED for (int i = 0; i < 2; ++i) {
          UNROLLED for (int j = 0; j < 8; ++j) {
            const int row = BY_ROWS ? 2 * round + i : j, column = BY_ROWS ? j : 2 * round + i;
            if (column >= COLUMNS) continue;
            own[half * HALF_POINTS * SUMS_POINT_PITCH + i * 4 * SUMS_LINE_PITCH + j * 4] = sums[half][row][column];
          }
        }
      }
    };
    meet(OPERANDS_READ);
    write_sums(0);
    const auto results = open();
    UNROLLED for (int round = 0; round < ROUNDS; ++round) {
      const bool live = round == 0 || round < results.live_rounds;
      if (round > 0 && live) write_sums(round);
      meet(SUMS_WRITTEN);
      float columns[SIDE][N];
      if (live && line >= 0) {
        const float* const first = memory + line * SUMS_LINE_PITCH + results.place;
        UNROLLED for (int across = 0; across < SIDE; ++across) {
          float column[SIDE];
          UNROLLED for (int down = 0; down < SIDE; ++down) {
            column[down] = first[(down / 3 * HALF_POINTS + point_index(down % 3, across)) * SUMS_POINT_PITCH];
          }
          from_points(column, columns[across]);
        }
      } else {
        UNROLLED for (int at = 0; at < SIDE * N; ++at) columns[at / N][at % N] = 0.0f;
      }
      meet(SUMS_READ);
      if (line < 0) continue;
      const float start = results.start(8 * round + line);
      float values[N][N];
      UNROLLED for (int down = 0; down < N; ++down) {
        float row[SIDE];
        UNROLLED for (int across = 0; across < SIDE; ++across) row[across] = columns[across][down];
        from_points(row, values[down], start);
      }
      results.write(8 * round + line, values);
    }
  }
};
