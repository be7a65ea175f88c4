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
  const double plain = double(l.volume(false)) * l.group_channels * ceil_div(l.group_filters, kLanes),
               transposed = double(l.volume(true)) * l.group_filters * ceil_div(l.group_channels, kLanes);
  return l.deep.stride * l.down.stride * l.across.stride == 1 && l.per != Per::kSample &&
         kLeastGain * transposed < plain;
}

// Sums one block. The taps move over the source, whose channels are the rows. Regions are those of the other operand.
class GradientTask {
 public:
  GradientTask(const Dense& d, const GradientBlock& block, float* sums)
      : d_(d),
        p_(d.p),
        other_(d.transposed ? p_.x : p_.y),
        depth_(p_.deep.source_size(d.transposed)),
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
    const Sweep sweep = sweep_of(region);
    const Layout source = layout(sweep);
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
          float* panel = panels + lane / kPanel * panel_floats + i * region.volume() * kPanel;
          f(region.images.begin + i, Span{lane, std::min(lane + kPanel, columns_.count)},
            Maps::by_pixel(panel, region.stacked(), kPanel));
        }
      }
    };
    for_each_panel([&](Index image, Span lanes, const Maps& maps) {
      load_image(image, maps.data, region.volume() * kPanel, [&](Index sample, float* to) {
        for (Index z = region.slices.begin; z < region.slices.end; ++z, to += region.rect.area() * kPanel) {
          load_maps(other_.slices_of(sample, z), 0, columns_.part(lanes), Maps::by_pixel(to, region.rect, kPanel));
        }
      });
    });
    expect(next);
    const Operands operands{sweep, images, source, data, panels, panel_floats};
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
  struct Operands : Sweep {
    Index images;
    const Layout& source;
    const float *source_data, *panels;
    Index panel_floats;
  };

  // With a stride of 1 there is one phase either way.
  Sweep sweep_of(const Region& region) const {
    const auto phase = [&](const Axis& axis, Span span) {
      return d_.transposed ? axis.backward(span)[0] : axis.forward(span);
    };
    return {phase(p_.deep, region.slices), phase(p_.down, region.rect.rows), phase(p_.across, region.rect.cols)};
  }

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
    const auto [deep, down, across] = sweep_of(region);
    const Rect read{down.sources(), across.sources()};
    const Span slices = deep.sources() & Span{0, depth_};
    // Under a large dilation or stride, little of that is read.
    const bool dense = double(slices.size()) * read.rows.size() * read.cols.size() <= 2 * p_.taps() * region.volume();
    for (Index i = region.images.begin << pairs_; i < std::min(region.images.end << pairs_, p_.batch); ++i) {
      for (Index z = slices.begin; dense && z < slices.end; ++z) ahead_.add(d_.source.slices_of(i, z), read, rows_);
      for (Index z = region.slices.begin; z < region.slices.end; ++z)
        ahead_.add(other_.slices_of(i, z), region.rect, columns_);
    }
    const Index tiles =
        joins_taps_ ? p_.taps() * rows_.count / kTileRows : p_.taps() * ceil_div(rows_.count, kTileRows);
    ahead_.pace(tiles * ceil_div(columns_.count, kPanel) * 3 / 4);  // A little early, since dead taps take no turn.
  }

  // Only joined taps read padding.
  Layout layout(const Sweep& sweep) const {
    const auto& [deep, down, across] = sweep;
    const View& view = d_.source;
    const bool inside = Span{0, depth_}.covers(deep.sources()) && view.bounds().rows.covers(down.sources()) &&
                        view.bounds().cols.covers(across.sources());
    // Pixels this far apart crowd into a few sets of the caches, and every tap would fetch them anew.
    const bool crowded = p_.taps() > 1 && view.pixel * across.stride % 512 == 0;
    if (!crowded && readable_in_place(view, rows_) && (joins_taps_ ? inside : view.channel == 1)) return Layout(view);
    return Layout(Stretches(&deep, 1, depth_, joins_taps_), Stretches(&down, 1, view.height, joins_taps_),
                  Stretches(&across, 1, view.width, joins_taps_), depth_, spread(rows_.count));
  }

  // Lists these pixels, whose first reads the source at `corner`.
  void list_runs(const Operands& o, const Region& pixels, Index corner) {
    const auto [images, rect, slices] = pixels;
    runs_.clear();
    for (Index i = images.begin; i < images.end; ++i) {
      for (Index z = slices.begin; z < slices.end; ++z) {
        Run run{i * o.source.image + corner + (z - slices.begin) * o.deep.stride * o.source.slice,
                (((i * o.deep.count + z) * o.down.count + rect.rows.begin) * o.across.count + rect.cols.begin) * kPanel,
                rect.cols.size()};
        for (Index y = rect.rows.size(); y > 0; --y) {
          append(runs_, run, o.across.stride * o.source.pixel, kPanel);
          run.a += o.down.stride * o.source.row, run.b += o.across.count * kPanel;
        }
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
    const Region all{{0, o.images}, {{0, o.down.count}, {0, o.across.count}}, {0, o.deep.count}};
    for (Index slice = 0; slice < p_.deep.kernel; ++slice) {
      const Span zs = o.deep.results_within(slice, {0, depth_});
      for (Index row = 0; row < p_.down.kernel && !zs.empty(); ++row) {
        const Span ys = o.down.results_within(row, {0, d_.source.height});
        for (Index col = 0; col < p_.across.kernel && !ys.empty(); ++col) {
          const Index tap = p_.tap(o.deep.tap[slice], o.down.tap[row], o.across.tap[col]), ring = d_.taps.ring(tap);
          const Span xs = o.across.results_within(col, {0, d_.source.width});
          if (xs.empty() || !rings.has(ring)) continue;
          const Region pixels = joins_taps_ ? all : Region{all.images, {ys, xs}, zs};
          f(tap, (block_.steps & Span{0, d_.live_depth(block_.group, ring)}).size(), pixels,
            o.source.offset(o.deep.source(pixels.slices.begin, slice), o.down.source(pixels.rect.rows.begin, row),
                            o.across.source(pixels.rect.cols.begin, col)));
        }
      }
    }
  }

  void add_each_tap(const Operands& o, Span rings) {
    for_each_tap(o, rings, [&](Index tap, Index rows, const Region& pixels, Index corner) {
      list_runs(o, pixels, corner);
      multiply_panels(o, tap, d_.taps.ring(tap), rows);
    });
  }

  // Few rows cannot fill a tile, so those of all the taps make one product.
  void add_joined_taps(const Operands& o, Span rings) {
    joined_sources_.clear(), joined_results_.clear();
    Index first = 0;
    for_each_tap(o, rings, [&](Index tap, Index rows, const Region& pixels, Index corner) {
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
  const Index depth_;  // The source's slices.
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
  const Grid grid = cut_regions(p, images, d.transposed, pixels, pixels, pixels);
  for_each_gradient_block(d, grid, kGradientSide, false, [&](const GradientBlock& block, Span regions, float* sums) {
    GradientTask task(d, block, sums);
    for (Index r = regions.begin; r < regions.end; ++r) task.add(grid[r], r + 1 < regions.end ? grid[r + 1] : Region{});
  });
}

}  // namespace sdc::direct
