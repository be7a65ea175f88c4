// Partial sums of the weight and bias gradients for any geometry. A thread sums one live weight, or one bias, over
// every `splits`-th row of dy. finish.cu adds the splits up.

#include "naive.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) naive_weight_gradient(const Arguments args) {
  const int height = Target::height(args), width = Target::width(args);
  const Offset thread = Offset(blockIdx.x) * THREADS + threadIdx.x, split = thread / PARTIALS, item = thread % PARTIALS;
  const bool is_weight = item < WEIGHTS;
  const int tap = item % TAPS, channel = item / TAPS % GROUP_CHANNELS;
  const int filter = is_weight ? item / TAPS / GROUP_CHANNELS : item - WEIGHTS;
  if (split >= args.splits || (is_weight ? ring_of(tap) > radius_of(args, filter) : !args.bias)) return;
  const int source = filter / GROUP_FILTERS * GROUP_CHANNELS + channel;

  Sum sum;
  ROLLED for (Offset line = split; line < args.batch * height; line += args.splits) {
    const Offset sample = line / height;
    const int row = line % height, from_row = source_row(args, row, tap / KERNEL_W);
    ROLLED for (int column = 0; column < width; ++column) {
      const int from_column = source_column(args, column, tap % KERNEL_W);
      if (is_weight && (from_row < 0 || from_column < 0)) continue;
      sum.add(element(args.other, Target::offset(args, sample, filter, row, column)),
              is_weight ? element(args.source, Source::offset(args, sample, source, from_row, from_column)) : 1.0f);
    }
  }
  float* const partials = static_cast<float*>(args.result) + split * PARTIALS;
  partials[is_weight ? partial_offset(filter, channel, tap) : item] = sum.value();
}
