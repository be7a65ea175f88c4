// Masks a weight, or its gradient, for torch's own convolution. See sdc_fast/backends/cpu/mask.py.
#pragma once

#include <utility>

#include "core/elements.h"
#include "core/runtime.h"

namespace sdc {

// The source and the target are dense and have one layout. `levels` and `rings` are the addresses of what
// sdc_fast/_core/levels.py describes, with a level for each filter, and `ring_of_tap` is that of an `Index` for each tap.
struct MaskCall {
  Index threads, levels, rings, ring_of_tap, source, target, channels_last;
  Dtype source_dtype, target_dtype;
  Index filters, channels, taps, outer_ring;
};

// Scales `count` weights in float32 and rounds them once, or zeroes them. `tap(i)` gives a vector's cutoffs and factors.
template <class Source, class Target, class Tap>
SDC_INLINE void mask_run(const Source* from, Target* to, Index count, float level, Tap tap) {
  const auto masked = [&](Index i, Vec weights) {
    const std::pair<Vec, Vec> found = tap(i);
    return rounded<Target, kLanes>(keep(level >= found.first, weights * found.second));
  };
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) write_rounded<kLanes>(to + i, masked(i, read<kLanes>(from + i)));
  if (i < count) write_first(to + i, masked(i, read_first(from + i, count - i)), count - i);
}

template <class Source, class Target>
void mask(const MaskCall& call, const Source* source, Target* target) {
  const float* levels = reinterpret_cast<const float*>(call.levels);
  const float *cutoffs = reinterpret_cast<const float*>(call.rings), *factors = cutoffs + call.outer_ring + 1;
  const Index* ring = reinterpret_cast<const Index*>(call.ring_of_tap);
  const Index taps = call.taps, channels = call.channels, length = channels * taps;
  // Channels-first, the taps in the lanes repeat after this many elements.
  const Index period = call.channels_last ? 0 : round_up(std::min<Index>(kLanes, channels) * taps, kLanes);
  const Scratch scratch({2, period + 1});
  float* const pattern = scratch;
  for (Index i = 0, tap = 0; i < period; ++i, tap = tap + 1 < taps ? tap + 1 : 0) {
    pattern[i] = cutoffs[ring[tap]], pattern[period + i] = factors[ring[tap]];
  }
  const Index filters = call.filters, share = ceil_div(filters, call.threads);
  parallel_for(call.threads, ceil_div(filters, share), [=](Index task) {
    for (Index filter = task * share; filter < std::min((task + 1) * share, filters); ++filter) {
      const Source* from = source + filter * length;
      Target* to = target + filter * length;
      if (period) {
        const auto tap = [=](Index i) { return std::pair(load(pattern + i), load(pattern + period + i)); };
        for (Index i = 0; i < length; i += period) {
          mask_run(from + i, to + i, std::min(period, length - i), levels[filter], tap);
        }
        continue;
      }
      for (Index t = 0; t < taps; ++t, from += channels, to += channels) {
        const std::pair<Vec, Vec> tap(cutoffs[ring[t]] - Vec{}, factors[ring[t]] - Vec{});
        mask_run(from, to, channels, levels[filter], [=](Index) { return tap; });
      }
    }
  });
}

inline void mask(const MaskCall& call) {
  with_element(call.source_dtype, [&](auto source) {
    with_element(call.target_dtype, [&](auto target) {
      mask(call, reinterpret_cast<decltype(source)*>(call.source), reinterpret_cast<decltype(target)*>(call.target));
    });
  });
}

}  // namespace sdc
