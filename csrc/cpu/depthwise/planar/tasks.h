// Depthwise layers of stride 1 on channels-first maps, with neighbouring pixels in the lanes.
//
// Nothing is transposed, any number of channels fills the lanes, and each filter skips exactly its own dead rings, in
// each sample. But the loads are unaligned, so this suits small kernels and 1-D layers.
// Both directions are correlations: the backward pass reads the output gradient through the mirrored kernel, and each
// load serves both gradients. This file has what the tasks of planes.h and sequences.h share.
#pragma once

#include "../../core/guard.h"
#include "../schedule.h"

namespace sdc::planar {

constexpr Index kTermsPerSum = 1024;  // Vectors that are added up in float32.

template <class T>
SDC_INLINE Vec sum_of_row(const T* row, Index count) {
  constexpr Index kPart = 64 * kLanes;  // The rounding errors of a longer running sum could add up.
  Vec total{};
  for (Index x = 0; x < count;) {
    const Index end = std::min(x + kPart, count);
    Vec even{}, odd{};
    for (; x + 2 * kLanes <= end; x += 2 * kLanes) even += read<kLanes>(row + x), odd += read<kLanes>(row + x + kLanes);
    if (x + kLanes <= end) even += read<kLanes>(row + x), x += kLanes;
    if (x < end) odd += read_first(row + x, end - x), x = end;
    total += even + odd;
  }
  return total;
}

inline float sum_of_lanes(Vec value) {
  Quad sum{};
  split_quads(value, [&](int, Quad quad) SDC_LAMBDA { sum += quad; });
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// The weights of a task's channels, and the running sums of their gradients. Both have the taps in the order in which
// the geometry takes them, `g.tap(i)`, and each channel has one more sum for its bias.
class ChannelTask {
 protected:
  template <class T, class Geometry>
  ChannelTask(const Problem& problem, const Geometry& g, Span channels, const T* weights)
      : p(problem),
        channels_(channels),
        source_(g.backward ? p.y : p.x),
        result_(g.backward ? p.dx : p.y),
        taps_(p.taps()),
        weights_({channels.size(), taps_}),
        sums_({p.dw.data != nullptr, channels.size(), taps_ + 1, kLanes}) {
    for (Index c = 0; result_.data && c < channels.size(); ++c) {
      const T* kernel = weights + (channels.begin + c) * p.w.channel;
      for (Index i = 0; i < taps_; ++i) {
        const float weight = read<1>(kernel + g.tap(i) * p.w.pixel)[0];
        weights_[c * taps_ + i] = p.scale ? weight * p.scale[g.ring(i)] : weight;
      }
    }
    if (p.dw.data) std::fill_n(+sums_, channels.size() * (taps_ + 1) * kLanes, 0.0f);
  }

  // Adds the sums to the totals, which have the taps in the kernel's own order, and zeroes them.
  template <class Geometry>
  void move_sums(const Geometry& g, double* totals) const {
    float* sums = sums_;
    for (Index c = 0; c < channels_.size(); ++c, totals += taps_ + 1) {
      for (Index i = 0; i <= taps_; ++i, sums += kLanes) {
        totals[i < taps_ ? g.tap(i) : taps_] += sum_of_lanes(load(sums));
        store(sums, Vec{});
      }
    }
  }

  const Problem& p;
  const Span channels_;
  const View &source_, &result_;
  const Index taps_;
  const Scratch weights_, sums_;
};

template <class T>
void store_gradients(const Problem& p, const Taps& rings, Span channels, const double* totals, Index parts) {
  const Index taps = p.taps();
  for (Index c = channels.begin; c < channels.end; ++c) {
    const int radius = p.widest(c);
    const auto write = [&](const View& view, Index offset, Index i, float factor) {
      double sum = 0;
      for (Index part = 0; part < parts; ++part) sum += totals[(part * p.groups + c) * (taps + 1) + i];
      write_rounded<1>(static_cast<T*>(view.data) + c * view.channel + offset,
                       rounded<T, 1>(Simd<float, 1>{float(sum * factor)}));
    };
    for (Index i = 0; i < taps; ++i) {
      write(p.dw, i * p.dw.pixel, i, p.scale && rings.ring(i) <= radius ? p.scale[rings.ring(i)] : 1);
    }
    if (p.dbias.data) write(p.dbias, 0, taps, 1);
  }
}

// Runs a `Task<T>` for each chunk of channels, and if those are too few for each part of the tiles.
template <template <class> class Task, class Geometry>
void run(const Problem& p, const Geometry& g) {
  constexpr Index kTasksPerThread = 4;
  const Index wanted = p.threads == 1 ? 1 : kTasksPerThread * p.threads, tiles = p.batch * g.tiles(),
              sums = p.taps() + 1;
  const Index most = std::max<Index>(Geometry::kSumFloats / (sums * (p.dw.data ? kLanes : 1)), 1);
  const Index chunks = std::min(p.groups, round_up(ceil_div(p.groups, most), wanted));
  const Index parts = deals_evenly(chunks, p.threads) ? 1 : std::min(tiles, p.threads);
  std::vector<double> totals(checked_size({p.dw.data != nullptr, parts, p.groups, sums}));
  const Taps rings(p);
  with_element(p.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.threads, parts * chunks, [&](Index i) {
      const Index task = dealt(i, parts * chunks, p.threads), part = task / chunks;
      const Span channels = share(p.groups, chunks, task % chunks);
      double* own = p.dw.data ? &totals[(part * p.groups + channels.begin) * sums] : nullptr;
      Task<T>(p, g, channels).run(share(tiles, parts, part), own);
      if (p.dw.data && parts == 1) store_gradients<T>(p, rings, channels, totals.data(), 1);
    });
    if (p.dw.data && parts > 1) store_gradients<T>(p, rings, {0, p.groups}, totals.data(), parts);
  });
}

}  // namespace sdc::planar
