// Depthwise layers of stride 1 on channels-first maps, with neighbouring pixels in the lanes.
//
// Nothing is transposed, any number of channels fills the lanes, and each filter skips exactly its own dead rings, in
// each sample. But every product needs an unaligned load, so this suits small kernels on long rows, as 1-D layers have.
// Both directions are correlations: the backward pass reads the output gradient through the mirrored kernel, and each
// load serves both gradients.
#pragma once

#include "../core/guard.h"
#include "schedule.h"

namespace sdc::planar {

constexpr int kSlots = 8;  // Vectors of results that are made together.

// One direction of a layer, as far as it is known before a call.
struct Geometry {
  static constexpr Index kTileFloats = 4096;  // A tile's sources stay in the L1 cache, unless its halo is large.

  Geometry(const Layer& l, bool mirrored)
      : backward(mirrored),
        rows(backward ? l.down.in : l.down.out),
        cols(backward ? l.across.in : l.across.out),
        top(backward ? l.down.halo() - l.down.padding : l.down.padding),
        left(backward ? l.across.halo() - l.across.padding : l.across.padding),
        col_parts(ceil_div(
            cols, std::max(kTileFloats / std::min(2 * l.down.halo() + 2, rows + 1), 4 * l.across.halo() + 128))),
        paired(rows == 1 && l.down.kernel == 1 && l.across.dilation == 1 && l.across.kernel > kLanes),
        pitch(round_up(round_up(ceil_div(cols, col_parts), (paired ? kSlots : 1) * kLanes) + l.across.halo(), kLanes)),
        row_parts(ceil_div(rows, std::max(kTileFloats / pitch, 2 * l.down.halo() + 1))),
        taps(l.taps()),
        by_place(l.taps()) {
    // Rings go from the centre outwards, so the live taps of any radius come first.
    const Index width = l.across.kernel;
    std::iota(taps.begin(), taps.end(), 0);
    const auto ring = [&](Index tap) { return l.ring(tap / width, tap % width); };
    std::stable_sort(taps.begin(), taps.end(), [&](Index a, Index b) { return ring(a) < ring(b); });
    for (const Index tap : taps) {
      const Index place = backward ? l.taps() - 1 - tap : tap;
      by_place[place] = offsets.size();
      offsets.push_back(place / width * l.down.dilation * pitch + place % width * l.across.dilation);
      rings.push_back(ring(tap));
    }
  }

  Index tiles() const { return row_parts * col_parts; }
  // A tile's part of a map of this size.
  Rect tile(Index i, Index height, Index width) const {
    return {share(height, row_parts, i / col_parts), share(width, col_parts, i % col_parts)};
  }

  bool backward;
  Index rows, cols;  // Of the results.
  Index top, left;   // The padding of the sources.
  Index col_parts;
  bool paired;  // On a single row, a tap reads for one vector what the tap kLanes before it reads for the next.
  Index pitch, row_parts;
  std::vector<Index> taps, offsets, rings;
  std::vector<Index> by_place;  // Which of them lies at each place of the kernel.
};

inline float sum_of_lanes(Vec value) {
  Quad sum{};
  split_quads(value, [&](int, Quad quad) SDC_LAMBDA { sum += quad; });
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// One task: some channels over some tiles, which are counted so that those of one shape follow each other.
template <class T>
class Task {
 public:
  Task(const Problem& problem, const Geometry& geometry, Span channels)
      : p(problem),
        g(geometry),
        channels_(channels),
        source_(g.backward ? p.y : p.x),
        result_(g.backward ? p.dx : p.y),
        taps_(p.taps()),
        weights_({channels.size(), taps_}),
        sums_({p.dw.data != nullptr, channels.size(), taps_ + 1, kLanes}),
        staged_({ceil_div(g.rows, g.row_parts) + p.down.halo(), g.pitch}) {
    for (Index c = 0; result_.data && c < channels.size(); ++c) {
      const T* kernel = static_cast<const T*>(p.w.data) + (channels.begin + c) * p.w.channel;
      for (Index i = 0; i < taps_; ++i) weights_[c * taps_ + i] = read<1>(kernel + g.taps[i] * p.w.pixel)[0];
      for (Index i = 0; p.scale && i < taps_; ++i) weights_[c * taps_ + i] *= p.scale[g.rings[i]];
    }
    if (p.dw.data) std::fill_n(+sums_, channels.size() * (taps_ + 1) * kLanes, 0.0f);
  }

  // The gradients of each channel's taps, in the order of their rings, and then of its bias are added to `totals`.
  void run(Span tiles, double* totals) {
    Index terms = 0;
    for (Index i = tiles.begin; i < tiles.end; ++i) {
      const Index image = i % p.batch;
      if (i == tiles.begin || image == 0) move_to(i / p.batch);
      for (Index c = channels_.begin; c < channels_.end; ++c) {
        const Index live = p.live_taps(p.radius(image, c, 0)), own = c - channels_.begin;
        if (live) stage(at(source_, image, c));
        const Operands operands{at(source_, image, c),
                                result_.data ? at(result_, image, c) : nullptr,
                                at(p.x, image, c),
                                weights_ + own * taps_,
                                live,
                                p.dw.data ? sums_ + own * (taps_ + 1) * kLanes : nullptr,
                                p.bias.data ? element(p.bias, c * p.bias.channel) : 0};
        if (!p.dw.data) {
          correlate<true, false>(operands);
          continue;
        }
        result_.data ? correlate<true, true>(operands) : correlate<false, true>(operands);
        if (p.dbias.data) add_bias_gradient(at(p.y, image, c), operands.sums + taps_ * kLanes);
      }
      terms += slots_.size();
      if (p.dw.data && (terms >= kTermsPerSum || i + 1 == tiles.end)) terms = 0, move_sums(totals);
    }
  }

 private:
  static constexpr Index kTermsPerSum = 1024;  // Vectors that are added up in float32.

  // A vector of results, as offsets within a channel.
  struct Slot {
    Index staged, source, result, input, lanes;
  };

  struct Operands {
    const T* source;
    T* result;
    const T* input;  // For the weight gradient.
    const float* weights;
    Index live;
    float* sums;
    float bias;
  };

  static T* at(const View& view, Index image, Index channel) {
    return static_cast<T*>(view.data) + image * view.image + channel * view.channel;
  }

  void move_to(Index tile) {
    const auto [rows, cols] = g.tile(tile, g.rows, g.cols);
    slots_.clear();
    for (Index y = rows.begin; y < rows.end; ++y) {
      for (Index x = cols.begin; x < cols.end; x += kLanes) {
        slots_.push_back({(y - rows.begin) * g.pitch + x - cols.begin, y * source_.row + x, y * result_.row + x,
                          y * p.x.row + x, std::min<Index>(cols.end - x, kLanes)});
      }
    }
    while (slots_.size() % kSlots) slots_.push_back({g.paired ? slots_.back().staged + kLanes : 0, 0, 0, 0, 0});
    padded_ = {{rows.begin - g.top, rows.end - g.top + p.down.halo()},
               {cols.begin - g.left, cols.end - g.left + p.across.halo()}};
    biased_ = g.tile(tile, p.down.out, p.across.out);
    // Staging writes only what is no padding.
    std::fill_n(+staged_, padded_.rows.size() * g.pitch, 0.0f);
  }

  void stage(const T* plane) const {
    const auto [rows, cols] = padded_ & source_.bounds();
    const Index count = cols.size(), rest = count % kLanes, source_row = source_.row, pitch = g.pitch;
    if (count == 0 || rows.empty()) return;
    const T* from = plane + rows.begin * source_row + cols.begin;
    float* to = staged_ + (rows.begin - padded_.rows.begin) * pitch + cols.begin - padded_.cols.begin;
    for (Index y = rows.size(); y--; from += source_row, to += pitch) {
      for (Index x = 0; x + kLanes <= count; x += kLanes) store(to + x, read<kLanes>(from + x));
      if (rest && count > kLanes) store(to + count - kLanes, read<kLanes>(from + count - kLanes));
      if (rest && count < kLanes) write_first(to, read_first(from, count), count);
    }
  }

  template <bool Results, bool Gradient>
  __attribute__((noinline)) void correlate(const Operands o) const {
    // With both, each slot takes two registers.
    constexpr int kHeld = Results && Gradient && kRegisters < 32 ? kSlots / 2 : kSlots;
    const Index *const offsets = g.offsets.data(), *const by_place = g.by_place.data();
    const bool paired = g.paired;
    const float* const staged = staged_;
    const Index next_source = source_.channel, next_input = p.x.channel, next_result = result_.channel;
    for (const Slot *slots = slots_.data(), *end = slots + slots_.size(); slots < end; slots += kHeld) {
      const float* sources[kHeld];
      Vec results[kHeld], inputs[kHeld];
      SDC_UNROLL for (int i = 0; i < kHeld; ++i) {
        sources[i] = staged + slots[i].staged, results[i] = splat(o.bias);
        // The next channel is fetched while this one is computed.
        __builtin_prefetch(o.source + slots[i].source + next_source);
        if constexpr (Results) __builtin_prefetch(o.result + slots[i].result + next_result);
        if constexpr (Gradient) {
          const T* input = o.input + slots[i].input;
          __builtin_prefetch(input + next_input);
          inputs[i] = slots[i].lanes == kLanes ? read<kLanes>(input) : read_first(input, slots[i].lanes);
        }
      }
      // Each of `count` taps meets every slot, and `source(i + j)` serves slot i for tap j.
      const auto apply = [&](auto count, const Index(&taps)[2], auto source) SDC_LAMBDA {
        constexpr int kCount = decltype(count)::value;
        Vec weights[kCount], sums[2] = {};
        SDC_UNROLL for (int j = 0; j < kCount * Results; ++j) weights[j] = splat(o.weights[taps[j]]);
        SDC_UNROLL for (int s = 0; s < kHeld + kCount - 1; ++s) {
          const Vec value = source(s);
          SDC_UNROLL for (int j = 0; j < kCount; ++j) {
            if (s < j || s - j >= kHeld) continue;
            if constexpr (Results) results[s - j] += weights[j] * value;
            if constexpr (Gradient) sums[kCount > 1 ? j : s % 2] += inputs[s - j] * value;
          }
        }
        if constexpr (kCount == 1) sums[0] += sums[1];
        SDC_UNROLL for (int j = 0; j < kCount * Gradient; ++j) {
          store(o.sums + taps[j] * kLanes, load(o.sums + taps[j] * kLanes) + sums[j]);
        }
      };
      constexpr std::integral_constant<int, 1> one;
      constexpr std::integral_constant<int, 2> two;
      for (Index tap = 0; !paired && tap < o.live; ++tap) {
        apply(one, {tap}, [&](int i) SDC_LAMBDA { return load(sources[i] + offsets[tap]); });
      }
      for (Index first = (taps_ - o.live) / 2, last = first + o.live; paired && first < last; first += 2 * kLanes) {
        for (Index place = first; place < std::min(first + kLanes, last); ++place) {
          const auto source = [&](int i) SDC_LAMBDA { return load(sources[0] + place + i * kLanes); };
          if (place + kLanes < last) {
            apply(two, {by_place[place], by_place[place + kLanes]}, source);
          } else {
            apply(one, {by_place[place]}, source);
          }
        }
      }
      SDC_UNROLL for (int i = 0; i < kHeld * Results; ++i) {
        const Vec value = rounded<T, kLanes>(results[i]);
        T* result = o.result + slots[i].result;
        slots[i].lanes == kLanes ? write_rounded<kLanes>(result, value) : write_first(result, value, slots[i].lanes);
      }
    }
  }

  void add_bias_gradient(const T* plane, float* sum) const {
    const auto [rows, cols] = biased_;
    Vec total{};
    for (Index y = rows.begin; y < rows.end; ++y) {
      const T* row = plane + y * p.y.row;
      Vec own{};
      Index x = cols.begin;
      for (; x + kLanes <= cols.end; x += kLanes) own += read<kLanes>(row + x);
      total += x < cols.end ? own + read_first(row + x, cols.end - x) : own;
    }
    store(sum, load(sum) + total);
  }

  void move_sums(double* totals) const {
    for (Index i = 0; i < channels_.size() * (taps_ + 1); ++i) {
      totals[i] += sum_of_lanes(load(sums_ + i * kLanes));
      store(sums_ + i * kLanes, Vec{});
    }
  }

  const Problem& p;
  const Geometry& g;
  const Span channels_;
  const View &source_, &result_;
  const Index taps_;
  const Scratch weights_, sums_, staged_;
  std::vector<Slot> slots_;
  Rect padded_{}, biased_{};  // What the tile reads, and its share of the output gradient for the bias.
};

template <class T>
void store_gradients(const Problem& p, const Geometry& g, Span channels, const double* totals, Index parts) {
  const Index taps = p.taps();
  for (Index c = channels.begin; c < channels.end; ++c) {
    const Index live = p.live_taps(p.widest(c));
    const auto write = [&](const View& view, Index offset, Index i, float factor) {
      double sum = 0;
      for (Index part = 0; part < parts; ++part) sum += totals[(part * p.groups + c) * (taps + 1) + i];
      write_rounded<1>(static_cast<T*>(view.data) + c * view.channel + offset,
                       rounded<T, 1>(Simd<float, 1>{float(sum * factor)}));
    };
    for (Index i = 0; i < taps; ++i)
      write(p.dw, g.taps[i] * p.dw.pixel, i, p.scale && i < live ? p.scale[g.rings[i]] : 1);
    if (p.dbias.data) write(p.dbias, 0, taps, 1);
  }
}

template <class T>
void run(const Problem& p, const Geometry& g) {
  constexpr Index kSumFloats = 4096, kTasksPerThread = 4;  // A task's sums stay in the L1 cache.
  const Index wanted = p.threads == 1 ? 1 : kTasksPerThread * p.threads, tiles = p.batch * g.tiles(),
              sums = p.taps() + 1;
  const Index most = std::max<Index>(kSumFloats / (sums * kLanes), 1);
  const Index chunks = std::min(p.groups, round_up(ceil_div(p.groups, most), wanted));
  const Index parts = deals_evenly(chunks, p.threads) ? 1 : std::min(tiles, p.threads);
  std::vector<double> totals(checked_size({p.dw.data != nullptr, parts, p.groups, sums}));
  parallel_for(p.threads, parts * chunks, [&](Index i) {
    const Index task = dealt(i, parts * chunks, p.threads), part = task / chunks;
    const Span channels = share(p.groups, chunks, task % chunks);
    double* own = p.dw.data ? &totals[(part * p.groups + channels.begin) * sums] : nullptr;
    Task<T>(p, g, channels).run(share(tiles, parts, part), own);
    if (p.dw.data && parts == 1) store_gradients<T>(p, g, channels, totals.data(), 1);
  });
  if (p.dw.data && parts > 1) store_gradients<T>(p, g, {0, p.groups}, totals.data(), parts);
}

}  // namespace sdc::planar
