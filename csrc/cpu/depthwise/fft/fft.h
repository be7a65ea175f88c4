// Depthwise layers by FFT, whose cost hardly grows with the kernel.
//
// Channels fill the lanes. A task takes one block of them through a range of tiles, so that the kernels' spectrum
// stays in its cache. No transform holds two samples. The backward pass transforms the output gradient once for both
// gradients, and adds up the weight gradient as a spectrum. What noise.h doubts is summed directly.
#pragma once

#include "../chunks.h"
#include "../depthwise.h"
#include "plane.h"

namespace sdc::fft {

// A pass over one block of channels.
class Block {
 public:
  // The gradients of the kernels, and after them of the biases, are added to `gradients` if that is not null.
  Block(const Problem& problem, const Tiling& tiling, const Kernels& kernels, bool backward, float* gradients)
      : p(problem),
        t(tiling),
        k(kernels),
        backward_(backward),
        result_(backward ? p.dx : p.y),
        channels_(k.in_maps(1)),
        gradients_(gradients),
        plane_(t),
        rows_(t, std::max(t.most_rows(), t.down.taps().span.size())),
        partner_rows_(t, gradients ? t[0].results.rows.size() : 0),
        weights_({result_.data != nullptr, k.floats()}),
        selected_({result_.data && p.per == Per::kSample, k.floats()}),
        spectrum_({result_.data != nullptr, plane_.points(), kComplex}),
        sum_({gradients != nullptr, plane_.points(), kComplex}),
        listed_({gradients != nullptr, k.floats()}) {
    if (result_.data) k.load(weights_);
  }

  void run(Span tiles) {
    for (Index i = tiles.begin; i < tiles.end; ++i) {
      const Tile tile = t[i];
      if (i == tiles.begin || (p.per == Per::kSample && tile.image != sample_)) {
        finish_run();
        transform_kernels(tile.image);
      }
      prefetch(tile, i + 1 < tiles.end ? t[i + 1] : Tile{});
      correlate(i, tile);
    }
    finish_run();
  }

 private:
  // Consecutive tiles whose weight gradients are in `sum_`.
  struct Run {
    Span tiles{};
    Vec terms{}, faint{};     // The size of the terms, and the most that unlisted faint values add to any tap.
    bool has_listed = false;  // `listed_` has the most that listed ones add to each tap.
    PeakRange sources, partners;
  };

  Maps kernel_maps(float* data) const {
    return Maps::by_pixel(data, {{0, p.down.kernel}, {0, p.across.kernel}}, kLanes);
  }

  void transform_kernels(Index sample) {
    sample_ = sample, radii_ = k.radii_in(sample, 0, 0);
    if (!result_.data) return;
    kernels_ = k.of_sample(sample, weights_, selected_);
    kernel_sizes_ = plane_.analyse_rows(kernel_maps(kernels_), t.down.taps(), t.across.taps(), rows_);
    plane_.analyse_columns(rows_, t.down.taps(), spectrum_);
    gain_ = square_root(plane_.normalise(spectrum_).largest) * float(plane_.points());
  }

  // Has the results of this tile and the operands of the next fetched while this one is transformed.
  void prefetch(const Tile& tile, const Tile& next) {
    Prefetcher& prefetcher = plane_.prefetcher();
    prefetcher.clear();
    prefetcher.add(result_, tile.image, channels_, tile.results);
    prefetcher.add(backward_ ? p.y : p.x, next.image, channels_, next.sources);
    if (gradients_) prefetcher.add(p.x, next.image, channels_, next.results);
    prefetcher.spread_over(plane_.work(tile.results.rows.size()) *
                           (1 + (result_.data != nullptr) + (gradients_ != nullptr)));
  }

  void correlate(Index index, const Tile& tile) {
    const Rect biased = p.dbias.data ? t.share_of_sources(index) : Rect{};
    const Patch patch(backward_ ? p.y : p.x, channels_, tile.sources | biased);
    patch.load(tile.image);
    const Maps loaded = patch.maps(tile.image), sources = cropped(loaded, tile.sources);
    const bool drops = backward_ && must_drop_lanes(p.y, radii_);
    const bool sums_on_the_way = !drops && biased.rows == tile.sources.rows && biased.cols == tile.sources.cols;
    if (p.dbias.data && !sums_on_the_way) add_bias_gradient(sum_of(cropped(loaded, biased)));
    if (drops) drop_lanes(loaded, radii_);
    const Placement down = t.down.sources(tile.results.rows), across = t.across.sources(tile.results.cols);
    const Sizes sizes = plane_.analyse_rows(sources, down, across, rows_);
    if (p.dbias.data && sums_on_the_way) add_bias_gradient(sizes.sum);
    const Faint faint(sources, sizes);
    if (gradients_) join_run(index, tile, sources, sizes, faint);
    const Vec energy =
        plane_.correlate_columns(rows_, down, t.down.results(tile.results.rows), result_.data ? +spectrum_ : nullptr,
                                 gradients_ ? &partner_rows_ : nullptr, sum_);
    if (!result_.data) return;
    const Vec terms = with_resonance(size_of_terms(sizes, kernel_sizes_, p.taps()), sizes, gain_, 2 * plane_.points());
    write_results(tile, sources, faint, Floor(terms, energy));
  }

  void write_results(const Tile& tile, const Maps& sources, const Faint& faint, Floor floor) {
    const auto [rows, cols] = tile.results;
    const Patch patch(result_, channels_, tile.results);
    const Maps results = patch.maps(tile.image);
    const Vec bias = load(k.bias_of(kernels_, 0));
    const IntVec largest =
        plane_.synthesise_rows(rows_, t.down.results(rows), t.across.results(cols), results, floor, bias);
    if (!floor.is_negligible(largest)) {
      sum_results(sources, results, tile.results);
    } else if (!faint.where.rows.empty()) {
      // A result that reads only faint values lies within this of the bias, with the rounding of both.
      const Vec limit =
          faint.sum * kernel_sizes_.peak() + 2 * floor.height() + 0x1p-22f * bits_as<Vec>(magnitude(bias));
      const IntVec asked = (faint.sum > 0) & (kernel_sizes_.largest != 0);
      const auto doubtful = [&](Vec value, Index, Index) {
        return any(asked & (magnitude(value - bias) <= magnitude(limit)));
      };
      const Rect readers{t.down.readers(rows, faint.where.rows), t.across.readers(cols, faint.where.cols)};
      sum_results(sources, results, find_pixels(results, readers, doubtful));
    }
    patch.store(tile.image);
  }

  // Transforms the rows of the input, which the weight gradient correlates with the output gradient.
  void join_run(Index index, const Tile& tile, const Maps& dy, const Sizes& source, const Faint& faint_source) {
    const Patch x(p.x, channels_, tile.results);
    x.load(tile.image);
    const Sizes partner = plane_.analyse_rows(x.maps(tile.image), t.down.results(tile.results.rows),
                                              t.across.results(tile.results.cols), partner_rows_);
    const bool torn = run_.sources.is_torn_by(source) || run_.partners.is_torn_by(partner);
    if (torn || run_.tiles.size() == kRegionsPerSum) finish_run();
    if (run_.tiles.empty()) std::fill_n(+sum_, plane_.points() * kComplex, 0.0f);
    run_.tiles = run_.tiles | Span{index, index + 1};
    run_.terms = hypotenuse(run_.terms, size_of_terms(source, partner, tile.results.area()));
    bound_faint_terms(faint_source, x.maps(tile.image), partner, false);
    bound_faint_terms(Faint(x.maps(tile.image), partner), dy, source, true);
    run_.sources.add(source), run_.partners.add(partner);
  }

  // Bounds what one operand's faint values add to the weight gradient. A few are followed to each tap, or they would
  // cast doubt on all the taps that an empty region leaves at zero.
  void bound_faint_terms(const Faint& faint, const Maps& other, const Sizes& sizes, bool of_input) {
    if (faint.count > Faint::kListed) return void(run_.faint += faint.sum * sizes.peak());
    for (const Faint::Pixel* pixel = faint.pixels; pixel < faint.pixels + faint.count; ++pixel) {
      if (!std::exchange(run_.has_listed, true)) std::fill_n(+listed_, k.floats(), 0.0f);
      const Phases phases(p.down, p.across, {{pixel->y, pixel->y + 1}, {pixel->x, pixel->x + 1}}, of_input);
      const Phase down = phases.rows[0], across = phases.cols[0];
      const Span rows = down.taps_within(0, other.rect.rows), cols = across.taps_within(0, other.rect.cols);
      for (Index i = rows.begin; i < rows.end; ++i) {
        for (Index j = cols.begin; j < cols.end; ++j) {
          const Vec partner = bits_as<Vec>(magnitude(load(other.at(down.source(0, i), across.source(0, j)))));
          float* bound = kernel_maps(listed_).at(down.tap[i], across.tap[j]);
          store(bound, load(bound) + load(pixel->sizes) * partner);
        }
      }
    }
  }

  void finish_run() {
    const Run run = std::exchange(run_, {});
    if (run.tiles.empty()) return;
    const Placement down = t.down.taps(), across = t.across.taps();
    const Scratch found({k.floats()});
    std::fill_n(+found, k.floats(), 0.0f);
    const Maps maps = kernel_maps(found);
    Rows rows(t, down.span.size());
    const Vec energy = plane_.normalise(sum_).sum;
    plane_.synthesise_columns(sum_, rows, down);
    Floor floor(keep(radii_ >= 0, run.terms), keep(radii_ >= 0, energy));
    plane_.synthesise_rows(rows, down, across, maps, floor, Vec{});

    const auto live = [&](Index y, Index x) SDC_LAMBDA { return radii_ >= int(p.ring(y, x)); };
    const Rect taps{down.span, across.span};
    // The middle row of live taps is nearly always enough to show that the floor is far below the results.
    bool negligible = false;
    for (Index i = 0, height = taps.rows.size(); i < height && !negligible; ++i) {
      const Index y = taps.rows.begin + (i + height / 2) % height;
      IntVec largest{};
      for (Index x = taps.cols.begin; x < taps.cols.end; ++x) {
        largest = larger(largest, magnitude(load(maps.at(y, x))) & live(y, x));
      }
      negligible = floor.is_negligible(largest);
    }
    const bool has_faint = run.has_listed || any(run.faint > 0);
    Rect doubtful = find_pixels(maps, has_faint ? taps : Rect{}, [&](Vec value, Index y, Index x) SDC_LAMBDA {
      const Vec faint = run.has_listed ? run.faint + load(kernel_maps(listed_).at(y, x)) : run.faint;
      const IntVec small = (faint > 0) & (magnitude(value) <= magnitude(faint + 2 * floor.height()));
      return any(small) && any(small & live(y, x));
    });
    if (!negligible) doubtful = live_window();
    if (!doubtful.rows.empty()) sum_gradients(run.tiles, cropped(maps, doubtful));
    k.collect(sample_, found, gradients_);
  }

  Rect live_window() const { return {p.down.window(largest_lane(radii_)), p.across.window(largest_lane(radii_))}; }

  static Vec sum_of(const Maps& maps) {
    Vec total{};
    for (Index y = maps.rect.rows.begin; y < maps.rect.rows.end; ++y) {
      Vec row{};
      for (Index x = maps.rect.cols.begin; x < maps.rect.cols.end; ++x) row += load(maps.at(y, x));
      total += row;
    }
    return total;
  }

  void add_bias_gradient(Vec sum) const {
    float* total = k.bias_of(gradients_, 0);
    store(total, load(total) + sum);
  }

  Slide direct(const Phase& down, const Phase& across, const Maps& sources, const Maps& results, float* taps) const {
    return {down, across, sources, results, 1, 1, 0, taps, 0, 0, p.across.kernel * kLanes, k.bias_of(taps, 0), 0};
  }

  // The direct sum for a rectangle of results.
  void sum_results(const Maps& sources, const Maps& results, Rect rect) const {
    if (rect.rows.empty()) return;
    const Phases phases(p.down, p.across, rect, backward_);
    const Rect live = live_window();
    for (const Phase& down : phases.rows) {
      for (const Phase& across : phases.cols) {
        slide<false>(direct(down.only_taps(live.rows), across.only_taps(live.cols), sources, results, kernels_));
      }
    }
  }

  // The direct sum over some tiles for a rectangle of the weight gradient.
  void sum_gradients(Span tiles, const Maps& gradient) const {
    const auto [rows, cols] = gradient.rect;
    const Scratch own({k.floats()});
    for (Index i = tiles.begin; i < tiles.end; ++i) {
      const Tile tile = t[i];
      const Patch dy(p.y, channels_, tile.sources), x(p.x, channels_, tile.results);
      dy.load(tile.image), x.load(tile.image);
      std::fill_n(+own, k.floats(), 0.0f);
      const Phase down = p.down.forward(tile.sources.rows), across = p.across.forward(tile.sources.cols);
      slide<true>(direct(down.only_taps(rows), across.only_taps(cols), x.maps(tile.image), dy.maps(tile.image), own));
      for (Index y = rows.begin; y < rows.end; ++y) {
        for (Index x = cols.begin; x < cols.end; ++x) {
          const Vec before = i == tiles.begin ? Vec{} : load(gradient.at(y, x));
          store(gradient.at(y, x), before + load(kernel_maps(own).at(y, x)));
        }
      }
    }
  }

  const Problem& p;
  const Tiling& t;
  const Kernels& k;
  const bool backward_;
  const View& result_;
  const Channels channels_;
  float* const gradients_;
  Plane plane_;
  Rows rows_, partner_rows_;
  const Scratch weights_, selected_, spectrum_, sum_, listed_;
  float* kernels_ = nullptr;  // Of the current sample, and then the biases.
  Vec gain_{};                // The most by which the kernel amplifies a frequency.
  IntVec radii_{};
  Index sample_ = 0;
  Sizes kernel_sizes_;
  Run run_;
};

class FftPlan : public Plan {
 public:
  explicit FftPlan(const Layer& layer) : forward_(layer, false), backward_(layer, true) {}

  void forward(const Problem& p) const override {
    if (!suits(p, forward_)) return Depthwise(p).forward();
    run(p, forward_, false);
  }

  void backward(const Problem& p) const override {
    if (!suits(p, backward_)) return Depthwise(p).backward();
    run(p, backward_, true);
  }

 private:
  // So many direct products take as long as a transform and its inverse, for each unit of a tiling's cost.
  static constexpr double kProductsPerCost = 1.2;

  // A direct sum is the faster where the radii leave few taps, and only it lets nothing through an idle one.
  static bool suits(const Problem& p, const Tiling& tiling) {
    int widest = -1;
    double taps = 0;  // The mean that a block slides.
    for (Index first = 0; first < p.groups; first += kLanes) {
      int radius = -1;
      for (Index i = first; i < std::min(first + kLanes, p.groups) && radius < p.outer_ring(); ++i) {
        radius = std::max(radius, p.widest(i));
      }
      taps += double(p.live_taps(radius)) / ceil_div(p.groups, kLanes);
      widest = std::max(widest, radius);
    }
    const double products = taps * p.down.out * p.across.out;
    if (2 * taps < p.taps() && products < kProductsPerCost * tiling.cost()) return false;
    return !has_idle_tap(p, {0, p.groups}, widest);
  }

  static void run(const Problem& p, const Tiling& tiling, bool backward) {
    const Index blocks = ceil_div(p.groups, kLanes), tiles = p.batch * tiling.count();
    // Each part of a block's tiles transforms the kernels anew, so there are no more than the threads need.
    Index parts = 1;
    while (parts < tiles && !deals_evenly(blocks * parts, p.threads)) ++parts;
    for_each_chunk(p, {0, p.groups}, false, kLanes, parts, [&](const Kernels& kernels, Index part, float* gradients) {
      Block(p, tiling, kernels, backward, gradients).run(share(tiles, parts, part));
    });
  }

  const Tiling forward_, backward_;
};

}  // namespace sdc::fft
