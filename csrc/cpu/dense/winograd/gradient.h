// Winograd's weight gradient. It starts from the same transform of the output gradient as the input gradient does, and
// the two share it if the layer is narrow enough.
#pragma once

#include "pass.h"

namespace sdc::winograd {

constexpr Index kGradientTiles = 64;  // Repays reading and writing each sum of the weight gradient.
constexpr Index kGradientSide = 128;  // Repays transforming both operands for each block of it.

class GradientPass : Pass {
 public:
  GradientPass(const Problem& p, const Transforms& transforms, Screen& screen) : Pass(p, transforms, true, screen) {}

  // Writes the weight gradient, and the input gradient if asked.
  void run(bool with_input) const {
    Grid grid = tiling_.grid(d_.p.batch, kGradientTiles * std::min<Index>(d_.p.deep.kernel, 2));
    // A block may be longer if the layer is narrow the other way.
    const Index square = has_large_tiles() ? kGradientSide / 2 : kGradientSide;
    const Index side = std::clamp(square * square / std::min(d_.depth, d_.width), square, 2 * square);
    const bool together =
        with_input && std::max(d_.depth, d_.width) <= side && grid.count() >= 2 * d_.p.threads && weights_fit(d_.p);
    if (with_input && !together) convolve();
    if (together) grid.balance(d_.p.threads);
    const bool each = Panels::suit_each_thread(d_, panel_floats()) && d_.p.groups == 1;
    const Panels shared(d_, together && !each, d_.p.threads, panel_floats(), PackPanel{*this});
    for_each_gradient_block(d_, grid, side, together, [&](const GradientBlock& block, Span regions, float* to) {
      const Panels own(d_, together && each, 1, panel_floats(), PackPanel{*this});
      sum_block(block, grid, regions, each ? own : shared, to);
    });
    screen_.finish();
  }

 private:
  // Where a region's share of a block of the weight gradient goes.
  struct Sums {
    float* at_points;  // As [panel][slice][point][filter][kPanel].
    Index panel_stride;
    bool first;         // They hold nothing yet.
    float* of_centres;  // As [panel][filter][kPanel].
    float* kernels;     // For the last region, where the sums are transformed to.
  };

  // Sums a block of the weight gradient over some regions. Given `weights`, it also writes their input gradient.
  void sum_block(const GradientBlock& block, const Grid& grid, Span regions, const Panels& weights,
                 float* kernels) const {
    const Index group = block.group, taps = d_.p.taps(), stride = block.tap_stride(), panels = block.panels.size();
    // With one region, each panel is finished at once and its sums need no place of their own.
    const Index panel_stride = regions.size() > 1 ? weight_points_ * stride : 0;
    const Index centre_floats = has_short_filters(d_.p) ? panels * stride : 0;
    const Scratch at_points({panel_stride ? panels : 1, weight_points_, stride}), of_centres({centre_floats});
    std::fill_n(kernels, panels * taps * stride, 0.0f), std::fill_n(+of_centres, centre_floats, 0.0f);
    const Channels first_panel = d_.channels(group).part(d_.panel_columns(block.panels.begin));
    for (Index r = regions.begin; r < regions.end; ++r) {
      const bool last = r + 1 == regions.end;
      const Region region = tiling_.images_of(grid[r]), next = last ? Region{} : tiling_.images_of(grid[r + 1]);
      if (weights ? refused(region) : screen_.refuses_weight_gradient()) continue;
      const Source dy(*this, group, region, block.steps & live_lanes(group));
      if (weights && !refused(region)) {
        write_results(dy, block.panels, weights,
                      [&](Lookahead& ahead) { expect_tiles(ahead, d_.p.x, region, first_panel); });
      }
      if (screen_.refuses_weight_gradient()) continue;
      const Sums sums{at_points, panel_stride, r == regions.begin, of_centres, last ? kernels : nullptr};
      add_to_sums(dy, block, sums, [&](Lookahead& ahead) {
        expect_source(ahead, group, next, dy.lanes);
        if (!weights) expect_tiles(ahead, d_.p.x, next, first_panel);
      });
    }
    for (Index i = 0; centre_floats && i < panels; ++i) {
      float* centre = kernels + (i * taps + taps / 2) * stride;
      for (Index at = 0; at < stride; at += kLanes) {
        store(centre + at, load(centre + at) + load(of_centres + i * stride + at));
      }
    }
  }

  // Adds a region to a block of the weight gradient. For each point, sorted filters are the rows of the product, input
  // channels its columns, and tiles are summed over.
  template <class Expect>
  void add_to_sums(const Source& dy, const GradientBlock& block, const Sums& into, Expect expect) const {
    if (dy.lanes.empty()) return;
    const Index group = dy.group, stride = block.tap_stride(), taps = d_.p.taps();
    const Span images = dy.tiles.region.images;
    const Rect rect = tiling_.results(dy.tiles.region.rect);
    const Index x_stride = spread(dy.tiles.size() * kPanel);
    const Scratch staged({rect.area(), kPanel}), x({points_, x_stride});
    std::vector<Peaks> peaks;
    peaks.reserve(images.size());
    for (Index image = images.begin; image < images.end; ++image) {
      peaks.emplace_back(rect & tiling_.result(d_.p.x, image).bounds());
    }
    Lookahead ahead;
    for (Index i = 0; i < block.panels.size(); ++i) {
      float* sums = into.at_points + i * into.panel_stride;
      const Channels channels = d_.channels(group).part(d_.panel_columns(block.panels.begin + i));
      for (Index image = images.begin; image < images.end; ++image) {
        const View sheet = tiling_.result(d_.p.x, image);
        const bool as_it_lies = usable_in_place(sheet, channels);
        const Maps maps =
            as_it_lies ? in_place(sheet, 0, channels) : Maps::by_pixel(staged, rect & sheet.bounds(), kPanel);
        if (!as_it_lies) load_maps(sheet, 0, channels, maps);
        peaks[image - images.begin].add(maps, channels.blocks(),
                                        [&](Index b) SDC_LAMBDA { return lanes_within(channels.count, b); });
        for (Index lane = 0; lane < channels.count; lane += kLanes) {
          dy.short_filters[image - images.begin].add_to_weight_gradient(
              maps.shifted(lane), rect & sheet.bounds(), into.of_centres + i * stride + lane, dy.lanes.begin);
        }
        transforms_.evaluate(dy.tiles, image, channels.blocks(), maps, {x, x_stride, kPanel});
      }
      ahead.clear();
      if (i + 1 == block.panels.size()) {
        expect(ahead);
      } else {
        expect_tiles(ahead, d_.p.x, dy.tiles.region,
                     d_.channels(group).part(d_.panel_columns(block.panels.begin + i + 1)));
      }
      ahead.pace(weight_points_ * (dy.lanes.size() / kTileRows));
      const Picks live[] = {live_.within(group, false, dy.lanes, channels.count),
                            live_.within(group, true, dy.lanes, channels.count)};
      for_each_point(dy.tiles, [&](Index point, bool outer, Index count, Index each) SDC_LAMBDA {
        const Picks& picks = live[outer];
        for (Index slice = 0; slice < tiling_.deep.taps; ++slice) {
          float* to = sums + (slice * points_ + point) * stride;
          if (into.first && (!count || picks.count < dy.lanes.size())) std::fill_n(to, dy.lanes.size() * kPanel, 0.0f);
          if (!count || !picks.count) continue;
          const Index row = (picks.list ? 0 : picks.first) - dy.lanes.begin;
          const Run run{point * dy.point_stride + slice * each * dy.row_stride + row, point * x_stride, count};
          multiply<Form::kTransposed>(
              {dy.data, dy.row_stride, x, to + row * kPanel, &run, 1, !into.first, &ahead, picks.list}, picks.count,
              channels.count);
        }
      });
      for (Index slice = 0; into.kernels && slice < tiling_.deep.taps; ++slice) {
        transforms_.gather_kernels(dy.lanes.size(), channels.blocks(), sums + slice * points_ * stride, stride,
                                   into.kernels + ((i + 1) * taps - 1 - slice * taps_of_slice(d_.p)) * stride, -stride);
      }
    }
    for (Index image = images.begin; image < images.end; ++image) {
      peaks[image - images.begin].summarise();
      screen_.note(tiling_, image, group, peaks[image - images.begin], &dy.peaks[image - images.begin]);
    }
  }
};

}  // namespace sdc::winograd
