// What one step of a direct convolution's sum is, and how a panel of weights is packed for it.
#pragma once

#include "../dense.h"
#include "pixels.h"

namespace sdc::direct {

// A panel is [tap][step][floats], where a step stands for so many source channels: one, a pair of bfloat16, or a vector
// for `dot_pixels`.
class Packing {
 public:
  bool dots, pairs;
  Index channels, floats, steps, tap_stride;
  // Scaling a bfloat16 weight would round it, so with pairs the sum of each ring is scaled instead. May be null.
  const float* scale;

  Packing(const Problem& p, bool transposed) {
    const Index depth = transposed ? p.group_filters : p.group_channels;
    const Index width = transposed ? p.group_channels : p.group_filters;
    dots = width <= std::min(kDotColumns, kLanes / 2) && depth >= 3 * width + 2;
    pairs = (transposed ? p.y : p.x).takes_pairs() && p.w.takes_pairs() && depth > 1 && !dots;
    channels = dots ? kLanes : pairs ? 2 : 1;
    floats = dots ? width * kLanes : kPanel;
    steps = steps_of(depth);
    // With few steps the taps follow each other, so that one run takes many.
    tap_stride = steps <= 32 ? steps * floats : spread(steps * floats);
    scale = pairs ? p.scale : nullptr;
  }

  Index steps_of(Index depth) const { return dots ? ceil_div(depth, kLanes) : (depth + pairs) >> pairs; }
  // The floats for each pixel of a copy of the source.
  Index copy_lanes() const { return spread(steps * (dots ? kLanes : 1)); }
  float factor(Index ring) const { return scale ? scale[ring] : 1; }

  void pack(const Dense& d, Index group, Index panel, float* to) const {
    const Index columns = d.live_columns(group, panel, 0), depth = d.live_depth(group, 0), taps = d.p.taps();
    if (columns == 0) return;
    // In pieces, so that selecting finds them in the L1 cache.
    const Index piece = dots ? kLanes : round_up(ceil_div(kDepth, taps), kLanes), stride = spread(piece * kPanel);
    const Scratch plain({channels > 1, taps, stride});
    for (Index first = 0; first < depth; first += piece) {
      const Span part{first, std::min(first + piece, depth)};
      float* packed = to + first / channels * floats;
      d.load_panel(group, panel, part, channels > 1 ? +plain : packed, channels > 1 ? stride : tap_stride);
      for (Index tap = 0; channels > 1 && tap < taps; ++tap) {
        (dots ? transpose_steps : pair_steps)(plain + tap * stride, part.size(), floats, packed + tap * tap_stride);
      }
    }
  }

 private:
  // Both turn `count` rows of a panel into steps of so many floats.
  static void transpose_steps(const float* from, Index count, Index floats, float* to) {
    Vec v[kLanes];
    for (int i = 0; i < kLanes; ++i) v[i] = i < count ? load(from + i * kPanel) : Vec{};
    transpose_square(v);
    std::memcpy(to, v, floats * sizeof(float));
  }

  static void pair_steps(const float* from, Index count, Index floats, float* to) {
    for (; count > 0; count -= 2, from += 2 * kPanel, to += floats) {
      SDC_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        store(to + lane, pair_lanes(load(from + lane), count > 1 ? load(from + kPanel + lane) : Vec{}));
      }
    }
  }
};

}  // namespace sdc::direct
