// Adding up partial results, for the plans that run another plan on one chunk of a layer at a time.
#pragma once

#include "core/problem.h"

namespace sdc {

// Writes the sum of some runs of floats, rounded once. `to` may be one of them.
template <class T>
void add_up(T* to, const std::vector<const float*>& terms, Index length) {
  constexpr int kHeld = 4;
  Index at = 0;
  for (; at + kHeld * kLanes <= length; at += kHeld * kLanes) {
    Vec sums[kHeld] = {};
    for (const float* term : terms) {
      SDC_UNROLL for (int i = 0; i < kHeld; ++i) sums[i] += load(term + at + i * kLanes);
    }
    SDC_UNROLL for (int i = 0; i < kHeld; ++i) write_rounded<kLanes>(to + at + i * kLanes, rounded<T, kLanes>(sums[i]));
  }
  for (; at < length; at += kLanes) {
    const Index count = length - at;
    Vec sum{};
    for (const float* term : terms) sum += read_some(term + at, count);
    write_some(to + at, rounded<T, kLanes>(sum), count);
  }
}

inline void add_up(const View& to, Index offset, const std::vector<const float*>& terms, Index length) {
  with_element(to.dtype, [&](auto type) { add_up(static_cast<decltype(type)*>(to.data) + offset, terms, length); });
}

// Calls `run(i, dw)` for each chunk, which writes its share of the weight gradient to `dw` if that has data. The
// problem's own must have no gaps. The shares are added to a recent sum, and now and then that to an earlier one.
template <class F>
void sum_weight_gradients(const Problem& p, Index chunks, F run) {
  const bool adds = p.dw.data && chunks > 1;
  const Index floats = p.filters() * p.dw.channel;
  const Scratch own({adds, floats}), recent({adds, floats}), earlier({adds && chunks > kRegionsPerSum, floats});
  const auto weights_at = [&](float* data) {
    View view = p.dw;
    view.data = data, view.dtype = Dtype::kFloat32;
    return view;
  };
  for (Index i = 0; i < chunks; ++i) {
    const bool first = i % kRegionsPerSum == 0, last = i + 1 == chunks, closes = last || (i + 1) % kRegionsPerSum == 0;
    run(i, adds ? weights_at(first ? recent : own) : p.dw);
    if (!adds || (first && !last)) continue;
    std::vector<const float*> terms{recent};
    if (!first) terms.push_back(own);
    if (closes && i >= kRegionsPerSum) terms.push_back(earlier);
    add_up(last ? p.dw : weights_at(closes ? earlier : recent), 0, terms, floats);
  }
}

}  // namespace sdc
