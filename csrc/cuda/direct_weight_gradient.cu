// Partial sums of the weight and bias gradients of dense, grouped and depthwise layers. finish.cu adds them up.
//
// A block owns BLOCK_DEPTH filters and CHUNK channels of one group, and walks over every `splits`-th tile, with the
// tile's dy and its patch of x in shared memory. A thread keeps the sums of DEPTH filters, one channel and OWN_ROWS
// kernel rows in registers: the whole kernel if it fits, else one row. Where that leaves threads over, as in a
// depthwise layer, SLICES of them share out the tile's strips and add their sums at the end, in a fixed order.
//
// The filters are sorted, and a team works to the largest radius among its own.

#include "direct.cuh"

constexpr int PARTS = KERNEL_H / OWN_ROWS;
constexpr int FILTER_BLOCKS = ceil_div(GROUP_FILTERS, BLOCK_DEPTH), CHANNEL_BLOCKS = ceil_div(GROUP_CHANNELS, CHUNK);
constexpr int ROW_SLOTS = TILE_SAMPLES * TILE_STRIPS;
constexpr int OWN_TAPS = OWN_ROWS * KERNEL_W;
constexpr int SUM_PITCH = THREADS + 1;  // Odd, so that the taps of one thread lie on different banks.
constexpr int DY_ALIGNED = gcd(STRIP, 4);

using Gradient = Box<Target, BLOCK_DEPTH, TILE_ROWS, TILE_COLUMNS, DY_ROW_PITCH, DY_PAIR_GAP, DY_SAMPLE_PITCH,
                     DY_CHANNEL_PITCH, TARGET_VECTOR, DY_ALIGNED>;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) direct_weight_gradient(const Arguments args) {
  __shared__ __align__(16) float memory[greater(Patch::FLOATS + Gradient::FLOATS + WINDOW, (OWN_TAPS + 1) * SUM_PITCH)];
  __shared__ int filters[BLOCK_DEPTH], radii[BLOCK_DEPTH];
  constexpr int DY = Patch::FLOATS;
  constexpr int ZEROS = DY + Gradient::FLOATS;  // Stands for a row of padding, which spares the inner loop a branch.

  const Job<FILTER_BLOCKS> job(args);
  const int first_filter = job.kind * BLOCK_DEPTH, first_channel = job.position % CHANNEL_BLOCKS * CHUNK;
  const int group = job.position / CHANNEL_BLOCKS % GROUP_RUNS * BLOCK_GROUPS;
  const Offset split = job.position / CHANNEL_BLOCKS / GROUP_RUNS;
  const unsigned member = threadIdx.x % TEAM_THREADS;
  const int team = threadIdx.x / TEAM_THREADS;
  const int channel = member % CHUNK, slice = member / CHUNK % SLICES, part = member / (CHUNK * SLICES);
  const bool with_bias = args.bias && first_channel == 0;

  sort_filters(args, group, first_filter, job.widest_team, filters, radii);
  for (int i = threadIdx.x; i < WINDOW; i += THREADS) memory[ZEROS + i] = 0.0f;

  float sums[DEPTH][OWN_TAPS + 1] = {};  // The last is for the bias.
  const Offset tiles = Tiles(args).count(args);
  ROLLED for (Offset index = split; index < tiles; index += Offset(args.splits)) {
    __syncthreads();  // The filters are sorted, and everyone has read the last tile.
    if (!SIDE_BY_SIDE && radii[job.widest_team * DEPTH] < 0 && !with_bias) break;
    const Corner tile = Tiles(args).corner(index), corner = patch_corner(tile);
    Patch::stage(memory, args, args.source, corner, [&](int slot) {
      if (SIDE_BY_SIDE) return radii[slot] >= 0 ? group + slot : -1;
      return first_channel + slot < GROUP_CHANNELS ? group * GROUP_CHANNELS + first_channel + slot : -1;
    });
    Gradient::stage(memory + DY, args, static_cast<const T*>(args.other), tile,
                    [&](int slot) { return filters[slot]; });
    __syncthreads();  // The tile is complete.

    // Call visit(sample, row, column) for this thread's strips in rows `begin` to `end` of the tile.
    const auto for_strips = [&](int begin, int end, auto visit) {
      ROLLED for (int slot = begin * ROW_SLOTS + slice; slot < end * ROW_SLOTS; slot += SLICES) {
        const unsigned at = slot;
        visit(at / TILE_STRIPS % TILE_SAMPLES, at / ROW_SLOTS, at % TILE_STRIPS * STRIP);
      }
    };
    const auto read_dy = [&](float* dy, int d, int sample, int row, int column) {
      read_shared<STRIP, DY_ALIGNED>(dy, memory + DY + Gradient::index(team * DEPTH + d, sample, row, column));
    };
    const int rows = lesser(TILE_ROWS, Target::height(args) - tile.row);
    if (with_bias && channel == 0 && part == 0) {
      for_strips(0, rows, [&](int sample, int row, int column) {
        UNROLLED for (int d = 0; d < DEPTH; ++d) {
          float dy[STRIP], sum = 0.0f;
          read_dy(dy, d, sample, row, column);
          UNROLLED for (int pixel = 0; pixel < STRIP; ++pixel) sum += dy[pixel];
          sums[d][OWN_TAPS] += sum;
        }
      });
    }

    const int radius = radii[team * DEPTH];
    int begin = 0, end = part < PARTS ? rows : 0;
    if constexpr (OWN_ROWS == 1) {
      // Only the rows that put this thread's taps on the source, and none if they are dead.
      const int top = Rows::source(tile.row, part);
      begin = lesser(rows, greater(0, ceil_div(-top, STRIDE_H)));
      end = Rows::ring(part) <= radius ? lesser(end, greater(0, ceil_div(Source::height(args) - top, STRIDE_H))) : 0;
    }
    with_radius(radius, [&](auto covered) {
      constexpr int RADIUS = decltype(covered)::VALUE;
      constexpr int FIRST = OWN_ROWS == 1 ? 0 : Rows::first_live(RADIUS), LAST = OWN_ROWS - 1 - FIRST;
      for_strips(begin, end, [&](int sample, int row, int column) {
        UNROLLED for (int d = 0; d < DEPTH; ++d) {
          float dy[STRIP];
          read_dy(dy, d, sample, row, column);
          UNROLLED for (int own = FIRST; own <= LAST; ++own) {
            const int source = Rows::source(tile.row + row, part * OWN_ROWS + own);
            const int pixels =
                Patch::index(SIDE_BY_SIDE ? team : channel, sample, source - corner.row, Columns::shift(column));
            // The windows are the same for each d, and the compiler reads them once.
            slide<RADIUS>(memory + (OWN_ROWS == 1 || Source::has_row(args, source) ? pixels : ZEROS),
                          [&](int pixel, int tap, float value) {
                            float& sum = sums[d][own * KERNEL_W + tap];
                            sum = fmaf(value, dy[pixel], sum);
                          });
          }
        }
      });
    });
  }

  // One filter of each team at a time, add the slices and write the sums in runs of neighbouring addresses.
  float* const partials = static_cast<float*>(args.result) + split * PARTIALS;
  const auto total = [&](int sum, int first_thread) {
    float value = 0.0f;
    for (int i = 0; i < SLICES; ++i) value += memory[sum * SUM_PITCH + first_thread + i * CHUNK];
    return value;
  };
  UNROLLED for (int d = 0; d < DEPTH; ++d) {
    __syncthreads();  // Everyone has read the last tile, or the last filter's sums.
    UNROLLED for (int i = 0; i <= OWN_TAPS; ++i) memory[i * SUM_PITCH + threadIdx.x] = sums[d][i];
    __syncthreads();  // This filter's sums are complete.
    const int filter = filters[team * DEPTH + d];
    if (filter < 0) continue;
    ROLLED for (unsigned item = member; item < CHUNK * TAPS; item += TEAM_THREADS) {
      const int c = CHANNELS_LAST ? item % CHUNK : item / TAPS, tap = CHANNELS_LAST ? item / CHUNK : item % TAPS;
      if (first_channel + c < GROUP_CHANNELS) {
        partials[partial_offset(filter, first_channel + c, tap)] =
            total(tap % OWN_TAPS, team * TEAM_THREADS + tap / OWN_TAPS * SLICES * CHUNK + c);
      }
    }
    if (with_bias && member == TEAM_THREADS - 1) partials[WEIGHTS + filter] = total(OWN_TAPS, team * TEAM_THREADS);
  }
}

static_assert(CHUNK * SLICES * PARTS <= TEAM_THREADS);
