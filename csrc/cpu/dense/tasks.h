// How the dense kernels divide a pass among the threads.
#pragma once

#include "dense.h"

namespace sdc {

// All the panels of all the groups, packed by `pack(group, panel, to)` on so many threads, or none of them.
class Panels {
 public:
  template <class Pack>
  Panels(const Dense& d, bool wanted, Index threads, Index panel_floats, Pack pack)
      : panels_(d.panels()), floats_(wanted ? panel_floats : 0), data_({d.p.groups, panels_, floats_}) {
    parallel_for(threads, wanted ? d.p.groups * panels_ : 0,
                 [&](Index i) { pack(i / panels_, i % panels_, data_ + i * floats_); });
  }

  // Whether each thread should pack a copy of its own. While that fits the L2 cache, packing it takes less time than
  // waiting for the other threads and fetching their panels.
  static bool suit_each_thread(const Dense& d, Index panel_floats) {
    return d.p.groups * d.panels() * panel_floats <= kOwnFloats;
  }

  explicit operator bool() const { return floats_ > 0; }
  const float* operator()(Index group, Index panel) const { return data_ + (group * panels_ + panel) * floats_; }

 private:
  static constexpr Index kOwnFloats = 160 << 10;

  const Index panels_, floats_;
  const Scratch data_;
};

// Some panels of one group, over one region. It has no images if there is no such task.
struct PanelTask {
  Index group;
  Region region;
  Span panels;
};

// How a forward pass or an input gradient is cut into tasks.
struct Division {
  static constexpr Index kPixelsPerThread = 1024;  // So many repay each thread's packing the weights of every group.

  Grid grid;
  bool packs_ahead;  // Every panel is packed first, and a task takes them all.
  Index parts = 1;   // Otherwise there are few regions, and tasks divide the panels and pack them as they go.
  Index bundle = 1;  // So many groups of a region go to one thread.

  // `pack_cost` is what it costs a task to pack one connection, counted in copies of one channel of one position, or 0
  // to pack ahead.
  Division(const Problem& p, bool transposed, Grid regions, double pack_cost) : grid(regions), packs_ahead(!pack_cost) {
    const Index width = transposed ? p.group_channels : p.group_filters;
    // Each part of the panels copies the source again, and each region packs the weights again: make the two equal.
    const double ideal = std::sqrt(pack_cost * p.threads * width / (p.groups * grid.positions()));
    const Index most = p.threads / std::gcd(p.threads, grid.count() * p.groups);
    while (parts < std::min(most, ceil_div(width, kPanel)) && (parts < ideal || most % parts)) ++parts;
    // Threads that wrote different groups of the same channels-last pixels would pass cache lines back and forth.
    const View& result = transposed ? p.dx : p.y;
    const bool shares_lines = result.interleaved() && width * result.element_bytes() % (kLineFloats * sizeof(float));
    const bool many_pixels =
        p.batch >= (p.batch % p.threads ? 3 : 2) * p.threads || p.volume(transposed) >= kPixelsPerThread * p.threads;
    if (shares_lines && p.groups > 1 && many_pixels) bundle = p.groups, parts = 1;
    grid.balance(p.threads, p.groups / bundle * parts);
  }
};

// Each thread gets a `run` from `start()`, and calls `run(task, next, weights)` for each of its tasks. `next` is what
// the same thread most likely takes afterwards.
template <class Pack, class Start>
void for_each_task(const Dense& d, const Division& s, Index panel_floats, Pack pack, Start start) {
  const Index threads = d.p.threads, groups = d.p.groups, count = s.grid.count() * groups / s.bundle * s.parts;
  const Index part_panels = ceil_div(d.panels(), s.parts);
  // Each thread has a stretch of the regions, since neighbouring groups and sheets share cache lines.
  const auto task_at = [&](Index i, Index member) {
    if (i >= count) return PanelTask{};
    const Index place = dealt(i, count, threads) * s.bundle + member, first = place % s.parts * part_panels;
    return PanelTask{
        place / s.parts % groups, s.grid[place / s.parts / groups], {first, std::min(first + part_panels, d.panels())}};
  };
  const bool each = Panels::suit_each_thread(d, panel_floats);
  const Panels shared(d, s.packs_ahead && !each, threads, panel_floats, pack);
  parallel_workers(threads, count, [&](Tasks& tasks) {
    const Panels own(d, s.packs_ahead && each, 1, panel_floats, pack);
    auto run = start();
    for (; !tasks.done(); tasks.next()) {
      for (Index member = 0, i = tasks.current(); member < s.bundle; ++member) {
        const PanelTask task = task_at(i, member);
        if (task.panels.empty()) continue;
        run(task, member + 1 < s.bundle ? task_at(i, member + 1) : task_at(i + threads, 0), each ? own : shared);
      }
    }
  });
}

// A block of the weight gradient, held as [panel][tap][step][kPanel].
struct GradientBlock {
  Index group;
  Span steps, panels;

  Span slots() const { return {panels.begin * kPanel, panels.end * kPanel}; }
  Index tap_stride() const { return round_up(spread(steps.size() * kPanel), kPanel); }
};

// Runs `task(block, regions, sums)` over a weight gradient: blocks of at most `side` channels by `side` filters,
// each summed over one or more ranges of the regions. The task overwrites `sums`, as far as taps are live. With
// `all_steps` only the panels are divided, whatever the side.
template <class Task>
void for_each_gradient_block(const Dense& d, const Grid& grid, Index side, bool all_steps, Task task) {
  const Problem& p = d.p;
  const Index step_blocks = ceil_div(d.depth, kPanel), side_panels = std::max<Index>(side / kPanel, 1);
  Index step_parts = all_steps ? 1 : ceil_div(step_blocks, side_panels);
  Index panel_parts = ceil_div(d.panels(), side_panels);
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
    // Neighbouring blocks, which go to different threads, have the same filters and so the same work.
    const Index step = d.transposed ? i / panel_parts % step_parts : i % step_parts;
    const Index panel = d.transposed ? i % panel_parts : i / step_parts % panel_parts;
    const Span lanes = share(step_blocks, step_parts, step);
    return GradientBlock{i / step_parts / panel_parts,
                         {lanes.begin * kPanel, std::min(lanes.end * kPanel, d.depth)},
                         share(d.panels(), panel_parts, panel)};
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
