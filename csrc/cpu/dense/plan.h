// The dense algorithms, by the names that sdc_fast/backends/cpu/dense.py gives them.
#pragma once

#include "per_sample.h"
#include "winograd.h"

namespace sdc {

class DirectPlan : public Plan {
 public:
  void forward(const Problem& p) const override { convolve(p, false); }
  void backward(const Problem& p) const override {
    if (p.dw.data) p.per == Per::kSample ? per_sample::weight_gradient(p) : direct::weight_gradient(p);
    if (p.dx.data) convolve(p, true);
  }

 private:
  static void convolve(const Problem& p, bool transposed) {
    p.per == Per::kSample ? per_sample::convolve(p, transposed) : direct::convolve(p, transposed);
  }
};

template <class Kernel>
class WinogradPlan : public Plan {
 public:
  void forward(const Problem& p) const override {
    Kernel::convolve(p, false);
    std::vector<int> radii;
    if (p.per == Per::kSample) DirectPlan().forward(per_sample::inner_rings(p, radii));
  }
  void backward(const Problem& p) const override {
    if (p.dw.data) Kernel::weight_gradient(p);
    if (p.dx.data) Kernel::convolve(p, true);
    std::vector<int> radii;
    if (p.per == Per::kSample) DirectPlan().backward(per_sample::inner_rings(p, radii));
  }
};

// Null if no dense algorithm of this name takes the layer.
inline std::unique_ptr<Plan> plan_dense(std::string_view algorithm, const Layer& layer) {
  if (algorithm == "direct") return std::make_unique<DirectPlan>();
  if (algorithm != "winograd") return nullptr;
  if (layer.down.kernel == 3) return std::make_unique<WinogradPlan<Winograd<4, 3>>>();
  return std::make_unique<WinogradPlan<Winograd<2, 5>>>();
}

}  // namespace sdc
