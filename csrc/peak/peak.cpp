// The processor's float32 peak, for the benchmarks: multiply-adds on registers and nothing else.

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Independent sums, enough to hide the latency of the multiply-add units and few enough to stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

// Returns the number of floating-point operations done. `result` keeps the compiler from dropping any.
extern "C" double multiply_adds(long steps, float factor, float* result) {
  Vector sums[kSums];
  for (int i = 0; i < kSums; ++i)
    for (int lane = 0; lane < kLanes; ++lane) sums[i][lane] = factor + i * kLanes + lane;
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + factor;
  }
  for (int i = 0; i < kSums; ++i)
    for (int lane = 0; lane < kLanes; ++lane) *result += sums[i][lane];
  return 2.0 * steps * kSums * kLanes;
}
