// `planar` on maps of several rows. Each product needs an unaligned load.
#pragma once

#include "tasks.h"

namespace sdc::planar {

constexpr int kSlots = 8;  // Vectors of results that are made together.

// One direction of a layer, as far as it is known before a call.
struct Plane {
  static constexpr Index kTileFloats = 4096;  // A tile's sources stay in the L1 cache, unless its halo is large.
  static constexpr Index kSumFloats = 4096;   // So do a task's sums.

  Plane(const Layer& l, bool mirrored)
      : backward(mirrored),
        rows(backward ? l.down.in : l.down.out),
        cols(backward ? l.across.in : l.across.out),
        top(backward ? l.down.halo() - l.down.padding : l.down.padding),
        left(backward ? l.across.halo() - l.across.padding : l.across.padding),
        col_parts(ceil_div(
            cols, std::max(kTileFloats / std::min(2 * l.down.halo() + 2, rows + 1), 4 * l.across.halo() + 128))),
        pitch(round_up(round_up(ceil_div(cols, col_parts), kLanes) + l.across.halo(), kLanes)),
        row_parts(ceil_div(rows, std::max(kTileFloats / pitch, 2 * l.down.halo() + 1))),
        taps(l.taps()) {
    // Rings go from the centre outwards, so the live taps of any radius come first.
    const Index width = l.across.kernel;
    std::iota(taps.begin(), taps.end(), 0);
    const auto ring_of = [&](Index tap) { return l.ring(tap / width, tap % width); };
    std::stable_sort(taps.begin(), taps.end(), [&](Index a, Index b) { return ring_of(a) < ring_of(b); });
    for (const Index tap : taps) {
      const Index place = backward ? l.taps() - 1 - tap : tap;
      offsets.push_back(place / width * l.down.dilation * pitch + place % width * l.across.dilation);
      rings.push_back(ring_of(tap));
    }
  }

  Index tap(Index i) const { return taps[i]; }
  Index ring(Index i) const { return rings[i]; }
  Index tiles() const { return row_parts * col_parts; }
  // A tile's part of a map of this size.
  Rect tile(Index i, Index height, Index width) const {
    return {share(height, row_parts, i / col_parts), share(width, col_parts, i % col_parts)};
  }

  bool backward;
  Index rows, cols;  // Of the results.
  Index top, left;   // The padding of the sources.
  Index col_parts;
  Index pitch, row_parts;
  std::vector<Index> taps, offsets, rings;
};

// One task: some channels over some tiles, which are counted so that those of one shape follow each other.
template <class T>
class PlaneTask : ChannelTask {
 public:
  PlaneTask(const Problem& problem, const Plane& geometry, Span channels)
      : ChannelTask(problem, geometry, channels, static_cast<const T*>(problem.w.data)),
        g(geometry),
        staged_({ceil_div(g.rows, g.row_parts) + p.down.halo(), g.pitch}) {}

  // The gradients of each channel's taps, and then of its bias, are added to `totals`.
  void run(Span tiles, double* totals) {
    Index terms = 0;
    for (Index i = tiles.begin; i < tiles.end; ++i) {
      const Index image = i % p.batch;
      if (i == tiles.begin || image == 0) move_to(i / p.batch);
      for (Index c = channels_.begin; c < channels_.end; ++c) {
        const Index live = p.live_taps(p.radius(image, c, 0)), own = c - channels_.begin;
        if (live) stage(at(source_, image, c));
        const Operands operands{image + 1 < p.batch && c + 1 == channels_.end,
                                c + 1 < channels_.end ? 1 : -own,
                                at(source_, image, c),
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
      if (p.dw.data && (terms >= kTermsPerSum || i + 1 == tiles.end)) {
        move_sums(g, totals);
        terms = 0;
      }
    }
  }

 private:
  // A vector of results, as offsets within a channel.
  struct Slot {
    Index staged, source, result, input, lanes;
  };

  struct Operands {
    // From this plane to the task's next. Fetching the one that follows in memory would take it from another thread.
    Index next_image, next_channel;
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
    while (slots_.size() % kSlots) slots_.push_back({0, 0, 0, 0, 0});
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
    const Index* const offsets = g.offsets.data();
    const float* const staged = staged_;
    const auto next = [&](const View& view) { return o.next_image * view.image + o.next_channel * view.channel; };
    const Index next_source = next(source_), next_input = next(p.x), next_result = next(result_);
    for (const Slot *slots = slots_.data(), *end = slots + slots_.size(); slots < end; slots += kHeld) {
      const float* sources[kHeld];
      Vec results[kHeld], inputs[kHeld];
      SDC_UNROLL for (int i = 0; i < kHeld; ++i) {
        sources[i] = staged + slots[i].staged, results[i] = splat(o.bias);
        // The next plane is fetched while this one is computed.
        __builtin_prefetch(o.source + slots[i].source + next_source);
        if constexpr (Results) __builtin_prefetch(o.result + slots[i].result + next_result);
        if constexpr (Gradient) {
          const T* input = o.input + slots[i].input;
          __builtin_prefetch(input + next_input);
          inputs[i] = slots[i].lanes == kLanes ? read<kLanes>(input) : read_first(input, slots[i].lanes);
        }
      }
      for (Index tap = 0; tap < o.live; ++tap) {
        const Vec weight = Results ? splat(o.weights[tap]) : Vec{};
        Vec sums[2] = {};
        SDC_UNROLL for (int i = 0; i < kHeld; ++i) {
          const Vec value = load(sources[i] + offsets[tap]);
          if constexpr (Results) results[i] += weight * value;
          if constexpr (Gradient) sums[i % 2] += inputs[i] * value;
        }
        if constexpr (Gradient) store(o.sums + tap * kLanes, load(o.sums + tap * kLanes) + (sums[0] + sums[1]));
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
    for (Index y = rows.begin; y < rows.end; ++y) total += sum_of_row(plane + y * p.y.row + cols.begin, cols.size());
    store(sum, load(sum) + total);
  }

  const Plane& g;
  const Scratch staged_;
  std::vector<Slot> slots_;
  Rect padded_{}, biased_{};  // What the tile reads, and its share of the output gradient for the bias.
};

}  // namespace sdc::planar
