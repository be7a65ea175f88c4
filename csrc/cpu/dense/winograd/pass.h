// Winograd convolution for dense and grouped layers with stride 1.
//
// A task transforms a region of tiles, and then for each panel does one small product for each point and transforms
// the sums back, so that nothing transformed leaves the caches. The first and last points of an axis depend on its
// outermost taps alone, so narrower filters skip them: for 3x3, 20 of the 36.
//
// A volume's slices are transformed one by one, and each product sums over the depth taps as well.
//
// With per-sample radii, this computes the filters that a sample keeps whole, and those of centres.h. The others get
// their bias. What the screen refuses is left unfinished.
#pragma once

#include <optional>

#include "../tasks.h"
#include "centres.h"
#include "empty.h"
#include "few_tiles.h"
#include "live.h"
#include "screen.h"

namespace sdc::winograd {

constexpr Index kSourceFloats = 48 << 10;  // A region's transformed source: under half of a small L2 cache.
constexpr Index kLeastTiles = 48;          // Fewer would not repay fetching each panel from the L3 cache.
constexpr Index kSharedFloats = 3 << 20;   // Larger transformed weights would come from memory each time,
constexpr Index kPrivateFloats = 5 << 18;  // so they are made afresh for regions that a busy L3 cache still holds,
constexpr Index kPrivateTiles = 64;        // but of at least the tiles that repay them.
constexpr Index kShortRun = 48;            // Of a sum whose rounding the transform amplifies
constexpr double kLargeGain = 20;          // by more than this.

// The forward pass, or the input gradient if `transposed`.
class Pass {
 public:
  Pass(const Problem& p, const Transforms& transforms, bool transposed, Screen& screen)
      : transforms_(transforms),
        screen_(screen),
        tiling_{{p.down, transforms.down, transposed}, {p.across, transforms.across, transposed}, {p.deep, transposed}},
        points_(tiling_.points()),
        weight_points_(points_ * p.deep.kernel),
        division_(plan_tasks(p, transposed)),
        d_(p, transposed, transposed, division_.parts, [&](int radius) { return products(radius); }),
        centres_(p),
        live_(d_),
        run_(ceil_div(d_.depth,
                      ceil_div(d_.depth * p.deep.kernel, transforms.gain > kLargeGain ? kShortRun : kDepth))) {}

  // Writes the output or the input gradient.
  void convolve() const {
    const auto run = [&](const PanelTask& task, const PanelTask& next, const Panels& weights) {
      const Region region = tiling_.images_of(task.region);
      if (refused(region)) return;
      const Source source(*this, task.group, region, live_lanes(task.group));
      if (refused(region)) return;
      write_results(source, task.panels, weights, [&](Lookahead& ahead) {
        expect_source(ahead, next.group, tiling_.images_of(next.region), live_lanes(next.group));
      });
    };
    for_each_task(d_, division_, panel_floats(), PackPanel{*this}, [&] { return run; });
  }

 protected:
  // A region of the source, with these of a group's channels, transformed and screened.
  struct Source {
    const Index group;
    const Span lanes;
    const TileRows tiles;                     // Of the results.
    const std::optional<TileRows> with_halo;  // Those of the source, if it has more slices.
    const Index row_stride, point_stride;
    const Scratch data;
    // For each image of the source.
    std::vector<Peaks> peaks;
    std::vector<ShortFilters> short_filters;

    const TileRows& own_tiles() const { return with_halo ? *with_halo : tiles; }
    Transformed transformed() const { return {data, point_stride, row_stride}; }

    Source(const Pass& pass, Index group, const Region& region, Span lanes)
        : group(group),
          lanes(lanes),
          tiles(pass.tiling_, region),
          with_halo(pass.tiling_.deep.taps == 1
                        ? std::nullopt
                        : std::optional(TileRows(pass.tiling_, {pass.tiling_.sources(region.images), region.rect}))),
          row_stride(spread(lanes.size())),
          point_stride(spread(own_tiles().size() * row_stride)),
          data({pass.points_, point_stride}) {
      const Span images = own_tiles().region.images;
      peaks.reserve(images.size()), short_filters.reserve(images.size());
      for (Index image = images.begin; image < images.end; ++image) pass.transform_source(*this, image);
    }
  };

  // The multiplications for one result of one connection.
  double products(int radius) const {
    const auto live = [&](const TileAxis& axis) { return axis.points - (radius < (axis.kernel - 1) / 2 ? 2.0 : 0.0); };
    return radius < 0 ? 0
                      : tiling_.deep.taps * live(tiling_.down) * live(tiling_.across) /
                            (tiling_.down.size * tiling_.across.size);
  }

  // Calls `f(point, outer, rows, each)` for each point, with whether it needs the outer ring live, the rows of its
  // product and those of each image.
  template <class F>
  SDC_INLINE void for_each_point(const TileRows& tiles, F f) const {
    const int height = tiling_.down.points, width = tiling_.across.points;
    for (int row = 0; row < height; ++row) {
      for (int col = 0; col < width; ++col) {
        const int a = TileAxis::kind(row, height), b = TileAxis::kind(col, width);
        f(row * width + col, a != 1 || b != 1, tiles.count(a, b), tiles.each(a, b));
      }
    }
  }

  // The source channels that any tap reads, in whole blocks so that they can be used in place.
  Span live_lanes(Index group) const { return {0, std::min(round_up(d_.live_depth(group, 0), kLanes), d_.depth)}; }

  bool refused(const Region& region) const {
    for (Index image = region.images.begin; image < region.images.end; ++image) {
      if (!screen_.refuses(tiling_.sample(image))) return false;
    }
    return true;
  }

  void expect_source(Lookahead& ahead, Index group, const Region& region, Span lanes) const {
    const Span images = tiling_.sources(region.images);
    for (Index image = images.begin; image < images.end; ++image) {
      ahead.add(tiling_.source(d_.source, image), tiling_.sources(tiling_.results(region.rect)),
                d_.sources(group).part(lanes));
    }
  }

  void expect_tiles(Lookahead& ahead, const View& view, const Region& region, Channels channels) const {
    for (Index image = region.images.begin; image < region.images.end; ++image) {
      ahead.add(tiling_.result(view, image), tiling_.results(region.rect), channels);
    }
  }

  // The buffers of 7x7 kernels are so large that they take smaller blocks, to lean less on an L3 cache that others
  // share.
  bool has_large_tiles() const { return points_ > 8 * 8; }

  Index panel_floats() const { return checked_size({weight_points_, spread(d_.depth * kPanel)}); }
  bool weights_fit(const Problem& p) const {
    return checked_size({weight_points_, p.groups, round_up(p.group_filters, kPanel),
                         round_up(p.group_channels, kPanel)}) <= kSharedFloats;
  }

  Division plan_tasks(const Problem& p, bool transposed) const {
    const Index tile_floats = points_ * (transposed ? p.group_filters : p.group_channels);
    const Index least = kLeastTiles * std::min<Index>(p.deep.kernel, 3);
    const Grid small = tiling_.grid(p.batch, std::max(least, kSourceFloats / tile_floats));
    if (small.count() > 3 * p.threads && weights_fit(p)) return Division(p, transposed, small, 0);
    // Beyond twice as many tiles little is gained, so such regions take only half the room.
    const Index room = kPrivateFloats / tile_floats;
    const Index tiles = std::max(kPrivateTiles, std::clamp(2 * kPrivateTiles, room / 2, room));
    return Division(p, transposed, tiling_.grid(p.batch, has_large_tiles() ? kPrivateTiles : tiles), 1);
  }

  struct PackPanel {
    const Pass& pass;

    void operator()(Index group, Index panel, float* to) const {
      pass.transform_weights(group, panel, {0, pass.d_.live_depth(group, 0)}, to, spread(pass.d_.depth * kPanel));
    }
  };

  // Writes [slice][point][step][kPanel].
  void transform_weights(Index group, Index panel, Span steps, float* to, Index point_stride) const {
    const Index blocks = ceil_div(d_.live_columns(group, panel, 0), kLanes), taps = d_.p.taps();
    constexpr Index kSteps = 16, kTapStride = kSteps * kPanel + kLineFloats;
    const Scratch kernels({taps, kTapStride});
    for (Index step = steps.begin; blocks && step < steps.end; step += kSteps, to += kSteps * kPanel) {
      const Span part = steps & Span{step, step + kSteps};
      d_.load_panel(group, panel, part, kernels, kTapStride);
      const Index next = d_.transposed ? -kTapStride : kTapStride;
      const float* from = kernels + (d_.transposed ? taps - 1 : 0) * kTapStride;
      for (Index slice = 0; slice < tiling_.deep.taps; ++slice, from += taps_of_slice(d_.p) * next) {
        transforms_.evaluate_kernels(part.size(), blocks, from, next, to + slice * points_ * point_stride,
                                     point_stride);
      }
    }
  }

  // Marks the lanes of a block that hold one of `count` channels.
  static SDC_INLINE IntVec lanes_within(Index count, Index block) {
    return lane_numbers() < int(count - block * kLanes);
  }

  void transform_source(Source& source, Index image) const {
    const Index group = source.group, sample = tiling_.sample(image);
    const View sheet = tiling_.source(d_.source, image);
    const Rect rect = tiling_.sources(tiling_.results(source.tiles.region.rect)) & sheet.bounds();
    const bool drops = d_.transposed && d_.drops_filters();
    const bool as_it_lies = usable_in_place(sheet, d_.sources(group).part(source.lanes)) && !drops;
    // Planes are staged a few at a time, which the L1 cache holds.
    const Index piece =
        sheet.interleaved() || as_it_lies ? std::min(round_up(source.lanes.size(), kLanes), kMostLanes) : kPanel;
    const Scratch staged({!as_it_lies, rect.area(), spread(piece)});
    Peaks& peaks = source.peaks.emplace_back(rect);
    ShortFilters& short_filters = source.short_filters.emplace_back(
        d_, tiling_, centres_, group, sample, d_.transposed ? source.lanes : Span{0, d_.width}, rect);
    for (Index lane = source.lanes.begin; lane < source.lanes.end; lane += piece) {
      const Span part = source.lanes & Span{lane, lane + piece};
      const Channels channels = d_.sources(group).part(part);
      const Maps maps = as_it_lies ? in_place(sheet, 0, channels) : Maps::by_pixel(staged, rect, spread(piece));
      if (!as_it_lies) load_maps(sheet, 0, channels, maps);
      d_.transposed ? short_filters.take_gradient(maps, part) : short_filters.multiply(maps, part);
      if (drops) d_.drop_filters(group, sample, d_.p.outer_ring(), part, maps);
      peaks.add(maps, channels.blocks(), [&](Index block) SDC_LAMBDA {
        const IntVec counted = lanes_within(channels.count, block);
        return d_.transposed ? counted & (d_.order(group).radii(lane + block * kLanes) >= 0) : counted;
      });
      transforms_.interpolate(source.own_tiles(), image, channels.blocks(), maps,
                              source.transformed().shifted(lane - source.lanes.begin));
    }
    peaks.summarise();
    // With a radius for each connection, whether a window is empty depends on each filter's own choice of channels.
    const bool by_connection = d_.p.per == Per::kConnection;
    Exponents found = Screen::exponents(peaks, sheet, {group * d_.depth, d_.depth}, d_.transposed || by_connection);
    // A result mixes the slices that it reads.
    const Index earlier =
        std::min<Index>({tiling_.deep.taps - 1, Index(source.peaks.size()) - 1, image % tiling_.deep.slots});
    for (const Peaks* other = &peaks - earlier; other < &peaks; ++other) found.merge(other->exponents());
    if (!peaks.all_empty() &&
        ((by_connection && peaks.has_empty) || screen_.has_gap(found, d_.transposed, sample, group))) {
      screen_.refuse(sample);
    }
  }

  EmptyWindows find_empty_windows(Index group, Index image, const Peaks* peaks, Rect tiled) const {
    const Rect results = tiled & tiling_.result(d_.result, image).bounds();
    if (results.area() == 0 || !EmptyWindows::possible(tiling_, peaks, results)) return {};
    const Order& order = d_.order(group);
    const Channels filters = d_.filters(group);
    const auto reaches = [&](Index slice, Index y, Index x, int ring) {
      const View dy = tiling_.source(d_.source, image + slice);
      for (Index slot = 0; slot < order.live(ring); ++slot) {
        if (order.radius(slot) >= ring && element(dy, filters[slot] * dy.channel + y * dy.row + x * dy.pixel) != 0) {
          return true;
        }
      }
      return false;
    };
    const bool radii_differ = d_.transposed && !d_.p.whole && d_.p.per == Per::kFilter;
    return EmptyWindows(d_, tiling_, peaks, tiled, results, radii_differ ? &reaches : nullptr);
  }

  // Writes one panel's sums for each point. Weights that are not shared are transformed here, a few steps at a time.
  void multiply_panel(const Source& source, Index panel, const Panels& shared, Transformed sums,
                      Lookahead& ahead) const {
    const Index group = source.group, depth = d_.live_depth(group, 0);
    // Few tiles make little use of each weight, which should then stay in the nearest cache.
    const Index most = has_large_tiles() ? 32 : source.tiles.size() <= 16 ? 64 : 128;
    const Index piece = shared ? depth : std::min(run_, most), slices = tiling_.deep.taps;
    const Index point_stride = spread((shared ? d_.depth : piece) * kPanel);
    const Scratch own({!shared, weight_points_, point_stride});
    const float* weights = shared ? shared(group, panel) : +own;
    ahead.pace(points_ * ceil_div(depth, shared ? run_ : piece) * std::max<Index>(source.tiles.size() / kTileRows, 1));
    const Index columns[] = {d_.live_columns(group, panel, 0), d_.live_columns(group, panel, d_.p.outer_ring())};
    bool begun[2] = {};
    for (Index first = 0; first < depth; first += piece) {
      const Span steps{first, std::min(first + piece, depth)};
      if (!shared) transform_weights(group, panel, steps, own, point_stride);
      const Picks live[] = {live_.within(group, false, steps, columns[0]),
                            live_.within(group, true, steps, columns[1])};
      for_each_point(source.tiles, [&](Index point, bool outer, Index rows, Index each) SDC_LAMBDA {
        const Picks& picks = live[outer];
        for (Index done = 0; rows && columns[outer] && done < picks.count; done += run_) {
          const Index step = picks.list ? 0 : picks.first + done;
          Run runs[TileDepth::kMostTaps];
          for (Index i = 0; i < slices; ++i) {
            runs[i] = {point * source.point_stride + i * each * source.row_stride + step,
                       (i * points_ + point) * point_stride + (step - first) * kPanel,
                       std::min(run_, picks.count - done)};
          }
          float* to = sums.data + point * sums.point;
          const Index* list = picks.list ? picks.list + done : nullptr;
          const Product product{source.data, source.row_stride,    weights, to,  runs,
                                slices,      begun[outer] || done, &ahead,  list};
          list ? multiply<Form::kPicked>(product, rows, columns[outer])
               : multiply<Form::kPlain>(product, rows, columns[outer]);
        }
      });
      for (const bool outer : {false, true}) begun[outer] |= columns[outer] && live[outer].count;
    }
    // Zero what no product has written, and the row that stands for the tiles which skip a point.
    for_each_point(source.tiles, [&](Index point, bool outer, Index rows, Index) SDC_LAMBDA {
      float* to = sums.data + point * sums.point;
      for (Index row = begun[outer] ? rows : 0; row < std::min(rows + 1, source.tiles.size()); ++row) {
        store(to + row * kPanel, Vec{}), store(to + row * kPanel + kLanes, Vec{});
      }
    });
  }

  // Here and below, `expect` adds what the caller will touch next.
  template <class Expect>
  void write_results(const Source& source, Span panels, const Panels& weights, Expect expect) const {
    const Index group = source.group;
    const Span images = source.tiles.region.images;
    const Rect rect = tiling_.results(source.tiles.region.rect);
    const Channels channels = d_.results(group).part({panels.begin * kPanel, panels.end * kPanel});
    const bool drops = !d_.transposed && d_.p.per == Per::kSample;
    const bool as_it_lies = usable_in_place(d_.result, channels);
    // Channels-last maps are written once all the channels of a pixel are there.
    const Index held = d_.result.interleaved() ? panels.size() : 1, pixel = spread(held * kPanel);
    const Index image_stride = held > 1 ? rect.area() * pixel : 0,
                sum_stride = spread(std::max<Index>(source.tiles.size(), FewTiles::kTiles) * kPanel);
    const Scratch staged({!as_it_lies, held > 1 ? images.size() : 1, rect.area(), pixel});
    const Scratch sum_data({points_, sum_stride}), biases({panels.size(), kPanel});
    const Transformed sums{sum_data, sum_stride, kPanel};
    d_.load_bias(channels, biases);
    std::vector<EmptyWindows> windows;
    windows.reserve(images.size());
    for (Index image = images.begin; image < images.end; ++image) {
      windows.push_back(find_empty_windows(group, image, &source.peaks[image - images.begin], rect));
    }
    std::optional<FewTiles> few;
    if (!weights && FewTiles::takes(d_.p, source.tiles))
      few.emplace(source.tiles, source.transformed(), d_.live_depth(group, 0));
    Lookahead ahead;
    for (Index i = 0; i < panels.size(); ++i) {
      const Span slots = d_.panel_columns(panels.begin + i);
      const Channels panel = d_.results(group).part(slots);
      const float* bias = biases + i * kPanel;
      const bool last = i + 1 == panels.size();
      ahead.clear();
      if (as_it_lies || held == 1 || last)
        expect_tiles(ahead, d_.result, source.tiles.region, as_it_lies || held == 1 ? panel : channels);
      if (last) expect(ahead);
      few ? few->multiply(d_, group, panels.begin + i, !last, sums)
          : multiply_panel(source, panels.begin + i, weights, sums, ahead);
      for (Index image = images.begin; image < images.end; ++image) {
        const View sheet = tiling_.result(d_.result, image);
        const Maps all =
            as_it_lies ? in_place(sheet, 0, channels)
                       : Maps::by_pixel(staged + (image - images.begin) * image_stride, rect & sheet.bounds(), pixel);
        const Maps maps = all.shifted(as_it_lies || held > 1 ? i * kPanel : 0);
        const Rect results = rect & sheet.bounds();
        const ShortFilters& short_filters = source.short_filters[image - images.begin];
        transforms_.gather(source.tiles, image, panel.blocks(), sums, bias, maps);
        for (Index lane = 0; lane < panel.count; lane += kLanes) {
          const IntVec radii =
              d_.transposed ? IntVec{} + int(d_.p.outer_ring()) : d_.order(group).radii(slots.begin + lane);
          windows[image - images.begin].clear(maps.shifted(lane), radii, load(bias + lane));
          if (d_.transposed) short_filters.add_to_input_gradient(maps.shifted(lane), slots.begin + lane, results);
        }
        if (drops) {
          d_.drop_filters(group, tiling_.sample(image), d_.p.outer_ring(), slots, maps.within(results), bias);
          short_filters.add_to_output(maps, slots, results);
        }
        if (!as_it_lies && (i + 1) % held == 0) store_maps(sheet, 0, held > 1 ? channels : panel, all);
      }
    }
  }

  const Transforms& transforms_;
  Screen& screen_;
  const Tiling tiling_;
  const Index points_, weight_points_;  // Of a tile, and of all the slices of a kernel.
  const Division division_;
  const Dense d_;
  const CentreTaps centres_;
  const LiveSteps live_;
  const Index run_;
};

}  // namespace sdc::winograd
