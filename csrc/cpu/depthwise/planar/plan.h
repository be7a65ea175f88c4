// The plan of the algorithm `planar`.
#pragma once

#include "../depthwise.h"
#include "planes.h"
#include "sequences.h"

namespace sdc::planar {

// Operands whose pixels turn out not to be adjacent go to the sliding kernels, which copy them anyway.
template <template <class> class Task, class Geometry>
class PlanarPlan : public Plan {
 public:
  explicit PlanarPlan(const Layer& layer) : forward_(layer, false), backward_(layer, true) {}

  void forward(const Problem& p) const override {
    if (p.x.pixel != 1) return Depthwise(p).forward();
    run<Task>(p, forward_);
  }

  void backward(const Problem& p) const override {
    if (p.y.pixel != 1 || (p.dw.data && p.x.pixel != 1)) return Depthwise(p).backward();
    run<Task>(p, backward_);
  }

 private:
  const Geometry forward_, backward_;
};

inline std::unique_ptr<Plan> plan(const Layer& layer) {
  if (Sequence::takes(layer)) return std::make_unique<PlanarPlan<SequenceTask, Sequence>>(layer);
  return std::make_unique<PlanarPlan<PlaneTask, Plane>>(layer);
}

}  // namespace sdc::planar
