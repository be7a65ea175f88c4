// The depthwise algorithms, by the names that sdc_fast/backends/cpu/depthwise.py gives them.
#pragma once

#include "depthwise.h"
#include "fft/fft.h"

namespace sdc {

class SlidingPlan : public Plan {
 public:
  void forward(const Problem& p) const override { Depthwise(p).forward(); }
  void backward(const Problem& p) const override { Depthwise(p).backward(); }
};

// Null if no depthwise algorithm of this name takes the layer.
inline std::unique_ptr<Plan> plan_depthwise(std::string_view algorithm, const Layer& layer) {
  if (algorithm == "depthwise") return std::make_unique<SlidingPlan>();
  if (algorithm == "fft" && layer.group_channels * layer.group_filters == 1)
    return std::make_unique<fft::FftPlan>(layer);
  return nullptr;
}

}  // namespace sdc
