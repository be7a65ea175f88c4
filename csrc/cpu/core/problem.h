// One convolution with its operands, and the handling of radii that all kernels share.
#pragma once

#include <climits>
#include <memory>
#include <string_view>

#include "pack.h"

namespace sdc {

enum class Per : Index { kFilter, kSample, kConnection };

// All that is fixed when a plan is made. The flags are 0 or 1.
struct Layer {
  Dtype dtype;
  Per per;
  Index whole;          // Every tap is live and unscaled.
  Index channels_last;  // The layout of the results, and the one that the operands most likely have.
  Index batch, groups, group_channels, group_filters;
  Axis down, across, deep;

  bool has_depth() const { return deep.in > 1 || deep.padding > 0; }
  Index filters() const { return groups * group_filters; }
  Index taps() const { return deep.kernel * down.kernel * across.kernel; }
  Index tap(Index slice, Index row, Index col) const { return (slice * down.kernel + row) * across.kernel + col; }
  Index volume(bool input) const {
    return deep.result_size(input) * down.result_size(input) * across.result_size(input);
  }
  Index outer_ring() const { return (std::max({deep.kernel, down.kernel, across.kernel}) - 1) / 2; }
  Index ring(Index row, Index col) const { return std::max(down.ring(row), across.ring(col)); }
  Index ring(Index slice, Index row, Index col) const { return std::max(deep.ring(slice), ring(row, col)); }
  Index live_taps(Index radius) const {
    return deep.window(radius).size() * down.window(radius).size() * across.window(radius).size();
  }
  // The products of one connection on one sample, for each radius from -1 on.
  std::vector<double> live_products() const {
    std::vector<double> counts(outer_ring() + 2);
    for (Index r = 0; r <= outer_ring(); ++r) counts[r + 1] = double(deep.reads(r)) * down.reads(r) * across.reads(r);
    return counts;
  }
  Index radius_count() const {
    return filters() * (per == Per::kFilter ? 1 : per == Per::kSample ? batch : group_channels);
  }
};

// One call of a layer.
struct Problem : Layer {
  Index threads;
  const int* radii;    // From -1 to the outer ring. Null if the layer is `whole`.
  const float* scale;  // May be null, as may the data of `bias` and of each result.
  // Weights are viewed as one image whose channels are the filters, with a row for each input channel and a column
  // for each tap. Biases are the same with a single pixel.
  View x, y, w, bias;  // In a backward pass, `y` holds the output gradient.
  View dx, dw, dbias;

  int radius(Index sample, Index filter, Index channel) const {
    if (!radii) return outer_ring();
    return radii[per == Per::kFilter   ? filter
                 : per == Per::kSample ? sample * filters() + filter
                                       : filter * group_channels + channel];
  }

  // Whether this holds for each of the pass's maps.
  template <class F>
  bool all_maps(F holds) const {
    return holds(x) && holds(y) && (!dx.data || holds(dx));
  }

  // The same problem for some of the samples.
  Problem samples(Span span) const {
    Problem part = *this;
    part.batch = span.size();
    if (radii && per == Per::kSample) part.radii += span.begin * filters();
    for (View* view : {&part.x, &part.y, &part.dx}) *view = view->shifted(span.begin * view->image);
    return part;
  }

  // The filter's largest radius over the samples or the connections.
  int widest(Index filter) const {
    const Index count = per == Per::kFilter ? 1 : per == Per::kSample ? batch : group_channels;
    int widest = -1;
    for (Index i = 0; i < count && widest < outer_ring(); ++i) widest = std::max(widest, radius(i, filter, i));
    return widest;
  }
};

// An algorithm, prepared for one layer. Several threads may run one plan at once, so a call changes nothing in it.
// A call throws std::bad_alloc if scratch memory cannot be had.
class Plan {
 public:
  virtual ~Plan() = default;
  // Writes `y`.
  virtual void forward(const Problem& p) const = 0;
  // Writes those of `dx`, `dw` and `dbias` that have data. `dbias` is asked for only beside `dw`.
  virtual void backward(const Problem& p) const = 0;
};

// The ring and the factor of each tap.
class Taps {
 public:
  explicit Taps(const Problem& p) {
    taps_.reserve(p.taps());
    for (Index slice = 0; slice < p.deep.kernel; ++slice) {
      for (Index row = 0; row < p.down.kernel; ++row) {
        for (Index col = 0; col < p.across.kernel; ++col) {
          const int ring = p.ring(slice, row, col);
          taps_.push_back({ring, p.scale ? p.scale[ring] : 1.0f});
        }
      }
    }
  }

  int ring(Index tap) const { return taps_[tap].ring; }
  float factor(Index tap) const { return taps_[tap].factor; }

  // Scales the live taps of a vector of kernels, or of their gradients, and zeroes the dead ones.
  void select(float* kernels, Index stride, IntVec radius) const {
    for (const Tap tap : taps_) {
      store(kernels, keep(radius >= tap.ring, load(kernels) * tap.factor));
      kernels += stride;
    }
  }

 private:
  struct Tap {
    int ring;
    float factor;
  };
  std::vector<Tap> taps_;
};

// Fills that span of `order` with its own indices, the widest first. Equals keep their order.
inline void sort_by_radius(const int* radii, Span span, Index outer_ring, int* order) {
  std::vector<int> next(outer_ring + 3);
  next[0] = span.begin;
  for (Index i = span.begin; i < span.end; ++i) ++next[outer_ring - radii[i] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (Index i = span.begin; i < span.end; ++i) order[next[outer_ring - radii[i]]++] = i;
}

// Filters (or groups) in the slots where a kernel takes them: widest first if that pays, else as they come.
class Order {
 public:
  // Taking one image's channel out of order costs so many multiplications, however few pixels it has.
  static constexpr double kPlanePrice = 50 * kLanes;

  // Slots run at their largest radius in tiles: of `tile` if sorted, and of `unsorted_tile` if not. `work(radius)`
  // is what one slot then costs, and `price` is what taking it out of order adds. Each `part` of so many slots is
  // sorted by itself.
  template <class Work>
  Order(std::vector<int> radii, Index outer_ring, Index tile, Index unsorted_tile, Work work, double price,
        Index part = INT_MAX)
      : radii_(std::move(radii)) {
    const Index count = radii_.size();
    if (!std::is_sorted(radii_.rbegin(), radii_.rend())) sort(outer_ring, tile, unsorted_tile, work, price, part);
    live_.assign(outer_ring + 2, 0);
    for (Index slot = 0; slot < count; ++slot) live_[radii_[slot] + 1] = slot + 1;
    for (Index i = outer_ring; i > 0; --i) live_[i] = std::max(live_[i], live_[i + 1]);
    radii_.resize(count + 2 * kLanes, -1);
  }

  // Slot to filter, or null if each filter is in its own slot.
  const int* filters() const { return order_.empty() ? nullptr : order_.data(); }
  int radius(Index slot) const { return radii_[slot]; }
  IntVec radii(Index slot) const { return load<IntVec>(&radii_[slot]); }
  // No slot from this one on has a live tap in the ring.
  Index live(Index ring) const { return live_[ring + 1]; }

  int widest(Span slots) const {
    return *std::max_element(radii_.begin() + slots.begin, radii_.begin() + std::min<Index>(slots.end, radii_.size()));
  }

 private:
  template <class Work>
  void sort(Index outer_ring, Index tile, Index unsorted_tile, Work work, double price, Index part) {
    const Index count = radii_.size();
    std::vector<int> order(count), sorted(count);
    for (Index first = 0; first < count; first += part) {
      sort_by_radius(radii_.data(), {first, std::min(first + part, count)}, outer_ring, order.data());
    }
    for (Index slot = 0; slot < count; ++slot) sorted[slot] = radii_[order[slot]];
    double saved = 0;
    for (Index slot = 0; slot < count; slot += unsorted_tile) {
      saved += std::min(unsorted_tile, count - slot) * work(widest({slot, slot + unsorted_tile}));
    }
    for (Index slot = 0; slot < count; slot += tile) saved -= std::min(tile, count - slot) * work(sorted[slot]);
    if (saved > price * count && sorted != radii_) {
      order_ = std::move(order);
      radii_ = std::move(sorted);
    }
  }

  std::vector<int> radii_, order_;
  std::vector<Index> live_;
};

// Adds buffers 1 to `parts - 1` to buffer 0, in a fixed order and pairwise, so that rounding errors barely grow.
inline void sum_parts(float* first, Index floats, Index parts, Index stride) {
  for (Index gap = 1; gap < parts; gap *= 2) {
    for (Index part = 0; part + gap < parts; part += 2 * gap) {
      float* to = first + part * stride;
      for (Index i = 0; i < floats; i += kLanes) store(to + i, load(to + i) + load(to + gap * stride + i));
    }
  }
}

// Long sums are added in blocks: no running sum takes more regions than this.
constexpr Index kRegionsPerSum = 64;

}  // namespace sdc
