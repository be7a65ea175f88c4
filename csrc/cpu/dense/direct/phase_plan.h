// The tables that turn a region of a direct convolution into products.
#pragma once

#include "packing.h"
#include "source.h"

namespace sdc::direct {

// The strides of the result, and where the region starts in it.
struct Target {
  Index image, row, pixel;
  Rect rect;
};

// One phase of a region. Pixels at which the same taps reach inside the image form a patch, which skips the others.
class PhasePlan {
 public:
  PhasePlan(const Dense& d, const Packing& packing, const Phase& down, const Phase& across, Index images,
            const Layout& source, const Target& result)
      : packing_(packing),
        adjacent_steps_(source.channel == 1 && packing.steps > 1 && !packing.dots),
        pixels_(new Pixel[images * down.count * across.count]) {
    const std::vector<Span> rows = results_of_taps(down, d.source.height),
                            cols = results_of_taps(across, d.source.width);
    list_taps(d, down, across, rows, cols, source);
    // One row of a tile takes as long as this many, which hide each other's latency.
    const Index least = d.width > kLanes ? kTileRows / 2 : kTileRows;
    const auto cost = [&](const Patch& patch) { return std::max(patch.pixels.size(), least) * patch.taps.area(); };
    Index count = 0;
    for (Span xs{0, 0}; (xs = next_alike(cols, xs.end, across.count)).size();) {
      const Span col_taps = across.taps_within(xs.begin, d.source.bounds().cols);
      for (Span ys{0, 0}; (ys = next_alike(rows, ys.end, down.count)).size();) {
        const Patch patch{{count, count + images * ys.size() * xs.size()},
                          {down.taps_within(ys.begin, d.source.bounds().rows), col_taps}};
        list_pixels(down, across, images, {ys, xs}, source, result, &pixels_[count]);
        count = patch.pixels.end;
        // A copy has the padding, so small patches can take each other's taps.
        if (source.copied() && !patches_.empty()) {
          const Patch both{patches_.back().pixels | patch.pixels, patches_.back().taps | patch.taps};
          if (cost(both) <= cost(patches_.back()) + cost(patch)) {
            patches_.back() = both;
            continue;
          }
        }
        patches_.push_back(patch);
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
    Index row, col;  // Among the phase's.
    Index number, ring;
    Index first;  // Of its steps.
  };
  struct Patch {
    Span pixels;
    Rect taps;
  };
  struct Stage {
    Span rings;
    Index vectors;
    float factor;
  };

  // Multiplies a patch's taps in these rings, a few runs at a time. That uses up the product's bias.
  void add_rings(const Dense& d, Index group, const Patch& patch, Span rings, PixelProduct& product) {
    Index depth = 0;
    const auto flush = [&] {
      product.runs = runs_.data(), product.run_count = runs_.size();
      if (depth || product.bias) multiply_patch(product, patch.pixels, d.width);
      runs_.clear(), depth = 0, product.bias = nullptr;
    };
    for (const Tap& tap : taps_) {
      if (!rings.has(tap.ring) || !patch.taps.rows.has(tap.row) || !patch.taps.cols.has(tap.col)) continue;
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

  // For each tap, the results for which it reaches inside an axis of this size.
  static std::vector<Span> results_of_taps(const Phase& phase, Index size) {
    std::vector<Span> spans(phase.taps);
    for (Index tap = 0; tap < phase.taps; ++tap) spans[tap] = phase.results_within(tap, {0, size});
    return spans;
  }

  // The results from `begin` on that are in the same ones of these spans.
  static Span next_alike(const std::vector<Span>& spans, Index begin, Index end) {
    for (const Span span : spans) {
      if (!span.empty() && span.end > begin) end = std::min(end, span.begin > begin ? span.begin : span.end);
    }
    return {begin, end};
  }

  // In the order of the weights, which the input gradient's phases reverse.
  void list_taps(const Dense& d, const Phase& down, const Phase& across, const std::vector<Span>& rows,
                 const std::vector<Span>& cols, const Layout& source) {
    const Index count = down.taps * across.taps, depth = packing_.steps;
    const Index channel = source.channel * (packing_.dots ? kLanes : 1);
    taps_.reserve(count), steps_.reserve(checked_size({2, count, depth}));
    for (Index i = 0; i < count; ++i) {
      const Index tap = d.transposed ? count - 1 - i : i, row = tap / across.taps, col = tap % across.taps;
      if (rows[row].empty() || cols[col].empty()) continue;
      const Index number = down.tap[row] * d.p.across.kernel + across.tap[col], first = steps_.size();
      const Index at = source.offset(down.source(0, row), across.source(0, col));
      taps_.push_back({row, col, number, d.taps.ring(number), first});
      steps_.resize(first + depth);
      Index* steps = &steps_[first];
      for (Index step = 0; step < depth; ++step) steps[step] = at + step * channel;
    }
    // A tile's pixels read a line each every 16 steps, which the hardware does not foresee. Pairs of steps take turns
    // to fetch the next tile's.
    const Index total = steps_.size(), pixel = across.stride * source.pixel;
    steps_.resize(2 * total);
    for (Index i = 0; i < total; ++i) steps_[total + i] = steps_[i] + (i >> 1 & 7) * pixel;
  }

  static void list_pixels(const Phase& down, const Phase& across, Index images, Rect rect, const Layout& source,
                          const Target& result, Pixel* to) {
    using Pair = Simd<Index, 2>;
    const Pair right{across.stride * source.pixel, across.out.step * result.pixel};
    const Pair below{down.stride * source.row, down.out.step * result.row}, behind{source.image, result.image};
    const Index first = (down.out.first - result.rect.rows.begin) * result.row +
                        (across.out.first - result.rect.cols.begin) * result.pixel;
    Pair corner = Pair{0, first} + rect.rows.begin * below + rect.cols.begin * right;
    for (Index image = 0; image < images; ++image, corner += behind) {
      Pair line = corner;
      for (Index y = rect.rows.size(); y > 0; --y, line += below) {
        Pair pixel = line;
        for (Index x = rect.cols.size(); x > 0; --x, pixel += right) store(to++, pixel);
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
