// Direct convolution for dense and grouped layers of any rank and geometry.
//
// A task computes a region whose source fits the L2 cache. Pixels are the rows of the product and sorted filters its
// columns, so a panel's sum runs over its own window only. In the input gradient the filters are summed over, and each
// tap's sum stops at its last live filter. Taps that fall on padding are skipped too.
//
// With per-sample radii all samples share the panels: the sums go ring by ring, and between rings each sample's
// filters that end there are dropped.
#pragma once

#include "phase_plan.h"
#include "regions.h"

namespace sdc::direct {

// The forward pass, or the input gradient if `transposed`.
class Pass {
 public:
  Pass(const Problem& p, bool transposed)
      : packing_(p, transposed),
        p_(packing_.pairs ? unscaled(p) : p),
        division_(plan_tasks(p, transposed, packing_.copy_lanes())),
        d_(plan(p_, transposed, division_.parts)),
        panel_floats_(checked_size({p.taps(), packing_.tap_stride})) {}

  void convolve() const {
    const auto pack = [&](Index group, Index panel, float* to) { packing_.pack(d_, group, panel, to); };
    for_each_task(d_, division_, panel_floats_, pack, [&] {
      return [&, plan = std::optional<RegionPlan>()](const PanelTask& task, const PanelTask&,
                                                     const Panels& weights) mutable { run(task, weights, plan); };
    });
  }

 private:
  // A thread keeps this for as long as its regions are alike, as those of all groups and of all whole images are.
  struct RegionPlan {
    Layout source;
    Target result;
    bool writes_in_place;
    std::vector<PhasePlan> phases;
  };

  static Problem unscaled(Problem p) { return p.scale = nullptr, p; }

  // Without a copy's padding, each patch is a product of its own, so most of them must be large.
  bool reads_in_place(const PanelTask& task) const {
    const Index count = patches(p_, d_.transposed);
    const auto suits = packing_.dots ? usable_in_place : packing_.pairs ? pairs_in_place : readable_in_place;
    return suits(d_.source, d_.sources(task.group)) && !(d_.transposed && d_.drops_filters()) &&
           (count <= 9 || 2 * kTileRows * count <= p_.volume(d_.transposed) ||
            task.region.images.size() >= kTileRows / 2);
  }

  bool writes_in_place(Index group) const {
    return d_.result.dtype == Dtype::kFloat32 && (d_.result.channel == 1 || d_.width == 1) && !d_.result.accumulate &&
           d_.results(group).consecutive() && (d_.transposed || p_.per != Per::kSample);
  }

  // Makes the plan fit the task. A staged result has `lanes` floats for each pixel.
  void prepare(std::optional<RegionPlan>& plan, const PanelTask& task, Index lanes) const {
    const Region& region = task.region;
    const bool reads = reads_in_place(task), writes = writes_in_place(task.group);
    const View& view = d_.result;
    const Target result = writes ? Target{view.image, view.slice, view.row, view.pixel, region}
                                 : Target{region.volume() * lanes, region.rect.area() * lanes,
                                          region.rect.cols.size() * lanes, lanes, region};
    const auto alike = [&](const Region& other) {
      return other.images.size() == region.images.size() && other.slices == region.slices && other.rect == region.rect;
    };
    if (plan && alike(plan->result.region) && plan->result.pixel == result.pixel && plan->source.copied() != reads &&
        plan->writes_in_place == writes) {
      return;
    }
    const std::vector<Phase> slices = p_.deep.phases(region.slices, d_.transposed),
                             rows = p_.down.phases(region.rect.rows, d_.transposed),
                             cols = p_.across.phases(region.rect.cols, d_.transposed);
    const auto stretches = [](const std::vector<Phase>& axis, Index size) {
      return Stretches(axis.data(), axis.size(), size, true);
    };
    const Index depth = p_.deep.source_size(d_.transposed);
    Layout source = reads ? Layout(d_.source, packing_.pairs)
                          : Layout(stretches(slices, depth), stretches(rows, d_.source.height),
                                   stretches(cols, d_.source.width), depth, packing_.copy_lanes(), packing_.pairs);
    plan = {std::move(source), result, writes, {}};
    for (const Phase& deep : slices) {
      for (const Phase& down : rows) {
        for (const Phase& across : cols)
          plan->phases.emplace_back(d_, packing_, Sweep{deep, down, across}, plan->source, result);
      }
    }
  }

  // Follows the copy of the output gradient with one for each further round. Each lacks the filters that end before it.
  void copy_for_rounds(const PanelTask& task, const Layout& layout, Index filters, float* to) const {
    const Span images = task.region.images;
    for (Index round = 0; round < rounds(p_); ++round) {
      if (round) std::copy_n(to - images.size() * layout.image, images.size() * layout.image, to);
      for (Index image = images.begin; image < images.end; ++image, to += layout.image) {
        if (!packing_.pairs) d_.drop_filters(task.group, image, round, {0, filters}, layout.maps(to));
        for (Index slot = 0; packing_.pairs && slot < filters; slot += 2 * kLanes) {
          const auto kept = [&](Index first) {
            return pair_neighbours(bits_as<Vec>(d_.kept_filters(task.group, image, round, first)));
          };
          const decltype(kept(0)) halves[] = {kept(slot), kept(slot + kLanes)};
          layout.maps(to + slot / 2).keep_bits(load<IntVec>(halves));
        }
      }
    }
  }

  void run(const PanelTask& task, const Panels& weights, std::optional<RegionPlan>& plan) const {
    const Problem& p = p_;
    const Index group = task.group;
    const Span images = task.region.images, slices = task.region.slices;
    const Rect rect = task.region.rect;
    const Channels sources = d_.sources(group).part({0, d_.live_depth(group, 0)});
    const Index last = d_.result.accumulate ? d_.live_width(group) : d_.width;
    const Span panels = task.panels & Span{0, ceil_div(last, kPanel)};
    if (panels.empty() || (d_.result.accumulate && sources.count == 0)) return;
    // Staged channels-last results are written once all the channels of a pixel are there.
    const Index held = !d_.result.interleaved()  ? 1
                       : d_.results(group).order ? panels.size()
                                                 : std::min<Index>(panels.size(), 4);
    prepare(plan, task, spread(std::min(held * kPanel, d_.width)));
    const Target& target = plan->result;
    const bool in_place = plan->writes_in_place;
    const Index copy_floats = plan->source.copied() ? checked_size({images.size(), plan->source.image}) : 0;
    const Scratch copy({copies(p, d_.transposed), copy_floats}), staged({!in_place, images.size(), target.image});
    const Scratch bias({held, kPanel}), own({!weights, panel_floats_});
    const float* source = plan->source.load(d_.source, images, sources, copy);
    if (d_.transposed && d_.drops_filters()) copy_for_rounds(task, plan->source, sources.count, copy);
    for (Index first = panels.begin; first < panels.end; first += held) {
      const Index end = std::min(first + held, panels.end);
      const Channels results = d_.results(group).part({first * kPanel, std::min(end * kPanel, last)});
      const Index corner = images.begin * target.image + results.first * d_.result.channel +
                           slices.begin * target.slice + rect.rows.begin * target.row + rect.cols.begin * target.pixel;
      float* result = in_place ? static_cast<float*>(d_.result.data) + corner : +staged;
      d_.load_bias(results, bias);
      for (Index panel = first; panel < end; ++panel) {
        if (!weights) packing_.pack(d_, group, panel, own);
        const Index column = (panel - first) * kPanel, columns = std::min<Index>(results.count - column, kPanel);
        for (Index round = rounds(p) - 1; round >= 0; --round) {
          const PixelProduct product{source + (d_.transposed ? round * copy_floats : 0),
                                     weights ? weights(group, panel) : +own, result + column,
                                     in_place ? columns : round_up(columns, kLanes),
                                     round == rounds(p) - 1 ? bias + column : nullptr};
          for (PhasePlan& phase : plan->phases) phase.multiply(d_, group, panel, rings_of_round(p, round), product);
          for (Index i = 0; !d_.transposed && p.per == Per::kSample && i < images.size(); ++i) {
            const Maps maps = Maps::by_pixel(staged + i * target.image + column, task.region.stacked(), target.pixel);
            d_.drop_filters(group, images.begin + i, round, d_.panel_columns(panel) & Span{0, last}, maps,
                            bias + column);
          }
        }
      }
      for (Index image = images.begin; !in_place && image < images.end; ++image) {
        for (Index z = slices.begin; z < slices.end; ++z, result += target.slice) {
          store_maps(d_.result.slices_of(image, z), 0, results, Maps::by_pixel(result, rect, target.pixel));
        }
      }
    }
  }

  const Packing packing_;
  const Problem p_;
  const Division division_;
  const Dense d_;
  const Index panel_floats_;
};

inline void convolve(const Problem& p, bool transposed) { Pass(p, transposed).convolve(); }

}  // namespace sdc::direct
