// Direct convolution for dense and grouped layers of any geometry.
//
// A task copies a region of the source maps into a padded buffer that fits the L2 cache. Pixels are the rows of the
// product and sorted filters its columns, so a panel's sum runs over its own window only. In the input gradient the
// filters are summed over, and each tap's sum stops at its last live filter. Taps that fall on padding are skipped too.
//
// With per-sample radii all samples share the panels: the sums go ring by ring, and between rings each sample's
// filters that end there are dropped.
#pragma once

#include "tasks.h"

namespace sdc::direct {

constexpr Index kSourceFloats = 48 << 10;  // Of one region: under half of a small L2 cache.
constexpr Index kLeastPixels = 96;         // Fewer would not repay fetching each panel.
constexpr Index kMostPixels = 1024;        // Bounds the result buffer of narrow layers.
constexpr Index kGradientPixels = 128;     // So many of both operands stay in the L1 cache.
constexpr Index kGradientSide = 256;       // Repays copying both operands for each block of the weight gradient.

inline Dense plan(const Problem& p, bool transposed, Index parts) {
  return Dense(p, transposed, false, parts, [&](int radius) { return static_cast<double>(p.live_taps(radius)); });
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
    const float* b = panel + tap->run.b;
    SDC_UNROLL_TWICE for (Index step = tap->run.a, last = step + tap->run.depth; step < last; ++step, b += kPanel) {
      tile.add_step([&](int row) SDC_LAMBDA { return rows[row][step]; }, b);
    }
  }
  tile.write([&](int row) SDC_LAMBDA { return result + pixels.result[row]; }, true);
}

// Which positions along an axis a buffer holds. Under a large dilation the taps read stretches that lie far apart,
// and what lies between them is left out.
class Stretches {
 public:
  // What the phases' taps read, within `limit`. A tap that reads only outside `bounds` is never used.
  Stretches(const Phase* phases, Index count, Span bounds, Span limit) {
    for (const Phase* phase = phases; phase < phases + count; ++phase) {
      for (Index tap = 0; tap < phase->taps; ++tap) {
        if (phase->results_within(tap, bounds).empty()) continue;
        spans_.push_back(Span{phase->source(0, tap), phase->source(phase->count - 1, tap) + 1} & limit);
      }
    }
    std::sort(spans_.begin(), spans_.end(), [](Span a, Span b) { return a.begin < b.begin; });
    std::size_t kept = 0;
    for (const Span span : spans_) {
      if (kept && span.begin <= spans_[kept - 1].end) {
        spans_[kept - 1] = spans_[kept - 1] | span;
      } else {
        spans_[kept++] = span;
      }
    }
    spans_.resize(kept);
    for (const Span span : spans_) size_ += span.size();
  }

  const std::vector<Span>& spans() const { return spans_; }
  Index size() const { return size_; }

  // Where the buffer holds a position, or -1.
  Index find(Index position) const {
    Index before = 0;
    for (const Span span : spans_) {
      if (span.has(position)) return before + position - span.begin;
      before += span.size();
    }
    return -1;
  }

 private:
  std::vector<Span> spans_;
  Index size_ = 0;
};

// The maps of a region's images, one after the other.
struct Stack {
  Maps maps;
  Index image;

  Stack(float* data, Rect rect, Index pixel) : maps(Maps::by_pixel(data, rect, pixel)), image(rect.area() * pixel) {}
  Maps operator[](Index i) const { return maps.shifted(i * image); }
};

// A copy of what a region reads of the source maps, `copies` times over.
struct Source {
  const Stretches rows, cols;
  const Scratch data;
  const Stack stack;

  Source(Stretches down, Stretches across, Index images, Index pixel, Index copies = 1)
      : rows(std::move(down)),
        cols(std::move(across)),
        data({copies, images, rows.size(), cols.size(), pixel}),
        stack(data, {{0, rows.size()}, {0, cols.size()}}, pixel) {}

  void load(const View& view, Span images, Channels channels) const {
    for (Index image = images.begin; image < images.end; ++image) {
      const Maps maps = stack[image - images.begin];
      for (const Span ys : rows.spans()) {
        for (const Span xs : cols.spans()) {
          float* corner = maps.at(rows.find(ys.begin), cols.find(xs.begin));
          load_maps(view, image, channels, {corner, {ys, xs}, maps.row, maps.pixel, maps.block});
        }
      }
    }
  }
};

// Cuts the results into regions that copy little more than they compute. `most` bounds their pixels; so does `budget`,
// less what the halo adds, but not below `least`.
inline Grid cut_regions(const Problem& p, const View& result, double budget, Index least, Index most) {
  const auto copied = [](const Axis& axis, double length) {
    return std::min<double>(axis.kernel, 1 + axis.halo() / length);
  };
  const Index limit = std::clamp<double>(budget, least, std::max(least, most));
  const auto overhead = [&](Index least_rows) {
    const Rect rect = Grid(p.batch, result.height, result.width, limit, least_rows)[0].rect;
    return copied(p.down, rect.rows.size()) * copied(p.across, rect.cols.size());
  };
  const bool dilated = p.down.dilation * p.across.dilation > 1;
  const Index least_rows = dilated && overhead(1) < overhead(2 * p.down.halo()) ? 1 : 2 * p.down.halo();
  const Index pixels = dilated ? std::clamp<double>(2 * budget / overhead(least_rows), least, limit) : limit;
  return Grid(p.batch, result.height, result.width, pixels, least_rows);
}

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
          tile.source[tile.count] = image * source.image + source.maps.offset(y * down.stride, x * across.stride);
          tile.result[tile.count] = image * result.image + result.maps.offset(down.out[y], across.out[x]);
          if (++tile.count == room) room = share(total, count, ++filling).size();
        }
      }
    }
  }
  return tiles;
}

// One phase of a region: its pixels, and those of its taps that reach inside the image.
struct PhasePlan {
  struct Tap {
    Index row, col;  // Among the phase's.
    Index number, source;
  };
  std::vector<Pixels> tiles;
  std::vector<Tap> taps;

  PhasePlan(const Dense& d, const Phase& down, const Phase& across, Index images, const Source& source,
            const Stack& result)
      : tiles(tile_phase(down, across, d.source.bounds(), images, source.stack, result)) {
    taps.reserve(down.taps * across.taps);
    for (Index row = 0; row < down.taps; ++row) {
      if (down.results_within(row, d.source.bounds().rows).empty()) continue;
      for (Index col = 0; col < across.taps; ++col) {
        if (across.results_within(col, d.source.bounds().cols).empty()) continue;
        const Index at =
            source.stack.maps.offset(source.rows.find(down.source(0, row)), source.cols.find(across.source(0, col)));
        taps.push_back({row, col, down.tap[row] * d.p.across.kernel + across.tap[col], at});
      }
    }
  }
};

// Adds one panel's share of some rings of one phase to the result.
inline void multiply_phase(const Dense& d, Index group, Index panel, const PhasePlan& phase, Span rings,
                           const float* source, const float* weights, float* result) {
  const Index tap_stride = spread(d.depth * kPanel);
  std::vector<TapRun> runs;
  runs.reserve(phase.taps.size() + 2);
  for (const Index columns : {kPanel, kLanes}) {
    Index depth = 0;
    const auto flush = [&] {
      for (Index i = 0; depth && i < static_cast<Index>(phase.tiles.size()); ++i) {
        with_tile_shape(phase.tiles[i].count, columns, [&](auto rows, auto vectors) {
          multiply_pixels<rows(), vectors()>(phase.tiles[i], runs.data(), runs.data() + runs.size(), source, weights,
                                             result);
        });
      }
      runs.clear();
      depth = 0;
    };
    for (const PhasePlan::Tap& tap : phase.taps) {
      const Index ring = d.taps.ring(tap.number);
      if (!rings.has(ring) || round_up(d.live_columns(group, panel, ring), kLanes) != columns) continue;
      for (Index step = 0, live = d.live_depth(group, ring); step < live; step += kDepth) {
        const Index steps = std::min(kDepth, live - step);
        if (depth + steps > 2 * kDepth) flush();
        runs.push_back({{tap.source + step, tap.number * tap_stride + step * kPanel, steps}, tap.row, tap.col});
        depth += steps;
      }
    }
    flush();
  }
}

// The rings go in this many rounds: one for each if the radii differ between samples.
inline Index rounds(const Problem& p) { return p.per == Per::kSample ? p.outer_ring() + 1 : 1; }
inline Span rings_of_round(const Problem& p, Index round) {
  return p.per == Per::kSample ? Span{round, round + 1} : Span{0, p.outer_ring() + 1};
}

// The forward pass, or the input gradient if `transposed`.
inline void convolve(const Problem& p, bool transposed) {
  const Index pixel = spread(transposed ? p.group_filters : p.group_channels);
  const double strides = std::min(p.down.stride, p.down.in) * std::min(p.across.stride, p.across.in);
  const double density = transposed ? 1 / strides : strides;  // Source pixels for each result pixel.
  // The input gradient keeps a copy of the source for each round.
  const Index copies = transposed ? rounds(p) : 1;
  const Grid grid = cut_regions(p, transposed ? p.dx : p.y, kSourceFloats / (pixel * density * copies),
                                kLeastPixels * (transposed ? std::min(strides, 4.0) : 1), kMostPixels);
  const Division division(p, transposed, grid, grid.count() > p.threads ? 0 : p.taps());
  const Dense d = plan(p, transposed, division.parts);
  const Index tap_stride = spread(d.depth * kPanel);
  const auto pack = [&](Index group, Index panel, float* to) {
    if (d.live_columns(group, panel, 0) == 0) return;
    // In pieces, so that selecting finds them in the L1 cache.
    const Index depth = d.live_depth(group, 0), piece = round_up(ceil_div(kDepth, p.taps()), kLanes);
    for (Index step = 0; step < depth; step += piece) {
      d.load_panel(group, panel, {step, std::min(step + piece, depth)}, to + step * kPanel, tap_stride);
    }
  };
  const Index panel_floats = checked_size({p.taps(), tap_stride});
  for_each_task(d, division, panel_floats, pack, [&](const PanelTask& task, const PanelTask&, const Panels& shared) {
    const Index group = task.group;
    const Region& region = task.region;
    const Phases phases(p.down, p.across, region.rect, transposed);
    const Index images = region.images.size();
    const Channels sources = d.sources(group).part({0, d.live_depth(group, 0)});
    const Index last = d.result.accumulate && !transposed ? d.order(group).live(0) : d.width;
    const Span panels = task.panels & Span{0, ceil_div(last, kPanel)};
    if (panels.empty() || (d.result.accumulate && sources.count == 0)) return;
    // Channels-last results are written once all the channels of a pixel are there.
    const Index held = !d.result.interleaved()  ? 1
                       : d.results(group).order ? panels.size()
                                                : std::min<Index>(panels.size(), 4);
    const auto stretches = [](const std::vector<Phase>& axis, Span bounds, Span limit) {
      return Stretches(axis.data(), axis.size(), bounds, limit);
    };
    const Source source(stretches(phases.rows, d.source.bounds().rows, phases.sources.rows),
                        stretches(phases.cols, d.source.bounds().cols, phases.sources.cols), images, pixel, copies);
    const Scratch result_data({region.size(), spread(held * kPanel)}), bias({held, kPanel}),
        own({!shared, panel_floats});
    const Stack result(result_data, region.rect, spread(held * kPanel));
    source.load(d.source, region.images, sources);
    const Index copy_floats = transposed ? images * source.stack.image : 0;
    for (Index round = 0; transposed && round < copies; ++round) {
      if (round) std::copy_n(source.data + (round - 1) * copy_floats, copy_floats, source.data + round * copy_floats);
      for (Index i = 0; i < images; ++i) {
        d.drop_filters(group, region.images.begin + i, round, {0, sources.count}, source.stack[round * images + i]);
      }
    }
    std::vector<PhasePlan> plans;
    for (const Phase& down : phases.rows) {
      for (const Phase& across : phases.cols) plans.emplace_back(d, down, across, images, source, result);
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
        if (!shared) pack(group, panel, own);
        const Index column = (panel - first) * kPanel;
        for (Index round = rounds(p) - 1; round >= 0; --round) {
          for (const PhasePlan& phase : plans) {
            multiply_phase(d, group, panel, phase, rings_of_round(p, round), source.data + round * copy_floats,
                           shared ? shared(group, panel) : +own, result.maps.data + column);
          }
          for (Index i = 0; !transposed && p.per == Per::kSample && i < images; ++i) {
            d.drop_filters(group, region.images.begin + i, round, d.panel_columns(panel), result[i].shifted(column),
                           bias + column);
          }
        }
      }
      for (Index i = 0; i < images; ++i) store_maps(d.result, region.images.begin + i, results, result[i]);
    }
  });
}

// For each tap, channels are the rows of the product, sorted filters its columns, and pixels are summed over.
inline void weight_gradient(const Problem& p) {
  const Dense d = plan(p, false, 1);
  const Grid grid = cut_regions(p, p.y, kGradientPixels, kGradientPixels, kGradientPixels);
  for_each_gradient_block(d, grid, kGradientSide, false, [&](const GradientBlock& block, Span regions, float* sums) {
    const Index tap_stride = block.tap_stride(), pixel = spread(block.steps.size());
    std::fill_n(sums, block.panels.size() * p.taps() * tap_stride, 0.0f);
    const Channels channels = d.channels(block.group).part(block.steps);
    const Channels filters = d.filters(block.group).part(block.slots() & Span{0, d.order(block.group).live(0)});
    if (filters.count <= 0) return;
    std::vector<Run> runs;
    for (Index r = regions.begin; r < regions.end; ++r) {
      const Region region = grid[r];
      const Phase down = p.down.forward(region.rect.rows), across = p.across.forward(region.rect.cols);
      const Index images = region.images.size(), panel_floats = spread(region.size() * kPanel);
      // Padding is never read. These are no structured bindings, which a C++17 lambda may not capture.
      const Span rows = p.x.bounds().rows, cols = p.x.bounds().cols;
      const Source x(Stretches(&down, 1, rows, rows), Stretches(&across, 1, cols, cols), images, pixel);
      const Scratch dy_data({block.panels.size(), panel_floats});
      const Stack dy(dy_data, region.rect, kPanel);
      const auto for_each_gradient_panel = [&](auto f) {
        for (Index i = 0; i < images; ++i) {
          for (Index lane = 0; lane < filters.count; lane += kPanel) {
            f(region.images.begin + i, Span{lane, std::min(lane + kPanel, filters.count)},
              dy[i].shifted(lane / kPanel * panel_floats));
          }
        }
      };
      const auto add_tap = [&](Index tap) {
        const Index row = tap / p.across.kernel, col = tap % p.across.kernel;
        const Span ys = down.results_within(row, rows), xs = across.results_within(col, cols);
        if (ys.empty() || xs.empty()) return;
        const Maps& maps = x.stack.maps;
        const Index corner =
            maps.offset(x.rows.find(down.source(ys.begin, row)), x.cols.find(across.source(xs.begin, col)));
        const Index step = across.stride * pixel;
        runs.clear();
        for (Index i = 0; i < images; ++i) {
          for (Index y = ys.begin; y < ys.end; ++y) {
            const Run run{i * x.stack.image + corner + (y - ys.begin) * down.stride * maps.row,
                          i * dy.image + dy.maps.offset(down.out[y], across.out[xs.begin]), xs.size()};
            Run* last = runs.empty() ? nullptr : &runs.back();
            if (last && last->a + last->depth * step == run.a && last->b + last->depth * kPanel == run.b) {
              last->depth += run.depth;
            } else {
              runs.push_back(run);
            }
          }
        }
        for (Index i = 0; i < block.panels.size(); ++i) {
          const Index columns = d.live_columns(block.group, block.panels.begin + i, d.taps.ring(tap));
          if (columns == 0) continue;
          multiply<Form::kTransposed>(
              {x.data, step, dy_data + i * panel_floats, sums + (i * p.taps() + tap) * tap_stride, runs.data(),
               static_cast<Index>(runs.size()), true},
              channels.count, columns);
        }
      };
      x.load(p.x, region.images, channels);
      for_each_gradient_panel(
          [&](Index image, Span lanes, const Maps& maps) { load_maps(p.y, image, filters.part(lanes), maps); });
      for (Index round = 0; round < rounds(p); ++round) {
        if (p.per == Per::kSample) {
          for_each_gradient_panel([&, first = block.slots().begin](Index image, Span lanes, const Maps& maps) {
            d.drop_filters(block.group, image, round, {first + lanes.begin, first + lanes.end}, maps);
          });
        }
        for (Index tap = 0; tap < p.taps(); ++tap) {
          if (rings_of_round(p, round).has(d.taps.ring(tap))) add_tap(tap);
        }
      }
    }
  });
}

}  // namespace sdc::direct
