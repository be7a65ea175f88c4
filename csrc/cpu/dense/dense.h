// What the direct and the Winograd kernels share: sorted filters, weights packed into panels, and the division of a
// pass into tasks.
#pragma once

#include "../core/problem.h"
#include "gemm.h"

namespace sdc {

// A pass as a product: `depth` source channels are summed into `width` result channels. The forward pass and the
// weight gradient have filters across the panels; the input gradient is `transposed` and sums over them.
class Dense {
 public:
  // `work(radius)` is the multiplications for one pixel of one connection.
  template <class Work>
  Dense(const Problem& problem, bool transposed, Work work)
      : p(problem),
        transposed(transposed),
        source(transposed ? p.y : p.x),
        result(transposed ? p.dx : p.y),
        depth(transposed ? p.group_filters : p.group_channels),
        width(transposed ? p.group_channels : p.group_filters),
        taps(p) {
    // Sorting channels-last maps moves them one number at a time, in which time this many multiplications are done.
    const double price = p.y.interleaved() ? 3.0 * kLanes / p.group_channels : 0;
    for (int radius = -1; radius <= p.outer_ring(); ++radius) work_.push_back(work(radius));
    orders_.reserve(p.groups);
    for (Index group = 0; group < p.groups; ++group) {
      std::vector<int> radii(p.group_filters);
      for (Index i = 0; i < p.group_filters; ++i) radii[i] = p.widest(group * p.group_filters + i);
      orders_.emplace_back(std::move(radii), p.outer_ring(), transposed ? 1 : kLanes, p.group_filters, work, price);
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

  // Part `i` of the panels, cut into parts of equal work: sorting leaves little in the last ones. It may be empty.
  Span share_panels(Index group, Index parts, Index i) const {
    if (transposed || parts == 1) return share(panels(), parts, i);
    const auto work = [&](Index panel) {
      return 0.1 + work_[order(group).widest({panel * kPanel, (panel + 1) * kPanel}) + 1];
    };
    double total = 0, before = 0;
    for (Index panel = 0; panel < panels(); ++panel) total += work(panel);
    Span part{0, 0};
    for (Index panel = 0; panel < panels(); before += work(panel++)) {
      const Index owner = (before + work(panel) / 2) / total * parts;
      part.begin += owner < i;
      part.end += owner <= i;
    }
    return part;
  }

  // How much of the sum, and how many columns of a panel, a ring's taps need.
  Index live_depth(Index group, Index ring) const { return transposed ? order(group).live(ring) : depth; }
  Index live_columns(Index group, Index panel, Index ring) const {
    return std::clamp<Index>((transposed ? width : order(group).live(ring)) - panel * kPanel, 0, kPanel);
  }

  // Packs these steps of a panel's sum as [tap][step][kPanel], scaled and with dead taps zeroed.
  void load_panel(Index group, Index panel, Span steps, float* to, Index tap_stride) const {
    const Channels columns = results(group).part({panel * kPanel, (panel + 1) * kPanel});
    if (transposed) {
      // Here the filters are the rows, and the input channels fill the lanes. Adjacent filters go in one copy.
      const View kernels{p.w.data, p.w.dtype, p.filters(), p.taps(), 0, p.w.row, p.w.channel, p.w.pixel};
      const Channels sorted = filters(group);
      for (Index slot = steps.begin, count; slot < steps.end; slot += count) {
        for (count = 1; slot + count < steps.end && sorted[slot + count] == sorted[slot] + count;) ++count;
        load_maps(kernels, 0, {panel * kPanel, columns.count},
                  panel_maps({sorted[slot], sorted[slot] + count}, to + (slot - steps.begin) * kPanel, tap_stride));
      }
    } else {
      load_maps(p.w, 0, columns, panel_maps(steps, to, tap_stride));
    }
    select(group, panel, steps, to, tap_stride);
  }

  // The reverse of `load_panel`, for a weight gradient.
  void store_panel(Index group, Index panel, Span steps, float* from, Index tap_stride) const {
    select(group, panel, steps, from, tap_stride);
    const Index end = std::min((panel + 1) * kPanel, p.dw.accumulate ? order(group).live(0) : width);
    store_maps(p.dw, 0, filters(group).part({panel * kPanel, end}), panel_maps(steps, from, tap_stride));
  }

  // Fills whole blocks of `to` with the bias of these result channels, or with zeros. The input gradient has none.
  void load_bias(Channels channels, float* to) const {
    std::fill_n(to, channels.blocks() * kLanes, 0.0f);
    if (!transposed && p.bias.data) load_maps(p.bias, 0, channels, Maps::by_pixel(to, p.bias.bounds(), kLanes));
  }

  // Whether `drop_filters` can have work to do.
  bool drops_filters() const { return p.per == Per::kSample || p.y.dtype == Dtype::kFloat16; }

  // Replaces some filters' maps with their bias, or with zero: those of filters with no taps, whose gradient
  // overflows in float16, and with per-sample radii those that this sample does not keep whole.
  void drop_filters(Index group, Index sample, Span slots, const Maps& maps, const float* bias = nullptr) const {
    if (!drops_filters()) return;
    for (Index slot = slots.begin; slot < std::min(slots.end, p.group_filters); ++slot) {
      const bool dropped = p.per == Per::kSample ? p.radius(sample, filters(group)[slot], 0) < p.outer_ring()
                                                 : order(group).radius(slot) < 0;
      if (dropped) maps.fill_lane(slot - slots.begin, bias ? bias[slot - slots.begin] : 0.0f);
    }
  }

 private:
  Maps panel_maps(Span steps, float* data, Index tap_stride) const {
    return {data, {steps, {0, p.taps()}}, kPanel, tap_stride, kLanes};
  }

  void select(Index group, Index panel, Span steps, float* data, Index tap_stride) const {
    for (Index step = steps.begin; step < steps.end; ++step, data += kPanel) {
      for (Index lane = 0; lane < kPanel; lane += kLanes) {
        taps.select(data + lane, tap_stride, radii(group, panel * kPanel + lane, step));
      }
    }
  }

  IntVec radii(Index group, Index column, Index step) const {
    if (column >= width) return IntVec{} - 1;
    if (p.per != Per::kConnection)
      return transposed ? IntVec{} + order(group).radius(step) : order(group).radii(column);
    IntVec radii = IntVec{} - 1;
    for (Index lane = 0; lane < std::min<Index>(kLanes, width - column); ++lane) {
      radii[lane] = transposed ? p.radius(0, filters(group)[step], column + lane)
                               : p.radius(0, filters(group)[column + lane], step);
    }
    return radii;
  }

  std::vector<Order> orders_;
  std::vector<double> work_;  // By radius, from -1.
};

// Gives a task its packed weights: from a buffer that all tasks share, or packed just before their one use.
template <class Pack>
struct PanelSource {
  Pack& pack;
  float* buffer;
  Index group, stride;  // The stride is 0 for a private buffer.

  const float* operator()(Index panel) const {
    if (stride == 0) pack(group, panel, buffer);
    return buffer + panel * stride;
  }
};

// Runs `task(group, region, panels, weights)` over a forward pass or an input gradient. With `share_weights`, all
// panels are packed first and a task takes them all. Otherwise there are few regions, and tasks divide the panels.
// `pack_cost` is what packing one connection costs, counted in copies of one channel of one position.
template <class Pack, class Task>
void for_each_task(const Dense& d, Grid grid, bool share_weights, Index panel_floats, double pack_cost, Pack pack,
                   Task task) {
  const Index threads = d.p.threads, groups = d.p.groups, panels = d.panels();
  // Each part of the panels copies the source again, and each region packs the weights again: make the two equal.
  const double ideal = share_weights ? 1 : std::sqrt(pack_cost * threads * d.width / (groups * grid.positions()));
  const Index most = threads / std::gcd(threads, grid.count() * groups);
  Index parts = 1;
  while (parts < std::min(most, panels) && (parts < ideal || most % parts)) ++parts;
  grid.balance(threads, groups * parts);
  const Scratch shared({share_weights, groups, panels, panel_floats});
  if (share_weights) {
    parallel_for(threads, groups * panels, [&](Index i) { pack(i / panels, i % panels, shared + i * panel_floats); });
  }
  parallel_for(threads, grid.count() * groups * parts, [&](Index i) {
    const Index group = i / parts % groups;
    const Scratch own({!share_weights, panel_floats});
    const PanelSource<Pack> weights{pack, share_weights ? shared + group * panels * panel_floats : +own, group,
                                    share_weights ? panel_floats : 0};
    const Span part = d.share_panels(group, parts, i % parts);
    if (!part.empty()) task(group, grid[i / parts / groups], part, weights);
  });
}

// A block of the weight gradient, held as [panel][tap][channel][kPanel].
struct GradientBlock {
  Index group;
  Span channels, panels;

  Span slots() const { return {panels.begin * kPanel, panels.end * kPanel}; }
  Index tap_stride() const { return spread(channels.size() * kPanel); }
};

// Runs `task(block, regions, sums)` over a weight gradient: blocks of at most `side` channels by `side` filters,
// each summed over one or more ranges of the regions. The task overwrites `sums`, as far as taps are live.
template <class Task>
void for_each_gradient_block(const Dense& d, const Grid& grid, Index side, Task task) {
  const Problem& p = d.p;
  const Index channel_blocks = ceil_div(d.depth, kPanel), side_panels = std::max<Index>(side / kPanel, 1);
  Index channel_parts = ceil_div(channel_blocks, side_panels), panel_parts = ceil_div(d.panels(), side_panels);
  Index splits = ceil_div(grid.count(), kRegionsPerSum);
  // More ranges cost less than smaller blocks do.
  const auto blocks = [&] { return p.groups * channel_parts * panel_parts; };
  // Sorting makes parts of the panels unequal, so they balance the threads only if there are many tasks.
  const auto equal_tasks = [&] { return blocks() * splits / (blocks() * splits < 4 * p.threads ? panel_parts : 1); };
  while (!deals_evenly(equal_tasks(), p.threads)) {
    if (2 * (splits + 1) <= grid.count()) {
      ++splits;
    } else if (channel_parts < channel_blocks) {
      ++channel_parts;
    } else if (panel_parts < d.panels()) {
      ++panel_parts;
    } else {
      splits = grid.count();
      break;
    }
  }
  const auto block_at = [&](Index i) {
    const Span lanes = share(channel_blocks, channel_parts, i % channel_parts);
    return GradientBlock{i / channel_parts / panel_parts,
                         {lanes.begin * kPanel, std::min(lanes.end * kPanel, d.depth)},
                         share(d.panels(), panel_parts, i / channel_parts % panel_parts)};
  };
  const Index floats = checked_size({block_at(0).panels.size(), p.taps(), block_at(0).tap_stride()});
  const auto finish = [&](const GradientBlock& block, Index panel, float* sums) {
    const Index panel_floats = p.taps() * block.tap_stride();
    sums += (panel - block.panels.begin) * panel_floats;
    sum_parts(sums, panel_floats, splits, floats);
    d.store_panel(block.group, panel, block.channels, sums, block.tap_stride());
  };
  const Scratch shared({splits > 1, blocks(), splits, floats});
  parallel_for(p.threads, blocks() * splits, [&](Index i) {
    const GradientBlock block = block_at(i / splits);
    const Scratch own({splits == 1, floats});
    task(block, share(grid.count(), splits, i % splits), splits == 1 ? +own : shared + i * floats);
    for (Index panel = block.panels.begin; splits == 1 && panel < block.panels.end; ++panel) finish(block, panel, own);
  });
  const Index most_panels = block_at(0).panels.size();
  parallel_for(p.threads, splits > 1 ? blocks() * most_panels : 0, [&](Index i) {
    const GradientBlock block = block_at(i / most_panels);
    const Index panel = block.panels.begin + i % most_panels;
    if (panel < block.panels.end) finish(block, panel, shared + i / most_panels * splits * floats);
  });
}

}  // namespace sdc
