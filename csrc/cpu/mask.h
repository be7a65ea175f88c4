// Masks a weight, or its gradient, for torch's own convolution. See sdc_fast/backends/cpu/mask.py.
#pragma once

#include "core/elements.h"
#include "core/runtime.h"

namespace sdc {

// The source and the target are dense and have one layout. `levels` and `rings` are the addresses of what
// sdc_fast/_core/levels.py describes, and `ring_of_tap` is that of an `Index` for each tap.
struct MaskCall {
  Index threads, levels, rings, ring_of_tap, source, target, channels_last;
  Dtype source_dtype, target_dtype;
  Index per_connection, filters, channels, taps, outer_ring;
};

// Scales `count` weights in float32 and rounds them once, or zeroes them. `select(i, weights)` does that to a vector.
template <class Source, class Target, class Select>
SDC_INLINE void mask_run(const Source* from, Target* to, Index count, Select select) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    write_rounded<kLanes>(to + i, rounded<Target, kLanes>(select(i, read<kLanes>(from + i))));
  }
  if (i < count) write_first(to + i, rounded<Target, kLanes>(select(i, read_first(from + i, count - i))), count - i);
}

template <class Source, class Target>
void mask(const MaskCall& call, const Source* source, Target* target) {
  const float* levels = reinterpret_cast<const float*>(call.levels);
  const float *cutoffs = reinterpret_cast<const float*>(call.rings), *factors = cutoffs + call.outer_ring + 1;
  const Index* ring = reinterpret_cast<const Index*>(call.ring_of_tap);
  // With one tap or one channel both layouts are the same, and the other number fills the lanes.
  const bool channels_last = call.taps == 1 || (call.channels_last && call.channels > 1);
  // Channels-first, each connection may count as a filter of one channel. Filters of one weight count as connections.
  const bool as_filters = call.per_connection && !channels_last, as_connections = call.channels * call.taps == 1;
  const Index filters = as_connections ? 1 : call.filters * (as_filters ? call.channels : 1);
  const Index channels = as_connections ? call.filters : as_filters ? 1 : call.channels;
  const Index taps = call.taps, length = channels * taps, share = ceil_div(filters, call.threads);
  // Channels-first, the taps in the lanes repeat after this many elements.
  const Index period = channels_last ? 0 : round_up(std::min<Index>(kLanes, channels) * taps, kLanes);
  const Scratch scratch({2, period + 1});
  float* const pattern = scratch;
  for (Index i = 0, tap = 0; i < period; ++i, tap = tap + 1 < taps ? tap + 1 : 0) {
    pattern[i] = cutoffs[ring[tap]], pattern[period + i] = factors[ring[tap]];
  }
  parallel_for(call.threads, ceil_div(filters, share), [=, varies = call.per_connection || as_connections](Index task) {
    for (Index filter = task * share; filter < std::min((task + 1) * share, filters); ++filter) {
      const Source* from = source + filter * length;
      Target* to = target + filter * length;
      const float level = levels[filter];
      for (Index first = 0; period && first < length; first += period) {
        mask_run(from + first, to + first, std::min(period, length - first), [=](Index i, Vec weights) {
          return keep(level >= load(pattern + i), weights * load(pattern + period + i));
        });
      }
      for (Index tap = 0; !period && tap < taps; ++tap, from += channels, to += channels) {
        const float cutoff = cutoffs[ring[tap]], factor = factors[ring[tap]];
        mask_run(from, to, channels, [=](Index i, Vec weights) {
          const Index count = std::min<Index>(kLanes, channels - i);
          const Vec own = varies ? read_first(levels + filter * channels + i, count) : splat(level);
          return keep(own >= cutoff, weights * factor);
        });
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
