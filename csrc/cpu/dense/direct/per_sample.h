// Dense layers with a radius for each sample: each sample is a direct convolution of its own, with its own sorting.
#pragma once

#include "convolve.h"
#include "gradient.h"

namespace sdc::per_sample {

// `together` threads take a sample each. If that is one, the threads share each sample instead.
inline Problem one_sample(const Problem& p, Index sample, Index together) {
  Problem one = p.samples({sample, sample + 1});
  one.threads = p.threads / together;
  one.per = Per::kFilter;
  return one;
}

inline void convolve(const Problem& p, bool transposed) {
  const Index together = p.batch < p.threads ? 1 : p.threads;
  parallel_for(together, p.batch, [&](Index sample) { direct::convolve(one_sample(p, sample, together), transposed); });
}

inline void weight_gradient(const Problem& p) {
  constexpr Index kMostSums = 8 << 20;  // A thread that takes its own samples needs its own weight gradient.
  const Index stride = round_up(p.filters(), kLanes), floats = checked_size({p.group_channels, p.taps(), stride});
  const Index together = p.batch < p.threads || p.threads * floats > kMostSums ? 1 : p.threads;
  const Index parts = round_up(ceil_div(p.batch, kRegionsPerSum), together);
  const Scratch sums({parts, floats});
  const Maps maps = Maps::by_pixel(sums, p.dw.bounds(), stride);
  parallel_for(together, parts, [&](Index part) {
    std::fill_n(sums + part * floats, floats, 0.0f);
    const Span samples = share(p.batch, parts, part);
    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      Problem one = one_sample(p, sample, together);
      one.dw = {sums + part * floats, Dtype::kFloat32, p.dw.height, p.dw.width, 0, 1, maps.row, maps.pixel, true};
      direct::weight_gradient(one);
    }
  });
  sum_parts(sums, floats, parts, floats);
  store_maps(p.dw, 0, {0, p.filters()}, maps);
}

// What is left once the filters that a sample keeps whole are done: a convolution with the inner rings of the kernel,
// for the few other filters, which adds to the results. `radii` holds its radii.
inline Problem inner_rings(const Problem& p, std::vector<int>& radii) {
  radii.resize(p.batch * p.filters());
  for (Index i = 0; i < p.batch * p.filters(); ++i) {
    const int radius = p.radius(i / p.filters(), i % p.filters(), 0);
    radii[i] = radius == p.outer_ring() ? -1 : radius;
  }
  Problem inner = p;
  inner.radii = radii.data();
  inner.bias.data = inner.dbias.data = nullptr;
  inner.y.accumulate = inner.dx.accumulate = inner.dw.accumulate = true;
  return inner;
}

}  // namespace sdc::per_sample
