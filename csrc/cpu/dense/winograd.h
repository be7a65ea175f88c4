// Winograd convolution for dense and grouped K x K layers with stride and dilation 1, in tiles of M x M results.
//
// A task transforms a region of tiles, and then for each panel of filters does one small product for each of the
// N x N points and transforms the sums back, so that nothing transformed leaves the caches. The points on the
// border of that square depend on the outer ring alone, so narrower filters skip them: for 3x3, 20 of the 36.
//
// With per-sample radii, this computes the filters that a sample keeps whole and gives the others their bias.
#pragma once

#include "dense.h"
#include "transforms.h"

namespace sdc {

template <int M, int K>
class Winograd {
 public:
  // The forward pass, or the input gradient if `transposed`: the same with the kernel turned by half a circle.
  static void convolve(const Problem& p, bool transposed) {
    const Dense d = plan(p, transposed);
    const Index point_stride = spread(d.depth * kPanel), panel_floats = checked_size({kPoints, point_stride});
    const Index rows = ceil_div(d.result.height, M), cols = ceil_div(d.result.width, M);
    const Index tile_floats = kPoints * d.depth;
    Grid grid(p.batch, rows, cols, std::max(kLeastTiles, kSourceFloats / tile_floats), 2);
    const bool share_weights = grid.count() > 2 * p.threads && p.groups * d.panels() * panel_floats <= kSharedFloats;
    if (!share_weights) grid = Grid(p.batch, rows, cols, std::max(kLeastTiles, kPrivateFloats / tile_floats), 2);
    const auto pack = [&](Index group, Index panel, float* to) {
      transform_weights(d, group, panel, to, point_stride);
    };
    const auto task = [&](Index group, const Region& region, Span panels, auto weights) {
      const Index tiles = region.size(), tile_stride = spread(d.depth);
      const Index source_stride = spread(tiles * tile_stride), sum_stride = spread(tiles * kPanel);
      const Scratch source({kPoints, source_stride}), sums({kPoints, sum_stride});
      transform_source(d, group, {0, d.live_depth(group, 0)}, region, source, source_stride, tile_stride);
      Results results(d, group, region, panels);
      const Scratch staged({results.staged_floats()}), bias({panels.size(), kPanel});
      results.attach(staged, bias);
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const float* packed = weights(panel);
        for (int point = 0; point < kPoints; ++point) {
          const Index columns = d.live_columns(group, panel, ring(point));
          const Index depth = columns ? d.live_depth(group, ring(point)) : 0;
          float* to = sums + point * sum_stride;
          if (depth == 0) std::fill_n(to, tiles * kPanel, 0.0f);
          for (Index step = 0; step < depth; step += kDepth) {
            const Run run{point * source_stride + step, point * point_stride + step * kPanel,
                          std::min(kDepth, depth - step)};
            multiply<false>({source, tile_stride, packed, to, &run, 1, step > 0}, tiles, columns);
          }
        }
        results.add(panel, sums, sum_stride);
      }
    };
    for_each_task(d, grid, share_weights, panel_floats, 1, pack, task);
  }

  // For each point, channels are the rows of the product, sorted filters its columns, and tiles are summed over.
  static void weight_gradient(const Problem& p) {
    const Dense d = plan(p, false);
    const Grid grid(p.batch, ceil_div(p.down.out, M), ceil_div(p.across.out, M), kGradientTiles, 2);
    for_each_gradient_block(d, grid, kGradientSide, [&](const GradientBlock& block, Span regions, float* kernels) {
      const Index channels = block.channels.size(), tile_stride = spread(channels), point_stride = block.tap_stride();
      const Span slots = block.slots() & Span{0, d.order(block.group).live(0)};
      const Index panels = ceil_div(slots.size(), kPanel);
      std::fill_n(kernels + panels * K * K * point_stride, (block.panels.size() - panels) * K * K * point_stride, 0.0f);
      // With one region, each panel is finished at once and its sums need no place of their own.
      const Index panel_stride = regions.size() > 1 ? kPoints * point_stride : 0;
      const Scratch sums({panel_stride ? panels : 1, kPoints, point_stride});
      for (Index r = regions.begin; panels && r < regions.end; ++r) {
        const Region region = grid[r];
        const Index tiles = region.size();
        const Index x_stride = spread(tiles * tile_stride), dy_stride = spread(tiles * kPanel);
        const Scratch x({kPoints, x_stride}), dy({kPoints, dy_stride});
        transform_source(d, block.group, block.channels, region, x, x_stride, tile_stride);
        for_each_gradient_panel(d, block.group, slots, region, dy, dy_stride, [&](Index i) {
          float* panel_sums = sums + i * panel_stride;
          for (int point = 0; point < kPoints; ++point) {
            const Index columns = d.live_columns(block.group, block.panels.begin + i, ring(point));
            float* to = panel_sums + point * point_stride;
            const Run run{point * x_stride, point * dy_stride, tiles};
            if (columns) {
              multiply<true>({x, tile_stride, dy, to, &run, 1, r > regions.begin}, channels, columns);
            } else if (r == regions.begin) {
              std::fill_n(to, channels * kPanel, 0.0f);
            }
          }
          if (r + 1 < regions.end) return;
          float* to = kernels + i * K * K * point_stride;
          for (Index at = 0; at < channels * kPanel; at += kLanes) {
            transform<typename P::template Gather<K, true>>(
                [&](int row, int col) SDC_LAMBDA { return load(panel_sums + (row * N + col) * point_stride + at); },
                [&](int row, int col, Vec v) SDC_LAMBDA { store(to + (row * K + col) * point_stride + at, v); });
          }
        });
      }
    });
  }

 private:
  static constexpr int N = M + K - 1, kPoints = N * N;
  using P = Points<N>;

  static constexpr Index kSourceFloats = 48 << 10;  // A region's transformed source: under half of a small L2 cache.
  static constexpr Index kLeastTiles = 48;          // Fewer would not repay fetching each panel from the L3 cache.
  static constexpr Index kSharedFloats = 3 << 20;   // Larger transformed weights would come from memory each time,
  static constexpr Index kPrivateFloats = 5 << 19;  // so they are made afresh for regions of this size.
  static constexpr Index kGradientTiles = 64;       // Repays reading and writing each sum of the weight gradient.
  static constexpr Index kGradientSide = 128;       // Repays transforming both operands for each block of it.

  static constexpr Index ring(int point) {
    const int row = point / N, col = point % N;
    return row == 0 || row == N - 1 || col == 0 || col == N - 1 ? K / 2 : 0;
  }

  static Dense plan(const Problem& p, bool transposed) {
    return Dense(p, transposed, [](int radius) {
      return (radius < 0 ? 0.0 : radius < K / 2 ? (N - 2) * (N - 2) : kPoints) / (M * M);
    });
  }

  static Rect pixels(Rect tiles) {
    return {{tiles.rows.begin * M, tiles.rows.end * M}, {tiles.cols.begin * M, tiles.cols.end * M}};
  }

  // Calls `f(tile, y, x)` for the tiles of one image of the region.
  template <class F>
  static SDC_INLINE void for_each_tile(const Region& region, Index image, F f) {
    Index tile = (image - region.images.begin) * region.rect.area();
    for (Index row = region.rect.rows.begin; row < region.rect.rows.end; ++row) {
      for (Index col = region.rect.cols.begin; col < region.rect.cols.end; ++col) f(tile++, row * M, col * M);
    }
  }

  // Transforms `blocks` blocks of the square at (y, x), reading zeros outside the maps.
  template <class Transform>
  static SDC_INLINE void transform_square(const Maps& maps, Index y, Index x, Index blocks, float* to,
                                          Index point_stride) {
    constexpr int kSize = Transform::kIn;
    const Index row_stride = maps.row, pixel = maps.pixel, block = maps.block;
    const Span rows = reach(y, 1, kSize, maps.rect.rows), cols = reach(x, 1, kSize, maps.rect.cols);
    const float* from = maps.at(y, x);
    const auto put = [&](int row, int col, Vec v) SDC_LAMBDA { store(to + (row * N + col) * point_stride, v); };
    if (rows.size() == kSize && cols.size() == kSize) {
      for (Index b = 0; b < blocks; ++b, from += block, to += kLanes) {
        if (kSize == N && pixel > kLineFloats) {  // Channels-last: fetch what the next tile adds.
          SDC_UNROLL for (int row = 0; row < N; ++row) prefetch_share<M>(maps.at(y + row, x + N), b);
        }
        transform<Transform>([&](int row, int col) SDC_LAMBDA { return load(from + row * row_stride + col * pixel); },
                             put);
      }
      return;
    }
    const unsigned inside = cols.empty() ? 0 : (1u << cols.end) - (1u << cols.begin);
    for (Index b = 0; b < blocks; ++b, from += block, to += kLanes) {
      transform<Transform>(
          [&](int row, int col) SDC_LAMBDA {
            return (rows.has(row) ? inside : 0) >> col & 1 ? load(from + row * row_stride + col * pixel) : Vec{};
          },
          put);
    }
  }

  // Writes [point][step][kPanel].
  static void transform_weights(const Dense& d, Index group, Index panel, float* to, Index point_stride) {
    if (d.live_columns(group, panel, 0) == 0) return;
    constexpr Index kSteps = 16, kTapStride = kSteps * kPanel + kLineFloats;
    const Scratch kernels({K * K, kTapStride});
    const float* first_tap = kernels + (d.transposed ? K * K - 1 : 0) * kTapStride;
    const Index tap_stride = d.transposed ? -kTapStride : kTapStride, depth = d.live_depth(group, 0);
    for (Index step = 0; step < depth; step += kSteps, to += kSteps * kPanel) {
      const Span steps{step, std::min(step + kSteps, depth)};
      d.load_panel(group, panel, steps, kernels, kTapStride);
      for (Index at = 0; at < steps.size() * kPanel; at += kLanes) {
        transform<typename P::template Evaluate<K, true>>(
            [&](int row, int col) SDC_LAMBDA { return load(first_tap + (row * K + col) * tap_stride + at); },
            [&](int row, int col, Vec v) SDC_LAMBDA { store(to + (row * N + col) * point_stride + at, v); });
      }
    }
  }

  // Writes these of the group's source channels as [point][tile][channel].
  static void transform_source(const Dense& d, Index group, Span lanes, const Region& region, float* to,
                               Index point_stride, Index tile_stride) {
    const Index top = d.transposed ? K - 1 - d.p.down.padding : d.p.down.padding;
    const Index left = d.transposed ? K - 1 - d.p.across.padding : d.p.across.padding;
    const auto [rows, cols] = pixels(region.rect);
    const Rect rect{{rows.begin - top, rows.end - top + K - 1}, {cols.begin - left, cols.end - left + K - 1}};
    const bool direct = usable_in_place(d.source, d.sources(group).part(lanes)) && !(d.transposed && d.drops_filters());
    const Index piece = d.source.interleaved() || direct ? round_up(lanes.size(), kLanes) : kLineFloats;
    const Scratch staged({!direct, rect.area(), spread(piece)});
    for (Index image = region.images.begin; image < region.images.end; ++image) {
      for (Index lane = lanes.begin; lane < lanes.end; lane += piece) {
        const Span part{lane, std::min(lane + piece, lanes.end)};
        const Channels channels = d.sources(group).part(part);
        const Maps maps = direct ? in_place(d.source, image, channels) : Maps::by_pixel(staged, rect, spread(piece));
        if (!direct) load_maps(d.source, image, channels, maps);
        if (d.transposed) d.drop_filters(group, image, part, maps);
        for_each_tile(region, image, [&](Index tile, Index y, Index x) SDC_LAMBDA {
          transform_square<typename P::Interpolate>(maps, y - top, x - left, channels.blocks(),
                                                    to + tile * tile_stride + lane - lanes.begin, point_stride);
        });
      }
    }
  }

  // How many panels of a tensor's channels are staged together: for channels-last maps all, to pass over them once.
  static Index staged_panels(const View& view, Index panels) { return view.interleaved() ? panels : 1; }

  // Writes each panel of the output gradient in turn as [point][tile][kPanel], and calls `use` with its number.
  template <class Use>
  static void for_each_gradient_panel(const Dense& d, Index group, Span slots, const Region& region, float* to,
                                      Index point_stride, Use use) {
    const Channels filters = d.filters(group).part(slots);
    const bool direct = usable_in_place(d.p.y, filters) && !d.drops_filters();
    const Index panels = ceil_div(filters.count, kPanel), held = staged_panels(d.p.y, panels);
    const Rect rect = pixels(region.rect);
    const Index pixel = spread(held * kPanel);
    const Scratch staged({!direct, region.images.size(), rect.area(), pixel});
    for (Index i = 0; i < panels; ++i) {
      const Channels panel = filters.part({i * kPanel, (i + 1) * kPanel});
      for (Index image = region.images.begin; image < region.images.end; ++image) {
        Maps maps = in_place(d.p.y, image, panel);
        if (!direct) {
          maps = Maps::by_pixel(staged + (image - region.images.begin) * rect.area() * pixel, rect, pixel);
          if (i % held == 0) {
            load_maps(d.p.y, image, filters.part({i * kPanel, (i + held) * kPanel}), maps);
            d.drop_filters(group, image, Span{slots.begin + i * kPanel, slots.begin + (i + held) * kPanel} & slots,
                           maps);
          }
          maps = maps.shifted(i % held * kPanel);
        }
        for_each_tile(region, image, [&](Index tile, Index y, Index x) SDC_LAMBDA {
          transform_square<typename P::template Evaluate<M, false>>(maps, y, x, panel.blocks(), to + tile * kPanel,
                                                                    point_stride);
        });
      }
      use(i);
    }
  }

  // Transforms a task's sums back, panel after panel, and writes them to the result.
  class Results {
   public:
    Results(const Dense& d, Index group, const Region& region, Span panels)
        : d_(d),
          group_(group),
          region_(region),
          panels_(panels),
          channels_(d.results(group).part({panels.begin * kPanel, panels.end * kPanel})),
          direct_(usable_in_place(d.result, channels_) && (d.transposed || !d.drops_filters())),
          held_(staged_panels(d.result, panels.size())),
          rect_(pixels(region.rect)),
          pixel_(spread(held_ * kPanel)) {}

    Index staged_floats() const { return checked_size({!direct_, region_.images.size(), rect_.area(), pixel_}); }

    void attach(float* staged, float* bias) {
      staged_ = staged;
      bias_ = bias;
      d_.load_bias(channels_, bias);
    }

    void add(Index panel, const float* sums, Index point_stride) const {
      const Index i = panel - panels_.begin, first = i - i % held_;
      const Channels channels = channels_.part({i * kPanel, (i + 1) * kPanel});
      for (Index image = region_.images.begin; image < region_.images.end; ++image) {
        const Maps held = Maps::by_pixel(staged_ + (direct_ ? 0 : image - region_.images.begin) * rect_.area() * pixel_,
                                         rect_, pixel_);
        const Maps maps = direct_ ? in_place(d_.result, image, channels) : held.shifted(i % held_ * kPanel);
        const float* bias = bias_ + i * kPanel;
        for_each_tile(region_, image, [&](Index tile, Index y, Index x) SDC_LAMBDA {
          const Index rows = maps.rect.rows.end - y, cols = maps.rect.cols.end - x;
          const Index row_stride = maps.row, pixel = maps.pixel;
          for (Index lane = 0; lane < channels.count; lane += kLanes) {
            const float* from = sums + tile * kPanel + lane;
            float* to = maps.at(y, x) + lane;
            const Vec offset = load(bias + lane);
            transform<typename P::template Gather<M, false>>(
                [&](int row, int col) SDC_LAMBDA { return load(from + (row * N + col) * point_stride); },
                [&](int row, int col, Vec v) SDC_LAMBDA {
                  if (row < rows && col < cols) store(to + row * row_stride + col * pixel, v + offset);
                });
          }
        });
        if (direct_ || i + 1 < first + held_) continue;
        const Span slots{(panels_.begin + first) * kPanel, (panel + 1) * kPanel};
        if (!d_.transposed) d_.drop_filters(group_, image, slots, held, bias_ + first * kPanel);
        store_maps(d_.result, image, channels_.part({first * kPanel, (i + 1) * kPanel}), held);
      }
    }

   private:
    const Dense& d_;
    const Index group_;
    const Region region_;
    const Span panels_;
    const Channels channels_;
    const bool direct_;
    const Index held_;
    const Rect rect_;
    const Index pixel_;
    float *staged_ = nullptr, *bias_ = nullptr;
  };
};

}  // namespace sdc
