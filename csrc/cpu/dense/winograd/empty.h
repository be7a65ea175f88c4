// Winograd's guard for exact zeros. From the peaks of a region it finds the results that read nothing but zeros.
#pragma once

#include "../dense.h"
#include "peaks.h"
#include "tiles.h"

namespace sdc::winograd {

// The results in a rectangle of one image whose centre is empty, each with the innermost ring in which its window holds
// anything. A filter of a smaller radius reads only zeros there, so its result is the bias.
class EmptyWindows {
 public:
  // Whether any result can be inexact and have an empty centre. Here and below, `sources` has the peaks of each slice
  // that the image reads.
  static bool possible(const Tiling& tiling, const Peaks* sources, Rect results) {
    if (std::all_of(sources, sources + tiling.deep.taps, [](const Peaks& peaks) { return peaks.all_empty(); }))
      return false;
    const Peaks& peaks = sources[tiling.deep.taps / 2];
    const auto centres = [](const TileAxis& axis, Span span) {
      return Span{span.begin - axis.padding + axis.kernel / 2, span.end - axis.padding + axis.kernel / 2};
    };
    return peaks.has_empty || !peaks.rect.rows.covers(centres(tiling.down, results.rows)) ||
           !peaks.rect.cols.covers(centres(tiling.across, results.cols));
  }

  EmptyWindows() = default;

  // `results` is the part of `tiled`, some whole tiles, that exists. `reaches(slice, y, x, ring)` says whether a filled
  // source pixel has a live tap in that ring, or is null if all have.
  template <class Reaches>
  EmptyWindows(const Dense& d, const Tiling& tiling, const Peaks* sources, Rect tiled, Rect results,
               const Reaches* reaches) {
    const int outer = d.p.outer_ring(), height = tiling.down.size, width = tiling.across.size;
    // If every live radius is the largest, only windows that are empty throughout count.
    const int least = d.p.whole || (d.transposed && !reaches) ? outer : 0;
    const Index strip = kStrip / width * width;
    pixels_.reserve(tiled.area() / 4);
    for (Index left = tiled.cols.begin; left < tiled.cols.end; left += strip) {
      const Span cols = tiled.cols & Span{left, left + strip}, existing = cols & results.cols;
      for (Index top = tiled.rows.begin; top < tiled.rows.end; top += height) {
        const Rect read = tiling.sources({{top, top + height}, cols});
        Slices filled[kMostRows];
        Bits anywhere = 0;
        for (Index y = 0; y < read.rows.size(); ++y) {
          for (Index z = 0; z < tiling.deep.taps; ++z)
            anywhere |= filled[y][z] = sources[z].filled_bits(read.rows.begin + y, read.cols);
        }
        // A tile of nothing but zeros is exact already.
        Bits inexact = 0;
        for (Index x = 0; x < cols.size(); x += width) {
          if (anywhere & bit_range({x, x + width + tiling.across.kernel - 1})) inexact |= bit_range({x, x + width});
        }
        inexact &= bit_range({existing.begin - left, existing.end - left});
        const Span rows = results.rows & Span{top, top + height};
        for (Index y = rows.begin; y < rows.end; ++y) {
          const Slices* window = filled + (y - top);
          Bits empty = inexact & ~filled_windows(d.p, window, least);
          for (int ring = least + 1; empty; ++ring) {
            const Bits found = ring > outer ? empty : empty & filled_windows(d.p, window, ring);
            for (Bits rest = found; rest; rest &= rest - 1) {
              const int x = __builtin_ctzll(rest);
              const bool idle = reaches && ring <= outer &&
                                !reached(d, window, x, read.rows.begin + (y - top), read.cols.begin, *reaches);
              pixels_.push_back({int(y), int(left + x), idle ? outer + 1 : ring});
            }
            empty &= ~found;
          }
        }
      }
    }
  }

  // Puts the bias in one block's results with an empty window.
  void clear(const Maps& maps, IntVec radii, Vec bias) const {
    const Maps to = maps;  // A local copy cannot alias the stores.
    for (const Pixel pixel : pixels_) {
      float* at = to.at(pixel.row, pixel.col);
      store(at, radii >= pixel.ring ? load(at) : bias);
    }
  }

 private:
  // One for each pixel of a row, in a strip of whole tiles that leaves room for the kernel.
  using Bits = std::uint64_t;
  using Slices = Bits[TileDepth::kMostTaps];
  static constexpr Index kStrip = 48;
  static constexpr int kMostRows = 10;  // Of a tile's source.

  struct Pixel {
    int row, col, ring;  // An empty window has one more than the outer ring.
  };

  // The results of a row that read a filled pixel within this ring. `filled` starts at the first row of their windows.
  static SDC_INLINE Bits filled_windows(const Layer& l, const Slices* filled, int ring) {
    const Span slices = l.deep.window(ring), rows = l.down.window(ring), cols = l.across.window(ring);
    Bits columns = 0, windows = 0;
    for (Index z = slices.begin; z < slices.end; ++z) {
      for (Index row = rows.begin; row < rows.end; ++row) columns |= filled[row][z];
    }
    for (Index col = cols.begin; col < cols.end; ++col) windows |= columns >> col;
    return windows;
  }

  // Whether result `x` of that row reads a filled pixel through a live tap. `filled` starts at pixel (top, left).
  template <class Reaches>
  static bool reached(const Dense& d, const Slices* filled, int x, Index top, Index left, const Reaches& reaches) {
    for (Index z = 0; z < d.p.deep.kernel; ++z) {
      for (Index row = 0; row < d.p.down.kernel; ++row) {
        for (Bits rest = filled[row][z] >> x & bit_range({0, d.p.across.kernel}); rest; rest &= rest - 1) {
          const int col = __builtin_ctzll(rest);
          if (reaches(z, top + row, left + x + col, d.taps.ring(d.p.tap(z, row, col)))) return true;
        }
      }
    }
    return false;
  }

  std::vector<Pixel> pixels_;
};

}  // namespace sdc::winograd
