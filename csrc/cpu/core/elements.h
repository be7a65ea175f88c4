// Reading and writing float32, bfloat16 and float16 elements as float32, N at a time. Writes round to nearest even.
#pragma once

#include "simd.h"

namespace sdc {

enum class Dtype : Index { kFloat32, kBfloat16, kFloat16 };

struct Bfloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

template <class F>
SDC_INLINE void with_element(Dtype dtype, F f) {
  if (dtype == Dtype::kFloat32) return f(float{});
  if (dtype == Dtype::kBfloat16) return f(Bfloat16{});
  f(Float16{});
}

template <int N, class T>
SDC_INLINE Simd<float, N> read(const T* from) {
  using Floats = Simd<float, N>;
  using Bits = Simd<std::uint32_t, N>;
  if constexpr (std::is_same_v<T, float>) {
    return load<Floats>(from);
  } else {
#if defined(__AVX512F__)
    if constexpr (N == 16) {
      const __m256i halves = load<__m256i>(from);
      return std::is_same_v<T, Float16> ? _mm512_cvtph_ps(halves) : (__m512)((Bits)_mm512_cvtepu16_epi32(halves) << 16);
    }
#endif
#if defined(__AVX2__)
    if constexpr (N == 4 || N == 8) {
      const __m128i halves = N == 4 ? _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)) : load<__m128i>(from);
      constexpr bool half = std::is_same_v<T, Float16>;
      if constexpr (N == 4) return half ? _mm_cvtph_ps(halves) : (__m128)_mm_unpacklo_epi16(__m128i{}, halves);
      if constexpr (N == 8) return half ? _mm256_cvtph_ps(halves) : (__m256)((Bits)_mm256_cvtepu16_epi32(halves) << 16);
    }
#endif
    const Bits bits = __builtin_convertvector((load<Simd<std::uint16_t, N>>(from)), Bits);
    if constexpr (std::is_same_v<T, Bfloat16>) return bits_as<Floats>(bits << 16);
    const Bits magnitude = (bits & 0x7fff) << 13;
    const Bits rebiased = magnitude + (112u << 23);
    // A subnormal is read with a leading one, which is then subtracted.
    const Bits subnormal = bits_as<Bits>(bits_as<Floats>(rebiased + (1u << 23)) - 0x1p-14f);
    const Bits finite = magnitude < (1u << 23) ? subnormal : rebiased;
    return bits_as<Floats>((magnitude >= (31u << 23) ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
  }
}

// Writing takes two steps, so that a whole vector can be rounded before it is split. This one leaves a bfloat16 in
// the low half of each lane, and other types as they are.
template <class T, int N>
SDC_INLINE Simd<float, N> rounded(Simd<float, N> value) {
  if constexpr (!std::is_same_v<T, Bfloat16>) return value;
  using Bits = Simd<std::uint32_t, N>;
  const Bits bits = bits_as<Bits>(value);
  return bits_as<Simd<float, N>>(value != value ? Bits{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <int N, class T>
SDC_INLINE void write_rounded(T* to, Simd<float, N> value) {
  using Bits = Simd<std::uint32_t, N>;
  if constexpr (std::is_same_v<T, float>) {
    store(to, value);
  } else {
#if defined(__AVX512F__)
    if constexpr (N == 16 && std::is_same_v<T, Float16>) {
      return store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    }
#endif
#if defined(__AVX2__)
    constexpr bool half = std::is_same_v<T, Float16>;
    if constexpr (N == 4) {
      const __m128i bits = (__m128i)value;
      return store(to, (half ? _mm_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT) : _mm_packus_epi32(bits, bits))[0]);
    } else if constexpr (N == 8) {
      const __m128i low = _mm256_castsi256_si128((__m256i)value), high = _mm256_extracti128_si256((__m256i)value, 1);
      return store(to, half ? _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT) : _mm_packus_epi32(low, high));
    }
#endif
    Bits bits = bits_as<Bits>(value);
    if constexpr (std::is_same_v<T, Float16>) {
      const Bits magnitude = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
      const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
      // Adding 0.5 makes the hardware round to multiples of 2^-24, float16's subnormal step.
      const Bits subnormal = bits_as<Bits>(bits_as<Simd<float, N>>(magnitude) + 0.5f) - 0x3f000000;
      const Bits beyond = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
      bits = sign | (magnitude >= (143u << 23) ? beyond : magnitude < (113u << 23) ? subnormal : normal);
    }
    store(to, __builtin_convertvector(bits, Simd<std::uint16_t, N>));
  }
}

// Whether `read_first` and `write_first` are as fast as moving whole vectors. Then `count` may be all the lanes, too.
#if defined(__AVX512F__) && !defined(SDC_LANES)
constexpr bool kCanMask = true;
#else
constexpr bool kCanMask = false;
#endif

// Reads the first `count` lanes of a vector, and no memory beyond them. The other lanes are zero.
template <class T>
SDC_INLINE Vec read_first(const T* from, Index count) {
#if defined(__AVX512F__) && !defined(SDC_LANES)
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps(lanes, from);
  const __m256i halves = _mm256_maskz_loadu_epi16(lanes, from);
  return read<kLanes>(reinterpret_cast<const T*>(&halves));
#else
#if defined(__AVX2__) && !defined(SDC_LANES)
  if constexpr (std::is_same_v<T, float>) return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < int(count)));
#endif
  Vec value{};
  for (Index lane = 0; lane < count; ++lane) value[lane] = read<1>(from + lane)[0];
  return value;
#endif
}

// `write_rounded` for the first `count` lanes, which are fewer than all.
template <class T>
SDC_INLINE void write_first(T* to, Vec value, Index count) {
  T elements[kLanes];
  write_rounded<kLanes>(elements, value);
#if defined(__AVX512F__) && !defined(SDC_LANES)
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_storeu_ps(to, lanes, value);
  _mm256_mask_storeu_epi16(to, lanes, load<__m256i>(elements));
#else
  Index done = 0;  // Masked stores are slow on AMD's AVX2 processors.
  SDC_UNROLL for (Index part = kLanes / 2; part > 0; part /= 2) {
    if (count & part) std::memcpy(to + done, elements + done, part * sizeof(T)), done += part;
  }
#endif
}

// The same two for any count.
template <class T>
SDC_INLINE Vec read_some(const T* from, Index count) {
  return count >= kLanes ? read<kLanes>(from) : count > 0 ? read_first(from, count) : Vec{};
}

template <class T>
SDC_INLINE void write_some(T* to, Vec rounded_value, Index count) {
  count >= kLanes ? write_rounded<kLanes>(to, rounded_value) : write_first(to, rounded_value, count);
}

}  // namespace sdc
