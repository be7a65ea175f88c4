// The forward pass and the input gradient of a channels-last depthwise layer. A thread keeps its channels' weights in
// registers for all of its tiles; depthwise_nhwc.cuh has the tiling.

#include "depthwise_nhwc.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) depthwise_nhwc_convolve(const Arguments args) {
  // The weights come through shared memory, since neighbouring channels' are a whole kernel apart in the tensor.
  constexpr int PITCH = TAPS | 1;
  __shared__ float staged[BLOCK_CHANNELS * PITCH];
  __shared__ int radii[BLOCK_CHANNELS];

  const Lane lane;
  const int largest = lane.share_radii(args, radii);
  _Pragma("unroll 4") for (unsigned item = threadIdx.x; item < BLOCK_CHANNELS * TAPS; item += THREADS) {
    const int slot = item / TAPS, tap = item % TAPS, ring = ring_of(tap);
    staged[slot * PITCH + tap] =
        live_weight(args, lane.first_channel + slot, 0, tap, scale_of(args, ring), ring <= radii[slot]);
  }
  __syncthreads();  // The weights are there.

  float weights[TAPS][VECTOR], bias[VECTOR];
  bool empty[VECTOR];
  UNROLLED for (int v = 0; v < VECTOR; ++v) {
    UNROLLED for (int tap = 0; tap < TAPS; ++tap) weights[tap][v] = staged[(lane.slot + v) * PITCH + tap];
    bias[v] = args.bias ? element(args.bias, lane.channel() + v, lane.channel() < CHANNELS) : 0.0f;
    empty[v] = radii[lane.slot + v] < 0;
  }
  const bool wanted = lane.has_taps(radii);

  lane.for_tiles(args, largest, [&](auto covered, Corner tile) {
    float sums[TILE_H][TILE_W][VECTOR] = {};
    slide(covered, args, tile, lane.channel(), wanted, [&](int row, int column, int tap, int v, float value) {
      sums[row][column][v] = fmaf(value, weights[tap][v], sums[row][column][v]);
    });
    T* const result = static_cast<T*>(args.result);
    for_pixels(args, result, tile, lane.channel(), [&](int row, int column, T* address, bool inside) {
      float values[VECTOR];
      // A filter with no taps may have been loaded along with its neighbour, and its float16 dy may have overflowed.
      UNROLLED for (int v = 0; v < VECTOR; ++v) {
        values[v] = (VECTOR > 1 && empty[v] ? 0.0f : sums[row][column][v]) + bias[v];
      }
      if (inside) store<VECTOR>(address, values);
    });
  });
}
