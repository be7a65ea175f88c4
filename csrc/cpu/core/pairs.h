// Products of bfloat16 numbers that are not widened. Two share each lane, and one instruction of AVX512-BF16 adds both
// their products to a float32 sum, in the time of one float32 product. Buffers of pairs are still typed as floats.
#pragma once

#include <cfenv>

#include "elements.h"

#if defined(__AVX512F__) && !defined(SDC_LANES) && __has_include(<avx512bf16intrin.h>)
#define SDC_PAIR_INSTRUCTION
#include <cpuid.h>
#endif

namespace sdc {

// Whether this build has kernels for pairs. Builds that test a width imitate the instruction.
#if defined(SDC_PAIR_INSTRUCTION) || defined(SDC_LANES)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

// Whether to use them here. They are unmeasured on processors with matrix units, where oneDNN takes such layers.
inline bool multiplies_pairs() {
#if defined(SDC_PAIR_INSTRUCTION)
  static const bool found = [] {
    constexpr unsigned kAvx512Bf16 = 1u << 5, kAmxTile = 1u << 24;
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && !(d & kAmxTile) &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & kAvx512Bf16;
  }();
  return found;
#else
  return kHasPairs;
#endif
}

// Calls `f` with the flag as a compile-time constant, which is false in a build without pairs.
template <class F>
SDC_INLINE void with_pairs(bool pairs, F f) {
  if constexpr (kHasPairs) {
    if (pairs) return f(std::true_type{});
  }
  f(std::false_type{});
}

using WordVec = Simd<std::uint32_t, kLanes>;

// Pairs two vectors of widened bfloat16 numbers, lane by lane.
SDC_INLINE Vec pair_lanes(Vec first, Vec second) {
  return bits_as<Vec>(bits_as<WordVec>(first) >> 16 | bits_as<WordVec>(second));
}

// Pairs the neighbours in one such vector, which then fills half a vector.
SDC_INLINE auto pair_neighbours(Vec value) {
  return __builtin_convertvector(bits_as<WordVec>(value) >> 16, Simd<std::uint16_t, kLanes>);
}

// Adds the products of two vectors: of float32 numbers, or of `Pairs`. The instruction counts subnormals as zero.
template <bool Pairs>
SDC_INLINE void add_product(Vec& sum, Vec a, Vec b) {
  if constexpr (!Pairs) {
    sum += a * b;
  } else {
#if defined(SDC_PAIR_INSTRUCTION)
    // The intrinsic would let the compiler use such instructions elsewhere too, on processors that lack them.
    Vec total = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    sum = total;
#else
    const auto first = [](Vec v) { return bits_as<Vec>(bits_as<WordVec>(v) << 16); };
    const auto second = [](Vec v) { return bits_as<Vec>(bits_as<WordVec>(v) & 0xffff0000); };
    sum += first(a) * first(b) + second(a) * second(b);
#endif
  }
}

// The instruction does not set the overflow flag. This sets it if any of a total of its sums is not finite.
SDC_INLINE void flag_overflow(Vec total) {
  if (any(total - total != 0)) std::feraiseexcept(FE_OVERFLOW);
}

}  // namespace sdc
