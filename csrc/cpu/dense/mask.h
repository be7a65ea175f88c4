// Masks and scales a weight for torch's own convolution, or masks that convolution's weight gradient.
#pragma once

#include "../core/problem.h"

namespace sdc {

// Its one direction, `backward`, writes to `dw` the live taps of `w`, scaled. Both are dense in the layer's layout.
class MaskPlan : public Plan {
 public:
  explicit MaskPlan(const Layer& l) : size_(l.group_channels * l.taps()), rings_(size_ + kLanes), channels_(size_) {
    for (Index i = 0; i < size_; ++i) {
      const Index tap = l.channels_last ? i / l.group_channels : i % l.taps();
      rings_[i] = l.ring(tap / l.across.kernel, tap % l.across.kernel);
      channels_[i] = l.channels_last ? i % l.group_channels : i / l.taps();
    }
  }

  void forward(const Problem&) const override {}

  void backward(const Problem& p) const override {
    std::vector<float> factors(size_ + kLanes);
    for (Index i = 0; i < size_; ++i) factors[i] = p.scale[rings_[i]];
    const Index parts = std::min(p.filters(), ceil_div(p.filters() * size_, kTaskElements));
    parallel_for(p.threads, parts, [&](Index part) {
      with_element(p.dtype,
                   [&](auto type) { mask<decltype(type)>(p, share(p.filters(), parts, part), factors.data()); });
    });
  }

 private:
  static constexpr Index kTaskElements = 64 << 10;  // Repays waking a thread.

  template <class T>
  void mask(const Problem& p, Span filters, const float* factors) const {
    std::vector<int> radii(p.per == Per::kConnection ? size_ + kLanes : 0);
    for (Index filter = filters.begin; filter < filters.end; ++filter) {
      for (Index i = 0; !radii.empty() && i < size_; ++i) radii[i] = p.radius(0, filter, channels_[i]);
      const IntVec radius = IntVec{} + p.radius(0, filter, 0);
      const T* from = static_cast<const T*>(p.w.data) + filter * size_;
      T* to = static_cast<T*>(p.dw.data) + filter * size_;
      for (Index i = 0; i < size_; i += kLanes) {
        const Index rest = size_ - i;
        const IntVec live = (radii.empty() ? radius : load<IntVec>(&radii[i])) >= load<IntVec>(&rings_[i]);
        const Vec taps = rest >= kLanes ? read<kLanes>(from + i) : read_first(from + i, rest);
        const Vec masked = rounded<T, kLanes>(keep(live, taps * load(factors + i)));
        rest >= kLanes ? write_rounded<kLanes>(to + i, masked) : write_first(to + i, masked, rest);
      }
    }
  }

  const Index size_;  // Of one filter.
  std::vector<int> rings_, channels_;
};

}  // namespace sdc
