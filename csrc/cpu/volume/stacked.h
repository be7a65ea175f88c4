// A 3-D layer with few channels as one `direct-planar`, whose channels are each channel under each depth tap.
//
// The input is small beside the output, so copying it for each depth tap costs less than adding up an output for each,
// as slices.h does. A tap's ring then depends on its channel, so the weights are masked here and no ring is skipped.
#pragma once

#include "../chunked.h"
#include "../dense/planar/convolve.h"
#include "../dense/planar/gradient.h"

namespace sdc::stacked {

// What one pass needs for its 2-D calls, each of which takes some output slices of one sample as its batch.
class Calls {
 public:
  explicit Calls(const Problem& problem)
      : p(problem),
        taps_(p),
        channels_(p.groups * p.group_channels),
        plane_(spread(checked_size({p.down.in, p.across.in}) + kLanes)),
        image_(checked_size({channels_, p.deep.kernel, plane_})),
        chunks_(ceil_div(p.deep.out, std::max<Index>(kHeldFloats / image_, 1))),
        stack_({slices(0).size(), image_}),
        weights_({weight_count()}),
        radii_(round_up(p.filters(), kLanes)) {}

  void forward() {
    for (Index sample = 0; sample < p.batch; ++sample) {
      mask_weights(sample);
      for (Index i = 0; i < chunks_; ++i) {
        fill_stack(sample, slices(i));
        direct_planar::convolve(problem_of(sample, slices(i)), false);
      }
    }
  }

  void backward() {
    const bool for_dx = p.dx.data, for_dw = p.dw.data;
    const Index volume = checked_size({p.deep.in, channels_, plane_});
    const Scratch stack_gradient({for_dx, slices(0).size(), image_}), dx({for_dx, volume}),
        dw({for_dw, weight_count()});
    std::vector<double> totals(for_dw ? weight_count() : 0);
    for (Index sample = 0; sample < p.batch; ++sample) {
      mask_weights(sample);
      for (Index i = 0; i < chunks_; ++i) {
        Problem flat = problem_of(sample, slices(i));
        flat.dx = flat.x, flat.dx.data = for_dx ? +stack_gradient : nullptr;
        flat.dw = flat.w, flat.dw.data = for_dw ? +dw : nullptr;
        if (for_dw) {
          fill_stack(sample, slices(i));
          direct_planar::weight_gradient(flat);
          for_each_weight(sample, [&](Index at, Index, Index, Index, bool live) { totals[at] += live ? dw[at] : 0; });
        }
        if (for_dx) {
          direct_planar::convolve(flat, true);
          unstack(sample, i, stack_gradient, dx);
        }
      }
    }
    if (!for_dw) return;
    with_element(p.dw.dtype, [&](auto type) { direct_planar::write_gradients<decltype(type)>(p, totals.data()); });
  }

 private:
  static constexpr Index kHeldFloats = 256 << 10;  // Of the stack, which stays in the threads' L2 caches.

  static Layer flat_layer(Layer l) {
    l.per = Per::kFilter, l.group_channels *= l.deep.kernel, l.deep = {};
    return l;
  }

  Index weight_count() const { return checked_size({p.filters(), p.group_channels, p.taps()}); }
  Span slices(Index chunk) const { return share(p.deep.out, chunks_, chunk); }

  direct_planar::Window whole_slice(Index slice) const {
    return {slice, {0, channels_}, {0, 1}, {0, 1}, p.down.in, p.across.in};
  }

  // Calls `f(number, filter, channel, tap, live)` for each weight.
  template <class F>
  void for_each_weight(Index sample, F f) const {
    for (Index filter = 0, at = 0, taps = p.taps(); filter < p.filters(); ++filter) {
      for (Index channel = 0; channel < p.group_channels; ++channel) {
        const int radius = p.radius(sample, filter, channel);
        for (Index tap = 0; tap < taps; ++tap) f(at++, filter, channel, tap, taps_.ring(tap) <= radius);
      }
    }
  }

  // Samples must come in order.
  void mask_weights(Index sample) {
    if (sample > 0 && p.per != Per::kSample) return;
    std::fill(radii_.begin(), radii_.end(), -1);
    const int outer = flat_layer(p).outer_ring();
    float* const to = weights_;
    with_element(p.w.dtype, [&](auto type) {
      const auto* from = static_cast<const decltype(type)*>(p.w.data);
      for_each_weight(sample, [&](Index at, Index filter, Index channel, Index tap, bool live) {
        const float weight = read<1>(from + filter * p.w.channel + channel * p.w.row + tap * p.w.pixel)[0];
        to[at] = live ? weight * taps_.factor(tap) : 0;
        if (live) radii_[filter] = outer;
      });
    });
  }

  // The stack is [slice][channel][depth tap], and then a plane.
  void fill_stack(Index sample, Span slices) const {
    const View x = p.x.slices_of(sample);
    const Phase deep = p.deep.forward(slices);
    parallel_for(p.threads, slices.size(), [&](Index task) {
      const Index i = dealt(task, slices.size(), p.threads);
      for (Index tap = 0; tap < p.deep.kernel; ++tap) {
        const direct_planar::Planes to{stack_ + i * image_ + tap * plane_, p.across.in, p.deep.kernel * plane_};
        if (deep.taps_within(i, {0, p.deep.in}).has(tap)) {
          direct_planar::load_planes(x, whole_slice(deep.source(i, tap)), to);
        } else {
          for (Index channel = 0; channel < channels_; ++channel)
            std::fill_n(to.data + channel * to.plane, plane_, 0.0f);
        }
      }
    });
  }

  // Adds the gradient of a chunk's stack to the sample's `sums`. After the last chunk, they are rounded and written.
  void unstack(Index sample, Index chunk, const float* gradient, float* sums) const {
    const Phase deep = p.deep.forward(slices(chunk));
    const Index area = p.down.in * p.across.in;
    parallel_for(p.threads, p.deep.in, [&](Index task) {
      const Index slice = dealt(task, p.deep.in, p.threads);
      const direct_planar::Planes to{sums + slice * channels_ * plane_, p.across.in, plane_};
      if (chunk == 0) std::fill_n(to.data, channels_ * plane_, 0.0f);
      std::vector<const float*> terms;
      for (Index channel = 0; channel < channels_ && deep.sources().has(slice); ++channel) {
        terms.assign({to.data + channel * plane_});
        for (Index tap = 0; tap < p.deep.kernel; ++tap) {
          const Span reading = deep.results_within(tap, {slice, slice + 1});
          if (!reading.empty())
            terms.push_back(gradient + reading.begin * image_ + (channel * p.deep.kernel + tap) * plane_);
        }
        add_up(to.data + channel * plane_, terms, area);
      }
      if (chunk + 1 == chunks_) direct_planar::store_planes(p.dx.slices_of(sample), whole_slice(slice), to);
    });
  }

  Problem problem_of(Index sample, Span slices) const {
    Problem flat = p;
    static_cast<Layer&>(flat) = flat_layer(p);
    flat.batch = slices.size();
    flat.radii = p.whole ? nullptr : radii_.data(), flat.scale = nullptr;
    flat.x = {stack_, Dtype::kFloat32, p.down.in, p.across.in, image_, plane_, p.across.in, 1};
    flat.y = p.y.slices_of(sample, slices.begin);
    const Index depth = flat.group_channels, taps = flat.taps();
    flat.w = {weights_, Dtype::kFloat32, depth, taps, 0, depth * taps, taps, 1};
    return flat;
  }

  const Problem& p;
  const Taps taps_;
  const Index channels_, plane_, image_, chunks_;
  const Scratch stack_, weights_;
  std::vector<int> radii_;  // A filter has all its taps or none.
};

// It leaves the bias gradient to the caller.
class StackedPlan : public Plan {
 public:
  void forward(const Problem& p) const override { Calls(p).forward(); }
  void backward(const Problem& p) const override { Calls(p).backward(); }
};

}  // namespace sdc::stacked
