// The weight gradient as a direct sum. For each tap, channels are the rows of the product, sorted filters its columns,
// and pixels are summed over. If the filters would leave many lanes idle it is transposed, like the input gradient.
//
// Pairs of bfloat16 hold the same pixel of two samples, which then count as one image.
#pragma once

#include "regions.h"
#include "source.h"

namespace sdc::direct {

constexpr Index kGradientPixels = 128;  // So many of both operands stay in the L1 cache.
constexpr Index kGradientSide = 256;    // Repays copying both operands for each block of the weight gradient.

inline bool pairs_samples(const Problem& p) { return p.x.takes_pairs() && p.y.takes_pairs() && p.batch > 1; }

inline bool transposes_gradient(const Layer& l) {
  constexpr double kLeastGain = 1.3;
  if (l.taps() == 1 && l.channels_last) return false;  // Copying the input would cost more than the products.
  const double plain = double(l.down.out) * l.across.out * l.group_channels * ceil_div(l.group_filters, kLanes),
               transposed = double(l.down.in) * l.across.in * l.group_filters * ceil_div(l.group_channels, kLanes);
  return l.down.stride == 1 && l.across.stride == 1 && l.per != Per::kSample && kLeastGain * transposed < plain;
}

// Sums one block. The taps move over the source, whose channels are the rows. Regions are those of the other operand.
class GradientTask {
 public:
  GradientTask(const Dense& d, const GradientBlock& block, float* sums)
      : d_(d),
        p_(d.p),
        other_(d.transposed ? p_.x : p_.y),
        block_(block),
        sums_(sums),
        rows_(d.sources(block.group).part(block.steps & Span{0, d.live_depth(block.group, 0)})),
        columns_(d.results(block.group).part(block.slots() & Span{0, d.live_width(block.group)})),
        joins_taps_(rows_.count < kTileRows && p_.taps() > 1),
        pairs_(pairs_samples(p_)) {
    std::fill_n(sums, block.panels.size() * p_.taps() * block.tap_stride(), 0.0f);
  }

  // `next` is the region that follows, if any.
  void add(const Region& region, const Region& next) {
    if (rows_.count <= 0 || columns_.count <= 0) return;
    const Phase down = phase(p_.down, region.rect.rows), across = phase(p_.across, region.rect.cols);
    const Layout source = layout(down, across);
    const Index images = region.images.size(), panel_floats = spread(region.size() * kPanel);
    const Scratch copy({source.copied(), images, source.image}), panels({block_.panels.size(), panel_floats});
    const float* data = source.copied() ? +copy : source.load(d_.source, region.images, rows_, nullptr);
    for (Index i = 0; source.copied() && i < images; ++i) {
      load_image(region.images.begin + i, copy + i * source.image, source.image,
                 [&](Index sample, float* to) { source.load(d_.source, {sample, sample + 1}, rows_, to); });
    }
    const auto for_each_panel = [&](auto f) {
      for (Index i = 0; i < images; ++i) {
        for (Index lane = 0; lane < columns_.count; lane += kPanel) {
          float* panel = panels + lane / kPanel * panel_floats + i * region.rect.area() * kPanel;
          f(region.images.begin + i, Span{lane, std::min(lane + kPanel, columns_.count)},
            Maps::by_pixel(panel, region.rect, kPanel));
        }
      }
    };
    for_each_panel([&](Index image, Span lanes, const Maps& maps) {
      load_image(image, maps.data, region.rect.area() * kPanel, [&](Index sample, float* to) {
        load_maps(other_, sample, columns_.part(lanes), Maps::by_pixel(to, region.rect, kPanel));
      });
    });
    expect(next);
    const Operands operands{down, across, images, source, data, panels, panel_floats};
    for (Index round = 0; round < rounds(p_); ++round) {
      if (p_.per == Per::kSample) {
        for_each_panel([&, first = block_.slots().begin](Index image, Span lanes, const Maps& maps) {
          for (Index lane = lanes.begin; lane < lanes.end; lane += kLanes) {
            maps.shifted(lane - lanes.begin).keep_bits(kept_filters(image, round, first + lane));
          }
        });
      }
      const Span rings = rings_of_round(p_, round);
      joins_taps_ ? add_joined_taps(operands, rings) : add_each_tap(operands, rings);
    }
  }

 private:
  // Of one region. The other operand is held as [panel][image][pixel][kPanel].
  struct Operands {
    Phase down, across;
    Index images;
    const Layout& source;
    const float *source_data, *panels;
    Index panel_floats;
  };

  // With a stride of 1 there is one phase either way.
  Phase phase(const Axis& axis, Span span) const { return d_.transposed ? axis.backward(span)[0] : axis.forward(span); }

  // Fills so many floats of an image through `load_sample(sample, to)`. An odd last sample is paired with zeros.
  template <class Load>
  void load_image(Index image, float* to, Index floats, Load load_sample) const {
    load_sample(image << pairs_, to);
    if (!pairs_) return;
    const bool alone = 2 * image + 1 == p_.batch;
    const Scratch buffer({floats});
    const float* second = buffer;
    if (!alone) load_sample(2 * image + 1, buffer);
    for (Index i = 0; i < floats; i += kLanes) {
      store(to + i, pair_lanes(load(to + i), alone ? Vec{} : load(second + i)));
    }
  }

  // Marks the bits of a block of filters that keep this ring in this image.
  IntVec kept_filters(Index image, int ring, Index slot) const {
    const auto of = [&](Index sample) {
      return d_.kept_filters(block_.group, std::min(sample, p_.batch - 1), ring, slot);
    };
    return pairs_ ? (of(2 * image) & 0xffff) | (of(2 * image + 1) & ~0xffff) : of(image);
  }

  // Has the products fetch what this region will copy or read.
  void expect(const Region& region) {
    ahead_.clear();
    if (region.images.empty()) return;
    const Rect read{phase(p_.down, region.rect.rows).sources(), phase(p_.across, region.rect.cols).sources()};
    // Under a large dilation or stride, little of that rectangle is read.
    const bool dense = double(read.rows.size()) * read.cols.size() <= 2 * p_.taps() * region.rect.area();
    for (Index i = region.images.begin << pairs_; i < std::min(region.images.end << pairs_, p_.batch); ++i) {
      if (dense) ahead_.add(d_.source.shifted(i * d_.source.image), read, rows_);
      ahead_.add(other_.shifted(i * other_.image), region.rect, columns_);
    }
    const Index tiles =
        joins_taps_ ? p_.taps() * rows_.count / kTileRows : p_.taps() * ceil_div(rows_.count, kTileRows);
    ahead_.pace(tiles * ceil_div(columns_.count, kPanel) * 3 / 4);  // A little early, since dead taps take no turn.
  }

  // Only joined taps read padding.
  Layout layout(const Phase& down, const Phase& across) const {
    const View& view = d_.source;
    const Rect bounds = view.bounds(), read{down.sources(), across.sources()},
               held = joins_taps_ ? read : read & bounds;
    // Pixels this far apart crowd into a few sets of the caches, and every tap would fetch them anew.
    const bool crowded = p_.taps() > 1 && view.pixel * across.stride % 512 == 0;
    if (!crowded && readable_in_place(view, rows_) && held == (read & bounds) && (joins_taps_ || view.channel == 1)) {
      return Layout(view);
    }
    return Layout(Stretches(&down, 1, bounds.rows, held.rows), Stretches(&across, 1, bounds.cols, held.cols),
                  spread(rows_.count));
  }

  // Lists these pixels of each image, whose first reads the source at `corner`.
  void list_runs(const Operands& o, Rect pixels, Index corner) {
    runs_.clear();
    for (Index i = 0; i < o.images; ++i) {
      for (Index y = pixels.rows.begin; y < pixels.rows.end; ++y) {
        const Run run{i * o.source.image + corner + (y - pixels.rows.begin) * o.down.stride * o.source.row,
                      ((i * o.down.count + y) * o.across.count + pixels.cols.begin) * kPanel, pixels.cols.size()};
        append(runs_, run, o.across.stride * o.source.pixel, kPanel);
      }
    }
  }

  // Adds the listed runs to `count` rows of each panel's sums from this tap on, as far as the ring's columns are live.
  void multiply_panels(const Operands& o, Index tap, Index ring, Index count) {
    for (Index i = 0; count > 0 && i < block_.panels.size(); ++i) {
      const Index columns = d_.live_columns(block_.group, block_.panels.begin + i, ring);
      if (columns == 0) continue;
      const Product product{o.source_data,
                            o.across.stride * o.source.pixel,
                            o.panels + i * o.panel_floats,
                            sums_ + (i * p_.taps() + tap) * block_.tap_stride(),
                            runs_.data(),
                            static_cast<Index>(runs_.size()),
                            true,
                            &ahead_,
                            joins_taps_ ? joined_sources_.data() : nullptr,
                            joins_taps_ ? joined_results_.data() : nullptr};
      with_pairs(pairs_, [&](auto pairs) { multiply<Form::kTransposed, pairs()>(product, count, columns); });
    }
  }

  // Calls `f(tap, rows, pixels, corner)` for each tap in these rings that reaches inside the image, with its live rows,
  // the pixels for which it does and where it lies for the first of them.
  template <class F>
  void for_each_tap(const Operands& o, Span rings, F f) const {
    for (Index row = 0; row < p_.down.kernel; ++row) {
      const Span ys = o.down.results_within(row, {0, d_.source.height});
      for (Index col = 0; col < p_.across.kernel && !ys.empty(); ++col) {
        const Index tap = o.down.tap[row] * p_.across.kernel + o.across.tap[col], ring = d_.taps.ring(tap);
        const Span xs = o.across.results_within(col, {0, d_.source.width});
        if (xs.empty() || !rings.has(ring)) continue;
        const Rect pixels = joins_taps_ ? Rect{{0, o.down.count}, {0, o.across.count}} : Rect{ys, xs};
        f(tap, (block_.steps & Span{0, d_.live_depth(block_.group, ring)}).size(), pixels,
          o.source.offset(o.down.source(pixels.rows.begin, row), o.across.source(pixels.cols.begin, col)));
      }
    }
  }

  void add_each_tap(const Operands& o, Span rings) {
    for_each_tap(o, rings, [&](Index tap, Index rows, Rect pixels, Index corner) {
      list_runs(o, pixels, corner);
      multiply_panels(o, tap, d_.taps.ring(tap), rows);
    });
  }

  // Few rows cannot fill a tile, so those of all the taps make one product.
  void add_joined_taps(const Operands& o, Span rings) {
    joined_sources_.clear(), joined_results_.clear();
    Index first = 0;
    for_each_tap(o, rings, [&](Index tap, Index rows, Rect pixels, Index corner) {
      if (joined_sources_.empty()) list_runs(o, pixels, first = corner);
      for (Index row = 0; row < rows; ++row) {
        joined_sources_.push_back(corner - first + row * o.source.channel);
        joined_results_.push_back(tap * block_.tap_stride() / kPanel + row);
      }
    });
    multiply_panels(o, 0, rings.begin, joined_sources_.size());
  }

  const Dense& d_;
  const Problem& p_;
  const View& other_;
  const GradientBlock block_;
  float* const sums_;
  const Channels rows_, columns_;
  const bool joins_taps_, pairs_;
  Lookahead ahead_;
  std::vector<Run> runs_;
  std::vector<Index> joined_sources_, joined_results_;
};

inline void weight_gradient(const Problem& p) {
  const Dense d = plan(p, transposes_gradient(p), 1);
  const Index pixels = d.depth + d.width <= 2 * kPanel ? kDepth : kGradientPixels;  // Narrow pixels are smaller.
  const Index images = pairs_samples(p) ? ceil_div(p.batch, 2) : p.batch;
  const Grid grid = cut_regions(p, images, d.transposed ? p.x : p.y, pixels, pixels, pixels);
  for_each_gradient_block(d, grid, kGradientSide, false, [&](const GradientBlock& block, Span regions, float* sums) {
    GradientTask task(d, block, sums);
    for (Index r = regions.begin; r < regions.end; ++r) task.add(grid[r], r + 1 < regions.end ? grid[r + 1] : Region{});
  });
}

}  // namespace sdc::direct
