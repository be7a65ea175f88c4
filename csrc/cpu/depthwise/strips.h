// Cuts a row of results into strips that fit in registers, and finds the taps and the sources of each.
#pragma once

#include <array>

#include "../core/geometry.h"

namespace sdc::sliding {

// A bit for each source that is no padding, and from kTapBits up for each tap that exists.
using Present = std::uint64_t;
constexpr int kTapBits = 24;
constexpr Present bits(Index begin, Index end) { return end > begin ? (Present{1} << end) - (Present{1} << begin) : 0; }

// Maps this narrow are held whole, and meet the 13 taps that can join two of their pixels.
constexpr int kNarrow = 7, kNarrowTaps = 2 * kNarrow - 1;

// What a window's registers hold.
struct Size {
  Index pixels, taps;
  Index dense;  // 1 if neighbouring results share their sources, and 0 if each product has its own.
};

// All that the strips of a row depend on. Strides are in floats.
struct Cut {
  Phase across;  // Its positions count from the first column of the source, and of the result.
  Size window;
  Index source_cols, source_pixel, result_pixel;
  Index planes, source_plane, kernel_plane, kernel_col, kernel_rows;

  // The results of a dense strip lie a dilation apart, since only those share their sources.
  Index spacing() const { return window.dense ? across.dilation : 1; }
  Index source_step() const { return source_pixel * (window.dense ? across.dilation : across.stride); }
  Index result_step() const { return result_pixel * across.out.step * spacing(); }

  bool operator==(const Cut& other) const { return !std::memcmp(this, &other, sizeof other); }
};
static_assert(std::has_unique_object_representations_v<Cut>);

// A result is added up in parts of about this many terms, since the rounding errors of equal terms do not cancel.
constexpr Index kTermsPerSum = 200;

// Some taps of each kernel row, on one plane.
struct Pass {
  Index source, kernel;
  Present present;
};

// Some results of a row, and their passes.
struct Strip {
  Index result, pixels, first_pass, end_pass;
  Present uniform;  // What all the passes have present, if they agree and make one short sum. Otherwise 0.
};

// Every row of results has the same strips.
class Strips {
 public:
  std::vector<Strip> strips;
  std::vector<Pass> passes;

  // Cutting a row takes as long as computing it, so each thread remembers its last cuts.
  static const Strips& of(const Cut& cut) {
    thread_local std::array<Strips, 16> cache;
    thread_local std::size_t misses = 0;
    for (const Strips& entry : cache) {
      if (entry.cut_.across.taps == cut.across.taps && entry.cut_ == cut) return entry;
    }
    return cache[misses++ % cache.size()] = Strips(cut);
  }

  Strips() = default;

 private:
  explicit Strips(const Cut& cut) : cut_(cut) {
    const Index count = cut.across.count, spacing = cut.spacing();
    for (Index first = 0; first < count; first += cut.window.pixels * spacing) {
      for (Index x = first; x < std::min(first + spacing, count); ++x) {
        add_strip(x, std::min(cut.window.pixels, ceil_div(count - x, spacing)));
      }
    }
  }

  // The strip of `pixels` results from `x` on.
  void add_strip(Index x, Index pixels) {
    const Cut& c = cut_;
    const Span bounds{0, c.source_cols};
    const Index span = (pixels - 1) * c.across.stride, first = passes.size();
    const Span taps = c.across.taps_within(x, {-span * c.spacing(), bounds.end});
    const Index first_tap = c.window.taps == kNarrowTaps ? 1 - kNarrow - c.across.origin : taps.begin;
    for (Index tap = first_tap; tap < taps.end && !taps.empty(); tap += c.window.taps) {
      const Index held = std::min(c.window.taps, taps.end - tap), left = c.across.source(x, tap);
      const Span inside = c.window.dense ? reach(left, c.across.dilation, span + held, bounds)
                                         : reach(left, c.across.stride, pixels, bounds);
      const Present present = bits(inside.begin, inside.end) | bits(std::max<Index>(taps.begin - tap, 0), held)
                                                                   << kTapBits;
      for (Index plane = 0; plane < c.planes; ++plane) {
        passes.push_back({plane * c.source_plane + left * c.source_pixel,
                          plane * c.kernel_plane + c.across.tap[tap] * c.kernel_col, present});
      }
    }
    const Index end = passes.size();
    const bool uniform =
        first < end && (end - first - 1) * c.kernel_rows * c.window.taps < kTermsPerSum &&
        std::all_of(
            passes.begin() + first, passes.end(), [&](Pass pass) { return pass.present == passes[first].present; });
    strips.push_back({c.across.out[x] * c.result_pixel, pixels, first, end, uniform ? passes[first].present : 0});
  }

  Cut cut_{};
};

}  // namespace sdc::sliding
