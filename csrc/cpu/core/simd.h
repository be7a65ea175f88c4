// Vectors of the width that this build's instruction set has. Nothing else in csrc/cpu depends on that set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__OPTIMIZE__)
#define SDC_INLINE inline __attribute__((always_inline))
#define SDC_LAMBDA __attribute__((always_inline))
#else  // Forced inlining would make a sanitizer's build take minutes.
#define SDC_INLINE inline
#define SDC_LAMBDA
#endif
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

// Hides from the compiler where an address or an offset came from. Otherwise it works out each of an unrolled loop's
// dozens of addresses ahead of the loop, and keeps them on the stack.
template <class T>
SDC_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps the compiler from loading a vector anew for each use, which is slow if it is unaligned.
SDC_INLINE Vec in_register(Vec value) {
#if defined(__AVX2__) && !defined(SDC_LANES)
  asm("" : "+v"(value));
#endif
  return value;
}

SDC_INLINE Vec splat(float value) { return value - Vec{}; }

// Two adjacent numbers, in every pair of lanes.
SDC_INLINE Vec splat_pair(const float* from) {
  return bits_as<Vec>(load<std::uint64_t>(from) + Simd<std::uint64_t, kLanes / 2>{});
}

SDC_INLINE IntVec lane_numbers() {
  constexpr std::int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<IntVec>(numbers);
}

// Zeroes lanes by their bits, so that a NaN in them is gone.
SDC_INLINE Vec keep(IntVec mask, Vec value) { return bits_as<Vec>(bits_as<IntVec>(value) & mask); }

// A bit for each lane that is not zero.
SDC_INLINE std::uint32_t lane_bits(IntVec values) {
#if defined(__AVX512F__) && !defined(SDC_LANES)
  return _mm512_test_epi32_mask((__m512i)values, (__m512i)values);
#elif defined(__AVX2__) && !defined(SDC_LANES)
  return _mm256_movemask_ps((__m256)(values != 0));
#else
  std::uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= std::uint32_t{values[lane] != 0} << lane;
  return bits;
#endif
}

SDC_INLINE bool any(IntVec mask) { return lane_bits(mask); }

// Lane i takes lane `picks[i]` of the value.
SDC_INLINE Vec permute(Vec value, IntVec picks) {
#if defined(__AVX512F__) && !defined(SDC_LANES)
  return _mm512_permutexvar_ps((__m512i)picks, value);
#elif defined(__AVX2__) && !defined(SDC_LANES)
  return _mm256_permutevar8x32_ps(value, (__m256i)picks);
#else
  Vec picked;
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = value[picks[lane] & (kLanes - 1)];
  return picked;
#endif
}

// The same for two vectors laid end to end. Picks wrap around.
SDC_INLINE Vec permute(Vec low, Vec high, IntVec picks) {
#if defined(__AVX512F__) && !defined(SDC_LANES)
  return _mm512_permutex2var_ps(low, (__m512i)picks, high);
#else
  return picks & kLanes ? permute(high, picks) : permute(low, picks);
#endif
}

// `stream` writes an aligned vector past the caches, so that its line is not read first. The rest of that line should
// follow at once, and `end_streams` must in the end.
#if defined(__AVX512F__) && !defined(SDC_LANES)
constexpr bool kCanStream = true;
SDC_INLINE void stream(float* to, Vec value) { _mm512_stream_ps(to, value); }
SDC_INLINE void end_streams() { _mm_sfence(); }
#elif defined(__AVX2__) && !defined(SDC_LANES)
constexpr bool kCanStream = true;
SDC_INLINE void stream(float* to, Vec value) { _mm256_stream_ps(to, value); }
SDC_INLINE void end_streams() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;
SDC_INLINE void stream(float* to, Vec value) { store(to, value); }
SDC_INLINE void end_streams() {}
#endif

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

// Lane i takes element `Pick::of(i)` of `a` and `b` laid end to end.
template <class Pick, class V, int... Lane>
SDC_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::of(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick::of(Lane)...});
#endif
}
template <class Pick, class V>
SDC_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// The same shuffle within every quad: picks 0 to 3 come from `a`, and 4 to 7 from `b`.
template <int... Picks>
struct WithinQuads {
  static constexpr int of(int lane) {
    constexpr int picks[] = {(Picks % 4 + Picks / 4 * kLanes)...};
    return lane / 4 * 4 + picks[lane % 4];
  }
};

// The even quads, or the odd ones.
template <int Parity>
struct AlternateQuads {
  static constexpr int of(int lane) { return lane / 4 * 8 + Parity * 4 + lane % 4; }
};

// Transposes the 4x4 block that the four vectors form in each quad.
SDC_INLINE void transpose_quads(Vec* v) {
  using Low = WithinQuads<0, 4, 1, 5>;
  using High = WithinQuads<2, 6, 3, 7>;
  const Vec low01 = shuffle<Low>(v[0], v[1]), high01 = shuffle<High>(v[0], v[1]);
  const Vec low23 = shuffle<Low>(v[2], v[3]), high23 = shuffle<High>(v[2], v[3]);
  v[0] = shuffle<WithinQuads<0, 1, 4, 5>>(low01, low23);
  v[1] = shuffle<WithinQuads<2, 3, 6, 7>>(low01, low23);
  v[2] = shuffle<WithinQuads<0, 1, 4, 5>>(high01, high23);
  v[3] = shuffle<WithinQuads<2, 3, 6, 7>>(high01, high23);
}

// Transposes the square that the vectors form: first within the quads, and then the quads themselves.
SDC_INLINE void transpose_square(Vec (&v)[kLanes]) {
  constexpr int kQuads = kLanes / 4;
  SDC_UNROLL for (int i = 0; i < kLanes; i += 4) transpose_quads(v + i);
  SDC_UNROLL for (int round = 1; round < kQuads; round *= 2) {
    SDC_UNROLL for (int i = 0; i < 4; ++i) {
      Vec dealt[kQuads];
      SDC_UNROLL for (int pair = 0; pair < kQuads / 2; ++pair) {
        dealt[pair] = shuffle<AlternateQuads<0>>(v[8 * pair + i], v[8 * pair + 4 + i]);
        dealt[pair + kQuads / 2] = shuffle<AlternateQuads<1>>(v[8 * pair + i], v[8 * pair + 4 + i]);
      }
      SDC_UNROLL for (int quad = 0; quad < kQuads; ++quad) v[4 * quad + i] = dealt[quad];
    }
  }
}

// Returns a vector whose lane i combines all the lanes of `v[i]`. Each round halves the vectors, and the lanes that
// each of the first ones still has.
template <class V, class Combine>
SDC_INLINE V fold_lanes(V (&v)[kLanes], Combine combine) {
  const auto fold = [&](auto even, auto odd, int pairs) SDC_LAMBDA {
    SDC_UNROLL for (int i = 0; i < pairs; ++i) {
      const Vec a = bits_as<Vec>(v[2 * i]), b = bits_as<Vec>(v[2 * i + 1]);
      v[i] = combine(bits_as<V>(shuffle<decltype(even)>(a, b)), bits_as<V>(shuffle<decltype(odd)>(a, b)));
    }
  };
  fold(WithinQuads<0, 2, 4, 6>{}, WithinQuads<1, 3, 5, 7>{}, kLanes / 2);
  fold(WithinQuads<0, 2, 4, 6>{}, WithinQuads<1, 3, 5, 7>{}, kLanes / 4);
  if constexpr (kLanes >= 8) fold(AlternateQuads<0>{}, AlternateQuads<1>{}, kLanes / 8);
  if constexpr (kLanes >= 16) fold(AlternateQuads<0>{}, AlternateQuads<1>{}, kLanes / 16);
  return v[0];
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
