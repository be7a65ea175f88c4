// What the direct and the Winograd kernels share: sorted filters, and weights packed into panels.
#pragma once

#include "../core/problem.h"
#include "gemm.h"

namespace sdc {

// A pass as a product: `depth` source channels are summed into `width` result channels. The forward pass has filters
// across the panels; the input gradient is `transposed` and sums over them. A weight gradient is laid out as either.
class Dense {
 public:
  // `work(radius)` is the multiplications for one pixel of one connection. A kernel that `picks` the live filters
  // wherever they lie gains far less from sorting them. If tasks divide the panels into `parts`, each part is
  // sorted by itself: they then have equal work, and write to different cache lines.
  template <class Work>
  Dense(const Problem& problem, bool transposed, bool picks, Index parts, Work work)
      : p(problem),
        transposed(transposed),
        source(transposed ? p.y : p.x),
        result(transposed ? p.dx : p.y),
        depth(transposed ? p.group_filters : p.group_channels),
        width(transposed ? p.group_channels : p.group_filters),
        taps(p) {
    // In multiplications for each result. Sorting channels-last maps takes a copy and shuffles.
    const double copy = !p.y.interleaved() ? 0 : (picks ? 6.0 : 2.0) * kLanes;
    const double price = (copy + Order::kPlanePrice / p.y.bounds().area()) / p.group_channels;
    const Index part = transposed ? depth : ceil_div(panels(), parts) * kPanel;
    orders_.reserve(p.groups);
    for (Index group = 0; group < p.groups; ++group) {
      std::vector<int> radii(p.group_filters);
      for (Index i = 0; i < p.group_filters; ++i) radii[i] = p.widest(group * p.group_filters + i);
      orders_.emplace_back(std::move(radii), p.outer_ring(), transposed ? 1 : kLanes, transposed ? depth : kPanel, work,
                           price, part);
    }
  }

  const Problem& p;
  const bool transposed;
  const View source, result;
  const Index depth, width;
  const Taps taps;

  const Order& order(Index group) const { return orders_[group]; }
  Channels filters(Index group) const { return {group * p.group_filters, p.group_filters, order(group).filters()}; }
  Channels channels(Index group) const { return {group * p.group_channels, p.group_channels}; }
  Channels sources(Index group) const { return transposed ? filters(group) : channels(group); }
  Channels results(Index group) const { return transposed ? channels(group) : filters(group); }
  Index panels() const { return ceil_div(width, kPanel); }

  // No result channel from this one on has any tap.
  Index live_width(Index group) const { return transposed ? width : order(group).live(0); }

  // How much of the sum, and how many columns of a panel, a ring's taps need.
  Index live_depth(Index group, Index ring) const { return transposed ? order(group).live(ring) : depth; }
  Index live_columns(Index group, Index panel, Index ring) const {
    const Span slots = panel_columns(panel);
    Index end = slots.end;
    while (!transposed && end > slots.begin && order(group).radius(end - 1) < ring) --end;
    return end - slots.begin;
  }

  // Packs these steps of a panel's sum as [tap][step][kPanel], scaled and with dead taps zeroed.
  void load_panel(Index group, Index panel, Span steps, float* to, Index tap_stride) const {
    copy_panel(load_maps, p.w, group, panel_columns(panel), steps, to, tap_stride);
    select(group, panel, steps, to, tap_stride);
  }

  // The reverse of `load_panel`, for a weight gradient.
  void store_panel(Index group, Index panel, Span steps, float* from, Index tap_stride) const {
    select(group, panel, steps, from, tap_stride);
    const Span changed{0, p.dw.accumulate ? live_width(group) : width};
    copy_panel(store_maps, p.dw, group, panel_columns(panel) & changed, steps, from, tap_stride);
  }

  // Fills whole blocks of `to` with the bias of these result channels, or with zeros. The input gradient has none.
  void load_bias(Channels channels, float* to) const {
    std::fill_n(to, channels.blocks() * kLanes, 0.0f);
    if (!transposed && p.bias.data) load_maps(p.bias, 0, channels, Maps::by_pixel(to, p.bias.bounds(), kLanes));
  }

  // Whether `drop_filters` can have work to do.
  bool drops_filters() const { return p.per == Per::kSample || (p.dtype == Dtype::kFloat16 && !p.whole); }

  // The radii that one sample gives the block of filters from this slot on.
  IntVec sample_radii(Index group, Index sample, Index slot) const {
    if (p.per != Per::kSample) return order(group).radii(slot);
    const Channels block = filters(group).part({slot, slot + kLanes});
    if (p.radii && block.consecutive() && block.count == kLanes) {
      return load<IntVec>(p.radii + sample * p.filters() + block.first);
    }
    IntVec radii = IntVec{} - 1;
    for (Index lane = 0; lane < block.count; ++lane) radii[lane] = p.radius(sample, block[lane], 0);
    return radii;
  }

  // Marks those of a block of filters that keep this ring in this sample. Other kinds of radii drop only filters with
  // no taps, whose gradient overflows in float16.
  IntVec kept_filters(Index group, Index sample, int ring, Index slot) const {
    return sample_radii(group, sample, slot) >= (p.per == Per::kSample ? ring : 0);
  }

  // Replaces the maps of the others with their bias, or with zero.
  void drop_filters(Index group, Index sample, int ring, Span slots, const Maps& maps,
                    const float* bias = nullptr) const {
    if (!drops_filters()) return;
    for (Index lane = 0; lane < std::min(slots.end, p.group_filters) - slots.begin; lane += kLanes) {
      const IntVec kept = kept_filters(group, sample, ring, slots.begin + lane);
      maps.shifted(lane / kLanes * maps.block).keep_bits(kept, bias ? keep(~kept, load(bias + lane)) : Vec{});
    }
  }

  Span panel_columns(Index panel) const { return {panel * kPanel, std::min((panel + 1) * kPanel, width)}; }

 private:
  template <class Copy>
  void copy_panel(Copy copy, const View& w, Index group, Span columns, Span steps, float* data,
                  Index tap_stride) const {
    const auto maps = [&](Span rows, float* at) { return Maps{at, {rows, {0, w.width}}, kPanel, tap_stride, kLanes}; };
    const Channels sorted = filters(group);
    if (!transposed) return copy(w, 0, sorted.part(columns), maps(steps, data));
    // Here the filters are the rows, and the input channels fill the lanes. Adjacent filters go in one copy.
    const View kernels{w.data, w.dtype, p.filters(), w.width, 0, w.row, w.channel, w.pixel, w.accumulate};
    for (Index slot = steps.begin, count; slot < steps.end; slot += count) {
      for (count = 1; slot + count < steps.end && sorted[slot + count] == sorted[slot] + count;) ++count;
      copy(kernels, 0, {columns.begin, columns.size()},
           maps({sorted[slot], sorted[slot] + count}, data + (slot - steps.begin) * kPanel));
    }
  }

  void select(Index group, Index panel, Span steps, float* data, Index tap_stride) const {
    if (p.whole) return;
    // The radii of connections are copied as if they were weights with one tap.
    const bool by_connection = p.per == Per::kConnection;
    const Scratch buffer({by_connection, steps.size(), kPanel});
    const View connections{const_cast<int*>(p.radii), Dtype::kFloat32, p.group_channels, 1, 0, p.group_channels, 1, 0};
    if (by_connection) copy_panel(load_maps, connections, group, panel_columns(panel), steps, buffer, 0);
    const float* const copied = buffer;
    for (Index lane = 0; lane < panel_columns(panel).size(); lane += kLanes) {
      for (Index step = steps.begin, at = lane; step < steps.end; ++step, at += kPanel) {
        const IntVec radii = by_connection ? load<IntVec>(copied + at)
                             : transposed  ? IntVec{} + order(group).radius(step)
                                           : order(group).radii(panel * kPanel + lane);
        taps.select(data + at, tap_stride, radii);
      }
    }
  }

  std::vector<Order> orders_;
};

}  // namespace sdc
