// The forward pass and the input gradient of dense, grouped and depthwise layers, as a direct convolution.
//
// A block owns one tile in BLOCK_DEPTH target channels of one group, and walks over the group's source channels CHUNK
// at a time, with their patch and their live weights in shared memory. A thread keeps one strip of DEPTH channels in
// registers, so that each value it reads feeds many multiply-adds: 192 for 34 values in a dense 3x3 row, 868 for 89 in
// a depthwise 31x31 row.
//
// Every warp works to one radius, so dead taps fall out of its loops. Forward, the filters are sorted and a team takes
// the largest radius among its own. In the input gradient the filters are the source channels, and each brings its own.
// `Job` in direct.cuh spreads the teams that have more to do over the schedulers.

#include "direct.cuh"

constexpr int GROUP_SOURCES = TRANSPOSED ? GROUP_FILTERS : GROUP_CHANNELS;
constexpr int GROUP_TARGETS = TRANSPOSED ? GROUP_CHANNELS : GROUP_FILTERS;
constexpr int GROUP_BLOCKS = ceil_div(GROUP_TARGETS, BLOCK_DEPTH);
// Whether the radii belong to the source channels, and not to the targets.
constexpr bool SOURCE_RADII = TRANSPOSED && !SIDE_BY_SIDE;

// A block that keeps to one phase of the rows stages only every ROW_STEP-th kernel row.
constexpr int ROW_STEP = ROW_PHASES > 1 ? Rows::TAP_STEP : 1, STAGED_ROWS = ceil_div(KERNEL_H, ROW_STEP);

// Weights lie as [team][source channel][kernel row][kernel column][DEPTH], so that a thread reads a row in vectors.
constexpr int WEIGHT_ROW = ceil_div(KERNEL_W * DEPTH, 4) * 4;
constexpr int WEIGHT_FLOATS = TEAMS * CHUNK * STAGED_ROWS * WEIGHT_PITCH;
constexpr int weight_index(int team, int source, unsigned row) {
  return ((team * CHUNK + source) * STAGED_ROWS + row / ROW_STEP) * WEIGHT_PITCH;
}

// Results leave through shared memory, in turns, so that neighbouring threads write neighbouring addresses.
constexpr bool TURNS_BY_PIXEL = CHANNELS_LAST && BLOCK_DEPTH > 1;
constexpr int TURN_PIXELS = SIDE_BY_SIDE ? STRIP : 1;  // Of each strip.
constexpr int RESULT_PITCH = BLOCK_DEPTH | 1, PIXEL_PITCH = TEAM_THREADS * RESULT_PITCH;
constexpr int RESULT_FLOATS = TURNS_BY_PIXEL ? TURN_PIXELS * PIXEL_PITCH : THREADS * STRIP;

struct Strip {
  int sample, row, column;  // Within the tile.
};

constexpr Strip strip_at(unsigned slot) {
  return {int(slot / (TILE_STRIPS * TILE_ROWS)), int(slot / TILE_STRIPS % TILE_ROWS), int(slot % TILE_STRIPS) * STRIP};
}

// Each team stages its own weights. A thread takes one tap of one channel, and reads it in each filter.
// `radii` belong to the block's target channels, or if SOURCE_RADII to the chunk's source channels.
INLINE void stage_weights(float* weights, const Arguments& args, int group, int start, int first_row,
                          const int* targets, const int* radii) {
  constexpr int CHANNEL_COUNT = SOURCE_RADII ? DEPTH : CHUNK, FILTER_COUNT = SOURCE_RADII ? CHUNK : DEPTH;
  constexpr int STAGED_TAPS = STAGED_ROWS * KERNEL_W;
  const int team = threadIdx.x / TEAM_THREADS, own = team * DEPTH;
  ROLLED for (unsigned item = threadIdx.x % TEAM_THREADS; item < CHANNEL_COUNT * STAGED_TAPS; item += TEAM_THREADS) {
    // With phases, the last kernel row comes last, so that a phase without it is spared whole trips.
    constexpr bool TAPS_FIRST = !CHANNELS_LAST && ROW_STEP == 1;
    const unsigned c = TAPS_FIRST ? item / STAGED_TAPS : item % CHANNEL_COUNT;
    const unsigned staged = TAPS_FIRST ? item % STAGED_TAPS : item / CHANNEL_COUNT;
    const unsigned row = first_row + staged / KERNEL_W * ROW_STEP, tap = row * KERNEL_W + staged % KERNEL_W;
    if (ROW_STEP > 1 && row >= KERNEL_H) break;
    const int channel = SOURCE_RADII ? targets[own + c] - group * GROUP_CHANNELS : start + c, ring = ring_of(tap);
    const bool exists = unsigned(channel) < unsigned(GROUP_CHANNELS);
    const float scale = scale_of(args, ring);
    float values[FILTER_COUNT];
    UNROLLED for (int f = 0; f < FILTER_COUNT; ++f) {
      const int filter = SOURCE_RADII ? group * GROUP_FILTERS + start + f : targets[own + f];
      values[f] = live_weight(args, filter, channel, tap, scale, exists && ring <= radii[SOURCE_RADII ? f : own + f]);
    }
    float* const first = weights + weight_index(team, 0, row) + staged % KERNEL_W * DEPTH;
    UNROLLED for (int f = 0; f < FILTER_COUNT; ++f) {
      first[SOURCE_RADII ? weight_index(0, f, 0) + c : weight_index(0, c, 0) + f] = values[f];
    }
  }
}

INLINE void write_results(const float (&sums)[DEPTH][STRIP], float* results, const Arguments& args, Corner tile,
                          const int* targets) {
  const unsigned team = threadIdx.x / TEAM_THREADS, slot = threadIdx.x % TEAM_THREADS;
  const auto put = [&](auto count, const float* values, int target, Strip at) {
    const Offset sample = tile.sample + at.sample;
    const int channel = targets[target], row = tile.row + at.row * ROW_PHASES, column = tile.column + at.column;
    if (channel < 0 || at.sample >= TILE_SAMPLES || sample >= Offset(args.batch)) return;
    if (row >= Target::height(args) || column >= Target::width(args)) return;
    const Offset offset = Target::offset(args, sample, channel, row, column);
    store<decltype(count)::VALUE>(static_cast<T*>(args.result) + offset, values);
  };
  UNROLLED for (int turn = 0; turn < (TURNS_BY_PIXEL ? STRIP / TURN_PIXELS : DEPTH); ++turn) {
    __syncthreads();  // Everyone has read the last chunk, or the last turn.
    if constexpr (TURNS_BY_PIXEL) {
      UNROLLED for (int pixel = 0; pixel < TURN_PIXELS; ++pixel) {
        float* const own = results + pixel * PIXEL_PITCH + slot * RESULT_PITCH + team * DEPTH;
        UNROLLED for (int d = 0; d < DEPTH; ++d) own[d] = sums[d][turn * TURN_PIXELS + pixel];
      }
    } else {
      write_shared<STRIP, gcd(STRIP, 4)>(results + threadIdx.x * STRIP, sums[turn]);
    }
    __syncthreads();  // This turn is complete.
    if constexpr (TURNS_BY_PIXEL) {
      ROLLED for (unsigned item = threadIdx.x; item < TILE_SLOTS * BLOCK_DEPTH; item += THREADS) {
        Strip at = strip_at(item / BLOCK_DEPTH);
        at.column += turn * TURN_PIXELS;
        const float* const first = results + item / BLOCK_DEPTH * RESULT_PITCH + item % BLOCK_DEPTH;
        UNROLLED for (int pixel = 0; pixel < TURN_PIXELS; ++pixel, ++at.column) {
          put(Constant<1>(), first + pixel * PIXEL_PITCH, item % BLOCK_DEPTH, at);
        }
      }
    } else {
      ROLLED for (unsigned pixel = slot * TARGET_VECTOR; pixel < TILE_SLOTS * STRIP;
                  pixel += TEAM_THREADS * TARGET_VECTOR) {
        float values[TARGET_VECTOR];
        read_shared<TARGET_VECTOR, lesser(TARGET_VECTOR, 4)>(values, results + team * TEAM_THREADS * STRIP + pixel);
        const unsigned row = pixel / TILE_COLUMNS;
        const Strip at = {int(row / TILE_ROWS), int(row % TILE_ROWS), int(pixel % TILE_COLUMNS)};
        put(Constant<TARGET_VECTOR>(), values, team * DEPTH + turn, at);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) direct_convolve(const Arguments args) {
  __shared__ __align__(16) float memory[greater(Patch::FLOATS + WEIGHT_FLOATS, RESULT_FLOATS)];
  __shared__ int targets[BLOCK_DEPTH];
  // If SOURCE_RADII, two chunks take turns, so that one's radii are written while the other's are still read.
  __shared__ int radii[SOURCE_RADII ? 2 * CHUNK : BLOCK_DEPTH];
  float* const patch = memory;
  float* const weights = memory + Patch::FLOATS;

  // Blocks that run together read the same pixels.
  const Job<GROUP_BLOCKS * ROW_PHASES> job(args);
  const int first_target = job.kind / ROW_PHASES * BLOCK_DEPTH, group = job.position % GROUP_RUNS * BLOCK_GROUPS;
  Corner tile = Tiles(args).corner(job.position / GROUP_RUNS);
  tile.row += job.kind % ROW_PHASES;
  const Corner corner = patch_corner(tile);
  const int thread = threadIdx.x, team = threadIdx.x / TEAM_THREADS;
  const Strip strip = strip_at(threadIdx.x % TEAM_THREADS);
  const int row = tile.row + strip.row * ROW_PHASES;

  int first_staged_row = 0;
  while (first_staged_row < ROW_STEP - 1 && !Rows::meets(tile.row, first_staged_row)) ++first_staged_row;

  // The kernel rows that put this strip on the source, not on padding. A thread with no strip has none.
  int first_tap = KERNEL_H, last_tap = -1;
  if (strip.sample < TILE_SAMPLES && row < Target::height(args)) {
    UNROLLED for (int tap = 0; tap < KERNEL_H; ++tap) {
      if (!Rows::meets(row, tap) || !Source::has_row(args, Rows::source(row, tap))) continue;
      first_tap = lesser(first_tap, tap), last_tap = tap;
    }
  }
  const int first_row = Rows::source(row, first_tap) - corner.row;

  float sums[DEPTH][STRIP] = {};
  if constexpr (SOURCE_RADII) {
    if (thread < BLOCK_DEPTH) {
      targets[thread] = first_target + thread < GROUP_TARGETS ? group * GROUP_TARGETS + first_target + thread : -1;
    }
  } else {
    sort_filters(args, group, first_target, job.widest_team, targets, radii);
  }

  ROLLED for (int start = 0; start < GROUP_SOURCES; start += CHUNK) {
    const int first_source = group * GROUP_SOURCES + start;
    int* const chunk_radii = radii + (SOURCE_RADII ? start / CHUNK % 2 * CHUNK : 0);
    if (SOURCE_RADII && thread < CHUNK) {
      chunk_radii[thread] = start + thread < GROUP_SOURCES ? radius_of(args, first_source + thread) : -1;
    }
    __syncthreads();  // The radii are there, and everyone has read the last chunk.
    if (!TRANSPOSED && !SIDE_BY_SIDE && radii[job.widest_team * DEPTH] < 0) break;
    Patch::stage(patch, args, args.source, corner, [&](int source) {
      const bool wanted = TRANSPOSED || SIDE_BY_SIDE ? chunk_radii[source] >= 0 : start + source < GROUP_SOURCES;
      return wanted ? first_source + source : -1;
    });
    stage_weights(weights, args, group, start, first_staged_row, targets, chunk_radii);
    __syncthreads();  // The chunk is complete.

    const auto add_sources = [&](int radius, int from, int to) {
      with_radius(radius, [&](auto covered) {
        const int skipped = ceil_div(greater(0, Rows::first_live(radius) - first_tap), Rows::TAP_STEP);
        const int begin = first_tap + skipped * Rows::TAP_STEP, end = lesser(last_tap, Rows::last_live(radius));
        if (begin > end) return;
        const int top = first_row + skipped * Rows::SOURCE_STEP;
        ROLLED for (int source = from; source < to; ++source) {
          int pixels = Patch::index(SIDE_BY_SIDE ? team : source, strip.sample, top, Columns::shift(strip.column));
          int step = Patch::index(0, 0, (top & 1) + Rows::SOURCE_STEP, 0) - Patch::index(0, 0, top & 1, 0);
          const int first = weight_index(team, source, begin), last = first + (end - begin) / ROW_STEP * WEIGHT_PITCH;
          ROLLED for (int at = first; at <= last; at += Rows::TAP_STEP / ROW_STEP * WEIGHT_PITCH) {
            float taps[WEIGHT_ROW];
            read_shared<WEIGHT_ROW, 4>(taps, weights + at);
            slide<decltype(covered)::VALUE>(patch + pixels, [&](int pixel, int tap, float value) {
              UNROLLED for (int d = 0; d < DEPTH; ++d) {
                sums[d][pixel] = fmaf(value, taps[tap * DEPTH + d], sums[d][pixel]);
              }
            });
            pixels += step;
            // Only every other step crosses a gap.
            if (PATCH_PAIR_GAP) step = Patch::index(0, 0, 2 * Rows::SOURCE_STEP, 0) - step;
          }
        }
      });
    };
    if constexpr (SOURCE_RADII) {
      // Neighbours with the same radius share the choice of a loop and of its bounds.
      const int lane = thread % WARP;
      const unsigned ends = __ballot_sync(~0u, lane >= CHUNK - 1 || chunk_radii[lane] != chunk_radii[lane + 1]);
      ROLLED for (int from = 0, to; from < CHUNK; from = to) {
        to = from + __ffs(ends >> from);
        add_sources(chunk_radii[from], from, to);
      }
    } else {
      add_sources(radii[team * DEPTH], 0, lesser(CHUNK, GROUP_SOURCES - start));
    }
  }

  if (!TRANSPOSED && args.bias) {
    UNROLLED for (int d = 0; d < DEPTH; ++d) {
      const int filter = targets[team * DEPTH + d];
      const float bias = element(args.bias, filter, filter >= 0);
      UNROLLED for (int pixel = 0; pixel < STRIP; ++pixel) sums[d][pixel] += bias;
    }
  }
  write_results(sums, memory, args, tile, targets);
}
