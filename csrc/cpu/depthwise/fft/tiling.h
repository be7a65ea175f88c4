// How a pass is cut into tiles, and which transform each axis takes.
//
// Both directions are correlations. The forward pass makes the output from the input, and the backward pass makes the
// input gradient from the output gradient, with the kernel mirrored. Results are cut into tiles, each of which reads
// its sources with their halo. Strides and dilations only space out what is placed on a transform's line.
#pragma once

#include "../../core/problem.h"
#include "line.h"

namespace sdc::fft {

// Some indices along an axis, and the position of each on the line.
struct Placement {
  Span span;
  Steps at;
};

// One axis of a correlation: a result's position plus a tap's is the position of their source.
class Correlation {
 public:
  Correlation(const Axis& axis, bool backward)
      : results_(backward ? axis.in : axis.out),
        sources_(backward ? axis.out : axis.in),
        result_step_(backward ? 1 : axis.stride),
        source_step_(backward ? axis.stride : 1) {
    // Taps that only ever meet padding are left out.
    Span used = reach(-axis.padding, axis.dilation, axis.kernel, {-(axis.out - 1) * axis.stride, axis.in});
    if (used.empty()) used = {0, 1};
    const Index first = used.begin * axis.dilation, last = (used.end - 1) * axis.dilation;
    taps_ = {used, backward ? Steps{last, -axis.dilation} : Steps{-first, axis.dilation}};
    halo_ = last - first;
    origin_ = backward ? axis.padding - last : first - axis.padding;
  }

  Index size() const { return results_; }
  Index source_count() const { return sources_; }
  Index halo() const { return halo_; }
  Placement taps() const { return taps_; }
  Placement results(Span tile) const { return {tile, {-tile.begin * result_step_, result_step_}}; }
  Placement sources(Span tile) const {
    const Index first = -origin_ - tile.begin * result_step_;
    return {reach(first, source_step_, sources_, {0, extent(tile.size()) + halo_}), {first, source_step_}};
  }

  // The results of a tile that read any of these sources.
  Span readers(Span tile, Span read) const {
    const Steps at = sources(tile).at;
    return tile &
           reach(-tile.begin * result_step_, result_step_, results_, {at[read.begin] - halo_, at[read.end - 1] + 1});
  }

  // The shortest line for the whole axis. What wraps around may land on the padding at the other end.
  Index length_of_whole() const {
    const auto [span, at] = sources({0, results_});
    const Index least = std::max(extent(results_), halo_ + 1);
    return span.empty() ? least : std::max({least, at[span.end - 1] + 1, extent(results_) + halo_ - at[span.begin]});
  }

  // How many tiles a line of this length needs, or 0 if it is too short.
  Index tiles(Index length) const {
    if (length >= length_of_whole()) return 1;
    return length <= halo_ ? 0 : ceil_div(results_, (length - halo_ - 1) / result_step_ + 1);
  }

 private:
  Index extent(Index results) const { return (results - 1) * result_step_ + 1; }

  Index results_, sources_, result_step_, source_step_, halo_, origin_;
  Placement taps_;
};

namespace choosing {

// Costs are in vector operations.
constexpr double kPerCall = 40, kPerPoint = 6, kPerTwiddle = 4, kPerSpill = 2, kPerProduct = 10, kPerPixel = 14;
constexpr double kPerTile = 600;
// Beyond this many floats in a spectrum, a task's buffers leave the L2 cache, and each point costs more.
constexpr double kCachedFloats = 3072 * kLanes, kPerUncachedPoint = 12;

struct Option {
  Factors factors;
  Index length, tiles;  // The length counts complex numbers.
  double cost;          // Of one line.
};

inline double pass_cost(int radix, Index length) {
  const int spills = std::max(2 * radix + 2 - kRegisters, 0);
  return kPerCall + length * (kPerPoint + (operations(radix) + kPerSpill * spills) / radix);
}

// The cheapest factors for each length that could serve the axis. Rows are `twisted`.
inline std::vector<Option> options(const Correlation& axis, bool twisted) {
  const Index reals = twisted ? 2 : 1;
  const Index longest = (std::min(axis.length_of_whole() * 5 / 4, 6 * axis.halo() + 128) + 4) / reals;
  std::vector<Option> best(longest + 1);
  if (!twisted && axis.tiles(1)) best[1] = {{}, 1, axis.tiles(1), 0};
  Factors factors;
  const auto extend = [&](auto extend, Index outer, double cost_per_point) -> void {
    for (const int radix : OuterRadices::kAll) {
      if (outer * radix > longest || (outer > 1 && radix > factors.outer.back())) break;
      const double own = (pass_cost(radix, radix) - kPerCall) / radix + (twisted || outer > 1 ? kPerTwiddle : 0);
      factors.outer.push_back(radix);
      for (const int inner : InnerRadices::kAll) {
        const Index length = outer * radix * inner;
        if (length > longest || std::gcd(outer * radix, inner) > 1) continue;
        const double cost = length * (cost_per_point + own) + kPerCall * factors.outer.size() +
                            (twisted && inner == 1 ? 0 : pass_cost(inner, length));
        if (!best[length].tiles || cost < best[length].cost) {
          best[length] = {{factors.outer, inner}, length, axis.tiles(reals * length), cost};
        }
      }
      extend(extend, outer * radix, cost_per_point + own);
      factors.outer.pop_back();
    }
  };
  extend(extend, 1, 0);
  best.erase(std::remove_if(best.begin(), best.end(), [](const Option& o) { return !o.tiles; }), best.end());
  return best;
}

struct Choice {
  Option down, across;
  double cost;  // Of one transform of the whole batch, for a block of channels.
};

inline Choice choose(const Layer& layer, const Correlation& down, const Correlation& across) {
  const double kernels = layer.per == Per::kSample ? layer.batch : 1;
  const std::vector<Option> rows = options(across, true);
  Choice best{{}, {}, INFINITY};
  for (const Option& column : options(down, false)) {
    const double tile_rows = double(down.size()) / column.tiles,
                 read_rows = column.tiles > 1 ? column.length : tile_rows;
    for (const Option& row : rows) {
      const double points = column.length * row.length, tiles = double(layer.batch) * column.tiles * row.tiles;
      const double uncached = std::max(1 - kCachedFloats / (points * kComplex), 0.0);
      const double columns = row.length * column.cost + points * (kPerProduct / 2 + kPerUncachedPoint * uncached);
      const double width = std::min<double>(2 * row.length, across.size());
      const double tile = kPerTile + columns + (tile_rows + read_rows) / 2 * (row.cost + kPerPixel * width);
      const double cost = tiles * tile + 0.6 * kernels * (columns + down.taps().span.size() * row.cost);
      if (cost < best.cost) best = {column, row, cost};
    }
  }
  return best;
}

}  // namespace choosing

// One image's tile.
struct Tile {
  Index image;
  Rect results, sources;
};

class Tiling {
 public:
  Tiling(const Layer& layer, bool backward) : Tiling(layer, {layer.down, backward}, {layer.across, backward}) {}

  const Correlation down, across;
  const Line column, row;

  Index count() const { return tiles_down_ * tiles_across_; }  // In one image.
  // The most rows of sources or results in a tile.
  Index most_rows() const { return std::min(column.length(), std::max(down.size(), down.source_count())); }
  double cost() const { return cost_; }  // For one image.

  // The first tile has the most results along both axes.
  Tile operator[](Index i) const {
    const Rect results = share_of(i, down.size(), across.size());
    return {i / (tiles_down_ * tiles_across_),
            results,
            {down.sources(results.rows).span, across.sources(results.cols).span}};
  }

  // A part of an image's sources for each of its tiles, with no overlap.
  Rect share_of_sources(Index i) const { return share_of(i, down.source_count(), across.source_count()); }

 private:
  Tiling(const Layer& layer, const Correlation& rows, const Correlation& cols)
      : Tiling(layer.batch, rows, cols, choosing::choose(layer, rows, cols)) {}

  Tiling(Index batch, const Correlation& rows, const Correlation& cols, const choosing::Choice& choice)
      : down(rows),
        across(cols),
        column(choice.down.factors, false),
        row(choice.across.factors, true),
        tiles_down_(choice.down.tiles),
        tiles_across_(choice.across.tiles),
        cost_(choice.cost / batch) {}

  Rect share_of(Index i, Index height, Index width) const {
    return {share(height, tiles_down_, i / tiles_across_ % tiles_down_),
            share(width, tiles_across_, i % tiles_across_)};
  }

  const Index tiles_down_, tiles_across_;
  const double cost_;
};

}  // namespace sdc::fft
