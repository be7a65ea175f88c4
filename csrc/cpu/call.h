// The kernels' entry points. Layers and calls are flat lists of integers, built by sdc_fast/backends/cpu/launch.py.
#pragma once

#include "plan.h"

namespace sdc {

// The strides of axes that the tensor lacks are 0.
struct Operand {
  Index address, image, channel, slice, row, pixel;
};

// `levels` and `rings` are the addresses of what sdc_fast/_core/levels.py describes. The taps of a weight are evenly
// spaced, the last stride apart. Results are dense in the layer's layout. What is absent has the address 0.
struct ForwardCall {
  Index threads, levels, rings;
  Operand x, w;
  Index bias, bias_stride, y;
};
struct BackwardCall {
  Index threads, levels, rings;
  Operand x, w, dy;
  Index dx, dw, dbias;
};

// A plan with its layer, which turns each call into a `Problem`.
class BoundPlan {
 public:
  // Throws std::invalid_argument if no algorithm of this name takes the layer.
  BoundPlan(std::string_view algorithm, const Layer& layer)
      : blank_(blank(layer)), plan_(plan_layer(algorithm, layer)) {}

  // Both directions return whether any arithmetic overflowed.
  bool run(const ForwardCall& call) const {
    std::vector<int> radii;
    Problem p = unpack(call, radii);
    p.bias.data = reinterpret_cast<void*>(call.bias);
    p.bias.channel = call.bias_stride;
    place_result(p.y, call.y);
    take_overflow();
    plan_->forward(p);
    return take_overflow();
  }

  bool run(const BackwardCall& call) const {
    std::vector<int> radii;
    Problem p = unpack(call, radii);
    place_maps(p.y, call.dy);
    place_result(p.dx, call.dx);
    p.dw.data = reinterpret_cast<void*>(call.dw);
    p.dbias.data = reinterpret_cast<void*>(call.dbias);
    take_overflow();
    plan_->backward(p);
    return take_overflow();
  }

 private:
  // The problem without any address, and with dense strides.
  static Problem blank(const Layer& l) {
    const Index depth = l.group_channels, taps = l.taps();
    const View x = dense_maps(nullptr, l.dtype, l.channels_last, l.groups * depth, l.deep.in, l.down.in, l.across.in),
               y = dense_maps(nullptr, l.dtype, l.channels_last, l.filters(), l.deep.out, l.down.out, l.across.out);
    const View w = l.channels_last && depth > 1 ? View{nullptr, l.dtype, depth, taps, 0, depth * taps, 1, depth}
                                                : View{nullptr, l.dtype, depth, taps, 0, depth * taps, taps, 1};
    const View bias{nullptr, l.dtype, 1, 1, 0, 1, 0, 0};
    return {l, 1, nullptr, nullptr, x, y, w, bias, x, w, bias};
  }

  static void place_maps(View& view, const Operand& operand) {
    view.data = reinterpret_cast<void*>(operand.address);
    view.image = operand.image, view.channel = operand.channel;
    view.slice = operand.slice, view.row = operand.row, view.pixel = operand.pixel;
  }

  void place_result(View& view, Index address) const {
    view.data = reinterpret_cast<void*>(address);
    if (view.data) prefer_huge_pages(view.data, blank_.batch * view.image * view.element_bytes());
  }

  // What both directions share. `radii` holds the problem's radii.
  template <class Call>
  Problem unpack(const Call& call, std::vector<int>& radii) const {
    Problem p = blank_;
    p.threads = call.threads;
    place_maps(p.x, call.x);
    p.w.data = reinterpret_cast<void*>(call.w.address);
    p.w.channel = call.w.image, p.w.row = call.w.channel, p.w.pixel = call.w.pixel;
    if (p.whole) return p;
    const float *levels = reinterpret_cast<const float*>(call.levels),
                *cutoffs = reinterpret_cast<const float*>(call.rings);
    const Index rings = p.outer_ring() + 1;
    const Index count = p.radius_count();
    radii.resize(round_up(count, kLanes));
    for (Index i = 0; i < count; i += kLanes) {
      const Vec level = i + kLanes <= count ? load(levels + i) : read_first(levels + i, count - i);
      IntVec radius = IntVec{} - 1;
      for (Index ring = 0; ring < rings; ++ring) radius -= level >= cutoffs[ring];  // True is -1.
      store(&radii[i], radius);
    }
    p.radii = radii.data();
    p.scale = cutoffs + rings;
    return p;
  }

  const Problem blank_;
  const std::unique_ptr<Plan> plan_;
};

}  // namespace sdc
