// Vectors of the width that this build's instruction set has. Nothing else in csrc/cpu depends on that set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define SDC_INLINE inline __attribute__((always_inline))
#define SDC_LAMBDA __attribute__((always_inline))
#define SDC_UNROLL _Pragma("GCC unroll 32")
#define SDC_UNROLL_TWICE _Pragma("GCC unroll 2")
#define SDC_ROLLED _Pragma("GCC unroll 1")

namespace sdc {

using Index = std::int64_t;

#if defined(SDC_LANES)  // Lets any machine test any width.
constexpr int kLanes = SDC_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif

constexpr Index kLineFloats = 16;  // One cache line.

template <class T, int N>
struct SimdOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Simd = typename SimdOf<T, N>::type;

using Vec = Simd<float, kLanes>;
using IntVec = Simd<std::int32_t, kLanes>;
using Quad = Simd<float, 4>;

template <class To, class From>
SDC_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V = Vec>
SDC_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
SDC_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

SDC_INLINE Vec splat(float value) { return value - Vec{}; }

// Zeroes lanes by their bits, so that a NaN in them is gone.
SDC_INLINE Vec keep(IntVec mask, Vec value) { return bits_as<Vec>(bits_as<IntVec>(value) & mask); }

// Builds a vector from `quad(0)`, `quad(1)`, ...; x86 inserts each straight from memory.
template <class F>
SDC_INLINE Vec join_quads(F quad) {
#if defined(__AVX512F__) && !defined(SDC_LANES)
  const Vec half = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(half, quad(2), 2), quad(3), 3);
#elif defined(__AVX2__) && !defined(SDC_LANES)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
#else
  Quad quads[kLanes / 4];
  for (int i = 0; i < kLanes / 4; ++i) quads[i] = quad(i);
  return load(quads);
#endif
}

// Calls `take(i, quad i)` for each quad of the vector.
template <class F>
SDC_INLINE void split_quads(Vec value, F take) {
#if defined(__AVX512F__) && !defined(SDC_LANES)
  take(0, _mm512_castps512_ps128(value));
  take(1, _mm512_extractf32x4_ps(value, 1));
  take(2, _mm512_extractf32x4_ps(value, 2));
  take(3, _mm512_extractf32x4_ps(value, 3));
#elif defined(__AVX2__) && !defined(SDC_LANES)
  take(0, _mm256_castps256_ps128(value));
  take(1, _mm256_extractf128_ps(value, 1));
#else
  Quad quads[kLanes / 4];
  store(quads, value);
  for (int i = 0; i < kLanes / 4; ++i) take(i, quads[i]);
#endif
}

// The same shuffle within every quad: picks 0 to 3 come from `a`, and 4 to 7 from `b`.
template <int... Picks, int... Lane>
SDC_INLINE Vec shuffle_quads(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  constexpr int picks[] = {(Picks % 4 + Picks / 4 * kLanes)...};
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane / 4 * 4 + picks[Lane % 4])...);
#else
  return __builtin_shuffle(a, b, IntVec{(Lane / 4 * 4 + picks[Lane % 4])...});
#endif
}

// Transposes the 4x4 block that the four vectors form in each quad.
SDC_INLINE void transpose_quads(Vec (&v)[4]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  const Vec low01 = shuffle_quads<0, 4, 1, 5>(v[0], v[1], lanes), high01 = shuffle_quads<2, 6, 3, 7>(v[0], v[1], lanes);
  const Vec low23 = shuffle_quads<0, 4, 1, 5>(v[2], v[3], lanes), high23 = shuffle_quads<2, 6, 3, 7>(v[2], v[3], lanes);
  v[0] = shuffle_quads<0, 1, 4, 5>(low01, low23, lanes);
  v[1] = shuffle_quads<2, 3, 6, 7>(low01, low23, lanes);
  v[2] = shuffle_quads<0, 1, 4, 5>(high01, high23, lanes);
  v[3] = shuffle_quads<2, 3, 6, 7>(high01, high23, lanes);
}

// Calls `f` with `value` as a compile-time constant. The last option stands for any value not listed.
template <int Option, int... Others, class F>
SDC_INLINE void with_constant(Index value, F f) {
  if constexpr (sizeof...(Others) > 0) {
    if (value != Option) return with_constant<Others...>(value, f);
  }
  f(std::integral_constant<int, Option>{});
}

}  // namespace sdc
