// The kernels of some blocks of groups, or their gradients, with a group in each lane.
#pragma once

#include "../core/problem.h"

namespace sdc {

inline std::int32_t largest_lane(IntVec values) {
  std::int32_t largest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = std::max(largest, values[lane]);
  return largest;
}

// In float16 the gradient of a filter with no taps overflows, and zero times that is NaN. So those lanes are zeroed.
inline bool must_drop_lanes(const View& dy, IntVec radii) { return dy.dtype == Dtype::kFloat16 && any(radii < 0); }

inline void drop_lanes(const Maps& dy, IntVec radii) {
  for (Index y = dy.rect.rows.begin; y < dy.rect.rows.end; ++y) {
    for (Index x = dy.rect.cols.begin; x < dy.rect.cols.end; ++x)
      store(dy.at(y, x), keep(radii >= 0, load(dy.at(y, x))));
  }
}

// Adds `from` to `to`, and zeroes it.
inline void move_sums(float* from, float* to, Index floats) {
  for (Index i = 0; i < floats; i += kLanes) {
    store(to + i, load(to + i) + load(from + i));
    store(from + i, Vec{});
  }
}

// They are held as [block][filter]([channel][tap][kLanes], then the bias).
class Kernels {
 public:
  static Index floats_of_filter(const Layer& l) { return checked_size({l.group_channels, l.taps(), kLanes}) + kLanes; }
  static Index floats_of_block(const Layer& l) { return checked_size({l.group_filters, floats_of_filter(l)}); }

  // A last block that is not full cannot be used where it lies in the maps. If it `overlaps`, it starts so early that
  // it is full, and repeats some groups of the block before. The groups must then be consecutive.
  Kernels(const Problem& problem, const Taps& taps, Channels groups, bool overlaps)
      : kernel(problem.taps() * kLanes),
        filter(floats_of_filter(problem)),
        block(floats_of_block(problem)),
        p(problem),
        taps_(taps),
        overlap_(overlaps ? groups.blocks() * kLanes - groups.count : 0),
        in_maps_{groups.first, groups.count + overlap_, groups.order},
        groups_(in_maps_) {
    if (!overlap_) return;
    lanes_.resize(groups_.count);
    std::iota(lanes_.begin(), lanes_.end() - kLanes, 0);
    std::iota(lanes_.end() - kLanes, lanes_.end(), groups.count - kLanes);
    groups_.order = lanes_.data();
  }
  Kernels(const Kernels&) = delete;

  const Index kernel, filter, block;  // The floats of each.

  Index blocks() const { return groups_.blocks(); }
  Index floats() const { return blocks() * block; }

  // The first channel or filter of each group, where a group has `size` of them. The last block lies `overlap()` lanes
  // before the place that this gives it.
  Channels in_maps(Index size) const { return {in_maps_.first * size, in_maps_.count, in_maps_.order, size}; }
  Index overlap() const { return overlap_; }
  // The same for the last of the blocks before this one.
  Index overlap_before(Index end) const { return end == blocks() ? overlap_ : 0; }

  // The radii of one filter of each group in a block. `radius` takes the filter's number in the layer.
  template <class Radius>
  __attribute__((noinline)) IntVec radii(Index b, Index i, Radius radius) const {
    const Channels own = filters(i).part({b * kLanes, (b + 1) * kLanes});
    std::int32_t found[kLanes];
    for (Index lane = 0; lane < kLanes; ++lane) found[lane] = lane < own.count ? radius(own[lane]) : -1;
    return sdc::load<IntVec>(found);
  }

  // The filter's radii in this sample, each the largest over its connections.
  SDC_INLINE IntVec radii_in(Index sample, Index b, Index i) const {
    const bool own = p.per == Per::kSample || p.radius_count() == p.filters();
    if (p.radii && own && !in_maps_.order && p.group_filters == 1) {
      const int* first = p.radii + (p.per == Per::kSample ? sample * p.groups : 0) + groups_[b * kLanes];
      const Index count = groups_.count - b * kLanes;
      if (count >= kLanes) return sdc::load<IntVec>(first);
      return bits_as<IntVec>(read_first(reinterpret_cast<const float*>(first), count)) | (lane_numbers() >= int(count));
    }
    return radii(b, i, [&](Index f) { return own ? p.radius(sample, f, 0) : p.widest(f); });
  }

  // Reads the weights and biases, with taps that are dead in every sample zeroed and the others scaled.
  void load(float* to) const {
    for (Index i = 0; i < p.group_filters; ++i) {
      load_maps(p.w, 0, filters(i), weights(to, i));
      const Maps bias = biases(to, i);
      if (p.bias.data) load_maps(p.bias, 0, filters(i), bias);
      for (Index b = 0; b < blocks() && !p.bias.data; ++b) sdc::store(bias.data + b * block, Vec{});
    }
    select(to);
  }

  // Writes the gradients of the weights and biases from those of what `load` makes.
  void store_gradients(float* from) const {
    select(from);
    for (Index i = 0; i < p.group_filters; ++i) {
      store_maps(p.dw, 0, filters(i), weights(from, i));
      if (p.dbias.data) store_maps(p.dbias, 0, filters(i), biases(from, i));
    }
  }

  // The kernels as this sample sees them. If samples differ, they are copied to `room` without its dead taps.
  float* of_sample(Index sample, float* kernels, float* room) const {
    if (p.per != Per::kSample) return kernels;
    for_each_vector(sample,
                    [=](Index at, IntVec live) SDC_LAMBDA { store(room + at, keep(live, sdc::load(kernels + at))); });
    return room;
  }

  // Moves the recent sums of the weight gradient to the total, without the taps that are dead in this sample.
  void collect(Index sample, float* recent, float* total) const {
    if (p.per != Per::kSample) return move_sums(recent, total, floats());
    for_each_vector(sample, [=](Index at, IntVec live) SDC_LAMBDA {
      store(total + at, sdc::load(total + at) + keep(live, sdc::load(recent + at)));
      store(recent + at, Vec{});
    });
  }

  // Prepares a sample's staged output gradient for the input gradient. The filters of a group lie `plane` apart.
  void drop_empty_filters(Index sample, const Maps& dy, Index plane) const {
    if (p.dtype != Dtype::kFloat16 || !p.radii) return;
    for (Index i = 0; i < p.group_filters; ++i) {
      for (Index b = 0; b < blocks(); ++b) {
        const IntVec radii = radii_in(sample, b, i);
        if (must_drop_lanes(p.y, radii)) drop_lanes(dy.shifted(i * plane + b * dy.block), radii);
      }
    }
  }

  float* bias_of(float* data, Index i) const { return data + (i + 1) * filter - kLanes; }

 private:
  // Filter `i` of the group in each lane.
  Channels filters(Index i) const {
    return {groups_.first * p.group_filters + i, groups_.count, groups_.order, p.group_filters};
  }

  Maps weights(float* data, Index i) const { return {data + i * filter, p.w.bounds(), kernel, kLanes, block}; }
  Maps biases(float* data, Index i) const { return {bias_of(data, i), p.bias.bounds(), 0, 0, block}; }

  // Calls `f(offset, lanes that are live in this sample)` for each tap and each bias.
  template <class F>
  SDC_INLINE void for_each_vector(Index sample, F f) const {
    const Index taps = p.taps(), channels = p.group_channels;
    for (Index b = 0, at = 0; b < blocks(); ++b) {
      for (Index i = 0; i < p.group_filters; ++i, at += kLanes) {
        const IntVec radius = radii_in(sample, b, i);
        for (Index channel = 0; channel < channels; ++channel) {
          for (Index tap = 0; tap < taps; ++tap, at += kLanes) f(at, radius >= taps_.ring(tap));
        }
        f(at, ~IntVec{});
      }
    }
  }

  void select(float* data) const {
    if (!p.radii && !p.scale) return;
    for (Index b = 0; b < blocks(); ++b) {
      for (Index i = 0; i < p.group_filters; ++i, data += filter) {
        for (Index channel = 0; channel < p.group_channels; ++channel) {
          const auto radius = [&](Index f) { return p.per == Per::kSample ? p.widest(f) : p.radius(0, f, channel); };
          taps_.select(data + channel * kernel, kLanes,
                       p.per == Per::kFilter ? radii_in(0, b, i) : radii(b, i, radius));
        }
      }
    }
  }

  const Problem& p;
  const Taps& taps_;
  const Index overlap_;
  const Channels in_maps_;
  std::vector<int> lanes_;
  Channels groups_;
};

}  // namespace sdc
