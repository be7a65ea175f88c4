// The tables that turn a region of a direct convolution into products.
#pragma once

#include "packing.h"
#include "source.h"

namespace sdc::direct {

// The strides of the result, and the region whose first pixel it starts with.
struct Target {
  Index image, slice, row, pixel;
  Region region;
};

// One phase of a region. Pixels at which the same taps reach inside the image form a patch, which skips the others.
class PhasePlan {
 public:
  PhasePlan(const Dense& d, const Packing& packing, const Sweep& sweep, const Layout& source, const Target& result)
      : packing_(packing),
        adjacent_steps_(source.channel == 1 && packing.steps > 1 && !packing.dots),
        pixels_(new Pixel[result.region.images.size() * sweep.count()]) {
    const Reach deep(sweep.deep, d.p.deep.source_size(d.transposed)), down(sweep.down, d.source.height),
        across(sweep.across, d.source.width);
    list_taps(d, deep, down, across, source);
    Index count = 0;
    for (Span zs{0, 0}; (zs = deep.next_alike(zs.end)).size();) {
      for (Span xs{0, 0}; (xs = across.next_alike(xs.end)).size();) {
        for (Span ys{0, 0}; (ys = down.next_alike(ys.end)).size();) {
          const Region pixels{result.region.images, {ys, xs}, zs};
          list_pixels(sweep, pixels, source, result, &pixels_[count]);
          add_patch({{count, count + pixels.size()}, deep.taps_of(zs), {down.taps_of(ys), across.taps_of(xs)}}, d.width,
                    source.copied());
          count += pixels.size();
        }
      }
    }
  }

  // Adds one panel's share of some rings to the product's result, or to its bias if it has one.
  void multiply(const Dense& d, Index group, Index panel, Span rings, const PixelProduct& whole) {
    const auto vectors = [&](Index ring) { return ceil_div(d.live_columns(group, panel, ring), kLanes); };
    PixelProduct product = whole;
    product.pixels = pixels_.get(), product.steps = steps_.data(), product.fetches = steps_.size() / 2;
    // Rings go together if they have the same factor, and leave as many vectors of the panel live.
    stages_.clear();
    for (Index ring = rings.begin; ring < rings.end; ++ring) {
      const Stage stage{{ring, ring + 1}, vectors(ring), packing_.factor(ring)};
      if (stage.vectors == 0) break;
      if (stages_.empty() || stages_.back().vectors != stage.vectors || stages_.back().factor != stage.factor) {
        stages_.push_back(stage);
      }
      stages_.back().rings.end = ring + 1;
    }
    // The bias goes to every column, live or not.
    if (whole.bias && (stages_.empty() || stages_[0].vectors * kLanes < whole.columns)) {
      stages_.insert(stages_.begin(), {{0, 0}, kPanel / kLanes, 1});
    }
    for (const Patch& patch : patches_) {
      product.bias = whole.bias;
      for (const Stage& stage : stages_) {
        product.columns = std::min(whole.columns, stage.vectors * kLanes), product.factor = stage.factor;
        add_rings(d, group, patch, stage.rings, product);
      }
    }
  }

 private:
  struct Tap {
    Index slice, row, col;  // Among the phase's.
    Index number, ring;
    Index first;  // Of its steps.
  };
  struct Patch {
    Span pixels, deep_taps;
    Rect taps;

    bool has(const Tap& tap) const {
      return deep_taps.has(tap.slice) && taps.rows.has(tap.row) && taps.cols.has(tap.col);
    }
  };
  struct Stage {
    Span rings;
    Index vectors;
    float factor;
  };

  // Which taps of a phase reach inside an axis of some size, and for which results.
  struct Reach {
    const Phase& phase;
    const Span bounds;
    std::vector<Span> results;  // For each tap.

    Reach(const Phase& phase, Index size) : phase(phase), bounds{0, size}, results(phase.taps) {
      for (Index tap = 0; tap < phase.taps; ++tap) results[tap] = phase.results_within(tap, bounds);
    }

    // The results from `begin` on that have the same taps.
    Span next_alike(Index begin) const {
      Index end = phase.count;
      for (const Span span : results) {
        if (!span.empty() && span.end > begin) end = std::min(end, span.begin > begin ? span.begin : span.end);
      }
      return {begin, end};
    }
    Span taps_of(Span alike) const { return phase.taps_within(alike.begin, bounds); }
  };

  // If the source is `padded`, as a copy is, small patches can take each other's taps.
  void add_patch(const Patch& patch, Index width, bool padded) {
    // One row of a tile takes as long as this many, which hide each other's latency.
    const Index least = width > kLanes ? kTileRows / 2 : kTileRows;
    const auto cost = [&](const Patch& of) {
      return std::max(of.pixels.size(), least) * of.deep_taps.size() * of.taps.area();
    };
    if (padded && !patches_.empty()) {
      Patch& last = patches_.back();
      const Patch both{last.pixels | patch.pixels, last.deep_taps | patch.deep_taps, last.taps | patch.taps};
      if (cost(both) <= cost(last) + cost(patch)) return void(last = both);
    }
    patches_.push_back(patch);
  }

  // Multiplies a patch's taps in these rings, a few runs at a time. That uses up the product's bias.
  void add_rings(const Dense& d, Index group, const Patch& patch, Span rings, PixelProduct& product) {
    Index depth = 0;
    const auto flush = [&] {
      product.runs = runs_.data(), product.run_count = runs_.size();
      if (depth || product.bias) multiply_patch(product, patch.pixels, d.width);
      runs_.clear(), depth = 0, product.bias = nullptr;
    };
    for (const Tap& tap : taps_) {
      if (!rings.has(tap.ring) || !patch.has(tap)) continue;
      const Index live = packing_.steps_of(d.live_depth(group, tap.ring));
      for (Index step = 0; step < live; step += kDepth) {
        const Run run{tap.first + step, tap.number * packing_.tap_stride + step * packing_.floats,
                      std::min(kDepth, live - step)};
        if (depth + run.depth > 2 * kDepth) flush();
        // Two steps that are loaded together must be of one tap.
        const bool apart = adjacent_steps_ && product.columns <= kLanes && !runs_.empty() && runs_.back().depth % 2;
        apart ? runs_.push_back(run) : append(runs_, run, 1, packing_.floats);
        depth += run.depth;
      }
    }
    flush();
  }

  void multiply_patch(const PixelProduct& product, Span pixels, Index width) const {
    if (packing_.dots) {
      return with_constant<1, 2, 3, kDotColumns>(width, [&](auto columns) { dot_pixels<columns()>(product, pixels); });
    }
    with_pairs(packing_.pairs, [&](auto pairs) {
      for_each_tile_shape(pixels, product.columns, [&](auto rows, auto vectors, Span span) {
        constexpr int kRows = rows(), kVectors = vectors();
        constexpr bool kPairs = decltype(pairs)::value;
        if constexpr (kVectors == 1) {
          if (adjacent_steps_ && width <= kLanes / 2) {
            return multiply_pixels<kRows, 1, kPairs, TwoSteps<kRows, kPairs, true>>(product, span);
          }
          if (adjacent_steps_) return multiply_pixels<kRows, 1, kPairs, TwoSteps<kRows, kPairs>>(product, span);
        }
        multiply_pixels<kRows, kVectors, kPairs, Tile<kRows, kVectors, kPairs>>(product, span);
      });
    });
  }

  // In the order of the weights, which the input gradient's phases reverse.
  void list_taps(const Dense& d, const Reach& deep, const Reach& down, const Reach& across, const Layout& source) {
    const Index height = down.phase.taps, width = across.phase.taps;
    const Index count = deep.phase.taps * height * width, depth = packing_.steps;
    const Index channel = source.channel * (packing_.dots ? kLanes : 1);
    taps_.reserve(count), steps_.reserve(checked_size({2, count, depth}));
    for (Index i = 0; i < count; ++i) {
      const Index tap = d.transposed ? count - 1 - i : i, line = tap / width;
      const Index slice = line / height, row = line % height, col = tap % width;
      if (deep.results[slice].empty() || down.results[row].empty() || across.results[col].empty()) continue;
      const Index number = d.p.tap(deep.phase.tap[slice], down.phase.tap[row], across.phase.tap[col]);
      const Index at =
          source.offset(deep.phase.source(0, slice), down.phase.source(0, row), across.phase.source(0, col));
      const Index first = steps_.size();
      taps_.push_back({slice, row, col, number, d.taps.ring(number), first});
      steps_.resize(first + depth);
      Index* steps = &steps_[first];
      for (Index step = 0; step < depth; ++step) steps[step] = at + step * channel;
    }
    // A tile's pixels read a line each every 16 steps, which the hardware does not foresee. Pairs of steps take turns
    // to fetch the next tile's.
    const Index total = steps_.size(), pixel = across.phase.stride * source.pixel;
    steps_.resize(2 * total);
    for (Index i = 0; i < total; ++i) steps_[total + i] = steps_[i] + (i >> 1 & 7) * pixel;
  }

  // `pixels` count among the phase's results.
  static void list_pixels(const Sweep& sweep, const Region& pixels, const Layout& source, const Target& result,
                          Pixel* to) {
    using Pair = Simd<Index, 2>;
    const auto& [deep, down, across] = sweep;
    const auto [images, rect, slices] = pixels;
    const Pair right{across.stride * source.pixel, across.out.step * result.pixel};
    const Pair below{down.stride * source.row, down.out.step * result.row};
    const Pair behind{deep.stride * source.slice, deep.out.step * result.slice};
    const Index first = (deep.out.first - result.region.slices.begin) * result.slice +
                        (down.out.first - result.region.rect.rows.begin) * result.row +
                        (across.out.first - result.region.rect.cols.begin) * result.pixel;
    Pair corner = Pair{0, first} + slices.begin * behind + rect.rows.begin * below + rect.cols.begin * right;
    for (Index i = images.size(); i > 0; --i, corner += Pair{source.image, result.image}) {
      for (Index z = 0; z < slices.size(); ++z) {
        Pair line = corner + z * behind;
        for (Index y = rect.rows.size(); y > 0; --y, line += below) {
          Pair pixel = line;
          for (Index x = rect.cols.size(); x > 0; --x, pixel += right) store(to++, pixel);
        }
      }
    }
  }

  Packing packing_;
  bool adjacent_steps_;  // Of a tap, in the source.
  std::unique_ptr<Pixel[]> pixels_;
  std::vector<Patch> patches_;
  std::vector<Tap> taps_;
  std::vector<Index> steps_;
  std::vector<Stage> stages_;
  std::vector<Run> runs_;
};

}  // namespace sdc::direct
