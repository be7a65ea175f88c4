// The forward pass and the input gradient of dense and grouped 3x3 layers, by Winograd's F(4x4, 3x3). winograd.cuh has
// the plan. A unit is 32 target channels of one group in UNIT_TILES tiles. The weights are transformed as they are
// read, so the pass is one launch.
//
// Forward, the unit's filters are sorted, and each point leaves out the rows that do not need it. In the input gradient
// the filters are the source channels. They are sorted 32 at a time, in pairs if channels-last: those with no taps are
// left out, and a chunk of radius 0 leaves out the outer points.

#include "winograd_loaders.cuh"
#include "winograd_multipliers.cuh"

constexpr int GROUP_SOURCES = TRANSPOSED ? GROUP_FILTERS : GROUP_CHANNELS;
constexpr int GROUP_TARGETS = TRANSPOSED ? GROUP_CHANNELS : GROUP_FILTERS;
constexpr int GROUP_PANELS = ceil_div(GROUP_TARGETS, PANEL);
constexpr int COLUMNS = UNIT_TILES / 4;
// Filters are dealt out to the lanes. The input gradient's channels keep their order, and so come in whole vectors.
constexpr int ROWS = lesser(8, TRANSPOSED ? ceil_div(GROUP_TARGETS, 16) * 4 : ceil_div(GROUP_TARGETS, 4));
constexpr int ROUNDS = ceil_div(CHANNELS_LAST ? COLUMNS : ROWS, 2);

using Pixels = Windows<16>;
using Filters = Ranking<TRANSPOSED && Pixels::PAIRED ? 2 : 1>;

struct Unit {
  Turn<GROUP_PANELS> turn;

  INLINE Offset first_tile() const { return Offset(turn.position() / GROUPS) * UNIT_TILES; }
  INLINE int group() const { return turn.position() % GROUPS; }
  INLINE int first_target() const { return turn.panel() * PANEL; }
};

template <class Visit>
INLINE void for_units(const Arguments& args, Visit visit) {
  ROLLED for (Unit unit; unit.first_tile() < Tiles(with_sizes_afresh(args)).count(args); ++unit.turn) visit(unit);
}

// A run of chunks that one ranking governs: the whole unit forward, and 32 sources in the input gradient.
struct Stretch {
  Filters filters;
  int first_source;
  int chunks;        // At least one, since a unit with none would have nothing to mark its start.
  int outer_chunks;  // The first so many need the outer points.
};

template <class Visit>
INLINE void for_stretches(const Arguments& args, Unit unit, Visit visit) {
  if constexpr (TRANSPOSED) {
    ROLLED for (int first = 0; first < GROUP_SOURCES; first += PANEL) {
      const Filters filters(args, unit.group(), first);
      const int chunks = unsigned(filters.places(true) + CHUNK - 1) / CHUNK;
      visit(Stretch{filters, first, greater(1, chunks), int(unsigned(filters.places(false) + CHUNK - 1) / CHUNK)});
    }
  } else {
    const Filters filters(args, unit.group(), unit.first_target());
    const int chunks = filters.live ? ceil_div(GROUP_SOURCES, CHUNK) : 1;
    visit(Stretch{filters, 0, chunks, chunks});
  }
}

// One filter's kernels in four neighbouring channels: scaled, with zeros for dead taps, and flipped if TRANSPOSED.
struct Kernels : Squares<3, 4> {
  static constexpr int VECTOR = gcd(GROUP_CHANNELS, 4), CENTRE = TAPS / 2;
  static constexpr bool CACHED = true;
  float scales[2];
  bool whole;

  // The kernels' values in the order of memory.
  static constexpr int channel_at(int at) { return CHANNELS_LAST ? at % 4 : at / TAPS; }
  static constexpr int tap_at(int at) { return CHANNELS_LAST ? at / 4 : at % TAPS; }
  static constexpr bool comes_with_centre(int at) {
    return tap_at(at / VECTOR * VECTOR) <= CENTRE && tap_at(at / VECTOR * VECTOR + VECTOR - 1) >= CENTRE;
  }
  INLINE float& value_at(int at) {
    const int tap = TRANSPOSED ? TAPS - 1 - tap_at(at) : tap_at(at);
    return loaded[channel_at(at)][tap / 3][tap % 3];
  }

  INLINE void load(const Arguments& args, int filter, int radius, int channel) {
    whole = radius > 0;
    clear();
    UNROLLED for (int ring = 0; ring < 2; ++ring) {
      scales[ring] = 0.0f;
      load_below<1>(scales + ring, args.rings + 2 + ring, ring, radius + 1);
    }
    const T* const first = anchor(static_cast<const T*>(args.other), weight_offset(filter, channel, 0));
    UNROLLED for (int at = 0; at < 4 * TAPS; at += VECTOR) {
      const bool exists = channel + channel_at(at) / VECTOR * VECTOR < GROUP_CHANNELS;
      const int innermost_ring = !comes_with_centre(at), live_rings = exists ? radius + 1 : 0;
      fill<VECTOR>(first + weight_offset(0, channel_at(at), tap_at(at)), innermost_ring, live_rings,
                   [&](int i) -> float& { return value_at(at + i); });
    }
  }

  INLINE void prepare() {
    UNROLLED for (int at = 0; at < 4 * TAPS; ++at) {
      float& value = value_at(at);
      if (tap_at(at) != CENTRE && comes_with_centre(at) && !whole) value = 0.0f;  // A dead weight may be NaN.
      value *= scales[tap_at(at) != CENTRE];
    }
  }
};

// Forward, a lane has one filter in all four k. In the input gradient it has four rows in one k.
INLINE void load_kernels(const Arguments& args, float* memory) {
  const int lane = lane_index(), k = TRANSPOSED ? lane % CHUNK : 0;
  Feed<Kernels, TRANSPOSED ? ADJACENT : ALONG_K, ROUNDS> feed(memory + LEFT_OPERAND + k * PITCH, true);
  for_units(args, [&](Unit unit) {
    for_stretches(args, unit, [&](const Stretch& stretch) {
      const int sorted = TRANSPOSED ? stretch.filters.inverse() : 0;
      const int first_filter = unit.group() * GROUP_FILTERS + (TRANSPOSED ? stretch.first_source : unit.first_target());
      const int slot = TRANSPOSED ? lane / CHUNK * 4 : dealt_slot(stretch.filters.place(lane));
      ROLLED for (int chunk = 0; chunk < stretch.chunks; ++chunk) {
        const int own = TRANSPOSED ? __shfl_sync(ALL_LANES, sorted, chunk * CHUNK + k) : lane;
        const int channel = TRANSPOSED ? unit.first_target() + slot : chunk * CHUNK;
        feed.push(stretch.first_source + chunk == 0, slot, !TRANSPOSED || chunk < stretch.outer_chunks,
                  [&](Kernels& next) { next.load(args, first_filter + own, stretch.filters.radius(own), channel); });
      }
    });
  });
  feed.finish();
}

// Each of two warps has 16 tiles, and each lane one of them in two k.
INLINE void load_windows(const Arguments& args, float* memory) {
  const int first_place = (warp_index() - FIRST_WINDOW_LOADER) * 16;
  const int place = first_place + lane_index() % 16, k = lane_index() / 16 * 2;
  Feed<Pixels, ALONG_K, ROUNDS> feed(memory + RIGHT_OPERAND + k * PITCH, UNIT_TILES > 16 || first_place == 0);
  for_units(args, [&](Unit unit) {
    const Corner tile = Tiles(with_sizes_afresh(args)).corner(unit.first_tile() + place);
    const bool exists = place < UNIT_TILES && tile.sample < Offset(args.batch);
    feed.next.aim(args, tile, exists, UNIT_TILES % 16 != 0 && place == UNIT_TILES - 1);
    for_stretches(args, unit, [&](const Stretch& stretch) {
      const int sorted = TRANSPOSED ? stretch.filters.inverse() : 0;
      const int sources = TRANSPOSED ? stretch.filters.places(true) : stretch.filters.live ? GROUP_SOURCES : 0;
      ROLLED for (int chunk = 0; chunk < stretch.chunks; ++chunk) {
        // A missing second source has no weights, and reads the first again.
        const int first = chunk * CHUNK + k;
        int channels[2];
        UNROLLED for (int i = 0; i < 2; ++i) {
          const int at = Pixels::PAIRED || first + i < sources ? first + i : first;
          channels[i] = unit.group() * GROUP_SOURCES + stretch.first_source;
          channels[i] += TRANSPOSED ? __shfl_sync(ALL_LANES, sorted, at) : at;
        }
        const bool wanted = first < sources;
        const bool with_outer = !TRANSPOSED || chunk < stretch.outer_chunks;
        feed.push(stretch.first_source + chunk == 0, dealt_slot(place), with_outer,
                  [&](Pixels& next) { next.load(args, channels, wanted, with_outer); });
      }
    });
  });
  feed.finish();
}

// A unit's results, for `Multiplier::drain`. Each lane knows one tile and one target channel. Lanes lie along one of
// these dimensions, and get what they need of the other from the lane that knows.
struct Results {
  const Arguments& args;
  int place, live_rounds = ROUNDS;
  int row_place, targets;  // Of this lane's channel; and how many channels there are from the unit's first on.
  float bias = -0.0f;
  Offset corner;    // Of this lane's tile, in the unit's first channel.
  unsigned pixels;  // A bit for each pixel of the tile that exists.

  INLINE Results(const Arguments& args, Unit unit) : args(args), targets(GROUP_TARGETS - unit.first_target()) {
    const int lane = lane_index(), first_channel = unit.group() * GROUP_TARGETS + unit.first_target();
    const Arguments sized = with_sizes_afresh(args);
    const Corner tile = Tiles(sized).corner(unit.first_tile() + lane);
    corner = Target::offset(sized, tile.sample, first_channel, tile.row, tile.column);
    pixels = ((1u << lesser(TILE, Target::width(sized) - tile.column)) - 1) * 0x1111;
    pixels &= (1u << TILE * lesser(TILE, Target::height(sized) - tile.row)) - 1;
    if (lane >= UNIT_TILES || tile.sample >= Offset(args.batch)) pixels = 0;
    if constexpr (TRANSPOSED) {
      row_place = dealt_slot(lane);
    } else {
      bias = element(args.bias, first_channel + lane, args.bias && lane < targets);
      const Filters filters(args, unit.group(), unit.first_target());
      row_place = filters.place(lane);
      if (!CHANNELS_LAST) live_rounds = unsigned(filters.places(true) + 7) / 8;
    }
    place = CHANNELS_LAST ? row_place : lane;
  }

  INLINE int channel_at(int line) const {
    if (CHANNELS_LAST) return lane_index();
    return TRANSPOSED ? dealt_slot(line) : __popc(__ballot_sync(ALL_LANES, row_place == line) - 1);
  }

  INLINE float start(int line) const {
    return TRANSPOSED || CHANNELS_LAST ? bias : __shfl_sync(ALL_LANES, bias, channel_at(line));
  }

  INLINE void write(int line, const float (&values)[TILE][TILE]) const {
    const int channel = channel_at(line);
    const Offset first = CHANNELS_LAST ? __shfl_sync(ALL_LANES, corner, line) : corner;
    const unsigned exist = CHANNELS_LAST ? __shfl_sync(ALL_LANES, pixels, line) : pixels;
    if (GROUP_TARGETS % PANEL != 0 && channel >= targets) return;
    T* row = static_cast<T*>(args.result) + (first + channel * Target::offset(args, 0, 1, 0, 0));
    with_pixel_vector(Target::width(args), [&](auto vector) {
      constexpr int VECTOR = decltype(vector)::VALUE;
      UNROLLED for (int down = 0; down < TILE; ++down) {
        row = anchor(row, down == 0 ? 0 : Target::offset(args, 0, 0, 1, 0));
        UNROLLED for (int across = 0; across < TILE; across += VECTOR) {
          if (!(exist >> (down * TILE + across) & 1)) continue;
          store<VECTOR>(row + across * Target::PIXEL_PITCH, values[down] + across);
        }
      }
    });
  }
};

INLINE void multiply(const Arguments& args, float* memory) {
  Multiplier<COLUMNS> multiplier(memory);
  for_units(args, [&](Unit unit) {
    multiplier.clear();
    for_stretches(args, unit, [&](const Stretch& stretch) {
      if constexpr (TRANSPOSED) {
        const int needed = multiplier.is_inner() ? stretch.chunks : stretch.outer_chunks;
        const int idle = stretch.chunks - needed;
        if (needed > 0) multiplier.template multiply<ROWS, ROWS>(ROWS, needed);
        if (idle > 0) multiplier.template multiply<0, 0>(0, idle);
      } else {
        const int rows = unsigned(stretch.filters.places(multiplier.is_inner()) + 3) / 4;
        multiplier.template multiply<0, ROWS>(rows, stretch.chunks);
      }
    });
    multiplier.template drain<TILE, !CHANNELS_LAST, ROUNDS>([&] { return Results(args, {unit.turn.again()}); });
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) winograd_convolve(const Arguments args) {
  __shared__ __align__(16) float memory[SHARED_FLOATS];
  if (warp_index() < FIRST_WINDOW_LOADER || warp_index() > LEFT_LOADER) {
    multiply(args, memory);
  } else if (warp_index() < LEFT_LOADER) {
    load_windows(args, memory);
  } else {
    load_kernels(args, memory);
  }
}
