// The kernels' one entry point. A call is a flat list of integers, built by sdc_fast/backends/cpu/launch.py.
#pragma once

#include "depthwise/depthwise.h"
#include "dense/per_sample.h"
#include "dense/winograd.h"

namespace sdc {

enum class Algorithm : Index { kDirect, kWinograd, kDepthwise };

struct Call {
  struct Tensor {
    Index address;  // 0 if absent.
    Index strides[4];
  };

  Algorithm algorithm;
  Dtype dtype;
  Per per;
  Index radius_offset, batch, groups, group_channels, group_filters;
  Axis down, across;
  Index threads, radii, scale;
  // A backward pass has the output gradient in `y`, and at least one of `dx` and `dw`. The taps of a weight are evenly
  // spaced, the last stride apart. Only the depthwise kernels write `dbias`, and only beside `dw`.
  Tensor x, y, w, bias, dx, dw, dbias;
};

inline Problem unpack(const Call& c) {
  const auto view = [&](const Call::Tensor& t, Index height, Index width, Index image, Index channel, Index row) {
    return View{reinterpret_cast<void*>(t.address), c.dtype, height, width, image, channel, row, t.strides[3]};
  };
  const auto maps = [&](const Call::Tensor& t, Index height, Index width) {
    return view(t, height, width, t.strides[0], t.strides[1], t.strides[2]);
  };
  const auto kernels = [&](const Call::Tensor& t) {
    return view(t, c.group_channels, c.down.kernel * c.across.kernel, 0, t.strides[0], t.strides[1]);
  };
  const auto biases = [&](const Call::Tensor& t) { return view(t, 1, 1, 0, t.strides[0], 0); };
  return {c.batch,
          c.groups,
          c.group_channels,
          c.group_filters,
          c.down,
          c.across,
          c.per,
          c.radius_offset,
          c.threads,
          reinterpret_cast<const Index*>(c.radii),
          reinterpret_cast<const float*>(c.scale),
          maps(c.x, c.down.in, c.across.in),
          maps(c.y, c.down.out, c.across.out),
          kernels(c.w),
          biases(c.bias),
          maps(c.dx, c.down.in, c.across.in),
          kernels(c.dw),
          biases(c.dbias)};
}

inline bool is_forward(const Problem& p) { return !p.dx.data && !p.dw.data; }

inline void run_passes(const Problem& p, void (*convolve)(const Problem&, bool),
                       void (*weight_gradient)(const Problem&)) {
  if (is_forward(p)) convolve(p, false);
  if (p.dw.data) weight_gradient(p);
  if (p.dx.data) convolve(p, true);
}

// Throws std::bad_alloc if scratch memory cannot be had.
inline void run(const Call& call) {
  const Problem p = unpack(call);
  const View& maps = is_forward(p) ? p.y : p.dx;
  if (maps.data) prefer_huge_pages(maps.data, p.batch * maps.image * maps.element_bytes());
  if (call.algorithm == Algorithm::kDepthwise) return is_forward(p) ? Depthwise(p).forward() : Depthwise(p).backward();
  if (call.algorithm == Algorithm::kDirect) {
    if (p.per == Per::kSample) return run_passes(p, per_sample::convolve, per_sample::weight_gradient);
    return run_passes(p, direct::convolve, direct::weight_gradient);
  }
  with_constant<3, 5>(p.down.kernel, [&](auto size) {
    using Kernel = Winograd<7 - size(), size()>;
    run_passes(p, Kernel::convolve, Kernel::weight_gradient);
  });
  if (p.per == Per::kSample) {
    std::vector<Index> radii;
    run_passes(per_sample::inner_rings(p, radii), per_sample::convolve, per_sample::weight_gradient);
  }
}

}  // namespace sdc
