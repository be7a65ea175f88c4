// Which steps of Winograd's sums are live. In the gradients those are filters, which the products pick where they lie:
// sorting channels-last maps would take longer than transforming them.
#pragma once

#include "../dense.h"

namespace sdc::winograd {

// `count` steps, which are in the `list`, or follow on from `first` if there is none.
struct Picks {
  Index first, count;
  const Index* list;
};

class LiveSteps {
 public:
  explicit LiveSteps(const Dense& d) {
    if (!d.transposed || d.p.whole) return;
    steps_.reserve(2 * d.p.filters());
    for (Index group = 0; group < d.p.groups; ++group) {
      for (const Index ring : {Index{0}, d.p.outer_ring()}) {
        starts_.push_back(steps_.size());
        for (Index slot = 0; slot < d.depth; ++slot) {
          if (d.order(group).radius(slot) >= ring) steps_.push_back(slot);
        }
      }
    }
    starts_.push_back(steps_.size());
  }

  // Those among `steps` that have a live tap: in the outer ring, or anywhere. A product of few `columns` is faster
  // without a list, so it takes a few dead steps along, whose weights are zero.
  Picks within(Index group, bool outer, Span steps, Index columns) const {
    if (starts_.empty()) return {steps.begin, steps.size(), nullptr};
    const Index *begin = steps_.data() + starts_[2 * group + outer],
                *end = steps_.data() + starts_[2 * group + outer + 1];
    begin = std::lower_bound(begin, end, steps.begin), end = std::lower_bound(begin, end, steps.end);
    if (begin == end) return {};
    const Index count = end - begin, spanned = end[-1] + 1 - *begin;
    if (spanned <= count + (columns <= kLanes ? count / 4 : 0)) return {*begin, spanned, nullptr};
    return {*begin, count, begin};
  }

 private:
  std::vector<Index> steps_;  // Ascending, for each group and each of the two rings.
  std::vector<Index> starts_;
};

}  // namespace sdc::winograd
