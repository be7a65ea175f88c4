// What the two naive kernels share. They take the geometries that no tile can hold, such as a kernel a thousand taps
// wide or a stride of a million: one thread a result, no shared memory, and 64-bit coordinates.

#include "common.cuh"

// Adds in runs, so that the rounding error of a long sum stays small.
struct Sum {
  static constexpr int RUN = 1024;
  float done = 0.0f, run = 0.0f;
  int terms = 0;

  INLINE void add(float a, float b) {
    run = fmaf(a, b, run);
    if (++terms == RUN) done += run, run = 0.0f, terms = 0;
  }
  INLINE float value() const { return done + run; }
};

// The source position that target position `at` reads through `tap`, or -1.
INLINE int source_of(long long at, long long tap, int extent, int stride, int padding, int dilation) {
  const long long reach = TRANSPOSED ? at + padding - tap * dilation : at * stride - padding + tap * dilation;
  const long long position = TRANSPOSED ? reach / stride : reach;
  return reach >= 0 && position < extent && (!TRANSPOSED || reach % stride == 0) ? int(position) : -1;
}

INLINE int source_row(const Arguments& args, int at, int tap) {
  return source_of(at, tap, Source::height(args), STRIDE_H, PADDING_H, DILATION_H);
}
INLINE int source_column(const Arguments& args, int at, int tap) {
  return source_of(at, tap, Source::width(args), STRIDE_W, PADDING_W, DILATION_W);
}
