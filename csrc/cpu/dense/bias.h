// The bias gradient of a dense layer: the sum of the output gradient over the samples and the pixels.
#pragma once

#include "../core/problem.h"

namespace sdc {

inline void bias_gradient(const Problem& p) {
  constexpr Index kPixels = 256, kChannels = 64;  // One running sum's length, and a staged piece for the L2 cache.
  const Grid grid(p.batch, p.down.out, p.across.out, kPixels, 1);
  const Index floats = round_up(p.filters(), kLanes), parts = ceil_div(grid.count(), kRegionsPerSum);
  const Index pieces = ceil_div(p.filters(), kChannels);
  const Index splits = std::min(grid.count(), round_up(parts, p.threads));
  const Scratch sums({splits, floats});
  parallel_for(p.threads, splits * pieces, [&](Index i) {
    const Channels channels = Channels{0, p.filters()}.part({i % pieces * kChannels, (i % pieces + 1) * kChannels});
    const bool as_it_lies = usable_in_place(p.y, channels);
    const Scratch staged({!as_it_lies, kPixels, spread(kChannels)});
    Vec total[kChannels / kLanes] = {};
    const Span regions = share(grid.count(), splits, i / pieces);
    for (Index r = regions.begin; r < regions.end; ++r) {
      const auto [images, rect, slices] = grid[r];
      Vec recent[kChannels / kLanes] = {};
      for (Index image = images.begin; image < images.end; ++image) {
        const Maps maps =
            as_it_lies ? in_place(p.y, image, channels) : Maps::by_pixel(staged, rect, spread(channels.count));
        if (!as_it_lies) load_maps(p.y, image, channels, maps);
        for (Index y = rect.rows.begin; y < rect.rows.end; ++y) {
          for (Index x = rect.cols.begin; x < rect.cols.end; ++x) {
            SDC_UNROLL for (int b = 0; b < kChannels / kLanes; ++b) {
              if (b * kLanes < channels.count) recent[b] += load(maps.at(y, x) + b * kLanes);
            }
          }
        }
      }
      for (Index b = 0; b < channels.blocks(); ++b) total[b] += recent[b];
    }
    for (Index b = 0; b < channels.blocks(); ++b)
      store(sums + i / pieces * floats + channels.first + b * kLanes, total[b]);
  });
  sum_parts(sums, floats, splits, floats);
  store_maps(p.dbias, 0, {0, p.filters()}, Maps::by_pixel(sums, p.dbias.bounds(), kLanes));
}

}  // namespace sdc
