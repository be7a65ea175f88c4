// The weight gradient as a direct sum. For each tap, channels are the rows of the product, sorted filters its columns,
// and pixels are summed over. Pairs of bfloat16 hold the same pixel of two samples, which then count as one image.
#pragma once

#include "regions.h"
#include "source.h"

namespace sdc::direct {

constexpr Index kGradientPixels = 128;  // So many of both operands stay in the L1 cache.
constexpr Index kGradientSide = 256;    // Repays copying both operands for each block of the weight gradient.

inline bool pairs_samples(const Layer& l) { return l.dtype == Dtype::kBfloat16 && multiplies_pairs() && l.batch > 1; }

// Sums one block.
class GradientTask {
 public:
  GradientTask(const Dense& d, const GradientBlock& block, float* sums)
      : d_(d),
        p_(d.p),
        block_(block),
        sums_(sums),
        channels_(d.channels(block.group).part(block.steps)),
        filters_(d.filters(block.group).part(block.slots() & Span{0, d.order(block.group).live(0)})),
        joins_taps_(channels_.count < kTileRows && p_.taps() > 1),
        pairs_(pairs_samples(p_)) {
    std::fill_n(sums, block.panels.size() * p_.taps() * block.tap_stride(), 0.0f);
  }

  // `next` is the region that follows, if any.
  void add(const Region& region, const Region& next) {
    if (filters_.count <= 0) return;
    const Phase down = p_.down.forward(region.rect.rows), across = p_.across.forward(region.rect.cols);
    const Layout x = layout(down, across);
    const Index images = region.images.size(), panel_floats = spread(region.size() * kPanel);
    const Scratch copy({x.copied(), images, x.image}), dy({block_.panels.size(), panel_floats});
    const float* x_data = x.copied() ? +copy : x.load(p_.x, region.images, channels_, nullptr);
    for (Index i = 0; x.copied() && i < images; ++i) {
      load_image(region.images.begin + i, copy + i * x.image, x.image,
                 [&](Index sample, float* to) { x.load(p_.x, {sample, sample + 1}, channels_, to); });
    }
    const Operands operands{down, across, images, x, x_data, dy, panel_floats};
    const auto for_each_panel = [&](auto f) {
      for (Index i = 0; i < images; ++i) {
        for (Index lane = 0; lane < filters_.count; lane += kPanel) {
          float* data = dy + lane / kPanel * panel_floats + i * region.rect.area() * kPanel;
          f(region.images.begin + i, Span{lane, std::min(lane + kPanel, filters_.count)},
            Maps::by_pixel(data, region.rect, kPanel));
        }
      }
    };
    for_each_panel([&](Index image, Span lanes, const Maps& maps) {
      load_image(image, maps.data, region.rect.area() * kPanel, [&](Index sample, float* to) {
        load_maps(p_.y, sample, filters_.part(lanes), Maps::by_pixel(to, region.rect, kPanel));
      });
    });
    expect(next);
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
  // Of one region. The output gradient is held as [panel][image][pixel][kPanel].
  struct Operands {
    Phase down, across;
    Index images;
    const Layout& x;
    const float *x_data, *dy;
    Index panel_floats;
  };

  // Fills so many floats of an image through `load_sample(sample, to)`. An odd last sample is paired with zeros.
  template <class Load>
  void load_image(Index image, float* to, Index floats, Load load_sample) const {
    load_sample(image << pairs_, to);
    if (!pairs_) return;
    const bool alone = 2 * image + 1 == p_.batch;
    const Scratch buffer({floats});
    const float* second = buffer;
    if (!alone) load_sample(2 * image + 1, buffer);
    for (Index i = 0; i < floats; i += kLanes)
      store(to + i, pair_lanes(load(to + i), alone ? Vec{} : load(second + i)));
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
    const Rect read{p_.down.forward(region.rect.rows).sources(), p_.across.forward(region.rect.cols).sources()};
    const bool dense = read.area() <= 2 * p_.taps() * region.rect.area();  // Not so under a large dilation or stride.
    ahead_.clear();
    for (Index i = region.images.begin << pairs_; i < std::min(region.images.end << pairs_, p_.batch); ++i) {
      if (dense) ahead_.add(p_.x.shifted(i * p_.x.image), read, channels_);
      ahead_.add(p_.y.shifted(i * p_.y.image), region.rect, filters_);
    }
    const Index tiles =
        joins_taps_ ? p_.taps() * channels_.count / kTileRows : p_.taps() * ceil_div(channels_.count, kTileRows);
    ahead_.pace(tiles * ceil_div(filters_.count, kPanel) * 3 / 4);
  }

  void add_product(const Product& product, Index rows, Index columns) const {
    if (columns == 0) return;
    with_pairs(pairs_, [&](auto pairs) { multiply<Form::kTransposed, pairs()>(product, rows, columns); });
  }

  // Only joined taps read padding.
  Layout layout(const Phase& down, const Phase& across) const {
    const Rect bounds = p_.x.bounds(), read{down.sources(), across.sources()},
               held = joins_taps_ ? read : read & bounds;
    // Pixels this far apart crowd into a few sets of the caches, and every tap would fetch them anew.
    const bool crowded = p_.taps() > 1 && p_.x.pixel * across.stride % 512 == 0;
    if (!crowded && readable_in_place(p_.x, channels_) && held == (read & bounds) &&
        (joins_taps_ || p_.x.channel == 1)) {
      return Layout(p_.x);
    }
    return Layout(Stretches(&down, 1, bounds.rows, held.rows), Stretches(&across, 1, bounds.cols, held.cols),
                  spread(channels_.count));
  }

  // Lists these pixels of each image, whose first reads the input at `corner`.
  void list_runs(const Operands& o, Rect pixels, Index corner) {
    runs_.clear();
    for (Index i = 0; i < o.images; ++i) {
      for (Index y = pixels.rows.begin; y < pixels.rows.end; ++y) {
        const Run run{i * o.x.image + corner + (y - pixels.rows.begin) * o.down.stride * o.x.row,
                      ((i * o.down.count + y) * o.across.count + pixels.cols.begin) * kPanel, pixels.cols.size()};
        append(runs_, run, o.across.stride * o.x.pixel, kPanel);
      }
    }
  }

  Product product(const Operands& o, Index panel, Index tap) {
    return {o.x_data,
            o.across.stride * o.x.pixel,
            o.dy + panel * o.panel_floats,
            sums_ + (panel * p_.taps() + tap) * block_.tap_stride(),
            runs_.data(),
            static_cast<Index>(runs_.size()),
            true,
            &ahead_};
  }

  // Calls `f(tap, pixels, corner)` for each tap in these rings that reaches inside the image, with the pixels for which
  // it does and where it lies for the first of them.
  template <class F>
  void for_each_tap(const Operands& o, Span rings, F f) const {
    for (Index row = 0; row < p_.down.kernel; ++row) {
      const Span ys = o.down.results_within(row, {0, p_.down.in});
      for (Index col = 0; col < p_.across.kernel && !ys.empty(); ++col) {
        const Index tap = row * p_.across.kernel + col;
        const Span xs = o.across.results_within(col, {0, p_.across.in});
        if (xs.empty() || !rings.has(d_.taps.ring(tap))) continue;
        const Rect pixels = joins_taps_ ? Rect{{0, o.down.count}, {0, o.across.count}} : Rect{ys, xs};
        f(tap, pixels, o.x.offset(o.down.source(pixels.rows.begin, row), o.across.source(pixels.cols.begin, col)));
      }
    }
  }

  void add_each_tap(const Operands& o, Span rings) {
    for_each_tap(o, rings, [&](Index tap, Rect pixels, Index corner) {
      list_runs(o, pixels, corner);
      for (Index i = 0; i < block_.panels.size(); ++i) {
        const Index columns = d_.live_columns(block_.group, block_.panels.begin + i, d_.taps.ring(tap));
        add_product(product(o, i, tap), channels_.count, columns);
      }
    });
  }

  // Few channels cannot fill a tile, so the channels of all the taps are the rows of one product.
  void add_joined_taps(const Operands& o, Span rings) {
    sources_.clear(), results_.clear();
    Index first = 0;
    for_each_tap(o, rings, [&](Index tap, Rect pixels, Index corner) {
      if (sources_.empty()) list_runs(o, pixels, first = corner);
      for (Index channel = 0; channel < channels_.count; ++channel) {
        sources_.push_back(corner - first + channel * o.x.channel);
        results_.push_back(tap * block_.tap_stride() / kPanel + channel);
      }
    });
    for (Index i = 0; i < block_.panels.size() && !sources_.empty(); ++i) {
      Product joined = product(o, i, 0);
      joined.picks = sources_.data(), joined.result_rows = results_.data();
      add_product(joined, sources_.size(), d_.live_columns(block_.group, block_.panels.begin + i, rings.begin));
    }
  }

  const Dense& d_;
  const Problem& p_;
  const GradientBlock block_;
  float* const sums_;
  const Channels channels_, filters_;
  const bool joins_taps_, pairs_;
  Lookahead ahead_;
  std::vector<Run> runs_;
  std::vector<Index> sources_, results_;
};

inline void weight_gradient(const Problem& p) {
  const Dense d = plan(p, false, 1);
  const Index pixels = d.depth + d.width <= 2 * kPanel ? kDepth : kGradientPixels;  // Narrow pixels are smaller.
  const Grid grid = cut_regions(p, pairs_samples(p) ? ceil_div(p.batch, 2) : p.batch, p.y, pixels, pixels, pixels);
  for_each_gradient_block(d, grid, kGradientSide, false, [&](const GradientBlock& block, Span regions, float* sums) {
    GradientTask task(d, block, sums);
    for (Index r = regions.begin; r < regions.end; ++r) task.add(grid[r], r + 1 < regions.end ? grid[r + 1] : Region{});
  });
}

}  // namespace sdc::direct
