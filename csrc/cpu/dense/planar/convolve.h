// `direct-planar`'s forward pass and input gradient. Pixels fill the lanes and weights are broadcast, so no lane is
// idle however few channels a group has.
#pragma once

#include "../../core/guard.h"
#include "layout.h"

namespace sdc::direct_planar {

// A tile is up to so many result channels by so many vectors of pixels.
constexpr int kTileChannels = kRegisters == 32 ? 6 : 4, kTileVectors = kRegisters == 32 ? 4 : 3;
static_assert(kTileVectors * kLanes <= Layout::kOverrun);

template <class F>
SDC_INLINE void with_tile_channels(Index count, F f) {
  if constexpr (kTileChannels == 6) {
    with_constant<6, 5, 4, 3, 2, 1>(count, f);
  } else {
    with_constant<4, 3, 2, 1>(count, f);
  }
}

// A number for each channel of a tile.
constexpr int kSlots = kTileChannels > 4 ? 8 : 4;
template <class T>
using Slots = Simd<T, kSlots>;

// The sum for a few result channels in one phase. Each step is one source channel under one tap.
struct Sum {
  Span channels;
  Index steps;
  std::vector<Index> offsets;
  std::vector<float> weights;  // As [step][kSlots].
  float bias[kTileChannels];
};

// Writes `length` results of each of the sum's channels, or adds to them after the first run of `steps`.
template <int Channels>
__attribute__((noinline)) void multiply(const Sum& sum, Span steps, const float* source, Planes results, Index length,
                                        Lookahead& ahead) {
  const Index *const begin = sum.offsets.data() + steps.begin, *const end = begin + steps.size();
  const float* const weights = sum.weights.data() + steps.begin * kSlots;
  const auto tile = [&](auto vectors, Index at) SDC_LAMBDA {
    constexpr int kVectors = vectors();
    Vec sums[Channels][kVectors] = {};
    const float *weight = weights, *pixels = source + at;
    Lookahead::Lines lines = ahead.take(steps.size());
    for (const Index* offset = begin; offset < end; ++offset, weight += kSlots) {
      lines.fetch_next();
      Vec values[kVectors];
      SDC_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = in_register(load(pixels + *offset + v * kLanes));
      SDC_UNROLL for (int i = 0; i < Channels; ++i) {
        SDC_UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] += splat(weight[i]) * values[v];
      }
    }
    SDC_UNROLL for (int i = 0; i < Channels; ++i) {
      float* to = results.data + i * results.plane + at;
      const Vec bias = splat(sum.bias[i]);
      SDC_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(to + v * kLanes, sums[i][v] + (steps.begin ? load(to + v * kLanes) : bias));
      }
    }
  };
  Index at = 0;
  for (; at + 2 * kLanes < length; at += kTileVectors * kLanes) tile(std::integral_constant<int, kTileVectors>{}, at);
  if (at < length) tile(std::integral_constant<int, 2>{}, at);
}

// What one thread needs for its tasks.
class Convolver {
 public:
  Convolver(const Layout& layout, bool transposed)
      : g(layout),
        p(g.p),
        transposed_(transposed),
        channels_(g.groups(0).size() * g.width),
        sources_({g.source_floats()}),
        results_({g.across.phases, channels_, g.result_plane}),
        merged_({g.across.phases > 1, channels_, g.across.phases, g.result_plane}),
        sums_(p.groups) {
    // The ignored lanes should not be slow or overflow.
    std::fill_n(+sources_, g.source_floats(), 0.0f);
  }

  void run(const Piece& piece, const Piece& next) {
    const auto [image, groups, cells] = piece;
    const View& result = transposed_ ? p.dx : p.y;
    const Span channels{groups.begin * g.width, groups.end * g.width};
    const Index stride = transposed_ ? p.down.stride : 1;
    g.load(piece, sources_);
    const Index phases = g.across.phases, phase_floats = channels_ * g.result_plane, length = g.length(cells);
    const Rect rect{{cells.rows.begin * stride, cells.rows.end * stride},
                    {cells.cols.begin * phases, cells.cols.end * phases}};
    ahead_.clear();
    ahead_.add(result.shifted(image * result.image), rect, {channels.begin, channels.size()});
    g.expect(ahead_, next);
    ahead_.pace(g.taps.size() * groups.size() * ceil_div(g.width, kTileChannels) *
                std::max<Index>(length / (kTileVectors * kLanes), 1));
    for (Index row_phase = 0; row_phase < g.down.phases; ++row_phase) {
      for (Index i = 0; i < groups.size(); ++i) {
        const std::vector<Packed>& sums = sums_of(groups.begin + i);
        for (Index phase = 0; phase < phases; ++phase) {
          const Span own = share(sums.size(), g.taps.size(), row_phase * phases + phase);
          for (Index j = own.begin; j < own.end; ++j) {
            float* to = results_ + phase * phase_floats + (i * g.width + sums[j].channels.begin) * g.result_plane;
            add_up(p.per == Per::kSample ? of_sample(sums[j], image, groups.begin + i) : sums[j],
                   sources_ + i * g.depth * g.source_plane, {to, g.pitch, g.result_plane}, length);
          }
        }
      }
      const Planes planes{phases > 1 ? merged_ : results_, phases * g.pitch, phases * g.result_plane};
      for (Index i = 0; phases > 1 && i < channels.size(); ++i) {
        interleave(merged_ + i * planes.plane, results_ + i * g.result_plane, phase_floats, phases,
                   round_up(phases * length, kLanes));
      }
      const Steps rows{rect.rows.begin + row_phase, stride};
      store_planes(result, {image, channels, rows, {rect.cols.begin, 1}, cells.rows.size(), rect.cols.size()}, planes);
    }
  }

 private:
  static constexpr Index kRunSteps = 512;  // Bounds the rounding error of a sum in one register.

  // A sum for all the samples, with what it takes to drop the steps that are dead in one.
  struct Packed : Sum {
    struct Origin {
      int source, ring;
    };
    std::vector<Origin> origins;
  };

  void add_up(const Sum& sum, const float* source, Planes results, Index length) {
    const Index steps = sum.steps;
    for (Index first = 0; first == 0 || first < steps; first += kRunSteps) {
      with_tile_channels(sum.channels.size(), [&](auto channels) {
        multiply<channels()>(sum, {first, std::min(first + kRunSteps, steps)}, source, results, length, ahead_);
      });
    }
  }

  // A group's sums, phase after phase.
  const std::vector<Packed>& sums_of(Index group) {
    std::vector<Packed>& sums = sums_[group];
    if (!sums.empty()) return sums;
    const Index tiles = ceil_div(g.width, kTileChannels);
    sums.resize(g.taps.size() * tiles);
    for (Index i = 0; i < Index(sums.size()); ++i) {
      sums[i].channels = share(g.width, tiles, i % tiles);
      with_element(p.w.dtype, [&](auto type) { pack<decltype(type)>(sums[i], group, g.taps[i / tiles]); });
    }
    return sums;
  }

  // The sum without the weights that are dead in this sample. It lasts until the next call.
  const Sum& of_sample(const Packed& sum, Index sample, Index group) {
    if (!p.radii) return sum;
    const int* const radii = p.radii + sample * p.filters() + group * p.group_filters;
    const Span filters = transposed_ ? Span{0, g.depth} : sum.channels;
    if (*std::min_element(radii + filters.begin, radii + filters.end) == p.outer_ring()) return sum;
    Slots<int> own = Slots<int>{} - 1;
    int widest = -1;
    for (Index i = 0; !transposed_ && i < filters.size(); ++i) {
      const int radius = radii[filters.begin + i];
      own[i] = radius;  // Apart from `std::max`, to which Clang would pass the first lane.
      widest = std::max(widest, radius);
    }
    if (Index(thinned_.offsets.size()) < sum.steps) {
      thinned_.offsets.resize(sum.steps), thinned_.weights.resize(sum.steps * kSlots);
    }
    const Index* offset = sum.offsets.data();
    const float* from = sum.weights.data();
    Index *const offsets = thinned_.offsets.data(), steps = 0;
    float* const weights = thinned_.weights.data();
    const auto thin = [&](auto transposed) SDC_LAMBDA {
      for (const auto [source, ring] : sum.origins) {
        const Slots<int> kept = transposed ? ~Slots<int>{} : own >= ring;
        offsets[steps] = *offset++;
        store(weights + steps * kSlots, load<Slots<int>>(std::exchange(from, from + kSlots)) & kept);
        steps += (transposed ? radii[source] : widest) >= ring;
      }
    };
    transposed_ ? thin(std::true_type{}) : thin(std::false_type{});
    thinned_.channels = sum.channels, thinned_.steps = steps;
    std::copy_n(sum.bias, kTileChannels, thinned_.bias);
    return thinned_;
  }

  // Lists the steps that are live in any of the sum's channels. With per-sample radii that is all of them.
  template <class T>
  void pack(Packed& sum, Index group, const std::vector<Layout::Tap>& taps) const {
    const Index count = sum.channels.size(), first_filter = group * p.group_filters;
    const bool by_sample = p.per == Per::kSample;
    sum.offsets.resize(g.depth * taps.size()), sum.weights.resize(g.depth * taps.size() * kSlots);
    sum.origins.reserve(by_sample * g.depth * taps.size());
    Index steps = 0;
    for (Index source = 0; source < g.depth; ++source) {
      const T* kernels[kTileChannels];
      int radii[kTileChannels], widest = -1;
      for (Index i = 0; i < count; ++i) {
        const Index filter = first_filter + (transposed_ ? source : sum.channels.begin + i);
        const Index channel = transposed_ ? sum.channels.begin + i : source;
        kernels[i] = static_cast<const T*>(p.w.data) + filter * p.w.channel + channel * p.w.row;
        widest = std::max(widest, radii[i] = by_sample ? p.outer_ring() : p.radius(0, filter, channel));
      }
      for (const Layout::Tap& tap : taps) {
        if (tap.ring > widest) continue;
        const float factor = p.scale ? p.scale[tap.ring] : 1;
        const Index at = tap.number * p.w.pixel;
        float* to = &sum.weights[steps * kSlots];
        for (Index i = 0; i < count; ++i) to[i] = radii[i] >= tap.ring ? read<1>(kernels[i] + at)[0] * factor : 0;
        sum.offsets[steps++] = source * g.source_plane + tap.offset;
        if (by_sample) sum.origins.push_back({int(source), int(tap.ring)});
      }
    }
    sum.steps = steps;
    for (Index i = 0; i < count; ++i) {
      const bool biased = !transposed_ && p.bias.data;
      sum.bias[i] = biased ? element(p.bias, (first_filter + sum.channels.begin + i) * p.bias.channel) : 0;
    }
  }

  const Layout& g;
  const Problem& p;
  const bool transposed_;
  const Index channels_;  // Of a bundle's results.
  // The results of a row of phases, and then the same with the phases' columns in turn.
  const Scratch sources_, results_, merged_;
  std::vector<std::vector<Packed>> sums_;
  Sum thinned_{};
  Lookahead ahead_;
};

inline void convolve(const Problem& p, bool transposed) {
  const Layout g(p, transposed);
  parallel_workers(p.threads, g.tasks(), [&](Tasks& tasks) {
    Convolver convolver(g, transposed);
    for (; !tasks.done(); tasks.next()) {
      const Index task = dealt(tasks.current(), g.tasks(), p.threads);
      g.for_each_piece(task, task + 1, [&](const Piece& piece, const Piece& next) { convolver.run(piece, next); });
    }
  });
}

}  // namespace sdc::direct_planar
