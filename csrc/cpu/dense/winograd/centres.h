// With per-sample radii and an odd kernel of two rings, the few filters that a sample cuts to their centre tap.
// Winograd's tasks compute them one by one from the maps that they hold anyway.
#pragma once

#include "../dense.h"
#include "peaks.h"
#include "tiles.h"

namespace sdc::winograd {

inline bool has_short_filters(const Layer& l) { return l.per == Per::kSample && l.outer_ring() == 1 && l.taps() % 2; }

// The scaled centre taps of every filter, with its channels side by side. Empty if no filter can be short.
class CentreTaps {
 public:
  explicit CentreTaps(const Problem& p)
      : stride_(round_up(p.group_channels, kLanes)), data_({has_short_filters(p), p.filters(), stride_}) {
    if (!has_short_filters(p)) return;
    const View centres{p.w.at(p.taps() / 2 * p.w.pixel), p.w.dtype, p.filters(), 1, 0, p.w.row, p.w.channel, 0};
    load_maps(centres, 0, {0, p.group_channels}, Maps::by_pixel(data_, centres.bounds(), stride_));
    for (Index i = 0; p.scale && i < p.filters() * stride_; i += kLanes) store(data_ + i, load(data_ + i) * p.scale[0]);
  }

  const float* of(Index filter) const { return data_ + filter * stride_; }

 private:
  const Index stride_;
  const Scratch data_;
};

// One image's short filters, each with a plane of numbers over the region's source: its output in the forward pass, and
// its output gradient otherwise.
class ShortFilters {
 public:
  ShortFilters(const Dense& d, const Tiling& tiling, const CentreTaps& taps, Index group, Index sample, Span slots,
               Rect sources)
      : sources_(sources),
        down_(tiling.down.kernel / 2 - tiling.down.padding),
        across_(tiling.across.kernel / 2 - tiling.across.padding),
        plane_(sources.area() + kLanes) {
    if (!has_short_filters(d.p)) return;
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
      const Index filter = d.filters(group)[slot];
      if (d.p.radius(sample, filter, 0) == 0) filters_.push_back({slot, taps.of(filter)});
    }
    planes_.resize(filters_.size() * plane_);
  }

  // Forward, first step: adds the products with these channels of the input.
  void multiply(const Maps& x, Span channels) {
    for (std::size_t i = 0; i < filters_.size(); ++i) {
      const float* taps = filters_[i].taps + channels.begin;
      for_each_vector_of_pixels(x, sources_, [&](const float* from, Index first, auto count) SDC_LAMBDA {
        Vec v[kLanes] = {};
        for (Index lane = 0; lane < channels.size(); lane += kLanes, from += x.block) {
          const Vec weights = keep(lane_numbers() < int(channels.size() - lane), load(taps + lane));
          SDC_UNROLL for (int j = 0; j < kLanes; ++j) {
            if (j < count) v[j] += weights * load(from + j * x.pixel);
          }
        }
        float* to = &planes_[i * plane_ + first];
        store(to, load(to) + fold_lanes(v, [](Vec a, Vec b) SDC_LAMBDA { return a + b; }));
      });
    }
  }

  // Forward, second step: adds them to the output of these slots, which holds the bias.
  void add_to_output(const Maps& y, Span slots, Rect results) const {
    for (std::size_t i = 0; i < filters_.size(); ++i) {
      const Index lane = filters_[i].slot - slots.begin;
      if (!slots.has(filters_[i].slot)) continue;
      for_each_result(i, y.shifted(lane / kLanes * y.block + lane % kLanes), results,
                      [](float* to, float value) SDC_LAMBDA { *to += value; });
    }
  }

  // Backward, first step: copies out the output gradient of those among these slots.
  void take_gradient(const Maps& dy, Span slots) {
    for (std::size_t i = 0; i < filters_.size(); ++i) {
      const Index lane = filters_[i].slot - slots.begin;
      float* to = &planes_[i * plane_];
      for (Index y = sources_.rows.begin; slots.has(filters_[i].slot) && y < sources_.rows.end; ++y) {
        const float* from = dy.at(y, sources_.cols.begin) + lane / kLanes * dy.block + lane % kLanes;
        for (Index x = 0; x < sources_.cols.size(); ++x) *to++ = from[x * dy.pixel];
      }
    }
  }

  // Adds their share to one block of the input gradient, whose first channel is `channel`.
  void add_to_input_gradient(const Maps& dx, Index channel, Rect results) const {
    for (std::size_t i = 0; i < filters_.size(); ++i) {
      const Vec weights = load(filters_[i].taps + channel);
      for_each_result(i, dx, results, [&](float* to, float dy) SDC_LAMBDA { store(to, load(to) + dy * weights); });
    }
  }

  // Adds one block of the input's share to the gradients of their centre taps, `sums[slot - first_slot][kPanel]`.
  void add_to_weight_gradient(const Maps& x, Rect results, float* sums, Index first_slot) const {
    for (std::size_t i = 0; i < filters_.size(); ++i) {
      Vec sum{}, other{};  // They take turns, so that neither waits for its last addition.
      for_each_result(i, x, results,
                      [&](float* from, float dy) SDC_LAMBDA { sum = std::exchange(other, sum + dy * load(from)); });
      float* to = sums + (filters_[i].slot - first_slot) * kPanel;
      store(to, load(to) + (sum + other));
    }
  }

 private:
  struct Filter {
    Index slot;
    const float* taps;
  };

  // Calls `f(pixel of the maps, number in the plane)` for the results whose centre is no padding.
  template <class F>
  SDC_INLINE void for_each_result(std::size_t i, const Maps& maps, Rect results, F f) const {
    const Span rows = results.rows & Span{sources_.rows.begin - down_, sources_.rows.end - down_};
    const Span cols = results.cols & Span{sources_.cols.begin - across_, sources_.cols.end - across_};
    for (Index y = rows.begin; y < rows.end && !cols.empty(); ++y) {
      const float* plane = &planes_[i * plane_ + (y + down_ - sources_.rows.begin) * sources_.cols.size() +
                                    (cols.begin + across_ - sources_.cols.begin)];
      float* at = maps.at(y, cols.begin);
      SDC_UNROLL_TWICE for (Index x = 0, pixel = maps.pixel; x < cols.end - cols.begin; ++x)
          f(at + x * pixel, plane[x]);
    }
  }

  const Rect sources_;
  const Index down_, across_;  // From a result to the source under its centre tap.
  const Index plane_;
  std::vector<Filter> filters_;
  std::vector<float> planes_;
};

}  // namespace sdc::winograd
