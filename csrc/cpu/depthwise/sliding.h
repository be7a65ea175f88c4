// The sliding window of the depthwise kernels. Every lane is another group, so nothing is broadcast or shuffled.
//
// Registers hold `Pixels` results of a row and `Taps` taps of a kernel row. Each source vector is loaded once and
// meets every tap that reaches it: results += tap * source, or for the weight gradient tap += result * source.
// Taps that fall on padding are skipped.
#pragma once

#include <array>

#include "prefetch.h"

namespace sdc {

struct Slide {
  Phase down, across;
  Maps source, result;  // For the weight gradient, `result` is the output gradient and is only read.
  Index blocks;
  Index planes, source_plane;  // The channels of a group that are summed over, and their stride.
  float* kernels;              // As [block][plane][row][column][kLanes].
  Index kernel_block, kernel_plane, kernel_row;
  float* bias;  // A vector for each block: the start of each result, or the sum of the output gradient.
  Index bias_block;
  bool fetches_source = false, fetches_result = false;  // These maps are used in place, and come from memory.
  bool streams = false;                                 // Results bypass the caches.
  Prefetcher* prefetcher = nullptr;                     // Advances by one for each vector of results.
  Index overlap = 0;                                    // The last block starts this many lanes early in the maps.
};

namespace sliding {

// A bit for each source that is no padding, and from kTapBits up for each tap that exists.
using Present = std::uint64_t;
constexpr int kTapBits = 24;
constexpr Present bits(Index begin, Index end) { return end > begin ? (Present{1} << end) - (Present{1} << begin) : 0; }

// Maps this narrow are held whole, and meet the 13 taps that can join two of their pixels.
constexpr int kNarrow = 7, kNarrowTaps = 2 * kNarrow - 1;
constexpr int kTiny = 4;  // Rows this short have a window of their own.

// A result is added up in parts of about this many terms, since the rounding errors of equal terms do not cancel.
constexpr Index kTermsPerSum = 200;

// Some taps of each kernel row, on one plane.
struct Pass {
  Index source, kernel;
  Present present;
};

// Up to `Pixels` results, and their passes. Every row of results has the same strips.
struct Strip {
  Index result, pixels, first_pass, end_pass;
};

class Strips {
 public:
  std::vector<Strip> strips;
  std::vector<Pass> passes;

  // Cutting a row takes as long as computing it, so each thread remembers a few cuts for each kind of window.
  struct Cache;

 private:
  // All that `cut` depends on.
  using Key = std::array<Index, 15>;
  static Key key_of(const Slide& s) {
    const Phase& a = s.across;
    const Span bounds = s.source.rect.cols;
    return {a.tap.first,
            a.taps,
            a.origin - bounds.begin,
            a.out.first - s.result.rect.cols.begin,
            a.count,
            bounds.size(),
            a.out.step,
            a.tap.step,
            a.stride,
            a.dilation,
            s.source.pixel,
            s.result.pixel,
            s.planes,
            s.source_plane,
            s.kernel_plane};
  }

  // Sources are counted in steps of one pixel if `dense`, and else of one stride.
  void cut(const Slide& s, Index most_pixels, Index most_taps, bool dense) {
    key_ = {};
    strips.clear();
    passes.clear();
    const Span bounds = s.source.rect.cols;
    const Phase& across = s.across;
    for (Index x = 0; x < across.count; x += most_pixels) {
      const Index pixels = std::min(most_pixels, across.count - x), span = (pixels - 1) * across.stride;
      const Span taps = across.taps_within(x, {bounds.begin - span, bounds.end});
      const Index first_pass = passes.size();
      const Index first_tap = most_taps == kNarrowTaps ? bounds.begin - (kNarrow - 1) - across.origin : taps.begin;
      for (Index tap = first_tap; tap < taps.end && !taps.empty(); tap += most_taps) {
        const Index held = std::min(most_taps, taps.end - tap), left = across.source(x, tap);
        const Span inside = dense ? reach(left, 1, span + held, bounds) : reach(left, across.stride, pixels, bounds);
        const Present present = bits(inside.begin, inside.end) | bits(std::max<Index>(taps.begin - tap, 0), held)
                                                                     << kTapBits;
        for (Index plane = 0; plane < s.planes; ++plane) {
          passes.push_back({plane * s.source_plane + (left - bounds.begin) * s.source.pixel,
                            plane * s.kernel_plane + across.tap[tap] * kLanes, present});
        }
      }
      strips.push_back({(across.out[x] - s.result.rect.cols.begin) * s.result.pixel, pixels, first_pass,
                        static_cast<Index>(passes.size())});
    }
    key_ = key_of(s);
  }

  Key key_{};
};

struct Strips::Cache {
  __attribute__((noinline)) const Strips& find(const Slide& s, Index most_pixels, Index most_taps, bool dense) {
    const Key key = key_of(s);
    for (const Strips& entry : entries) {
      if (entry.key_[0] == key[0] && entry.key_ == key) return entry;
    }
    Strips& oldest = entries[cuts++ % entries.size()];
    oldest.cut(s, most_pixels, most_taps, dense);
    return oldest;
  }

  std::array<Strips, 6> entries;
  std::size_t cuts = 0;
};

constexpr Index kMostRows = 14;  // Of a band.

// Where one block takes one strip through a band of rows.
struct Place {
  Index block;
  Strip strip;
  const float* sources;  // The block's first.
  float* results;        // The strip's first in the band.
  Prefetcher* prefetcher;
};

// Queues what the band of results from row `y` on is the first to touch. Past the last row that is the next image.
__attribute__((noinline)) inline void fetch_band(const Slide& s, Index y, Index height, Prefetcher& prefetcher) {
  const auto add = [&](const Maps& maps, Index top, Index rows, Index step) {
    constexpr Index kBytes = sizeof(float);
    prefetcher.add(reinterpret_cast<const char*>(maps.at(top, maps.rect.cols.begin)),
                   (s.blocks * kLanes - s.overlap) * kBytes, {maps.rect.cols.size(), maps.pixel * kBytes},
                   {rows, step * maps.row * kBytes});
  };
  prefetcher.clear();
  if (s.fetches_source) add(s.source, s.down.source(y - 1, s.down.taps - 1) + 1, height * s.down.stride, 1);
  if (s.fetches_result) add(s.result, s.down.out[y], height, s.down.out.step);
}

// A block goes through a band of a strip's rows at once, so that its kernels and sources stay in the L1 cache. Calls
// `start(first row, rows)` for each band, and then `visit(place)` for each block and strip.
template <class Start, class Visit>
SDC_INLINE void for_each_strip(const Slide& s, const Strips& table, Start start, Visit visit) {
  // The next band is prefetched meanwhile, so bands of long rows are lower.
  constexpr Index kBandFloats = 40 << 10, kLeastRows = 4;
  const bool fetches = s.fetches_source || s.fetches_result;
  const Index fitting = kBandFloats / std::max<Index>(s.down.stride * s.source.row, 1);
  const Index bands = ceil_div(s.down.count, fetches ? std::clamp(fitting, kLeastRows, kMostRows) : kMostRows);
  const Index height = ceil_div(s.down.count, std::max<Index>(bands, 1));
  Prefetcher own;
  for (Index y = 0; y < s.down.count; y += height) {
    const Index rows = std::min(height, s.down.count - y);
    if (fetches) fetch_band(s, y + rows, height, own), own.spread_over(s.blocks * rows * s.across.count);
    start(y, rows);
    float* const results = s.result.data + (s.down.out[y] - s.result.rect.rows.begin) * s.result.row;
    // The blocks that share a cache line go together.
    for (Index line = 0; line < s.blocks; line += kLineFloats / kLanes) {
      for (const Strip& strip : table.strips) {
        for (Index b = line; b < std::min(line + kLineFloats / kLanes, s.blocks); ++b) {
          const Index early = b + 1 == s.blocks ? s.overlap : 0;
          visit({b, strip, s.source.data + b * s.source.block - early,
                 results + b * s.result.block - early + strip.result, fetches ? &own : s.prefetcher});
        }
      }
    }
  }
}

// One row of results, as offsets from the first source and the first tap of a block.
struct Row {
  Index source, kernel, taps;
};

__attribute__((noinline)) inline void find_rows(const Slide& s, Index first, Index count, Row* rows) {
  for (Index i = 0, y = first; i < count; ++i, ++y) {
    const Span live = s.down.taps_within(y, s.source.rect.rows);
    rows[i] = {(s.down.source(y, live.begin) - s.source.rect.rows.begin) * s.source.row,
               s.down.tap[live.begin] * s.kernel_row, live.size()};
  }
}

// Stride 0 stands for any stride, with one tap at a time.
template <bool Gradient, int Pixels, int Taps, int Stride>
struct Window {
  static constexpr int kStep = Stride ? Stride : 1;
  static constexpr int kSources = (Pixels - 1) * kStep + Taps;
  static constexpr Present kAllPresent = bits(0, kSources) | bits(0, Taps) << kTapBits;

  // The usual borders, of padding by half the kernel, have code of their own with no branches.
  static constexpr bool kBorders = Taps % 2 == 1 && Taps > 1;
  static constexpr Present kLeft = kAllPresent & ~bits(0, Taps / 2);
  static constexpr Present kRight = kAllPresent & ~bits(kSources - Taps / 2 + kStep - 1, kSources);

  // Fewer than eight sums leave the multipliers waiting, so if registers allow, odd taps have sums of their own.
  static constexpr int kSums = !Gradient && Pixels < 8 && Taps > 3 && 2 * Pixels + Taps < kRegisters ? 2 : 1;
  using Results = Vec[kSums][Pixels];

  // One kernel row. What is present is `Known`, unless that is 0.
  template <Present Known>
  static SDC_INLINE void row(Results& results, const float* source, Index source_step, float* kernel, Index kernel_step,
                             Present present) {
    const auto has = [&](int bit) SDC_LAMBDA { return __builtin_expect((Known ? Known : present) >> bit & 1, 1); };
    if (!Known) present = opaque(present);
    if constexpr (Taps == kNarrowTaps) return narrow_row(results, source, source_step, kernel, kernel_step, has);
    Vec held[Taps] = {};
    if constexpr (!Gradient) {
      SDC_UNROLL for (int t = 0; t < Taps; ++t, kernel = opaque(kernel + kernel_step)) {
        if (t == 0 || has(kTapBits + t)) held[t] = load(kernel);
      }
    }
    SDC_UNROLL for (int s = 0; s < kSources; ++s, source = opaque(source + source_step)) {
      if (!has(s)) continue;
      const Vec value = load(source);
      SDC_UNROLL for (int t = 0; t < Taps; ++t) {
        if (s < t || (s - t) % kStep || (s - t) / kStep >= Pixels) continue;
        if constexpr (Gradient) {
          held[t] += results[0][(s - t) / kStep] * value;
        } else {
          results[t % kSums][(s - t) / kStep] += held[t] * value;
        }
      }
    }
    if constexpr (Gradient) {
      SDC_UNROLL for (int t = 0; t < Taps; ++t) {
        if (t == 0 || has(kTapBits + t)) store(kernel + t * kLanes, load(kernel + t * kLanes) + held[t]);
      }
    }
  }

  // Here the sources are held, and the taps pass by.
  template <class Has>
  static SDC_INLINE void narrow_row(Results& results, const float* source, Index source_step, float* kernel,
                                    Index kernel_step, Has has) {
    Vec held[kNarrow] = {};
    source += (kNarrow - 1) * source_step;
    SDC_UNROLL for (int s = 0; s < kNarrow; ++s, source = opaque(source + source_step)) {
      if (has(kNarrow - 1 + s)) held[s] = load(source);
    }
    SDC_UNROLL for (int t = 0; t < Taps; ++t, kernel = opaque(kernel + kernel_step)) {
      if (!has(kTapBits + t)) continue;
      Vec tap = Gradient ? Vec{} : load(kernel);
      SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
        const int s = i + t - (kNarrow - 1);
        if (s < 0 || s >= kNarrow) continue;
        if constexpr (Gradient) {
          tap += results[0][i] * held[s];
        } else {
          results[t % kSums][i] += tap * held[s];
        }
      }
      if constexpr (Gradient) store(kernel, load(kernel) + tap);
    }
  }

  template <class F>
  static SDC_INLINE void with_known(Present present, F f) {
    const auto is = [&](auto known) SDC_LAMBDA { return present == known() && (f(known), true); };
    constexpr bool spans_the_map = Taps == kNarrowTaps || Pixels == kTiny;
    if constexpr (!spans_the_map) {
      if (is(std::integral_constant<Present, kAllPresent>{})) return;
    }
    if constexpr (kBorders) {
      if (is(std::integral_constant<Present, kLeft & kRight>{})) return;
    }
    if constexpr (kBorders && !spans_the_map) {
      if (is(std::integral_constant<Present, kLeft>{}) || is(std::integral_constant<Present, kRight>{})) return;
    }
    f(std::integral_constant<Present, 0>{});
  }

  // Leaves the whole of each result in its first sum.
  static SDC_INLINE void join(Results& results) {
    SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
      SDC_UNROLL for (int j = 1; j < kSums; ++j) results[0][i] += std::exchange(results[j][i], Vec{});
    }
  }

  template <class F>
  static SDC_INLINE void for_each_result(float* at, Index step, Index pixels, F f) {
    pixels = opaque(pixels);
    SDC_UNROLL for (int i = 0; i < Pixels; ++i, at = opaque(at + step)) {
      if (__builtin_expect(i == pixels, 0)) break;
      f(i, at);
    }
  }

  static SDC_INLINE void write(const Slide& s, float* to, Index step, Index pixels, const Vec (&results)[Pixels]) {
    if (kCanStream && s.streams) {
      for_each_result(to, step, pixels, [&](int i, float* at) SDC_LAMBDA { stream(at, results[i]); });
    } else {
      for_each_result(to, step, pixels, [&](int i, float* at) SDC_LAMBDA { store(at, results[i]); });
    }
  }

  __attribute__((noinline)) static void run(const Slide& slide) {
    // The lines that a kernel row prefetches: enough for the sources and the results of a square window.
    constexpr int kFetched = Stride ? ceil_div(Pixels * (Stride * Stride + 1) * kLanes, Taps * kLineFloats) : 2;
    const Slide s = slide;
    thread_local Strips::Cache cache;
    const Strips& table = cache.find(slide, Pixels, Taps, Stride != 0);
    const Pass* const passes = table.passes.data();
    const Index source_step = s.source.pixel * (Stride ? 1 : s.across.stride);
    const Index source_row = s.source.row * s.down.dilation, result_step = s.result.pixel * s.across.out.step;
    const Index kernel_step = s.across.tap.step * kLanes, kernel_row = s.down.tap.step * s.kernel_row;
    Row band[kMostRows];
    const Row* band_end = band;
    const auto find_band = [&](Index y, Index rows) { find_rows(slide, y, rows, band), band_end = band + rows; };
    for_each_strip(s, table, find_band, [&](const Place place) SDC_LAMBDA {
      const Strip strip = place.strip;
      float* const kernels = s.kernels + place.block * s.kernel_block;
      float* const bias = s.bias + place.block * s.bias_block;
      const Index fetched = kFetched * (strip.end_pass - strip.first_pass);
      float* result = place.results;
      for (const Row* r = band; r < band_end; ++r, result += s.result.row * s.down.out.step) {
        const char* ahead = place.prefetcher ? place.prefetcher->claim(strip.pixels, fetched * r->taps) : nullptr;
        Results results = {};
        if constexpr (Gradient) {
          for_each_result(result, result_step, strip.pixels,
                          [&](int i, float* at) SDC_LAMBDA { results[0][i] = load(at); });
          Vec sums[2] = {results[0][0], results[0][1]};
          SDC_UNROLL for (int i = 2; i < Pixels; ++i) sums[i % 2] += results[0][i];
          store(bias, load(bias) + (sums[0] + sums[1]));
        } else {
          SDC_UNROLL for (int i = 0; i < Pixels; ++i) results[0][i] = load(bias);
        }
        float earlier[Pixels * kLanes];  // What has been set aside from a long sum.
        Index terms = 0;
        bool has_earlier = false;
        const Pass* const end = passes + (r->taps ? strip.end_pass : strip.first_pass);
        for (const Pass* pass = passes + strip.first_pass; pass < end; ++pass) {
          const float* from = place.sources + r->source + pass->source;
          float* kernel = kernels + r->kernel + pass->kernel;
          const Present present = pass->present;
          with_known(present, [&](auto known) SDC_LAMBDA {
            Index left = r->taps;
            do {
              if (ahead) ahead = Prefetcher::fetch<kFetched>(ahead);
              row<known()>(results, from, source_step, kernel, kernel_step, present);
            } while (from += source_row, kernel += kernel_row, --left);
          });
          if (Gradient || __builtin_expect((terms += r->taps * Taps) < kTermsPerSum, 1)) continue;
          if (!has_earlier) std::fill_n(earlier, Pixels * kLanes, 0.0f);
          join(results);
          SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
            store(earlier + i * kLanes, load(earlier + i * kLanes) + std::exchange(results[0][i], Vec{}));
          }
          terms = 0, has_earlier = true;
        }
        if constexpr (Gradient) continue;
        if (__builtin_expect(has_earlier, 0)) {
          SDC_UNROLL for (int i = 0; i < Pixels; ++i) results[0][i] += load(earlier + i * kLanes);
        }
        join(results);
        write(s, result, result_step, strip.pixels, results[0]);
      }
    });
  }
};

// The results in a strip of a row this long. Seven divide the maps of ImageNet models; eight keep both multipliers
// busy; fourteen load each tap half as often.
inline Index strip_width(Index count, bool may_be_wide) {
  if (kRegisters >= 32 && may_be_wide && 7 * round_up(count, 14) <= 8 * count) return 14;
  return count <= kTiny ? kTiny : ceil_div(count, 7) == ceil_div(count, 8) ? 7 : 8;
}

// How many taps to hold: what wastes least on this many, counting what each further pass repeats.
inline Index taps_held(Index taps) {
  if (taps <= 7) return taps == 6 ? 3 : std::max<Index>(taps, 1);
  const auto cost = [&](Index held) { return ceil_div(taps, held) * (2 * held + 3); };
  return std::min<Index>({3, 4, 5, 7}, [&](Index a, Index b) { return cost(a) < cost(b); });
}

}  // namespace sliding

template <bool Gradient>
void slide(const Slide& s) {
  using namespace sliding;
  const Index stride = s.across.stride, count = s.across.count, taps = taps_held(s.across.taps);
  const bool dense = s.across.dilation == 1 || s.across.taps <= 1;
  if (stride == 1 && dense) {
    if (s.across.taps > 7 && count <= kNarrow && s.source.rect.cols.size() <= kNarrow) {
      return Window<Gradient, kNarrow, kNarrowTaps, 1>::run(s);
    }
    const Index pixels = strip_width(count, taps % 2 && taps > 1);
    if constexpr (kRegisters >= 32) {
      if (pixels == 14)
        return with_constant<3, 5, 7>(taps, [&](auto held) { Window<Gradient, 14, held(), 1>::run(s); });
    }
    return with_constant<kTiny, 7, 8>(pixels, [&](auto size) {
      with_constant<1, 2, 3, 4, 5, 7>(taps,
                                      [&](auto held) { Window<Gradient, decltype(size)::value, held(), 1>::run(s); });
    });
  }
  with_constant<8, 7>(strip_width(count, false), [&](auto size) {
    if (stride > 2 || !dense || taps < 3) return Window<Gradient, size(), 1, 0>::run(s);
    with_constant<3, 7, 5>(taps, [&](auto held) { Window<Gradient, decltype(size)::value, held(), 2>::run(s); });
  });
}

}  // namespace sdc
