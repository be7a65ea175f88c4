// The forward pass and the input gradient for any geometry. A thread sums one target pixel over its live taps.

#include "naive.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) naive_convolve(const Arguments args) {
  const int height = Target::height(args), width = Target::width(args);
  constexpr int TARGETS = TRANSPOSED ? CHANNELS : FILTERS, GROUP_TARGETS = TARGETS / GROUPS;
  constexpr int GROUP_SOURCES = TRANSPOSED ? GROUP_FILTERS : GROUP_CHANNELS;
  const Offset item = Offset(blockIdx.x) * THREADS + threadIdx.x, sample = item / width / height / TARGETS;
  if (sample >= args.batch) return;
  const int column = item % width, row = item / width % height, target = item / width / height % TARGETS;

  Sum sum;
  ROLLED for (int within = 0; within < GROUP_SOURCES; ++within) {
    const int source = target / GROUP_TARGETS * GROUP_SOURCES + within;
    const int filter = TRANSPOSED ? source : target, channel = TRANSPOSED ? target % GROUP_TARGETS : within;
    const int radius = radius_of(args, filter);
    ROLLED for (int down = Rows::first_live(radius); down <= Rows::last_live(radius); ++down) {
      const int from_row = source_row(args, row, down);
      if (from_row < 0) continue;
      ROLLED for (int across = Columns::first_live(radius); across <= Columns::last_live(radius); ++across) {
        const int from_column = source_column(args, column, across);
        if (from_column < 0) continue;
        const int tap = down * KERNEL_W + across;
        sum.add(element(args.source, Source::offset(args, sample, source, from_row, from_column)),
                live_weight(args, filter, channel, tap, scale_of(args, ring_of(tap)), true));
      }
    }
  }
  const float bias = args.bias ? element(args.bias, target) : 0.0f;
  narrow(static_cast<T*>(args.result)[Target::offset(args, sample, target, row, column)], sum.value() + bias);
}
