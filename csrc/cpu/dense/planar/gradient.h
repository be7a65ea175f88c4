// `direct-planar`'s weight and bias gradients. Each weight has a vector of sums over the pixels of a region, whose
// lanes are then added to a total in double precision.
#pragma once

#include "layout.h"

namespace sdc::direct_planar {

// A tile is up to so many filters, by as many steps as the registers leave room for.
constexpr int kTileFilters = kRegisters == 32 ? 4 : 3;
constexpr int tile_steps(int filters) {
  return kRegisters == 32 ? (filters > 2 ? 6 : 8) : filters > 2 ? 3 : 8 / filters;
}

// What one thread needs for its tasks. Its totals are [filter][channel][tap], and then one for each filter's bias.
class Summer {
 public:
  explicit Summer(const Layout& layout)
      : g(layout),
        p(g.p),
        x_({g.source_floats()}),
        dy_({g.groups(0).size(), g.width, g.result_plane}),
        counted_({g.result_plane}) {
    // The live steps of any radius come first.
    for (Index ring = 0; ring <= p.outer_ring(); ++ring) {
      for (Index channel = 0; channel < g.depth; ++channel) {
        for (const Layout::Tap& tap : g.taps[0]) {
          if (tap.ring != ring) continue;
          steps_.push_back({channel * g.source_plane + tap.offset, channel * p.taps() + tap.number, ring});
        }
      }
    }
  }

  static Index total_count(const Layer& l) { return checked_size({l.filters(), l.group_channels * l.taps() + 1}); }

  void add(const Piece& piece, const Piece& next, double* totals) {
    const auto [image, groups, cells] = piece;
    g.load(piece, x_);
    const Span filters{groups.begin * g.width, groups.end * g.width};
    const Window window{
        image, filters, {cells.rows.begin, 1}, {cells.cols.begin, 1}, cells.rows.size(), cells.cols.size()};
    mark_results(cells);
    load_planes(p.y, window, {dy_, g.pitch, g.result_plane});
    const Index tiles = ceil_div(g.width, kTileFilters), length = g.length(cells);
    ahead_.clear();
    g.expect(ahead_, next);
    ahead_.add(p.y.shifted(next.image * p.y.image), next.cells,
               {next.groups.begin * g.width, next.groups.size() * g.width});
    const Index step_tiles = ceil_div(steps_.size(), tile_steps(ceil_div(g.width, tiles)));
    // A little early, since dead steps take no turn.
    ahead_.pace(groups.size() * tiles * step_tiles * ceil_div(length, kPixelsPerTake) * 3 / 4);
    for (Index i = 0; i < groups.size() * tiles; ++i) {
      const Span own = share(g.width, tiles, i % tiles);
      const Index first = i / tiles * g.width + own.begin;
      with_constant<kTileFilters, 3, 2, 1>(own.size(), [&](auto count) {
        add_filters<count()>(piece.image, filters.begin + first, x_ + i / tiles * g.depth * g.source_plane,
                             dy_ + first * g.result_plane, length, totals);
      });
    }
    double* bias_totals = totals + total_count(p) - p.filters() + filters.begin;
    for (Index i = 0; p.dbias.data && i < filters.size(); ++i) {
      Vec sum{};
      for (Index at = 0; at < length; at += kLanes) sum += load(dy_ + i * g.result_plane + at);
      for (int lane = 0; lane < kLanes; ++lane) bias_totals[i] += sum[lane];
    }
  }

 private:
  static constexpr Index kPixelsPerTake = 16 * kLanes;  // Of the lines to fetch ahead.

  struct Step {
    Index offset, weight, ring;
  };

  // Marks the lanes that hold a result. The others must add nothing, even where the input is not finite.
  void mark_results(Rect cells) {
    const Rect shape{{0, cells.rows.size()}, {0, cells.cols.size()}};
    if (std::exchange(marked_, shape) == shape) return;
    std::fill_n(+counted_, g.result_plane, 0.0f);
    for (Index y = 0; y < shape.rows.end; ++y)
      std::memset(counted_ + y * g.pitch, 0xff, shape.cols.end * sizeof(float));
    // Loading fills only the region's own rows.
    std::fill_n(+dy_, g.groups(0).size() * g.width * g.result_plane, 0.0f);
  }

  template <int Filters>
  __attribute__((noinline)) void add_filters(Index sample, Index filter, const float* x, const float* dy, Index length,
                                             double* totals) {
    constexpr int kSteps = tile_steps(Filters), kFolds = ceil_div(Filters * kSteps, kLanes);
    // Radii for each connection are applied to the totals.
    int radii[Filters];
    for (int i = 0; i < Filters; ++i) {
      radii[i] = p.per == Per::kConnection ? p.outer_ring() : p.radius(sample, filter + i, 0);
    }
    const int widest = *std::max_element(radii, radii + Filters);
    const Index plane = g.result_plane, weights = g.depth * p.taps();
    const float* const counted = counted_;
    for (const Step *steps = steps_.data(), *end = steps + steps_.size(); steps < end && steps->ring <= widest;) {
      const Index count = std::min<Index>(end - steps, kSteps);
      const float* sources[kSteps];  // A short tile repeats its first step.
      SDC_UNROLL for (int j = 0; j < kSteps; ++j) sources[j] = opaque(x + steps[j < count ? j : 0].offset);
      Vec sums[kFolds][kLanes] = {};
      for (Index at = 0; at < length;) {
        Lookahead::Lines lines = ahead_.take(2 * kPixelsPerTake / kLanes);
        for (const Index stop = std::min(at + kPixelsPerTake, length); at < stop; at += kLanes) {
          lines.fetch_next(), lines.fetch_next();
          Vec gradients[Filters];
          const float* gradient = dy + at;
          SDC_UNROLL for (int i = 0; i < Filters; ++i, gradient = opaque(gradient + plane)) {
            gradients[i] = in_register(load(gradient));
          }
          const IntVec mask = load<IntVec>(counted + at);
          SDC_UNROLL for (int j = 0; j < kSteps; ++j) {
            const Vec value = keep(mask, load(sources[j] + at));
            SDC_UNROLL for (int i = 0; i < Filters; ++i) {
              sums[(i * kSteps + j) / kLanes][(i * kSteps + j) % kLanes] += gradients[i] * value;
            }
          }
        }
      }
      float folded[kFolds * kLanes];
      SDC_UNROLL for (int i = 0; i < kFolds; ++i) {
        store(folded + i * kLanes, fold_lanes(sums[i], [](Vec a, Vec b) SDC_LAMBDA { return a + b; }));
      }
      for (Index j = 0; j < count; ++j, ++steps) {
        SDC_UNROLL for (int i = 0; i < Filters; ++i) {
          if (steps->ring <= radii[i]) totals[(filter + i) * weights + steps->weight] += folded[i * kSteps + j];
        }
      }
    }
  }

  const Layout& g;
  const Problem& p;
  const Scratch x_, dy_, counted_;
  std::vector<Step> steps_;
  Rect marked_{};
  Lookahead ahead_;
};

// Scales the totals, and writes them to the gradients.
template <class T>
void write_gradients(const Problem& p, const double* totals) {
  const auto write = [](void* data, Index offset, double total) {
    write_rounded<1>(static_cast<T*>(data) + offset, rounded<T, 1>(Simd<float, 1>{float(total)}));
  };
  const Taps taps(p);
  for (Index filter = 0; filter < p.filters(); ++filter) {
    const int widest = p.widest(filter);
    for (Index channel = 0; channel < p.group_channels; ++channel) {
      const int radius = p.per == Per::kConnection ? p.radius(0, filter, channel) : widest;
      for (Index tap = 0; tap < p.taps(); ++tap, ++totals) {
        const double total = taps.ring(tap) > radius ? 0 : *totals * taps.factor(tap);
        write(p.dw.data, filter * p.dw.channel + channel * p.dw.row + tap * p.dw.pixel, total);
      }
    }
  }
  for (Index filter = 0; p.dbias.data && filter < p.filters(); ++filter) write(p.dbias.data, filter, totals[filter]);
}

inline void weight_gradient(const Problem& p) {
  const Layout g(p, false);
  // Each part of the regions has totals of its own, so that the order of the additions is fixed.
  const Index size = Summer::total_count(p), stride = round_up(size, kLineFloats) + kLineFloats;
  const Index parts = std::min(g.grid.count(), p.threads / std::gcd(p.threads, g.bundles)), count = parts * g.bundles;
  std::vector<double> totals(checked_size({parts, stride}));
  parallel_workers(p.threads, count, [&](Tasks& tasks) {
    Summer summer(g);
    for (; !tasks.done(); tasks.next()) {
      const Index task = dealt(tasks.current(), count, p.threads), part = task / g.bundles;
      const Span regions = share(g.grid.count(), parts, part);
      for (Index r = regions.begin; r < regions.end; ++r) {
        const Index own = r * g.bundles + task % g.bundles;
        g.for_each_piece(own, own + g.bundles, [&](const Piece& piece, const Piece& next) {
          summer.add(piece, next, &totals[part * stride]);
        });
      }
    }
  });
  for (Index part = 1; part < parts; ++part) {
    for (Index i = 0; i < size; ++i) totals[i] += totals[part * stride + i];
  }
  with_element(p.dw.dtype, [&](auto type) { write_gradients<decltype(type)>(p, totals.data()); });
}

}  // namespace sdc::direct_planar
