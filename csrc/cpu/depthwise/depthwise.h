// Depthwise layers, and grouped ones whose groups are too narrow to fill a panel, as direct sums.
//
// Groups fill the lanes, sorted by radius where that pays, and each block of them slides its own largest window. A
// task reads the kernels of a chunk of blocks and takes them over a range of regions. Channels-last float32 maps are
// used where they lie; others are staged region by region. The backward pass makes all its gradients from one read of
// the output gradient.
#pragma once

#include <optional>

#include "patch.h"
#include "schedule.h"
#include "sliding.h"

namespace sdc {

// One task: a chunk of groups over a range of regions.
class SlidingTask {
 public:
  SlidingTask(const Problem& problem, const Schedule& schedule, const Kernels& kernels, Span regions, bool with_weights)
      : p(problem),
        schedule_(schedule),
        k(kernels),
        regions_(regions),
        channels_(k.members(p.group_channels)),
        filters_(k.members(p.group_filters)),
        weights_({with_weights, k.floats()}),
        selected_({with_weights && p.per == Per::kSample, k.floats()}) {
    if (with_weights) k.load(weights_);
    if (p.per != Per::kSample) find_windows(0);
  }

  void forward() {
    for (Index r = regions_.begin; r < regions_.end; ++r) {
      const Piece piece = schedule_.region(r);
      const Phase down = piece.down.forward(piece.outputs.rows), across = p.across.forward(piece.outputs.cols);
      const Patch x = patch(piece.x, channels_, {down.sources(), across.sources()}),
                  y = patch(piece.y, filters_, piece.outputs);
      for (Index image = piece.images.begin; image < piece.images.end; ++image) {
        if (p.per == Per::kSample) find_windows(image);
        x.load(image);
        prefetch(piece, r, image, x, y, nullptr);
        slide_filters<false>(piece, image, down, across, x, y, weights_of(image));
        y.store(image);
      }
    }
    end_streams();
  }

  // The gradients of the kernels are written to `total`, unless that is null.
  void backward(float* total) {
    const Scratch recent({total != nullptr, k.floats()});
    if (total) std::fill_n(total, k.floats(), 0.0f), std::fill_n(+recent, k.floats(), 0.0f);
    for (Index r = regions_.begin; r < regions_.end; ++r) {
      const Piece piece = schedule_.region(r);
      if (piece.outputs.rows.empty()) continue;
      const Phase down = piece.down.forward(piece.outputs.rows), across = p.across.forward(piece.outputs.cols);
      const Rect inputs = p.dx.data ? owned_inputs(piece) : Rect{};
      const Phases phases(piece.down, p.across, inputs, true);
      const Patch dy = patch(piece.y, filters_, piece.outputs | phases.sources);
      const Patch x = patch(piece.x, channels_, total ? Rect{down.sources(), across.sources()} : Rect{});
      const Patch dx = patch(piece.dx, channels_, inputs);
      for (Index image = piece.images.begin; image < piece.images.end; ++image) {
        if (p.per == Per::kSample) find_windows(image);
        dy.load(image);
        if (total) x.load(image);
        prefetch(piece, r, image, x, dy, &dx);
        if (total) {
          slide_filters<true>(piece, image, down, across, x, dy, recent);
          if (p.per == Per::kSample) k.select_sample(image, recent, recent);
          if (p.per == Per::kSample || image + 1 == piece.images.end) move_sums(recent, total, k.floats());
        }
        if (p.dx.data) {
          slide_channels(piece, image, phases, dy, dx);
          dx.store(image);
        }
      }
    }
    end_streams();
  }

 private:
  // Results of this many bytes would leave the L3 cache before anything read them.
  static constexpr Index kStreamedBytes = 24 << 20;
  // Maps of fewer bytes are likely to be in a cache already.
  static constexpr Index kFetchedBytes = 6 << 20;

  // Consecutive blocks with the same largest radius.
  struct Window {
    Index first, count;
    int radius;
  };

  static Index bytes(const Problem& p, const View& view, Index channels) {
    return p.batch * channels * view.height * view.width * view.element_bytes();
  }
  bool from_memory() const { return bytes(p, p.x, p.groups * p.group_channels) >= kFetchedBytes; }

  bool streams(const View& view, const Patch& patch) const {
    return kCanStream && patch.stays() && bytes(p, view, p.groups) >= kStreamedBytes && view.pixel % kLineFloats == 0 &&
           reinterpret_cast<std::uintptr_t>(view.data) % sizeof(Vec) == 0;
  }

  Patch patch(const View& view, Channels channels, Rect rect) const {
    return Patch(view, channels, rect, channels.step, Schedule::may_stay(p, view));
  }

  void find_windows(Index sample) {
    windows_.clear();
    for (Index b = 0; b < k.blocks(); ++b) {
      int radius = p.radii ? -1 : p.outer_ring();
      for (Index i = 0; i < p.group_filters && radius < p.outer_ring(); ++i) {
        radius = std::max(radius, largest_lane(k.radii_in(sample, b, i)));
      }
      if (windows_.empty() || windows_.back().radius != radius) windows_.push_back({b, 0, radius});
      ++windows_.back().count;
    }
  }

  float* weights_of(Index sample) const {
    if (p.per != Per::kSample) return weights_;
    k.select_sample(sample, weights_, selected_);
    return selected_;
  }

  // The positions of the input gradient that the region with these outputs writes.
  static Span owned_inputs(const Axis& axis, Span outputs) {
    const auto first = [&](Index output) {
      const Index centre = output * axis.stride - axis.padding + axis.halo() / 2;
      return output == 0 ? 0 : output == axis.out ? axis.in : std::clamp<Index>(centre, 0, axis.in);
    };
    return {first(outputs.begin), first(outputs.end)};
  }
  Rect owned_inputs(const Piece& piece) const {
    return {owned_inputs(piece.down, piece.outputs.rows), owned_inputs(p.across, piece.outputs.cols)};
  }

  // Has the staged result of this image, and the staged operands of the next, fetched while this one is computed.
  void prefetch(const Piece& piece, Index r, Index image, const Patch& x, const Patch& y, const Patch* dx) {
    prefetcher_.clear();
    if ((x.stays() && y.stays()) || !from_memory()) return;
    if (!dx && !y.stays()) prefetcher_.add(piece.y, image, filters_, piece.outputs);
    if (dx && !dx->stays()) prefetcher_.add(piece.dx, image, channels_, owned_inputs(piece));
    const bool last = image + 1 == piece.images.end;
    if (!last || r + 1 < regions_.end) {
      const Piece next = last ? schedule_.region(r + 1) : piece;
      const Index next_image = last ? next.images.begin : image + 1;
      const Rect sources{next.down.forward(next.outputs.rows).sources(), p.across.forward(next.outputs.cols).sources()};
      if (dx && !y.stays()) prefetcher_.add(next.y, next_image, filters_, next.outputs);
      if ((!dx || p.dw.data) && !x.stays()) prefetcher_.add(next.x, next_image, channels_, sources);
    }
    const Index outputs = !dx || p.dw.data ? piece.outputs.area() * p.group_filters : 0;
    prefetcher_.spread_over(k.blocks() * (outputs + (p.dx.data ? owned_inputs(piece).area() * p.group_channels : 0)));
  }

  Prefetcher* prefetcher() { return prefetcher_.idle() ? nullptr : &prefetcher_; }

  // The output, or the gradients of the kernels and biases.
  template <bool Gradient>
  void slide_filters(const Piece& piece, Index image, const Phase& down, const Phase& across, const Patch& x,
                     const Patch& y, float* kernels) {
    const bool streamed = !Gradient && streams(p.y, y), fetched = from_memory();
    for (const auto [first, count, radius] : windows_) {
      float* own = kernels + first * k.block;
      for (Index filter = 0; filter < p.group_filters; ++filter) {
        const Maps source = x.maps(image), result = y.maps(image, filter);
        slide<Gradient>({down.only_taps(piece.down.window(radius)), across.only_taps(p.across.window(radius)),
                         source.shifted(first * source.block), result.shifted(first * result.block), count,
                         p.group_channels, x.plane(), own + filter * k.filter, k.block, k.kernel,
                         p.across.kernel * kLanes, k.bias_of(own, filter), k.block, fetched && x.stays(),
                         fetched && y.stays() && !streamed, streamed, prefetcher()});
      }
    }
  }

  // The input gradient.
  void slide_channels(const Piece& piece, Index image, const Phases& phases, const Patch& dy, const Patch& dx) {
    if (p.dtype == Dtype::kFloat16 && p.radii) drop_empty_filters(image, dy);
    float* const kernels = weights_of(image);
    const bool streamed = streams(p.dx, dx), fetched = from_memory();
    float zeros[kLanes] = {};
    for (const auto [first, count, radius] : windows_) {
      for (Index channel = 0; channel < p.group_channels; ++channel) {
        const Maps source = dy.maps(image), result = dx.maps(image, channel);
        for (const Phase& down : phases.rows) {
          for (const Phase& across : phases.cols) {
            slide<false>({down.only_taps(piece.down.window(radius)), across.only_taps(p.across.window(radius)),
                          source.shifted(first * source.block), result.shifted(first * result.block), count,
                          p.group_filters, dy.plane(), kernels + first * k.block + channel * k.kernel, k.block,
                          k.filter, p.across.kernel * kLanes, zeros, 0, fetched && dy.stays(),
                          fetched && dx.stays() && !streamed, streamed, prefetcher()});
          }
        }
      }
    }
  }

  void drop_empty_filters(Index image, const Patch& dy) const {
    for (Index filter = 0; filter < p.group_filters; ++filter) {
      const Maps maps = dy.maps(image, filter);
      for (Index b = 0; b < k.blocks(); ++b) {
        const IntVec radii = k.radii_in(image, b, filter);
        if (must_drop_lanes(p.y, radii)) drop_lanes(maps.shifted(b * maps.block), radii);
      }
    }
  }

  const Problem& p;
  const Schedule& schedule_;
  const Kernels& k;
  const Span regions_;
  const Channels channels_, filters_;
  const Scratch weights_, selected_;
  std::vector<Window> windows_;
  Prefetcher prefetcher_;
};

class Depthwise {
 public:
  explicit Depthwise(const Problem& problem)
      : p(problem), taps_(p), order_(sort_groups(p)), schedule_(p, order_.has_value()) {}

  void forward() const {
    for_each_task(schedule_.parts(1), [&](const Kernels& kernels, Span, Span regions, Index) {
      SlidingTask(p, schedule_, kernels, regions, true).forward();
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
      SlidingTask(p, schedule_, kernels, regions, p.dx.data).backward(total);
      if (total && !shared) kernels.store_gradients(total);
    });
    if (!shared) return;
    const Index blocks = ceil_div(p.groups, kLanes),
                pieces = std::min(blocks, ceil_div(parts * part_floats, kPieceFloats));
    parallel_for(p.threads, pieces, [&](Index i) {
      const Span own = share(blocks, pieces, i), groups{own.begin * kLanes, own.end * kLanes};
      const Kernels kernels = kernels_of(groups);
      sum_parts(sums_of(groups, 0), kernels.floats(), parts, part_floats);
      kernels.store_gradients(sums_of(groups, 0));
    });
  }

 private:
  static constexpr Index kPieceFloats = 32 << 10;  // Adding up fewer partial sums is not worth a task.
  static constexpr double kSortedWork =
      16384;  // Sorting a group takes as long as skipping saves on this many products.

  // Null if the groups are best taken as they come.
  static std::optional<Order> sort_groups(const Problem& p) {
    // In multiplications for each pixel: scalar copies of channels-last maps, or just less orderly reads.
    const double price = p.x.interleaved() || p.y.interleaved() ? 300 : 2;
    if (!p.radii || p.taps() <= price || double(p.batch) * p.down.out * p.across.out * p.taps() < kSortedWork)
      return {};
    std::vector<int> radii(p.groups, -1);
    for (Index group = 0, filter = 0; group < p.groups; ++group) {
      for (Index i = 0; i < p.group_filters; ++i) radii[group] = std::max(radii[group], p.widest(filter++));
    }
    Order order(
        std::move(radii), p.outer_ring(), kLanes, kLanes, [&](int radius) { return p.live_taps(radius); }, price);
    return order.filters() ? std::optional(std::move(order)) : std::nullopt;
  }

  Kernels kernels_of(Span groups) const {
    return {p, taps_, Channels{0, p.groups, order_ ? order_->filters() : nullptr}.part(groups)};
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
  const std::optional<Order> order_;
  const Schedule schedule_;
};

}  // namespace sdc
