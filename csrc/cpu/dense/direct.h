// Direct convolution for dense and grouped layers of any geometry.
//
// A task copies a region of the source maps into a padded buffer that fits the L2 cache. Pixels are the rows of the
// product and sorted filters its columns, so a panel's sum runs over its own window only. In the input gradient the
// filters are summed over, and each tap's sum stops at its last live filter. Taps that fall on padding are skipped too.
#pragma once

#include "dense.h"

namespace sdc::direct {

constexpr Index kSourceFloats = 48 << 10;  // Of one region: under half of a small L2 cache.
constexpr Index kLeastPixels = 96;         // Fewer would not repay fetching each panel.
constexpr Index kMostPixels = 1024;        // Bounds the result buffer of narrow layers.
constexpr Index kGradientPixels = 128;     // So many of both operands stay in the L1 cache.
constexpr Index kGradientSide = 256;       // Repays copying both operands for each block of the weight gradient.

inline Dense plan(const Problem& p, bool transposed) {
  return Dense(p, transposed, [&](int radius) { return static_cast<double>(p.live_taps(radius)); });
}

// Up to kTileRows pixels of one phase, anywhere in the region.
struct Pixels {
  Index count = 0;
  Index source[kTileRows], result[kTileRows];
  Rect taps{};  // Those that reach inside the image for some pixel.
};

struct TapRun {
  Run run;
  Index row, col;
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_pixels(const Pixels& pixels, const TapRun* begin, const TapRun* end,
                                               const float* source, const float* panel, float* result) {
  Tile<Rows, Vectors> tile;
  const float* rows[Rows];
  SDC_UNROLL for (int row = 0; row < Rows; ++row) rows[row] = source + pixels.source[row];
  for (const TapRun* tap = begin; tap < end; ++tap) {
    if (!pixels.taps.rows.has(tap->row) || !pixels.taps.cols.has(tap->col)) continue;
    const Index first = tap->run.a;
    tile.add([&](int row, Index step) SDC_LAMBDA { return rows[row][first + step]; }, panel + tap->run.b,
             tap->run.depth);
  }
  tile.write([&](int row) SDC_LAMBDA { return result + pixels.result[row]; }, true);
}

// The maps of a region's images, one after the other.
struct Stack {
  Maps maps;
  Index image;

  Stack(float* data, Rect rect, Index pixel) : maps(Maps::by_pixel(data, rect, pixel)), image(rect.area() * pixel) {}
  Maps operator[](Index i) const { return maps.shifted(i * image); }
};

// Puts pixels that see the same taps next to each other, so that tiles at the border can skip the padding.
inline std::vector<Pixels> tile_phase(const Phase& down, const Phase& across, Rect bounds, Index images,
                                      const Stack& source, const Stack& result) {
  const Index total = images * down.count * across.count, count = ceil_div(total, kTileRows);
  std::vector<Pixels> tiles(count);
  Index filling = 0, room = share(total, count, 0).size();
  for (Index begin = 0, end; begin < across.count; begin = end) {
    const Span cols = across.taps_within(begin, bounds.cols);
    for (end = begin + 1; end < across.count && across.taps_within(end, bounds.cols) == cols;) ++end;
    for (Index y = 0; y < down.count; ++y) {
      const Span rows = down.taps_within(y, bounds.rows);
      for (Index image = 0; image < images; ++image) {
        for (Index x = begin; x < end; ++x) {
          Pixels& tile = tiles[filling];
          if (tile.count == 0 || x == begin) tile.taps = tile.taps | Rect{rows, cols};
          tile.source[tile.count] = image * source.image + source.maps.offset(down.source(y, 0), across.source(x, 0));
          tile.result[tile.count] = image * result.image + result.maps.offset(down.out[y], across.out[x]);
          if (++tile.count == room) room = share(total, count, ++filling).size();
        }
      }
    }
  }
  return tiles;
}

// Adds one panel's share of one phase to the result.
inline void multiply_phase(const Dense& d, Index group, Index panel, const Phase& down, const Phase& across,
                           const std::vector<Pixels>& tiles, const Maps& source, const float* weights, float* result) {
  const Index tap_stride = spread(d.depth * kPanel);
  std::vector<TapRun> runs;
  for (const Index columns : {kPanel, kLanes}) {
    Index depth = 0;
    const auto flush = [&] {
      for (Index i = 0; depth && i < static_cast<Index>(tiles.size()); ++i) {
        with_tile_shape(tiles[i].count, columns, [&](auto rows, auto vectors) {
          multiply_pixels<rows(), vectors()>(tiles[i], runs.data(), runs.data() + runs.size(), source.data, weights,
                                             result);
        });
      }
      runs.clear();
      depth = 0;
    };
    for (Index row = 0; row < down.taps; ++row) {
      for (Index col = 0; col < across.taps; ++col) {
        const Index tap = down.tap[row] * d.p.across.kernel + across.tap[col], ring = d.taps.ring(tap);
        if (round_up(d.live_columns(group, panel, ring), kLanes) != columns) continue;
        const Index a = row * down.dilation * source.row + col * across.dilation * source.pixel;
        for (Index step = 0, live = d.live_depth(group, ring); step < live; step += kDepth) {
          const Index steps = std::min(kDepth, live - step);
          if (depth + steps > 2 * kDepth) flush();
          runs.push_back({{a + step, tap * tap_stride + step * kPanel, steps}, row, col});
          depth += steps;
        }
      }
    }
    flush();
  }
}

// The forward pass, or the input gradient if `transposed`.
inline void convolve(const Problem& p, bool transposed) {
  const Dense d = plan(p, transposed);
  const Index tap_stride = spread(d.depth * kPanel), pixel = spread(d.depth);
  const double strides = std::min(p.down.stride, p.down.in) * std::min(p.across.stride, p.across.in);
  const double density = transposed ? 1 / strides : strides;  // Source pixels for each result pixel.
  const Index limit = std::clamp<double>(kSourceFloats / (pixel * density),
                                         kLeastPixels * (transposed ? std::min(strides, 4.0) : 1), kMostPixels);
  const Grid grid(p.batch, d.result.height, d.result.width, limit, 2 * p.down.halo());
  const auto pack = [&](Index group, Index panel, float* to) {
    if (d.live_columns(group, panel, 0) == 0) return;
    // In pieces, so that selecting finds them in the L1 cache.
    const Index depth = d.live_depth(group, 0), piece = ceil_div(kDepth, p.taps());
    for (Index step = 0; step < depth; step += round_up(piece, 4)) {
      d.load_panel(group, panel, {step, std::min(step + round_up(piece, 4), depth)}, to + step * kPanel, tap_stride);
    }
  };
  const auto task = [&](Index group, const Region& region, Span panels, auto weights) {
    const Phases phases(p.down, p.across, region.rect, transposed);
    const Index images = region.images.size();
    const Channels sources = d.sources(group).part({0, d.live_depth(group, 0)});
    const Index last = d.result.accumulate && !transposed ? d.order(group).live(0) : d.width;
    panels = panels & Span{0, ceil_div(last, kPanel)};
    if (panels.empty() || (d.result.accumulate && sources.count == 0)) return;
    // Channels-last results are written once all the channels of a pixel are there.
    const Index held = !d.result.interleaved()  ? 1
                       : d.results(group).order ? panels.size()
                                                : std::min<Index>(panels.size(), 4);
    const Scratch source_data({images, phases.sources.area(), pixel});
    const Scratch result_data({region.size(), spread(held * kPanel)}), bias({held, kPanel});
    const Stack source(source_data, phases.sources, pixel), result(result_data, region.rect, spread(held * kPanel));
    for (Index i = 0; i < images; ++i) {
      load_maps(d.source, region.images.begin + i, sources, source[i]);
      if (transposed) d.drop_filters(group, 0, {0, sources.count}, source[i]);
    }
    std::vector<std::vector<Pixels>> tiles;
    for (const Phase& down : phases.rows) {
      for (const Phase& across : phases.cols) {
        tiles.push_back(tile_phase(down, across, d.source.bounds(), images, source, result));
      }
    }
    for (Index first = panels.begin; first < panels.end; first += held) {
      const Index end = std::min(first + held, panels.end);
      const Channels results = d.results(group).part({first * kPanel, std::min(end * kPanel, last)});
      d.load_bias(results, bias);
      for (Index i = 0, size = region.size(); i < size; ++i) {
        float* to = result.maps.data + i * result.maps.pixel;
        for (Index lane = 0; lane < results.count; lane += kLanes) store(to + lane, load(bias + lane));
      }
      for (Index panel = first; panel < end; ++panel) {
        const float* packed = weights(panel);
        auto phase_tiles = tiles.begin();
        for (const Phase& down : phases.rows) {
          for (const Phase& across : phases.cols) {
            multiply_phase(d, group, panel, down, across, *phase_tiles++, source.maps, packed,
                           result.maps.data + (panel - first) * kPanel);
          }
        }
      }
      for (Index i = 0; i < images; ++i) store_maps(d.result, region.images.begin + i, results, result[i]);
    }
  };
  for_each_task(d, grid, grid.count() > p.threads, checked_size({p.taps(), tap_stride}), p.taps(), pack, task);
}

// For each tap, channels are the rows of the product, sorted filters its columns, and pixels are summed over.
inline void weight_gradient(const Problem& p) {
  const Dense d = plan(p, false);
  const Grid grid(p.batch, p.down.out, p.across.out, kGradientPixels, 2 * p.down.halo());
  for_each_gradient_block(d, grid, kGradientSide, [&](const GradientBlock& block, Span regions, float* sums) {
    const Index tap_stride = block.tap_stride(), pixel = spread(block.channels.size());
    std::fill_n(sums, block.panels.size() * p.taps() * tap_stride, 0.0f);
    const Channels channels = d.channels(block.group).part(block.channels);
    const Channels filters = d.filters(block.group).part(block.slots() & Span{0, d.order(block.group).live(0)});
    if (filters.count <= 0) return;
    std::vector<Run> runs;
    for (Index r = regions.begin; r < regions.end; ++r) {
      const Region region = grid[r];
      const Phase down = p.down.forward(region.rect.rows), across = p.across.forward(region.rect.cols);
      const Rect sources{down.sources(), across.sources()};
      const Index images = region.images.size(), panel_floats = spread(region.size() * kPanel);
      const Rect inside = sources & p.x.bounds();  // Padding is never read.
      const Scratch x_data({images, inside.area(), pixel}), dy_data({block.panels.size(), panel_floats});
      const Stack x(x_data, inside, pixel), dy(dy_data, region.rect, kPanel);
      for (Index i = 0; i < images; ++i) {
        load_maps(p.x, region.images.begin + i, channels, x[i]);
        for (Index lane = 0; lane < filters.count; lane += kPanel) {
          load_maps(p.y, region.images.begin + i, filters.part({lane, lane + kPanel}),
                    dy[i].shifted(lane / kPanel * panel_floats));
        }
      }
      for (Index tap = 0; tap < p.taps(); ++tap) {
        const Index row = tap / p.across.kernel, col = tap % p.across.kernel;
        const Span ys = down.results_within(row, inside.rows), xs = across.results_within(col, inside.cols);
        if (ys.empty() || xs.empty()) continue;
        runs.clear();
        for (Index i = 0; i < images; ++i) {
          for (Index y = ys.begin; y < ys.end; ++y) {
            runs.push_back({i * x.image + x.maps.offset(down.source(y, row), across.source(xs.begin, col)),
                            i * dy.image + dy.maps.offset(down.out[y], across.out[xs.begin]), xs.size()});
          }
        }
        for (Index i = 0; i < block.panels.size(); ++i) {
          const Index columns = d.live_columns(block.group, block.panels.begin + i, d.taps.ring(tap));
          if (columns == 0) break;
          multiply<true>({x_data, across.stride * pixel, dy_data + i * panel_floats,
                          sums + (i * p.taps() + tap) * tap_stride, runs.data(), static_cast<Index>(runs.size()), true},
                         channels.count, columns);
        }
      }
    }
  });
}

}  // namespace sdc::direct
