// Partial sums of the weight and bias gradients of a channels-last depthwise layer. finish.cu adds them up. A thread
// keeps its channels' sums in registers for all of its tiles; depthwise_nhwc.cuh has the tiling.

#include "depthwise_nhwc.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) depthwise_nhwc_weight_gradient(const Arguments args) {
  constexpr int PITCH = (TAPS + 1) | 1;
  __shared__ float gathered[WORKERS][BLOCK_CHANNELS * PITCH];
  __shared__ int radii[BLOCK_CHANNELS];

  const Lane lane;
  const int largest = lane.share_radii(args, radii);
  const T* const gradient = static_cast<const T*>(args.other);
  const bool wanted = lane.has_taps(radii);

  float sums[TAPS + 1][VECTOR] = {};  // The last is for the bias.
  lane.for_tiles(args, largest, [&](auto covered, Corner tile) {
    float dy[TILE_H][TILE_W][VECTOR], tile_sum[VECTOR] = {};
    for_pixels(args, gradient, tile, lane.channel(), [&](int row, int column, const T* address, bool inside) {
      float* const values = dy[row][column];
      read_channels(values, address, inside && (wanted || args.bias));
      UNROLLED for (int v = 0; v < VECTOR; ++v) tile_sum[v] += values[v];
    });
    slide(covered, args, tile, lane.channel(), wanted, [&](int row, int column, int tap, int v, float value) {
      sums[tap][v] = fmaf(value, dy[row][column][v], sums[tap][v]);
    });
    UNROLLED for (int v = 0; v < VECTOR; ++v) sums[TAPS][v] += tile_sum[v];
  });

  UNROLLED for (int v = 0; v < VECTOR; ++v) {
    UNROLLED for (int i = 0; i <= TAPS; ++i) gathered[lane.worker][(lane.slot + v) * PITCH + i] = sums[i][v];
  }
  __syncthreads();  // Every worker's sums are there.
  float* const partials = static_cast<float*>(args.result) + lane.split * PARTIALS;
  for (unsigned item = threadIdx.x; item < BLOCK_CHANNELS * (TAPS + 1); item += THREADS) {
    const int slot = item / (TAPS + 1), i = item % (TAPS + 1), filter = lane.first_channel + slot;
    float total = 0.0f;
    UNROLLED for (int worker = 0; worker < WORKERS; ++worker) total += gathered[worker][slot * PITCH + i];
    if (filter < FILTERS) partials[i < TAPS ? partial_offset(filter, 0, i) : WEIGHTS + filter] = total;
  }
}
