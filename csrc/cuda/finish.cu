// The weight and bias gradients from their partial sums: add the splits in a fixed order, scale each ring, and give
// dead taps exactly zero, whatever their sums hold.
//
// A warp takes neighbouring elements. A small weight has many splits, so SHARES warps divide them among themselves.

#include "common.cuh"

constexpr int BLOCK_ELEMENTS = THREADS / SHARES;
// Sums of more terms than this are added in runs, which keeps the rounding error from growing with the batch.
constexpr int RUN = 64;

extern "C" __global__ void __launch_bounds__(THREADS) finish(const Arguments args) {
  __shared__ float shares[SHARES][BLOCK_ELEMENTS];
  const int slot = threadIdx.x % BLOCK_ELEMENTS, share = threadIdx.x / BLOCK_ELEMENTS, splits = args.splits;
  const Offset item = Offset(blockIdx.x) * BLOCK_ELEMENTS + slot;
  const bool is_weight = item < WEIGHTS;
  // Where the two orders differ, threads follow that of the partial sums if there are many, and else the weight's.
  constexpr bool ITEMS_CHANNELS_LAST = SHARES > 1 ? PARTIALS_CHANNELS_LAST : CHANNELS_LAST;
  const int filter = item / (Offset(GROUP_CHANNELS) * TAPS);
  const int channel = (ITEMS_CHANNELS_LAST ? item : item / TAPS) % GROUP_CHANNELS;
  const int tap = (ITEMS_CHANNELS_LAST ? item / GROUP_CHANNELS : item) % TAPS, ring = ring_of(tap);
  const Offset element = is_weight ? partial_offset(filter, channel, tap) : item;
  const bool live = is_weight ? ring <= radius_of(args, filter) : args.bias && item < PARTIALS;

  float sum = 0.0f;
  ROLLED for (int start = share; live && start < splits; start += RUN * SHARES) {
    float run = 0.0f;
    _Pragma("unroll 8") for (int split = start; split < lesser(splits, start + RUN * SHARES); split += SHARES) {
      run += __ldg(static_cast<const float*>(args.other) + split * PARTIALS + element);
    }
    sum += run;
  }
  shares[share][slot] = sum;
  __syncthreads();  // Every share is there.
  if (share > 0) return;
  UNROLLED for (int i = 1; i < SHARES; ++i) sum += shares[i][slot];
  if (is_weight) {
    narrow(static_cast<T*>(args.result)[weight_offset(filter, channel, tap)], live ? sum * scale_of(args, ring) : 0.0f);
  } else if (live) {
    narrow(args.bias[element - WEIGHTS], sum);
  }
}
