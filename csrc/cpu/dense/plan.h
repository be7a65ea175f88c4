// The dense algorithms, by the names that sdc_fast/backends/cpu/dense.py gives them.
#pragma once

#include "bias.h"
#include "direct/per_sample.h"
#include "planar/convolve.h"
#include "planar/gradient.h"
#include "winograd/gradient.h"

namespace sdc {

// A direct sum: of the whole batch at once or, for per-sample radii, of each sample with its own sorted filters.
class DirectPlan : public Plan {
 public:
  explicit DirectPlan(bool by_sample) : by_sample_(by_sample) {}

  void forward(const Problem& p) const override { convolve(p, false); }

  void backward(const Problem& p) const override {
    if (p.dbias.data) bias_gradient(p);
    if (p.dw.data) weight_gradient(p);
    if (p.dx.data) convolve(p, true);
  }

  void convolve(const Problem& p, bool transposed) const {
    by_sample_ ? per_sample::convolve(p, transposed) : direct::convolve(p, transposed);
  }
  void weight_gradient(const Problem& p) const {
    by_sample_ ? per_sample::weight_gradient(p) : direct::weight_gradient(p);
  }

 private:
  const bool by_sample_;
};

// A direct sum with a pixel in each lane.
class DirectPlanarPlan : public Plan {
 public:
  void forward(const Problem& p) const override { direct_planar::convolve(p, false); }

  void backward(const Problem& p) const override {
    if (p.dw.data) direct_planar::weight_gradient(p);
    if (p.dx.data) direct_planar::convolve(p, true);
  }
};

// Winograd's algorithm, with a direct sum for the filters that a sample cuts short and for what the guard refuses.
class WinogradPlan : public Plan {
 public:
  explicit WinogradPlan(const Layer& layer)
      : for_maps_(*winograd::transforms_for(layer.down.kernel, layer.across.kernel, false)),
        for_weight_(*winograd::transforms_for(layer.down.kernel, layer.across.kernel, true)),
        inner_(true),
        exact_(false) {}

  static bool takes(const Layer& layer) {
    // A tap that reads nothing but padding would still add its rounding errors to the results.
    const auto suits = [](const Axis& axis) {
      return axis.stride == 1 && (axis.kernel == 1 || (axis.padding % axis.dilation == 0 && axis.out > axis.padding));
    };
    // A filter without its outer ring must skip the outermost points of every slice.
    const Axis &down = layer.down, &across = layer.across, &deep = layer.deep;
    const bool suits_depth = deep.stride == 1 && deep.dilation * down.dilation * across.dilation == 1 &&
                             deep.padding < deep.kernel && deep.kernel <= std::min(down.kernel, across.kernel) &&
                             layer.per != Per::kSample;
    // The inner pass adds to the result, which a narrower dtype would round twice.
    return winograd::transforms_for(down.kernel, across.kernel, false) && suits(down) && suits(across) &&
           (!layer.has_depth() || suits_depth) && (!has_inner_pass(layer) || layer.dtype == Dtype::kFloat32);
  }

  void forward(const Problem& p) const override {
    if (has_idle_tap(p, {0, p.filters()})) return exact_.forward(p);
    winograd::Screen screen(p);
    winograd::Pass(p, for_maps_, false, screen).convolve();
    finish(p, false, screen);
  }

  void backward(const Problem& problem) const override {
    Problem p = problem;
    if (p.dbias.data) bias_gradient(p);
    if (p.dx.data && has_idle_tap(p, {0, p.filters()})) {
      exact_.convolve(p, true);
      p.dx.data = nullptr;
      if (!p.dw.data) return;
    }
    winograd::Screen screen(p);
    const bool same_tiles = p.dw.data && &for_weight_ == &for_maps_;
    if (p.dx.data && !same_tiles) winograd::Pass(p, for_maps_, true, screen).convolve();
    if (p.dw.data) winograd::GradientPass(p, for_weight_, screen).run(p.dx.data && same_tiles);
    if (p.dx.data) finish(p, true, screen);
    if (!p.dw.data) return;
    if (screen.refuses_weight_gradient()) return exact_.weight_gradient(p);
    std::vector<int> radii;
    if (has_inner_pass(p)) inner_.weight_gradient(per_sample::inner_rings(p, radii));
  }

 private:
  static bool has_inner_pass(const Layer& l) {
    return l.per == Per::kSample && l.outer_ring() > 0 && !winograd::has_short_filters(l);
  }

  void finish(const Problem& p, bool transposed, const winograd::Screen& screen) const {
    std::vector<int> radii;
    if (has_inner_pass(p)) inner_.convolve(per_sample::inner_rings(p, radii), transposed);
    for (Index begin = 0, end; begin < p.batch; begin = end + 1) {
      for (end = begin; end < p.batch && screen.refuses(end);) ++end;
      if (end > begin) exact_.convolve(p.samples({begin, end}), transposed);
    }
  }

  const winograd::Transforms &for_maps_, &for_weight_;
  const DirectPlan inner_, exact_;
};

// Null if no dense algorithm of this name takes the layer.
inline std::unique_ptr<Plan> plan_dense(std::string_view algorithm, const Layer& layer) {
  if (algorithm == "direct") return std::make_unique<DirectPlan>(false);
  if (algorithm == "direct-by-sample" && layer.per == Per::kSample) return std::make_unique<DirectPlan>(true);
  if (algorithm == "direct-planar") return std::make_unique<DirectPlanarPlan>();
  if (algorithm == "winograd" && WinogradPlan::takes(layer)) return std::make_unique<WinogradPlan>(layer);
  return nullptr;
}

}  // namespace sdc
