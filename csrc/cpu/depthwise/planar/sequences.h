// `planar` on maps of a single row, as 1-D layers have.
//
// The vectors of results follow each other, so a tap reads for one of them what the tap a vector before it reads for
// the next. Such taps share their loads, which are unaligned.
#pragma once

#include "tasks.h"

namespace sdc::planar {

// With 16 lanes every unaligned load splits a cache line, so a shuffle of two serves the taps halfway between them.
constexpr int kSplit = kLanes == 16 ? 2 : 1;
constexpr int kFewest = kRegisters / 8;  // Vectors of results that are made together.

// One direction of a layer, as far as it is known before a call.
struct Sequence {
  static bool takes(const Layer& l) { return l.down.in == 1 && l.down.padding == 0; }

  Sequence(const Layer& l, bool mirrored)
      : axis(l.across),
        backward(mirrored),
        length(backward ? l.across.in : l.across.out),
        left(backward ? l.across.halo() - l.across.padding : l.across.padding),
        tile(round_up(std::min(length, std::max(kTileFloats, 4 * l.across.halo())), kFewest * kLanes)),
        apart(kLanes / kSplit % l.across.dilation ? l.across.kernel : kLanes / kSplit / l.across.dilation) {}

  Index tap(Index i) const { return backward ? axis.kernel - 1 - i : i; }
  Index ring(Index i) const { return axis.ring(i); }
  Index tiles() const { return ceil_div(length, tile); }

  static constexpr Index kTileFloats = 1024;
  static constexpr Index kSumFloats = 16 << 10;  // Of a task. Many channels make long runs of memory.

  Axis axis;
  bool backward;
  Index length;  // Of the results.
  Index left;    // The padding of the sources.
  Index tile;
  Index apart;  // Taps that share a load lie so many apart.
};

// Some consecutive results of one channel.
template <class T>
struct Stretch {
  const float* sources;  // What the first live tap reads for the first result.
  const float* weights;  // From the first live tap on, as are the sums.
  float* sums;
  T* results;
  const T* inputs;  // For the weight gradient.
  Index length, taps, dilation, apart;
  float bias;
  const T *later_sources, *later_results, *later_inputs;  // To be prefetched.
};

// The second half of one vector, and the first half of the next.
struct Halfway {
  static constexpr int of(int lane) { return lane + kLanes / 2; }
};

// Makes `Held` vectors of results from `at` on. Only the last of a stretch may be too many.
template <bool Results, bool Gradient, int Held, class T>
SDC_INLINE void correlate_vectors(const Stretch<T>& s, Index at) {
  const Index length = s.length - at;
  Vec results[Held], inputs[Held];
  SDC_UNROLL for (int i = 0; i < Held; ++i) {
    results[i] = splat(s.bias);
    if constexpr (Gradient) {
      const Index rest = length - i * kLanes;
      const T* from = s.inputs + at + i * kLanes;
      inputs[i] = __builtin_expect(rest >= kLanes, 1) ? read<kLanes>(from) : rest > 0 ? read_first(from, rest) : Vec{};
    }
  }
  // Prefetching is spread over the taps, since many lines at once would only wait for each other.
  Index fetched = at;
  const Index end_of_fetch = std::min(at + Held * kLanes, s.length);
  const auto fetch = [&]() SDC_LAMBDA {
    __builtin_prefetch(s.later_sources + fetched);
    if constexpr (Results) __builtin_prefetch(s.later_results + fetched);
    if constexpr (Gradient) __builtin_prefetch(s.later_inputs + fetched);
    fetched += kLineFloats * sizeof(float) / sizeof(T);
  };
  // `count` taps meet every vector, and what lies at place `kSplit * i + j` serves vector i for tap j.
  const auto apply = [&](auto count, Index tap) SDC_LAMBDA {
    constexpr int kCount = decltype(count)::value;
    const float* sources = s.sources + at + tap * s.dilation;
    if (fetched < end_of_fetch) fetch();
    Vec weights[kCount], sums[std::max(kCount, 2)] = {}, before{};
    SDC_UNROLL for (int j = 0; j < kCount * Results; ++j) weights[j] = splat(s.weights[tap + j * s.apart]);
    const auto meet = [&](int place, Vec value) SDC_LAMBDA {
      SDC_UNROLL for (int j = place % kSplit; j < kCount; j += kSplit) {
        const int i = (place - j) / kSplit;
        if (place < j || i >= Held) continue;
        if constexpr (Results) results[i] += weights[j] * value;
        if constexpr (Gradient) sums[kCount > 1 ? j : i % 2] += inputs[i] * value;
      }
    };
    SDC_UNROLL for (int i = 0; i < Held + (kCount + kSplit - 2) / kSplit; ++i) {
      Vec value = load(sources + i * kLanes);
      if constexpr (kCount > 1 || (Results && Gradient)) value = in_register(value);
      if (kSplit > 1 && i > 0) meet(2 * i - 1, shuffle<Halfway>(before, value));
      meet(kSplit * i, before = value);
    }
    if constexpr (kCount == 1) sums[0] += sums[1];
    SDC_UNROLL for (int j = 0; j < kCount * Gradient; ++j) {
      float* sum = s.sums + (tap + j * s.apart) * kLanes;
      store(sum, load(sum) + sums[j]);
    }
  };
  for (Index first = 0; first < s.taps; first += 2 * kSplit * s.apart) {
    Index tap = first;
    const auto apply_all = [&](auto count) SDC_LAMBDA {
      const Index end = std::min(first + s.apart, s.taps - (count - 1) * s.apart);
      for (; tap < end; ++tap) apply(count, tap);
    };
    if constexpr (kSplit > 1) apply_all(std::integral_constant<int, 4>{}), apply_all(std::integral_constant<int, 3>{});
    apply_all(std::integral_constant<int, 2>{}), apply_all(std::integral_constant<int, 1>{});
  }
  while (fetched < end_of_fetch) fetch();
  SDC_UNROLL for (int i = 0; i < Held * Results; ++i) {
    const Index rest = length - i * kLanes;
    const Vec value = rounded<T, kLanes>(results[i]);
    T* to = s.results + at + i * kLanes;
    if (__builtin_expect(rest < kLanes, 0)) return rest > 0 ? write_first(to, value, rest) : void();
    write_rounded<kLanes>(to, value);
  }
}

template <bool Results, bool Gradient, class T>
SDC_INLINE void correlate(const Stretch<T>& s) {
  // With both, each vector takes two registers.
  constexpr int kHeld = kRegisters / (Results && Gradient ? 4 : 2);
  Index at = 0;
  for (; s.length - at > (kHeld - kFewest) * kLanes; at += kHeld * kLanes) {
    correlate_vectors<Results, Gradient, kHeld>(s, at);
  }
  if constexpr (kHeld > 2 * kFewest) {
    if (s.length - at > kFewest * kLanes) {
      correlate_vectors<Results, Gradient, 2 * kFewest>(s, at);
      at += 2 * kFewest * kLanes;
    }
  }
  if (at < s.length) correlate_vectors<Results, Gradient, kFewest>(s, at);
}

// One task: some channels over some tiles.
template <class T>
class SequenceTask : ChannelTask {
 public:
  SequenceTask(const Problem& problem, const Sequence& geometry, Span channels)
      : ChannelTask(problem, geometry, channels, static_cast<const T*>(problem.w.data)),
        g(geometry),
        pitch_(round_up(spare() + g.tile + p.across.halo() + kLanes / 2, kLanes)),
        staged_({2, pitch_}) {}

  // The gradients of each channel's taps, and then of its bias, are added to `totals`.
  void run(Span tiles, double* totals) {
    for (Index tile = tiles.begin, terms = 0; tile < tiles.end; ++tile) {
      if (!p.dw.data) {
        run_tile<true, false>(tile);
        continue;
      }
      result_.data ? run_tile<true, true>(tile) : run_tile<false, true>(tile);
      if ((terms += g.tile / kLanes) >= kTermsPerSum || tile + 1 == tiles.end) {
        move_sums(g, totals);
        terms = 0;
      }
    }
  }

 private:
  static constexpr Index kAhead = 2;  // So many channels later, a prefetched one is used.

  // One tensor's part of a tile, and of the tile after it.
  struct Rows {
    T *now, *next;
    Index stride, count;

    T* operator[](Index c) const { return c < count ? now + c * stride : next + (c - count) * stride; }
  };

  // Whole vectors of the sequence are staged, so that only its last one is partial. This many are not needed.
  Index spare() const { return -g.left & (kLanes - 1); }

  SDC_INLINE void stage(const T* from, Index first, float* to) const {
    const Index begin = first - g.left - spare(), end = begin + pitch_, width = source_.width;
    const Vec zero = in_register(Vec{});  // Or the compiler would call memset for a vector or two.
    Index x = begin;
    for (const Index stop = std::min<Index>(end, 0); x < stop; x += kLanes, to += kLanes) store(to, zero);
    SDC_UNROLL_TWICE for (const Index stop = std::min(end, width - kLanes + 1); x < stop; x += kLanes, to += kLanes) {
      store(to, read<kLanes>(from + x));
    }
    if (x < std::min(end, width)) store(to, read_first(from + x, width - x)), x += kLanes, to += kLanes;
    for (; x < end; x += kLanes, to += kLanes) store(to, zero);
  }

  template <bool Results, bool Gradient>
  __attribute__((noinline)) void run_tile(Index tile) const {
    const Index image = tile / g.tiles(), first = tile % g.tiles() * g.tile, count = channels_.size();
    const bool last = first + g.tile >= g.length;
    const auto rows_of = [&](const View& view) SDC_LAMBDA {
      T* const row = static_cast<T*>(view.data) + image * view.image + channels_.begin * view.channel;
      return Rows{row + first, last ? row + view.image : row + first + g.tile, view.channel, count};
    };
    const Rows sources = rows_of(source_), results = Results ? rows_of(result_) : Rows{}, inputs = rows_of(p.x);
    const T* const biases = static_cast<const T*>(p.bias.data);
    // Each channel is staged a turn early, since a load that straddles two stores waits until those reach the cache.
    float *current = staged_, *other = staged_ + pitch_;
    for (Index c = -1; c < count; ++c, std::swap(current, other)) {
      if (c + 1 < count) stage(sources[c + 1] - first, first, other);
      if (c < 0) continue;
      const Index channel = channels_.begin + c;
      const Span live = p.across.window(p.radius(image, channel, 0));
      float* const sums = Gradient ? sums_ + c * (taps_ + 1) * kLanes : nullptr;
      correlate<Results, Gradient>(Stretch<T>{
          current + spare() + live.begin * p.across.dilation, weights_ + c * taps_ + live.begin,
          Gradient ? sums + live.begin * kLanes : nullptr, results[c], inputs[c], std::min(g.tile, g.length - first),
          live.size(), p.across.dilation, g.apart, biases ? read<1>(biases + channel * p.bias.channel)[0] : 0,
          sources[c + 1 + kAhead], results[c + kAhead], inputs[c + kAhead]});
      if (!Gradient || !p.dbias.data) continue;
      // The last tile has all that is left of the output gradient.
      const Index rest = p.y.width - first;
      store(sums + taps_ * kLanes,
            load(sums + taps_ * kLanes) + sum_of_row(sources[c], last ? rest : std::min(g.tile, rest)));
    }
  }

  const Sequence& g;
  const Index pitch_;
  const Scratch staged_;
};

}  // namespace sdc::planar
