// Finds the plan for a layer of any rank. A 1-D layer is a 2-D one with a single row.
#pragma once

#include <stdexcept>

#include "channels_last.h"
#include "dense/plan.h"
#include "depthwise/plan.h"
#include "volume/depthwise.h"
#include "volume/slices.h"
#include "volume/stacked.h"

namespace sdc {

// Throws std::invalid_argument if no algorithm of this name takes the layer.
inline std::unique_ptr<Plan> plan_layer(std::string_view algorithm, const Layer& l) {
  if (algorithm == "depthwise-3d" && l.group_channels == 1 && l.group_filters == 1) {
    return std::make_unique<volume::DepthwisePlan>();
  }
  if (algorithm == "stacked") return std::make_unique<stacked::StackedPlan>();
  const bool takes_depth =
      algorithm == "direct" || algorithm == "direct-by-sample" || (algorithm == "winograd" && WinogradPlan::takes(l));
  if (l.has_depth() && !takes_depth) {
    return std::make_unique<slices::SlicesPlan>(plan_layer(algorithm, slices::SlicesPlan::planned_layer(l)));
  }
  if (auto plan = plan_dense(algorithm, l)) {
    const bool skips_pixels = algorithm == "winograd" && l.across.dilation > 1 && l.across.kernel > 1;
    return skips_pixels && !l.channels_last ? std::make_unique<ChannelsLastPlan>(std::move(plan)) : std::move(plan);
  }
  if (auto plan = plan_depthwise(algorithm, l)) return plan;
  throw std::invalid_argument("algorithm");
}

}  // namespace sdc
