// The depthwise algorithms, by the names that sdc_fast/backends/cpu/depthwise.py gives them.
#pragma once

#include "depthwise.h"
#include "fft/fft.h"
#include "planar/plan.h"

namespace sdc {

class SlidingPlan : public Plan {
 public:
  void forward(const Problem& p) const override { Depthwise(p).forward(); }
  void backward(const Problem& p) const override { Depthwise(p).backward(); }
};

// Null if no depthwise algorithm of this name takes the layer.
inline std::unique_ptr<Plan> plan_depthwise(std::string_view algorithm, const Layer& l) {
  if (algorithm == "depthwise") return std::make_unique<SlidingPlan>();
  if (l.group_channels != 1 || l.group_filters != 1) return nullptr;
  if (algorithm == "fft") return std::make_unique<fft::FftPlan>(l);
  const bool has_rows = !l.channels_last && l.down.stride == 1 && l.across.stride == 1;
  return algorithm == "planar" && has_rows ? planar::plan(l) : nullptr;
}

}  // namespace sdc
