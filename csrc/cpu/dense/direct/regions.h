// How the direct kernels cut a pass into regions, and its rings into rounds.
#pragma once

#include "../tasks.h"

namespace sdc::direct {

constexpr Index kSourceFloats = 48 << 10;   // Of one region: under half of a small L2 cache.
constexpr Index kLeastPixels = 96;          // Fewer would not repay fetching each panel.
constexpr Index kManyPixels = 1024;         // More are taken only while their results
constexpr Index kResultFloats = 128 << 10;  // stay within this.
// Each region reads all the weights, so those beyond the L2 cache call for more pixels, within a copy of bounded size.
constexpr Index kWeightsPerPixel = 256, kCopyFloats = 3 << 19;

inline Dense plan(const Problem& p, bool transposed, Index parts) {
  const std::vector<double> products = p.radii ? p.live_products() : std::vector<double>();
  return Dense(p, transposed, false, parts, [&](int radius) { return products[radius + 1] / p.volume(false); });
}

// How many positions a region of this length copies for each that it computes, if the stride is 1.
inline double copied(const Axis& axis, double length) {
  return std::min<double>(axis.kernel, 1 + axis.halo() / length);
}

// Cuts the results into regions that copy little more than they compute. `most` bounds their pixels; so does `budget`,
// less what the halo adds, but not below `least`.
inline Grid cut_regions(const Problem& p, Index batch, bool transposed, double budget, Index least, Index most) {
  const auto grid = [&](Index limit, Index least_rows) {
    return Grid(batch, p.down.result_size(transposed), p.across.result_size(transposed), limit, least_rows,
                p.deep.result_size(transposed));
  };
  const Index limit = std::clamp<double>(budget, least, std::max(least, most));
  const auto overhead = [&](Index least_rows) {
    const Rect rect = grid(limit, least_rows)[0].rect;
    return copied(p.down, rect.rows.size()) * copied(p.across, rect.cols.size());
  };
  const bool dilated = p.down.dilation * p.across.dilation > 1;
  const Index least_rows = dilated && overhead(1) < overhead(2 * p.down.halo()) ? 1 : 2 * p.down.halo();
  const Index pixels = dilated ? std::clamp<double>(2 * budget / overhead(least_rows), least, limit) : limit;
  return grid(pixels, least_rows);
}

// The rings go in this many rounds: one for each if the radii differ between samples.
inline Index rounds(const Problem& p) { return p.per == Per::kSample ? p.outer_ring() + 1 : 1; }
inline Span rings_of_round(const Problem& p, Index round) {
  return p.per == Per::kSample ? Span{round, round + 1} : Span{0, p.outer_ring() + 1};
}

// At most how many patches an image has.
inline Index patches(const Problem& p, bool transposed) {
  const auto along = [&](const Axis& axis) {
    const Index padding = transposed ? std::max<Index>(axis.halo() - axis.padding, 0) : axis.padding;
    const Index each_end = ceil_div(padding, std::max(axis.stride, axis.dilation));
    return std::min(2 * std::min(each_end, axis.kernel) + 1, axis.result_size(transposed));
  };
  return along(p.deep) * along(p.down) * along(p.across);
}

// The input gradient keeps a copy of the source for each round.
inline Index copies(const Problem& p, bool transposed) { return transposed ? rounds(p) : 1; }

// Divides a forward pass or an input gradient, a copy of whose source has `pixel` floats for each pixel.
inline Division plan_tasks(const Problem& p, bool transposed, Index pixel) {
  const auto step = [](const Axis& axis) { return std::min(axis.stride, axis.in); };
  const double strides = step(p.deep) * step(p.down) * step(p.across);
  // Source pixels for each result pixel. A region has few slices, so their halo counts.
  const double slice = double(pixel) * p.down.source_size(transposed) * p.across.source_size(transposed);
  const double halo = copied(p.deep, std::max(kSourceFloats / slice - p.deep.halo(), 1.0) * p.deep.stride);
  const double density = (transposed ? 1 / strides : strides) * halo;
  const double weights = double(p.group_channels) * p.group_filters * p.taps();
  const double for_weights =
      std::min(weights / kWeightsPerPixel, kCopyFloats / (pixel * std::max(density, 1.0) * copies(p, transposed)));
  const Index least =
      std::clamp<double>(std::max<double>(kTileRows * patches(p, transposed), for_weights), kLeastPixels, kManyPixels);
  // Narrow results allow more pixels, which repay the plans: a strided input gradient has one for each phase.
  const Index width = transposed ? p.group_channels : p.group_filters;
  const Index lanes = std::max<Index>(p.channels_last ? p.groups * width : std::min<Index>(width, kPanel), kLanes);
  const Index most = std::max(kResultFloats / lanes, kManyPixels);
  const Grid grid = cut_regions(p, p.batch, transposed, kSourceFloats / (pixel * density * copies(p, transposed)),
                                least * (transposed ? std::min(strides, 4.0) : 1), most);
  return Division(p, transposed, grid, grid.count() > p.threads ? 0 : p.taps());
}

}  // namespace sdc::direct
