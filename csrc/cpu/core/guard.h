// What the fast algorithms check so as to be as exact as a direct sum. docs/cpu.md states the promises.
//
// A transform mixes neighbouring pixels, so its rounding error follows the largest of them. That shows in two cases:
// a result that should be exactly zero, and one that lies beside far larger values which it does not read.
#pragma once

#include <climits>

#include "problem.h"

namespace sdc {

// The binary exponents that occur among some magnitudes. Zeros are left out by the caller.
class Exponents {
 public:
  // Values 1,000 times apart have exponents at least this far apart.
  static constexpr int kGap = 9;
  static constexpr int kNotFinite = 255;

  static int of(float value) { return bits_as<std::uint32_t>(value) >> 23 & 255; }

  void add(int exponent) { words_[exponent / 64] |= std::uint64_t{1} << exponent % 64; }

  // Several threads may merge into one set at once.
  void merge(const Exponents& other) {
    for (int i = 0; i < 4; ++i) {
      if (other.words_[i]) __atomic_fetch_or(&words_[i], other.words_[i], __ATOMIC_RELAXED);
    }
  }

  // From the least to past the greatest.
  Span range() const {
    Span range{0, 0};
    for (int i = 0; i < 4; ++i) {
      if (words_[i])
        range = range | Span{64 * i + __builtin_ctzll(words_[i]), 64 * i + 64 - __builtin_clzll(words_[i])};
    }
    return range;
  }

  // Whether some values dwarf all the others, or are not finite. Such data needs a direct sum.
  bool has_gap() const {
    int last = -1;
    for (int i = 0; i < 4; ++i) {
      for (std::uint64_t word = words_[i]; word; word &= word - 1) {
        const int exponent = 64 * i + __builtin_ctzll(word);
        if (last >= 0 && exponent - last >= kGap) return true;
        last = exponent;
      }
    }
    return last == kNotFinite;
  }

 private:
  std::uint64_t words_[4] = {};
};

inline float element(const View& view, Index offset) {
  float value;
  with_element(view.dtype, [&](auto type) { value = read<1>(static_cast<decltype(type)*>(view.data) + offset)[0]; });
  return value;
}

// Whether some tap is zero, or dead, in every one of these filters, as under a causal mask. A transform would let
// rounding errors through it. With ordinary weights this reads one number for each tap.
// Taps beyond the ring `outermost` are not looked at.
inline bool has_idle_tap(const Problem& p, Span filters, Index outermost = INT_MAX) {
  const auto used = [&](Index tap, Index ring) {
    if (p.scale && p.scale[ring] == 0) return false;
    for (Index filter = filters.begin; filter < filters.end; ++filter) {
      if (p.widest(filter) < ring) continue;
      for (Index channel = 0; channel < p.group_channels; ++channel) {
        if (p.per == Per::kConnection && p.radius(0, filter, channel) < ring) continue;
        if (element(p.w, filter * p.w.channel + channel * p.w.row + tap * p.w.pixel) != 0) return true;
      }
    }
    return false;
  };
  for (Index slice = 0; slice < p.deep.kernel; ++slice) {
    for (Index row = 0; row < p.down.kernel; ++row) {
      for (Index col = 0; col < p.across.kernel; ++col) {
        const Index ring = p.ring(slice, row, col);
        if (ring <= outermost && !used(p.tap(slice, row, col), ring)) return true;
      }
    }
  }
  return false;
}

}  // namespace sdc
