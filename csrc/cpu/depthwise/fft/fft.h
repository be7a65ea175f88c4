// Depthwise layers by FFT, whose cost hardly grows with the kernel.
//
// Channels fill the lanes. A task takes one block of them through a range of tiles, so that the kernels' spectrum
// stays in its cache. No transform holds two samples. The backward pass transforms the output gradient once for both
// gradients, and adds up the weight gradient as a spectrum. What noise.h doubts is summed directly.
#pragma once

#include <optional>

#include "../depthwise.h"
#include "plane.h"

namespace sdc::fft {

// A pass over one block of channels.
class Block {
 public:
  // The gradients of the kernels, and after them of the biases, are added to `gradients` if that is not null.
  Block(const Problem& problem, const Tiling& tiling, const Taps& taps, bool backward, Index block, float* gradients)
      : p(problem),
        t(tiling),
        taps_(taps),
        backward_(backward),
        result_(backward ? p.dx : p.y),
        channels_(Channels{0, p.groups}.part({block * kLanes, (block + 1) * kLanes})),
        gradients_(gradients),
        plane_(t),
        rows_(t, std::max(t.most_rows(), t.down.taps().span.size())),
        partner_rows_(t, gradients ? t[0].results.rows.size() : 0),
        kernel_({p.taps(), kLanes}),
        spectrum_({result_.data != nullptr, plane_.points(), kComplex}),
        sum_({gradients != nullptr, plane_.points(), kComplex}) {
    if (p.bias.data)
      load_maps(p.bias, 0, channels_, Maps::by_pixel(reinterpret_cast<float*>(&bias_), p.bias.bounds(), kLanes));
  }

  void run(Span tiles) {
    for (Index i = tiles.begin; i < tiles.end; ++i) {
      const Tile tile = t[i];
      if (i == tiles.begin || (p.per == Per::kSample && tile.image != sample_)) {
        finish_run();
        load_kernels(tile.image);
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
    Vec terms{}, faint{};  // The size of the terms, and the most that faint values add to a tap.
    PeakRange sources, partners;
  };

  Maps kernel_maps(float* data) const {
    return Maps::by_pixel(data, {{0, p.down.kernel}, {0, p.across.kernel}}, kLanes);
  }

  void load_kernels(Index sample) {
    sample_ = sample, widest_ = -1, radii_ = IntVec{} - 1;
    for (Index lane = 0; lane < channels_.count; ++lane) {
      radii_[lane] = p.radius(sample, channels_[lane], 0);
      widest_ = std::max(widest_, radii_[lane]);
    }
    if (!result_.data) return;
    load_maps(p.w, 0, channels_, Maps::by_pixel(kernel_, p.w.bounds(), kLanes));
    taps_.select(kernel_, kLanes, radii_);
    kernel_sizes_ = plane_.analyse_rows(kernel_maps(kernel_), t.down.taps(), t.across.taps(), rows_);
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
    const Patch source(backward_ ? p.y : p.x, channels_, tile.sources | biased);
    source.load(tile.image);
    const bool drops = backward_ && must_drop_lanes(p.y, radii_);
    const bool sums_on_the_way = !drops && biased.rows == tile.sources.rows && biased.cols == tile.sources.cols;
    if (p.dbias.data && !sums_on_the_way) add_bias_gradient(sum_of(cropped(source.maps(tile.image), biased)));
    if (drops) drop_lanes(source.maps(tile.image), radii_);
    const Maps sources = cropped(source.maps(tile.image), tile.sources);
    const Placement down = t.down.sources(tile.results.rows), across = t.across.sources(tile.results.cols);
    const Sizes sizes = plane_.analyse_rows(sources, down, across, rows_);
    if (p.dbias.data && sums_on_the_way) add_bias_gradient(sizes.sum);
    const Faint faint(sources, sizes);
    if (gradients_) join_run(index, tile, sizes, faint);
    const Placement result_rows = t.down.results(tile.results.rows), result_cols = t.across.results(tile.results.cols);
    const Vec energy = plane_.correlate_columns(rows_, down, result_rows, result_.data ? +spectrum_ : nullptr,
                                                gradients_ ? &partner_rows_ : nullptr, sum_);
    if (!result_.data) return;

    const Patch result(result_, channels_, tile.results);
    Floor floor(with_resonance(size_of_terms(sizes, kernel_sizes_, p.taps()), sizes, gain_, 2 * plane_.points()),
                energy);
    const IntVec largest =
        plane_.synthesise_rows(rows_, result_rows, result_cols, result.maps(tile.image), floor, bias_);
    if (!floor.is_negligible(largest)) {
      sum_results(sources, result.maps(tile.image), tile.results);
    } else if (!faint.where.rows.empty()) {
      const Rect readers{t.down.readers(tile.results.rows, faint.where.rows),
                         t.across.readers(tile.results.cols, faint.where.cols)};
      const Vec reach = faint.sum * kernel_sizes_.peak();
      const Vec limit = reach + 2 * floor.height() + 0x1p-22f * bits_as<Vec>(magnitude(bias_));
      const IntVec asked = (faint.sum > 0) & (kernel_sizes_.largest != 0);
      sum_results(sources, result.maps(tile.image), Faint::find(result.maps(tile.image), readers, [&](Vec value) {
                    return asked & (magnitude(value - bias_) <= magnitude(limit));
                  }));
    }
    result.store(tile.image);
  }

  // Transforms the rows of the input, which the weight gradient correlates with the output gradient.
  void join_run(Index index, const Tile& tile, const Sizes& source, const Faint& faint_source) {
    const Patch x(p.x, channels_, tile.results);
    x.load(tile.image);
    const Sizes partner = plane_.analyse_rows(x.maps(tile.image), t.down.results(tile.results.rows),
                                              t.across.results(tile.results.cols), partner_rows_);
    if (run_.tiles.size() == kRegionsPerSum || run_.sources.is_torn_by(source) || run_.partners.is_torn_by(partner))
      finish_run();
    if (run_.tiles.empty()) std::fill_n(+sum_, plane_.points() * kComplex, 0.0f);
    run_.tiles = run_.tiles | Span{index, index + 1};
    run_.terms = hypotenuse(run_.terms, size_of_terms(source, partner, tile.results.area()));
    run_.faint += faint_source.sum * partner.peak() + Faint(x.maps(tile.image), partner).sum * source.peak();
    run_.sources.add(source), run_.partners.add(partner);
  }

  void finish_run() {
    const Run run = std::exchange(run_, {});
    if (run.tiles.empty()) return;
    const Placement down = t.down.taps(), across = t.across.taps();
    const Scratch found({p.taps(), kLanes});
    std::fill_n(+found, p.taps() * kLanes, 0.0f);
    const Maps maps = kernel_maps(found);
    Rows rows(t, down.span.size());
    const Vec energy = plane_.normalise(sum_).sum;
    plane_.synthesise_columns(sum_, rows, down);
    Floor floor(keep(radii_ >= 0, run.terms), keep(radii_ >= 0, energy));
    plane_.synthesise_rows(rows, down, across, maps, floor, Vec{});

    const IntVec limit = magnitude(run.faint + 2 * floor.height());
    IntVec largest{};
    Rect doubtful{};
    const bool has_faint = any(run.faint > 0);
    for (Index y = down.span.begin; y < down.span.end; ++y) {
      for (Index x = across.span.begin; x < across.span.end; ++x) {
        const IntVec live = radii_ >= taps_.ring(y * p.across.kernel + x), size = magnitude(load(maps.at(y, x)));
        largest = larger(largest, size & live);
        if (has_faint && any(live & (run.faint > 0) & (size <= limit)))
          doubtful = doubtful | Rect{{y, y + 1}, {x, x + 1}};
      }
    }
    if (!floor.is_negligible(largest)) doubtful = {p.down.window(widest_), p.across.window(widest_)};
    if (!doubtful.rows.empty()) sum_gradients(run.tiles, cropped(maps, doubtful));
    taps_.select(found, kLanes, radii_);
    for (Index i = 0; i < p.taps() * kLanes; i += kLanes) store(gradients_ + i, load(gradients_ + i) + load(found + i));
  }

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
    float* total = gradients_ + p.taps() * kLanes;
    store(total, load(total) + sum);
  }

  // The direct sum for a rectangle of results.
  void sum_results(const Maps& sources, const Maps& results, Rect rect) {
    if (rect.rows.empty()) return;
    const Phases phases(p.down, p.across, rect, backward_);
    for (const Phase& down : phases.rows) {
      for (const Phase& across : phases.cols) {
        slide<false>({down.only_taps(p.down.window(widest_)), across.only_taps(p.across.window(widest_)), sources,
                      results, 1, 1, 0, kernel_, 0, 0, p.across.kernel * kLanes, reinterpret_cast<float*>(&bias_), 0});
      }
    }
  }

  // The direct sum over some tiles for a rectangle of the weight gradient.
  void sum_gradients(Span tiles, const Maps& gradient) const {
    const auto [rows, cols] = gradient.rect;
    const Scratch own({p.taps() + 1, kLanes});
    for (Index i = tiles.begin; i < tiles.end; ++i) {
      const Tile tile = t[i];
      const Patch dy(p.y, channels_, tile.sources), x(p.x, channels_, tile.results);
      dy.load(tile.image), x.load(tile.image);
      std::fill_n(+own, (p.taps() + 1) * kLanes, 0.0f);
      slide<true>({p.down.forward(tile.sources.rows).only_taps(rows),
                   p.across.forward(tile.sources.cols).only_taps(cols), x.maps(tile.image), dy.maps(tile.image), 1, 1,
                   0, own, 0, 0, p.across.kernel * kLanes, own + p.taps() * kLanes, 0});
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
  const Taps& taps_;
  const bool backward_;
  const View& result_;
  const Channels channels_;
  float* const gradients_;
  Plane plane_;
  Rows rows_, partner_rows_;
  const Scratch kernel_, spectrum_, sum_;
  Vec bias_{}, gain_{};  // The most by which the kernel amplifies a frequency.
  IntVec radii_{};
  int widest_ = -1;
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
  static constexpr double kProductsPerCost = 1.2;  // As many take as long as a unit of a tiling's cost, there and back.

  // A direct sum is the faster where the radii leave few taps, and only it lets nothing through an idle one.
  static bool suits(const Problem& p, const Tiling& tiling) {
    int widest = -1;
    double products = 0, blocks = 0;
    for (Index first = 0; first < p.groups; first += kLanes, ++blocks) {
      int radius = -1;
      for (Index i = first; i < std::min(first + kLanes, p.groups) && radius < p.outer_ring(); ++i) {
        radius = std::max(radius, p.widest(i));
      }
      products += double(p.batch) * p.down.out * p.across.out * p.live_taps(radius);
      widest = std::max(widest, radius);
    }
    const bool cut = products < 0.5 * blocks * p.batch * p.down.out * p.across.out * p.taps();
    return !(cut && products < kProductsPerCost * blocks * tiling.cost()) && !has_idle_tap(p, {0, p.groups}, widest);
  }

  static void run(const Problem& p, const Tiling& tiling, bool backward) {
    const Taps taps(p);
    const Index blocks = ceil_div(p.groups, kLanes), floats = (p.taps() + 1) * kLanes;
    // Each part of a block's tiles transforms the kernels anew, so there are no more than the threads need.
    Index parts = 1;
    while (parts < tiling.count() && !deals_evenly(blocks * parts, p.threads)) ++parts;
    const Scratch shared({p.dw.data && parts > 1, blocks, parts, floats});
    const auto store_gradients = [&](Index block, float* sums) {
      const Channels filters = Channels{0, p.groups}.part({block * kLanes, (block + 1) * kLanes});
      store_maps(p.dw, 0, filters, Maps::by_pixel(sums, p.w.bounds(), kLanes));
      if (p.dbias.data)
        store_maps(p.dbias, 0, filters, Maps::by_pixel(sums + p.taps() * kLanes, p.bias.bounds(), kLanes));
    };
    parallel_for(p.threads, blocks * parts, [&](Index i) {
      const Index task = dealt(i, blocks * parts, p.threads), block = task / parts;
      const Scratch own({p.dw.data && parts == 1, floats});
      float* sums = !p.dw.data ? nullptr : parts == 1 ? own : shared + task * floats;
      if (sums) std::fill_n(sums, floats, 0.0f);
      Block(p, tiling, taps, backward, block, sums).run(share(tiling.count(), parts, task % parts));
      if (sums && parts == 1) store_gradients(block, sums);
    });
    if (!p.dw.data || parts == 1) return;
    parallel_for(p.threads, blocks, [&](Index block) {
      sum_parts(shared + block * parts * floats, floats, parts, floats);
      store_gradients(block, shared + block * parts * floats);
    });
  }

  const Tiling forward_, backward_;
};

}  // namespace sdc::fft
