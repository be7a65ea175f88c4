// What the direct and the Winograd kernels share: sorted filters, weights packed into panels, and the division of a
// pass into tasks.
#pragma once

#include "../core/problem.h"
#include "gemm.h"

namespace sdc {

// A pass as a product: `depth` source channels are summed into `width` result channels. The forward pass has filters
// across the panels; the input gradient is `transposed` and sums over them. A weight gradient is laid out as either.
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
    // Sorting channels-last maps takes a copy and shuffles, in which time this many multiplications are done.
    const double price = p.y.interleaved() ? 2.0 * kLanes / p.group_channels : 0;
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
    copy_panel(load_maps, p.w, group, panel_columns(panel), steps, to, tap_stride);
    select(group, panel, steps, to, tap_stride);
  }

  // The reverse of `load_panel`, for a weight gradient.
  void store_panel(Index group, Index panel, Span steps, float* from, Index tap_stride) const {
    select(group, panel, steps, from, tap_stride);
    const Span changed{0, p.dw.accumulate && !transposed ? order(group).live(0) : width};
    copy_panel(store_maps, p.dw, group, panel_columns(panel) & changed, steps, from, tap_stride);
  }

  // Fills whole blocks of `to` with the bias of these result channels, or with zeros. The input gradient has none.
  void load_bias(Channels channels, float* to) const {
    std::fill_n(to, channels.blocks() * kLanes, 0.0f);
    if (!transposed && p.bias.data) load_maps(p.bias, 0, channels, Maps::by_pixel(to, p.bias.bounds(), kLanes));
  }

  // Whether `drop_filters` can have work to do.
  bool drops_filters() const { return p.per == Per::kSample || (p.y.dtype == Dtype::kFloat16 && !p.whole); }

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

  // Replaces with their bias, or with zero, the maps of the filters to which this sample gives a radius below `ring`.
  // Other kinds of radii need that only for filters with no taps, whose gradient overflows in float16.
  void drop_filters(Index group, Index sample, int ring, Span slots, const Maps& maps,
                    const float* bias = nullptr) const {
    if (!drops_filters()) return;
    for (Index lane = 0; lane < std::min(slots.end, p.group_filters) - slots.begin; lane += kLanes) {
      const IntVec kept = sample_radii(group, sample, slots.begin + lane) >= (p.per == Per::kSample ? ring : 0);
      if (!any(~kept)) continue;
      const Vec other = bias ? load(bias + lane) : Vec{};
      const Maps block = maps.shifted(lane / kLanes * maps.block);
      for (Index y = 0; y < block.rect.rows.size(); ++y) {
        float* at = block.data + y * block.row;
        for (Index x = block.rect.cols.size(); x > 0; --x, at += block.pixel) store(at, kept ? load(at) : other);
      }
    }
  }

  Span panel_columns(Index panel) const { return {panel * kPanel, std::min((panel + 1) * kPanel, width)}; }

 private:
  template <class Copy>
  void copy_panel(Copy copy, const View& w, Index group, Span columns, Span steps, float* data,
                  Index tap_stride) const {
    const auto maps = [&](Span rows, float* at) { return Maps{at, {rows, {0, p.taps()}}, kPanel, tap_stride, kLanes}; };
    const Channels sorted = filters(group);
    if (!transposed) return copy(w, 0, sorted.part(columns), maps(steps, data));
    // Here the filters are the rows, and the input channels fill the lanes. Adjacent filters go in one copy.
    const View kernels{w.data, w.dtype, p.filters(), p.taps(), 0, w.row, w.channel, w.pixel, w.accumulate};
    for (Index slot = steps.begin, count; slot < steps.end; slot += count) {
      for (count = 1; slot + count < steps.end && sorted[slot + count] == sorted[slot] + count;) ++count;
      copy(kernels, 0, {columns.begin, columns.size()},
           maps({sorted[slot], sorted[slot] + count}, data + (slot - steps.begin) * kPanel));
    }
  }

  void select(Index group, Index panel, Span steps, float* data, Index tap_stride) const {
    if (p.whole) return;
    for (Index lane = 0; lane < panel_columns(panel).size(); lane += kLanes) {
      for (Index step = steps.begin; step < steps.end; ++step) {
        taps.select(data + (step - steps.begin) * kPanel + lane, tap_stride, radii(group, panel * kPanel + lane, step));
      }
    }
  }

  SDC_INLINE IntVec radii(Index group, Index column, Index step) const {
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

// All the panels of all the groups, packed by `pack(group, panel, to)` for every task to read, or none of them.
class SharedPanels {
 public:
  template <class Pack>
  SharedPanels(const Dense& d, bool wanted, Index panel_floats, Pack pack)
      : panels_(d.panels()), floats_(wanted ? panel_floats : 0), data_({d.p.groups, panels_, floats_}) {
    parallel_for(d.p.threads, wanted ? d.p.groups * panels_ : 0,
                 [&](Index i) { pack(i / panels_, i % panels_, data_ + i * floats_); });
  }

  explicit operator bool() const { return floats_ > 0; }
  const float* operator()(Index group, Index panel) const { return data_ + (group * panels_ + panel) * floats_; }

 private:
  const Index panels_, floats_;
  const Scratch data_;
};

// Runs `task(group, region, next, panels)` over a forward pass or an input gradient. `pack_cost` is what it costs a
// task to pack one connection, counted in copies of one channel of one position. It is 0 if the weights are shared:
// then a task takes all the panels. Otherwise there are few regions, and tasks divide the panels. `next` is the region
// that the same thread takes after this one, and has no images if that is not known.
template <class Task>
void for_each_task(const Dense& d, Grid grid, double pack_cost, Task task) {
  constexpr Index kRangesPerThread = 4;  // Enough to even out a thread that is held up.
  const Index threads = d.p.threads, groups = d.p.groups;
  // Each part of the panels copies the source again, and each region packs the weights again: make the two equal.
  const double ideal = std::sqrt(pack_cost * threads * d.width / (groups * grid.positions()));
  const Index most = threads / std::gcd(threads, grid.count() * groups);
  Index parts = 1;
  while (parts < std::min(most, d.panels()) && (parts < ideal || most % parts)) ++parts;
  grid.balance(threads, groups * parts);
  const Index ranges = std::min(grid.count(), kRangesPerThread * threads);
  parallel_for(threads, ranges * groups * parts, [&](Index i) {
    const Index group = i / parts % groups;
    // Threads take ranges that lie far apart, since neighbouring sheets of a dilated layer share cache lines.
    const Index turn = i / parts / groups,
                range = ranges % threads ? turn : turn % threads * (ranges / threads) + turn / threads;
    const Span part = d.share_panels(group, parts, i % parts), regions = share(grid.count(), ranges, range);
    for (Index r = regions.begin; r < regions.end && !part.empty(); ++r) {
      task(group, grid[r], r + 1 < regions.end ? grid[r + 1] : Region{}, part);
    }
  });
}

// A block of the weight gradient, held as [panel][tap][step][kPanel].
struct GradientBlock {
  Index group;
  Span steps, panels;

  Span slots() const { return {panels.begin * kPanel, panels.end * kPanel}; }
  Index tap_stride() const { return spread(steps.size() * kPanel); }
};

// Runs `task(block, regions, sums)` over a weight gradient: blocks of at most `side` channels by `side` filters,
// each summed over one or more ranges of the regions. The task overwrites `sums`, as far as taps are live. With
// `all_steps`, and a side that allows it, only the panels are divided.
template <class Task>
void for_each_gradient_block(const Dense& d, const Grid& grid, Index side, bool all_steps, Task task) {
  const Problem& p = d.p;
  const Index step_blocks = ceil_div(d.depth, kPanel), side_panels = std::max<Index>(side / kPanel, 1);
  Index step_parts = ceil_div(step_blocks, side_panels), panel_parts = ceil_div(d.panels(), side_panels);
  Index splits = ceil_div(grid.count(), kRegionsPerSum);
  // More ranges cost less than smaller blocks do.
  const auto blocks = [&] { return p.groups * step_parts * panel_parts; };
  // Sorting makes parts of the filters unequal, so they balance the threads only if there are many tasks.
  const Index& filter_parts = d.transposed ? step_parts : panel_parts;
  const auto equal_tasks = [&] { return blocks() * splits / (blocks() * splits < 4 * p.threads ? filter_parts : 1); };
  while (!deals_evenly(equal_tasks(), p.threads)) {
    if (2 * (splits + 1) <= grid.count()) {
      ++splits;
    } else if (d.transposed && panel_parts < d.panels()) {
      ++panel_parts;
    } else if (step_parts < step_blocks && !all_steps) {
      ++step_parts;
    } else if (panel_parts < d.panels()) {
      ++panel_parts;
    } else {
      splits = grid.count();
      break;
    }
  }
  const auto block_at = [&](Index i) {
    const Span lanes = share(step_blocks, step_parts, i % step_parts);
    return GradientBlock{i / step_parts / panel_parts,
                         {lanes.begin * kPanel, std::min(lanes.end * kPanel, d.depth)},
                         share(d.panels(), panel_parts, i / step_parts % panel_parts)};
  };
  const Index floats = checked_size({block_at(0).panels.size(), p.taps(), block_at(0).tap_stride()});
  const auto finish = [&](const GradientBlock& block, Index panel, float* sums) {
    const Index panel_floats = p.taps() * block.tap_stride();
    sums += (panel - block.panels.begin) * panel_floats;
    sum_parts(sums, panel_floats, splits, floats);
    d.store_panel(block.group, panel, block.steps, sums, block.tap_stride());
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
