// What keeps the FFT as exact as a direct sum. docs/cpu.md states the promises.
//
// A transform spreads rounding noise over its whole tile, in proportion to the largest values there. So each lane gets
// a noise floor, well above that noise and well below the tolerance:
// - A result under the floor is written as zero. That covers every empty window, whatever the radii and the padding.
// - If the floor is not far below the results, because they cancel or are not finite, the tile is summed directly.
// - If a gap parts some faint values from the rest, results so small that they may read only those are summed directly.
#pragma once

#include "../../core/guard.h"
#include "../kernels.h"

namespace sdc::fft {

using Bits = Simd<std::uint32_t, kLanes>;

// Magnitudes are compared by their bits, in whose order a NaN is the largest and is never lost.
SDC_INLINE IntVec magnitude(Vec value) { return bits_as<IntVec>(value) & 0x7fffffff; }

template <class V>
SDC_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
SDC_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// To within 0.2%, and never 0: one step of Newton's method from half the exponent.
SDC_INLINE Vec square_root(Vec value) {
  const Vec guess = bits_as<Vec>((magnitude(value) >> 1) + (127 << 22));
  return 0.5f * (guess + value / guess);
}

// The root of a^2 + b^2, for sizes whose squares may underflow.
SDC_INLINE Vec hypotenuse(Vec a, Vec b) {
  const Vec large = bits_as<Vec>(larger(magnitude(a), magnitude(b))), ratio = smaller(a, b) / (large + 0x1p-120f);
  return large * square_root(1 + ratio * ratio);
}

// How large the values of a tile or a kernel are.
struct Sizes {
  IntVec largest{};
  Bits under_least = ~Bits{};  // One less than the least magnitude but zero.
  Vec sum{}, squares{};

  Vec peak() const { return bits_as<Vec>(largest); }

  // Adds a row of values, which `next()` returns one by one.
  template <class F>
  SDC_INLINE void add(Index count, F next) {
    IntVec most = largest;
    Bits least = under_least;
    Vec sums[2] = {}, energies[2] = {};  // Two of each take turns, since each addition waits for the one before.
    const auto take = [&](int turn) SDC_LAMBDA {
      const Vec value = next();
      most = larger(most, magnitude(value));
      least = smaller(least, bits_as<Bits>(magnitude(value)) - 1);
      sums[turn] += value, energies[turn] += value * value;
    };
    for (; count >= 2; count -= 2) take(0), take(1);
    if (count) take(0);
    *this = {most, least, sum + (sums[0] + sums[1]), squares + (energies[0] + energies[1])};
  }
};

// The size of the terms whose rounding errors reach a correlation of `a` with `b`, which has `count` values.
inline Vec size_of_terms(const Sizes& a, const Sizes& b, Index count) {
  const Vec usual = smaller(a.peak() * square_root(b.squares), b.peak() * square_root(a.squares));
  // Where squares underflow, no result can exceed this.
  const auto raised = [](Vec value) { return larger(splat(0x1p-90f), value); };
  const Vec bound = raised(raised(a.peak()) * raised(b.peak()) * float(count));
  const IntVec tiny = smaller(smaller(a.peak(), b.peak()), usual) < 0x1p-55f;
  return keep((a.largest != 0) & (b.largest != 0), tiny ? bound : usual);
}

// The errors of periodic data are periodic too, and may meet the kernel where its `gain` is highest.
inline Vec with_resonance(Vec terms, const Sizes& data, Vec gain, Index length) {
  const Vec resonance = 0.6f * gain * square_root(data.squares / float(length));
  return bits_as<Vec>(larger(magnitude(terms), magnitude(keep(terms != 0, resonance))));
}

// The noise floor of one inverse transform.
class Floor {
 public:
  // `energy` is the sum of the spectrum's squares, which is twice the mean square of the results.
  Floor(Vec terms, Vec energy)
      : scale_(larger(magnitude(terms), magnitude(keep(energy != 0, 3 * square_root(energy))))) {}

  Vec height() const { return bits_as<Vec>(scale_) * kOverScale; }

  // Results far above the estimate, as where a kernel matches the data, raise the floor. Says whether they did.
  bool raise(IntVec largest) {
    if (!any(bits_as<Vec>(largest) > 2 * bits_as<Vec>(scale_))) return false;
    scale_ = larger(scale_, largest);
    return true;
  }

  // Whether all is finite, and the floor of every lane is far enough below the largest result of any.
  bool is_negligible(IntVec largest) const {
    const float limit = bits_as<float>(largest_lane(largest)) * kMostScaleOverResults;
    return limit < INFINITY && !any(scale_ > bits_as<std::int32_t>(limit));
  }

 private:
  static constexpr float kOverScale = 0x1p-20f;
  static constexpr float kMostScaleOverResults = 8;  // So the floor is at most 7.6e-6 of them.

  IntVec scale_;
};

// The least rectangle with every pixel for which `test(value, y, x)` holds.
template <class F>
Rect find_pixels(const Maps& maps, Rect within, F test) {
  Rect found{};
  for (Index y = within.rows.begin; y < within.rows.end; ++y) {
    for (Index x = within.cols.begin; x < within.cols.end; ++x) {
      if (test(load(maps.at(y, x)), y, x)) found = found | Rect{{y, y + 1}, {x, x + 1}};
    }
  }
  return found;
}

// The values of a tile that lie under a gap in magnitude, or so far under the largest that there may be one.
struct Faint {
  Vec sum{};     // Of their magnitudes.
  Rect where{};  // Holds those of every lane. Empty if there are none.
  // Ordinary data has one here and there by chance. The first few pixels that have any are listed.
  static constexpr Index kListed = 4;
  struct Pixel {
    Index y, x;
    float sizes[kLanes];  // Zero in the other lanes.
  } pixels[kListed];
  Index count = 0;

  Faint(const Maps& maps, const Sizes& sizes) {
    // Bit i stands for the exponent i below the largest, and the last bit for all the lower ones too.
    const auto bit = [top = sizes.largest >> 23](IntVec size) SDC_LAMBDA {
      return bits_as<Bits>(size != 0) & (Bits{} + 1) << bits_as<Bits>(smaller(top - (size >> 23), IntVec{} + 31));
    };
    const auto under_gap = [](Bits seen) SDC_LAMBDA {
      static_assert(Exponents::kGap == 9);
      Bits near = seen | seen << 1;
      near |= near << 2, near |= near << 4;
      return seen & ~((near & ~(near + 1)) & 0x7fffffff);
    };
    const auto [rows, cols] = maps.rect;
    // The extremes are known, and a few values usually fill in the exponents between them. Rows are taken from both
    // ends in turn, so that an empty region does not all come first.
    constexpr Index kRun = 64;
    Bits seen = bit(sizes.largest) | bit(bits_as<IntVec>(sizes.under_least + 1));
    for (Index i = 0; i < rows.size(); ++i) {
      const Index y = i % 2 ? rows.end - 1 - i / 2 : rows.begin + i / 2;
      for (Index first = cols.begin; first < cols.end; first += kRun) {
        if (!any(bits_as<IntVec>(under_gap(seen)))) return;
        const float* from = maps.at(y, first);
        for (Index x = std::min(kRun, cols.end - first); x--; from += maps.pixel) seen |= bit(magnitude(load(from)));
      }
    }
    const Bits faint = under_gap(seen);
    if (!any(bits_as<IntVec>(faint))) return;
    where = find_pixels(maps, maps.rect, [&](Vec value, Index y, Index x) SDC_LAMBDA {
      const IntVec found = magnitude(value) & ((bit(magnitude(value)) & faint) != 0);
      if (!any(found)) return false;
      if (count < kListed) pixels[count].y = y, pixels[count].x = x, store(pixels[count].sizes, found);
      sum += bits_as<Vec>(found), ++count;
      return true;
    });
  }
};

// Watches the peaks of the tiles whose weight gradients are added up as spectra, and so share one noise floor.
class PeakRange {
 public:
  // Whether one tile would dwarf another if this one joined them.
  bool is_torn_by(const Sizes& tile) const {
    constexpr std::int32_t kGap = Exponents::kGap << 23;
    return any((tile.largest != 0) & (highest_ != 0) &
               ((tile.largest - kGap >= lowest_) | (highest_ - kGap >= tile.largest)));
  }

  void add(const Sizes& tile) {
    highest_ = larger(highest_, tile.largest);
    lowest_ = tile.largest != 0 ? smaller(lowest_, tile.largest) : lowest_;
  }

 private:
  IntVec lowest_ = IntVec{} + 0x7fffffff, highest_{};
};

}  // namespace sdc::fft
