// Depthwise layers, and grouped ones whose groups are too narrow to fill a panel, as direct sums.
//
// Groups fill the lanes, sorted by radius where that pays, and each block of them slides its own largest window. A
// task reads the kernels of a chunk of blocks and takes them over a range of regions. Channels-last float32 maps are
// used where they lie, as 16-bit ones are by kernels of up to 3x3 taps; others are staged region by region. The
// backward pass makes all its gradients from one read of the output gradient.
#pragma once

#include <optional>

#include "task.h"

namespace sdc {

// Null if the groups are best taken as they come.
inline std::optional<Order> sort_groups(const Problem& p) {
  constexpr double kSortedWork = 16384;  // Sorting a group takes as long as skipping saves on this many products.
  // Smaller planes share their first and last cache lines with their neighbours, so they stay near those.
  constexpr Index kLargePlane = 1024, kNeighbours = 64;
  // In multiplications: scalar copies of channels-last maps, or just less orderly reads.
  const double pixels = p.volume(false);
  const double price =
      p.x.interleaved() || p.y.interleaved() ? 300 * pixels : kLanes / 3.0 * pixels + Order::kPlanePrice;
  if (!p.radii || p.taps() * pixels <= price || p.batch * pixels * p.taps() < kSortedWork) return {};
  std::vector<int> radii(p.groups, -1);
  for (Index group = 0, filter = 0; group < p.groups; ++group) {
    for (Index i = 0; i < p.group_filters; ++i) radii[group] = std::max(radii[group], p.widest(filter++));
  }
  const std::vector<double> works = p.live_products();
  Order order(
      std::move(radii), p.outer_ring(), kLanes, kLanes, [&](int radius) { return works[radius + 1]; }, price,
      pixels < kLargePlane ? kNeighbours : p.groups);
  return order.filters() ? std::optional(std::move(order)) : std::nullopt;
}

class Depthwise {
 public:
  explicit Depthwise(const Problem& problem)
      : p(problem),
        taps_(p),
        shuffle_(Shuffle::of(p, !Schedule::stays(p, p.x))),
        order_(shuffle_ ? std::nullopt : sort_groups(p)),
        schedule_(p, shuffle_ || order_, shuffle_ ? shuffle_->units() : 0) {}

  void forward() const {
    for_each_task(schedule_.parts(1), [&](const Kernels& kernels, Span, Span regions, Index) {
      SlidingTask(p, schedule_, kernels, shuffle(), regions, true).forward();
    });
  }

  void backward() const {
    const Index parts = schedule_.parts(p.dw.data ? ceil_div(schedule_.regions(), kRegionsPerSum) : 1);
    const bool shared = p.dw.data && parts > 1;
    const Index block_floats = Kernels::floats_of_block(p), part_floats = ceil_div(p.groups, kLanes) * block_floats;
    const Scratch sums({shared, parts, part_floats});
    const auto sums_of = [&](Span groups, Index part) {
      return sums + part * part_floats + groups.begin / kLanes * block_floats;
    };
    for_each_task(parts, [&](const Kernels& kernels, Span groups, Span regions, Index part) {
      const Scratch own({p.dw.data && !shared, kernels.floats()});
      float* total = shared ? sums_of(groups, part) : p.dw.data ? +own : nullptr;
      SlidingTask(p, schedule_, kernels, shuffle(), regions, p.dx.data).backward(total);
      if (total && !shared) kernels.store_gradients(total);
    });
    if (!shared) return;
    // Two blocks that overlap must be in one piece.
    const Index blocks = ceil_div(p.groups, kLanes),
                pieces = std::min(std::max<Index>(blocks / 2, 1), ceil_div(parts * part_floats, kPieceFloats));
    parallel_for(p.threads, pieces, [&](Index i) {
      const Span own = share(blocks, pieces, i), groups{own.begin * kLanes, own.end * kLanes};
      const Kernels kernels = kernels_of(groups);
      sum_parts(sums_of(groups, 0), kernels.floats(), parts, part_floats);
      kernels.store_gradients(sums_of(groups, 0));
    });
  }

 private:
  static constexpr Index kPieceFloats = 32 << 10;  // Adding up fewer partial sums is not worth a task.

  const Shuffle* shuffle() const { return shuffle_ ? &*shuffle_ : nullptr; }

  Kernels kernels_of(Span groups) const {
    const int* order = shuffle_ ? shuffle_->order() : order_ ? order_->filters() : nullptr;
    return {p, taps_, Channels{0, p.groups, order}.part(groups), schedule_.overlaps()};
  }

  template <class Task>
  void for_each_task(Index parts, Task task) const {
    const Index chunks = schedule_.chunks();
    parallel_for(p.threads, parts * chunks, [&](Index i) {
      const Index own = dealt(i, parts * chunks, p.threads), part = own / chunks;
      const Span groups = schedule_.groups_of(own % chunks);
      task(kernels_of(groups), groups, share(schedule_.regions(), parts, part), part);
    });
  }

  const Problem& p;
  const Taps taps_;
  const std::optional<Shuffle> shuffle_;
  const std::optional<Order> order_;
  const Schedule schedule_;
};

}  // namespace sdc
