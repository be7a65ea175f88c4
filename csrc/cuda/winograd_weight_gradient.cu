// Partial sums of the weight and bias gradients of dense and grouped 3x3 layers, by Winograd's F(3x3, 4x4): tiles of
// dy take the kernel's part. winograd.cuh has the plan, and finish.cu adds the splits up.
//
// A unit is 32 filters by 32 channels of one group, over one split's share of the tiles. Its filters are sorted, and
// each point leaves out the rows that do not need it. The outer taps of a filter of radius 0 are then left with
// meaningless sums, which finish.cu never reads.

#include "winograd_loaders.cuh"
#include "winograd_multipliers.cuh"

constexpr int FILTER_PANELS = ceil_div(GROUP_FILTERS, PANEL), CHANNEL_PANELS = ceil_div(GROUP_CHANNELS, PANEL);
// Filters are dealt out to the lanes. Channels keep their order, and so come in whole vectors.
constexpr int ROWS = lesser(8, ceil_div(GROUP_FILTERS, 4)), COLUMNS = GROUP_CHANNELS <= 16 ? 4 : 8;
constexpr int ROUNDS = ceil_div(ROWS, 2);

struct Unit {
  Turn<FILTER_PANELS> turn;

  INLINE int split() const { return turn.position() / CHANNEL_PANELS / GROUPS; }
  INLINE int group() const { return turn.position() / CHANNEL_PANELS % GROUPS; }
  INLINE int first_channel() const { return turn.position() % CHANNEL_PANELS * PANEL; }
  INLINE int first_filter() const { return turn.panel() * PANEL; }
  INLINE float* partials(const Arguments& args) const { return static_cast<float*>(args.result) + split() * PARTIALS; }
};

template <class Visit>
INLINE void for_units(const Arguments& args, Visit visit) {
  ROLLED for (Unit unit; unit.split() < int(args.splits); ++unit.turn) visit(unit);
}

// The chunks of one split. Where they do not divide evenly, the first splits have one more.
struct Share {
  Offset first;
  int count;

  INLINE Share(const Arguments& args, int split) {
    const Unsigned chunks = Unsigned(Tiles(args).count(args) + CHUNK - 1) / CHUNK;
    const int each = chunks / Unsigned(args.splits), longer = chunks - each * Unsigned(args.splits);
    first = Offset(split) * each + lesser(split, longer), count = each + (split < longer);
  }
};

// Call visit(is first, tile) with this lane's tile of each chunk. Its corner advances by carries, with no division.
template <class Visit>
INLINE void for_chunks(const Arguments& args, Unit unit, Visit visit) {
  const Arguments sized = with_sizes_afresh(args);
  const Share share(sized, unit.split());
  Corner tile = Tiles(sized).corner(share.first * CHUNK + lane_index() % CHUNK);
  bool is_first = true;
  ROLLED for (int left = share.count; left > 0; --left, is_first = false) {
    visit(is_first, tile);
    tile.column += CHUNK * TILE;
    ROLLED while (tile.column >= Target::width(args)) {
      tile.column -= Tiles(args).across * TILE, tile.row += TILE;
      if (tile.row >= Target::height(args)) tile.row = 0, ++tile.sample;
    }
  }
}

// Each lane's sums of dy so far, for the bias gradient. There are no registers left for them.
__shared__ __align__(16) float totals[WARP][4];

// One tile of dy in four filters.
struct Gradients : Squares<TILE, 4> {
  static constexpr int FILTER_VECTOR = CHANNELS_LAST ? gcd(GROUP_FILTERS, 4) : 1;
  bool with_bias;

  // Each FILTER_VECTOR filters are neighbours. `wanted` has a bit for each filter.
  INLINE void load(const Arguments& args, Corner tile, const int (&filters)[4], unsigned wanted) {
    clear();
    const int rows = tile.sample < Offset(args.batch) ? Target::height(args) - tile.row : 0;
    const Offset corner = Target::offset(args, tile.sample, 0, tile.row, tile.column);
    const T* const gradient = static_cast<const T*>(args.other);
    with_pixel_vector(Target::width(args), [&](auto vector) {
      constexpr int PIXELS = decltype(vector)::VALUE;
      UNROLLED for (int square = 0; square < 4; square += FILTER_VECTOR) {
        const T* row = gradient + (corner + filters[square] * Target::offset(args, 0, 1, 0, 0));
        const int own_rows = wanted >> square & ((1 << FILTER_VECTOR) - 1) ? rows : 0;
        UNROLLED for (int down = 0; down < TILE; ++down) {
          row = anchor(row, down == 0 ? 0 : Target::offset(args, 0, 0, 1, 0));
          UNROLLED for (int across = 0; across < TILE; across += PIXELS) {
            const int limit = across == 0 || tile.column + across < Target::width(args) ? own_rows : 0;
            fill<PIXELS * FILTER_VECTOR>(row + across * Target::PIXEL_PITCH, down, limit, [&](int i) -> float& {
              return loaded[square + i % FILTER_VECTOR][down][across + i % PIXELS];
            });
          }
        }
      }
    });
  }

  INLINE void prepare() {
    if (!with_bias) return;
    float sums[4];
    read_shared<4, 4>(sums, totals[lane_index()]);
    UNROLLED for (int square = 0; square < 4; ++square) {
      float sum = 0.0f;
      UNROLLED for (int at = 0; at < TILE * TILE; ++at) sum += loaded[square][at / TILE][at % TILE];
      sums[square] += sum;
    }
    write_shared<4, 4>(totals[lane_index()], sums);
  }
};

// A lane has four filters in one k. They are neighbours in memory if channels-last, so that they load as one vector,
// and otherwise neighbours in shared memory, so that they store as one.
INLINE void load_gradients(const Arguments& args, float* memory) {
  const int k = lane_index() % CHUNK, first = lane_index() / CHUNK * 4;
  Feed<Gradients, CHANNELS_LAST ? SCATTERED : ADJACENT, ROUNDS> feed(memory + LEFT_OPERAND + k * PITCH, true);
  for_units(args, [&](Unit unit) {
    const Ranking<> ranking(args, unit.group(), unit.first_filter());
    const int sorted = CHANNELS_LAST ? 0 : ranking.inverse();
    const bool with_bias = args.bias && unit.first_channel() == 0;
    int filters[4];
    unsigned wanted = 0, slots = CHANNELS_LAST ? 0 : first;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const int own = CHANNELS_LAST ? first + i : __shfl_sync(ALL_LANES, sorted, dealt_slot(first + i));
      filters[i] = unit.group() * GROUP_FILTERS + unit.first_filter() + own;
      if (CHANNELS_LAST) slots |= dealt_slot(ranking.place(own)) << 8 * i;
      if (with_bias ? unit.first_filter() + own < GROUP_FILTERS : ranking.radius(own) >= 0) wanted |= 1 << i;
      totals[lane_index()][i] = 0.0f;
    }
    feed.next.with_bias = with_bias;
    for_chunks(args, unit, [&](bool is_first, Corner tile) {
      feed.push(is_first, slots, true, [&](Gradients& next) { next.load(args, tile, filters, wanted); });
    });
    UNROLLED for (int i = 0; i < 4 && with_bias; ++i) {
      float total = totals[lane_index()][i];
      UNROLLED for (int step = 1; step < CHUNK; step *= 2) total += __shfl_down_sync(ALL_LANES, total, step);
      if (k == 0 && (wanted >> i & 1)) unit.partials(args)[WEIGHTS + filters[i]] = total;
    }
  });
  feed.finish();
}

// Each of two warps has 16 channels, and each lane two of them in one k.
INLINE void load_windows(const Arguments& args, float* memory) {
  const int first_slot = (warp_index() - FIRST_WINDOW_LOADER) * 16;
  const int slot = first_slot + lane_index() / CHUNK * 2, k = lane_index() % CHUNK;
  Feed<Windows<CHUNK>, ADJACENT, ROUNDS> feed(memory + RIGHT_OPERAND + k * PITCH, COLUMNS > 4 || first_slot == 0);
  for_units(args, [&](Unit unit) {
    const bool live = Ranking<>(args, unit.group(), unit.first_filter()).live;
    const int channel = unit.first_channel() + slot;
    // A missing second channel reads the first again, into a column that nobody looks at.
    const int first = unit.group() * GROUP_CHANNELS + channel;
    const int channels[2] = {first, first + (GROUP_CHANNELS % 2 == 0 || channel + 1 < GROUP_CHANNELS)};
    for_chunks(args, unit, [&](bool is_first, Corner tile) {
      const bool wanted = live && channel < GROUP_CHANNELS && tile.sample < Offset(args.batch);
      feed.push(is_first, slot, true, [&](auto& next) {
        next.aim(args, tile, wanted, false);
        next.load(args, channels, true, true);
      });
    });
  });
  feed.finish();
}

// A unit's sums, for `Multiplier::drain`. A line is a filter, and a lane has one channel.
struct Results {
  int place, live_rounds;
  int row_place;  // Of the filter with this lane's number, or -1 if it has no taps.
  float* first;   // This lane's sums in the unit's first filter, or null if there is no such channel.

  INLINE Results(const Arguments& args, Unit unit) {
    const Ranking<> ranking(args, unit.group(), unit.first_filter());
    const int lane = lane_index(), channel = unit.first_channel() + lane;
    place = dealt_slot(lane), live_rounds = unsigned(ranking.places(true) + 7) / 8;
    row_place = ranking.radius(lane) >= 0 ? ranking.place(lane) : -1;
    const Offset offset = partial_offset(unit.group() * GROUP_FILTERS + unit.first_filter(), channel, 0);
    first = channel < GROUP_CHANNELS ? unit.partials(args) + offset : nullptr;
  }

  INLINE float start(int) const { return -0.0f; }

  INLINE void write(int line, const float (&values)[3][3]) const {
    const unsigned owner = __ballot_sync(ALL_LANES, row_place == line);
    if (owner == 0 || !first) return;
    float* const sums = anchor(first, partial_offset(__popc(owner - 1), 0, 0));
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) sums[partial_offset(0, 0, tap)] = values[tap / 3][tap % 3];
  }
};

INLINE void multiply(const Arguments& args, float* memory) {
  Multiplier<COLUMNS> multiplier(memory);
  for_units(args, [&](Unit unit) {
    const int places = Ranking<>(args, unit.group(), unit.first_filter()).places(multiplier.is_inner());
    multiplier.clear();
    multiplier.template multiply<0, ROWS>(unsigned(places + 3) / 4, Share(with_sizes_afresh(args), unit.split()).count);
    multiplier.template drain<3, true, ROUNDS>([&] { return Results(args, {unit.turn.again()}); });
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) winograd_weight_gradient(const Arguments args) {
  __shared__ __align__(16) float memory[SHARED_FLOATS];
  if (warp_index() < FIRST_WINDOW_LOADER || warp_index() > LEFT_LOADER) {
    multiply(args, memory);
  } else if (warp_index() < LEFT_LOADER) {
    load_windows(args, memory);
  } else {
    load_gradients(args, memory);
  }
}
