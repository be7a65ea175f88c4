// Depthwise windows that a long stride sets apart, one output at a time. Neighbours share few sources, so a sliding
// window would save no loads, and its input gradient would take a pass over the maps for each pair of residues.
#pragma once

#include "sliding.h"

namespace sdc::apart {

constexpr int kBlocks = 4;  // That go together: enough sums to hide the latency of each.

// Whether to `gather`: the sources of a sliding window's results would crowd into a few sets of the L1 cache.
inline bool gathers(const Slide& s) {
  const Phase& across = s.across;
  return across.stride > 2 && across.taps <= across.stride && s.source.pixel * across.stride % 512 == 0 &&
         s.blocks >= kBlocks && std::max(s.down.taps * s.planes, across.taps) <= sliding::kTermsPerSum;
}

// Whether to `scatter` the input gradient: it has many phases, or each has very few results. Its sums are then short.
inline bool scatters(const Layer& l) {
  const bool disjoint = l.down.halo() < l.down.stride && l.across.halo() < l.across.stride;
  return l.across.stride > 1 && (l.volume(false) <= 4 || (disjoint && l.across.stride > 5));
}

// Calls `f(blocks, first block, source, kernel, rows, columns, result)` for each output of one image and each few
// blocks, with the first source and the first tap that it reads. `start_row(end)` comes before each row of outputs,
// with the end of its source rows.
template <class StartRow, class F>
SDC_INLINE void for_each_window(const Slide& s, Index image, StartRow start_row, F f) {
  for (Index y = 0; y < s.down.count; ++y) {
    const Span rows = s.down.taps_within(y, s.source.rect.rows);
    if (!rows.empty()) start_row(s.down.source(y, rows.end - 1) + 1);
    for (Index x = 0; x < s.across.count; ++x) {
      const Span cols = s.across.taps_within(x, s.source.rect.cols);
      float* source = s.source.at(s.down.source(y, rows.begin), s.across.source(x, cols.begin));
      const float* kernel = s.kernels + s.down.tap[rows.begin] * s.kernel_row + s.across.tap[cols.begin] * kLanes;
      float* result = s.result.at(s.down.out[y], s.across.out[x]) + image * s.result_image;
      for (Index first = 0; first < s.blocks; first += kBlocks) {
        with_constant<kBlocks, 3, 2, 1>(std::min<Index>(s.blocks - first, kBlocks), [&](auto blocks) SDC_LAMBDA {
          f(blocks, first, source + image * s.source_image, kernel + first * s.kernel_block, rows.size(), cols.size(),
            result);
        });
      }
    }
  }
}

// Calls `f(source, tap)` for each tap of a window on each plane, and `end()` after each row.
template <class F, class End>
SDC_INLINE void for_each_tap(const Slide& s, float* source, const float* kernel, Index rows, Index cols, F f, End end) {
  for (Index plane = 0; plane < s.planes; ++plane, source += s.source_plane, kernel += s.kernel_plane) {
    for (Index row = 0; row < rows; ++row) {
      float* at = source + row * s.down.dilation * s.source.row;
      const float* tap = kernel + row * s.kernel_row;
      for (Index col = cols; col > 0; --col, at += s.across.dilation * s.source.pixel, tap += kLanes) f(at, tap);
      end();
    }
  }
}

// Where a block lies in some maps. The last one may overlap the one before.
SDC_INLINE Index place(const Slide& s, const Maps& maps, Index block) {
  return block * maps.block - (block + 1 == s.blocks ? s.overlap : 0);
}

// Does what `slide` does in a forward pass.
inline void gather(const Slide& slide) {
  const Slide s = slide;  // A local copy cannot alias the stores.
  const auto window = [&](auto blocks, Index first, float* source, const float* kernel, Index rows, Index cols,
                          float* result) SDC_LAMBDA {
    constexpr int kCount = blocks();
    if (s.prefetcher) s.prefetcher->advance(kCount);
    Vec sums[kCount], parts[kCount] = {};  // The sums of two rows do not wait for each other.
    Index places[kCount];
    SDC_UNROLL for (int b = 0; b < kCount; ++b) {
      sums[b] = load(s.bias + (first + b) * s.bias_block), places[b] = place(s, s.source, first + b);
    }
    for_each_tap(
        s, source, kernel, rows, cols,
        [&](const float* at, const float* tap) SDC_LAMBDA {
          SDC_UNROLL for (int b = 0; b < kCount; ++b) parts[b] += load(tap + b * s.kernel_block) * load(at + places[b]);
        },
        [&]() SDC_LAMBDA { SDC_UNROLL for (int b = 0; b < kCount; ++b) sums[b] += std::exchange(parts[b], Vec{}); });
    SDC_UNROLL for (int b = 0; b < kCount; ++b) store(result + place(s, s.result, first + b), sums[b]);
  };
  for (Index image = 0; image < s.images; ++image) for_each_window(s, image, [](Index) {}, window);
}

// The transpose: adds each of the slide's results, times each tap, to that tap's source. With `fresh`, the sources
// start as zeros.
inline void scatter(const Slide& slide, bool fresh) {
  const Slide s = slide;
  const auto window = [&](auto blocks, Index first, float* source, const float* kernel, Index rows, Index cols,
                          const float* result) SDC_LAMBDA {
    constexpr int kCount = blocks();
    Vec values[kCount];
    Index places[kCount];
    SDC_UNROLL for (int b = 0; b < kCount; ++b) {
      values[b] = load(result + place(s, s.result, first + b)), places[b] = place(s, s.source, first + b);
    }
    // Lanes that two blocks share are added to once.
    if (first + kCount == s.blocks && s.blocks > 1) {
      values[kCount - 1] = keep(lane_numbers() >= int(s.overlap), values[kCount - 1]);
    }
    for_each_tap(
        s, source, kernel, rows, cols,
        [&](float* at, const float* tap) SDC_LAMBDA {
          SDC_UNROLL for (int b = 0; b < kCount; ++b) {
            store(at + places[b], load(at + places[b]) + load(tap + b * s.kernel_block) * values[b]);
          }
        },
        [] {});
  };
  const Span rows = s.source.rect.rows, cols = s.source.rect.cols;
  for (Index image = 0; image < s.images; ++image) {
    // Rows are cleared just before their first use, and so stay in the cache.
    Index row = fresh ? rows.begin : rows.end;
    const auto clear = [&](Index end) {
      for (; row < end; ++row) {
        if (s.prefetcher) s.prefetcher->advance(cols.size() * s.blocks * s.planes);
        for (Index plane = 0; plane < s.planes; ++plane) {
          float* at = s.source.at(row, cols.begin) + image * s.source_image + plane * s.source_plane;
          for (Index x = cols.size(); x > 0; --x, at += s.source.pixel) {
            for (Index b = 0; b < s.blocks; ++b) store(at + place(s, s.source, b), Vec{});
          }
        }
      }
    };
    for_each_window(s, image, clear, window);
    clear(rows.end);
  }
}

}  // namespace sdc::apart
