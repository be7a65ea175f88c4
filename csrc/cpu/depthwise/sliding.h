// Slides a window over maps in the kernels' layout: picks its size, and takes it through bands of rows.
#pragma once

#include "window.h"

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
  Prefetcher* prefetcher = nullptr;  // Advances by one for each vector of results.
  Index images = 1, source_image = 0, result_image = 0;
  Index overlap = 0;          // The last block starts this many lanes early in the maps.
  Index kernel_col = kLanes;  // From one tap of a kernel row to the next.
  bool may_stream = false;    // The results need not stay in any cache.
};

namespace sliding {

// A window's size, and its code.
struct Choice {
  Size size;
  void (*run)(const Band&, const Strip&);
};

template <bool Gradient, int Pixels, int Taps, int Stride>
constexpr Choice kWindow{{Pixels, Taps, (Taps > 1)}, run_window<Gradient, Pixels, Taps, Stride>};

constexpr int kWide = kRegisters >= 32 ? 14 : 8;  // The most results in a strip.

// The results in a strip of a row this long. Fourteen load each tap half as often as seven, which divide the maps of
// ImageNet models. Eight keep both multipliers busy, but seven with many taps have further sums that do so better.
template <bool Gradient>
Index strip_width(Index count, Index taps) {
  if (kRegisters >= 32 && taps % 2 && taps > 1 && (count > 16 || count == 13 || count == 14)) return kWide;
  if (count <= kTiny) return kTiny;
  return ceil_div(count, 7) == ceil_div(count, 8) || (!Gradient && taps > 3 && count % 7 == 0) ? 7 : 8;
}

// How many taps to hold: what wastes least on this many, counting what each further pass repeats.
inline Index taps_held(Index taps) {
  if (taps <= 7) return taps == 6 ? 3 : std::max<Index>(taps, 1);
  const auto cost = [&](Index held) { return ceil_div(taps, held) * (2 * held + 3); };
  return std::min<Index>({3, 4, 5, 7}, [&](Index a, Index b) { return cost(a) < cost(b); });
}

template <bool Gradient>
Choice choose_window(const Phase& across, Index source_cols) {
  const Index count = ceil_div(across.count, across.dilation), taps = taps_held(across.taps);
  const bool dilated = across.dilation > 1;
  Choice found;
  if (across.stride > 1 || (dilated && count < kTiny)) {
    with_constant<8, 7>(strip_width<Gradient>(across.count, 1), [&](auto size) {
      found = kWindow<Gradient, size(), 1, 1>;
      if (across.stride != 2 || dilated || taps < 3) return;
      with_constant<3, 7, 5>(taps, [&](auto held) { found = kWindow<Gradient, decltype(size)::value, held(), 2>; });
    });
  } else if (across.taps > 7 && !dilated && count <= kNarrow && source_cols <= kNarrow) {
    found = kWindow<Gradient, kNarrow, kNarrowTaps, 1>;
  } else if (const Index pixels = strip_width<Gradient>(count, taps); pixels <= 8) {
    with_constant<kTiny, 7, 8>(pixels, [&](auto size) {
      with_constant<1, 2, 3, 4, 5, 7>(taps,
                                      [&](auto held) { found = kWindow<Gradient, decltype(size)::value, held(), 1>; });
    });
  } else {
    with_constant<3, 5, 7>(taps, [&](auto held) { found = kWindow<Gradient, kWide, held(), 1>; });
  }
  return found;
}

// High bands let a block read its sources again from the L1 cache. But results whose pixels crowd into a few of its
// sets evict each other, so if rows have little to share, each of them then goes through all the blocks first. So do
// the rows of wide channels-last maps that share nothing.
inline Index band_height(const Slide& s, const Cut& cut) {
  if (s.down.taps == 1 && s.down.out.step == 1 && s.result.block == kLanes && s.blocks >= 8) return 1;
  if (s.down.dilation > 1 ? cut.result_step() % 256 == 0 : s.down.taps <= 3 && cut.result_step() % 512 == 0) return 1;
  return s.down.count <= kMostRows ? s.down.count : ceil_div(s.down.count, ceil_div(s.down.count, kMostRows));
}

// Describes these rows of results, and returns the sum of their taps.
inline Index find_rows(const Slide& s, Span results, Row* rows) {
  Index taps = 0;
  for (Index y = results.begin; y < results.end; ++y) {
    const Span live = s.down.taps_within(y, s.source.rect.rows);
    *rows++ = {(s.down.source(y, live.begin) - s.source.rect.rows.begin) * s.source.row,
               s.down.tap[live.begin] * s.kernel_row, live.size()};
    taps += live.size();
  }
  return taps;
}

// Whether the results of each pixel are whole cache lines.
inline bool fills_lines(const Slide& s) {
  const Index floats = reinterpret_cast<std::uintptr_t>(s.result.data) / sizeof(float);
  return !s.overlap && (floats | s.blocks * kLanes | s.result.pixel | s.result.row | s.result_image) % kLineFloats == 0;
}

// A row's phase from the first columns of the maps on, without the taps that meet only padding.
inline Phase trimmed(const Slide& s) {
  const Phase& a = s.across;
  const Span cols = s.source.rect.cols, taps = a.taps_within(0, {cols.begin - (a.count - 1) * a.stride, cols.end});
  return {a.count,
          taps.size(),
          {a.out.first - s.result.rect.cols.begin, a.out.step},
          {a.tap[taps.begin], a.tap.step},
          a.source(0, taps.begin) - cols.begin,
          a.stride,
          taps.size() > 1 ? a.dilation : 1};
}

// The same with rows for columns, which gives a tall map long strips.
inline Slide transposed(Slide s) {
  std::swap(s.down, s.across), std::swap(s.kernel_row, s.kernel_col);
  for (Maps* maps : {&s.source, &s.result}) {
    std::swap(maps->rect.rows, maps->rect.cols), std::swap(maps->row, maps->pixel);
  }
  return s;
}

// All but what changes from band to band.
inline Band band_of(const Slide& s, const Cut& cut, const Strips& table, const Row* rows) {
  Band b;
  b.kernels = s.kernels, b.bias = s.bias, b.rows = rows, b.passes = table.passes.data();
  b.blocks = s.blocks, b.overlap = s.overlap, b.bias_block = s.bias_block;
  b.source_block = s.source.block, b.source_row = s.source.row * s.down.dilation, b.source_step = cut.source_step();
  b.result_block = s.result.block, b.result_row = s.result.row * s.down.out.step, b.result_step = cut.result_step();
  b.kernel_block = s.kernel_block, b.kernel_row = s.kernel_row * s.down.tap.step;
  b.kernel_step = s.kernel_col * s.across.tap.step;
  b.streams = s.may_stream && fills_lines(s), b.prefetcher = s.prefetcher;
  return b;
}

inline void slide(const Slide& s, Choice (*choose)(const Phase&, Index)) {
  const Phase across = trimmed(s);
  const Index cols = s.source.rect.cols.size(), kernel_rows = std::min(s.down.taps, s.source.rect.rows.size());
  const Choice window = choose(across, cols);
  const Cut cut{across,   window.size,    cols,           s.source.pixel, s.result.pixel,
                s.planes, s.source_plane, s.kernel_plane, s.kernel_col,   kernel_rows};
  const Strips& table = Strips::of(cut);
  Row rows[kMostRows];
  Band band = band_of(s, cut, table, rows);
  const Index height = band_height(s, cut);
  for (Index image = 0; image < s.images; ++image) {
    for (Index y = 0; y < s.down.count; y += height) {
      const Index count = std::min(height, s.down.count - y);
      if (image == 0 || height < s.down.count) band.kernel_rows = find_rows(s, {y, y + count}, rows);
      band.source = s.source.data + image * s.source_image;
      band.result = s.result.at(s.down.out[y], s.result.rect.cols.begin) + image * s.result_image;
      band.rows_end = rows + count;
      for (const Strip& strip : table.strips) window.run(band, strip);
    }
  }
}

}  // namespace sliding

// Computes the results or, for the weight gradient, adds to the kernels and the bias.
template <bool Gradient>
void slide(const Slide& s) {
  const bool tall = s.across.count < 7 && s.down.count >= std::max<Index>(2 * s.across.count, sliding::kTiny);
  if (tall) return sliding::slide(sliding::transposed(s), sliding::choose_window<Gradient>);
  sliding::slide(s, sliding::choose_window<Gradient>);
}

}  // namespace sdc
