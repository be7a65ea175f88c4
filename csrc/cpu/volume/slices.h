// A 3-D layer as a sum over its depth taps of 2-D convolutions, for algorithms that know no depth.
//
// The result is made in chunks of slices. For each depth tap, the slices of a chunk that read no padding are the batch
// of one 2-D call. The calls' results are then added in float32, while they are still in a cache, and rounded once. A
// chunk of one sample reads its operands in place. Small volumes are copied, so that several samples share each call.
#pragma once

#include "../chunked.h"

namespace sdc::slices {

// Whether each sample has radii of its own and enough pixels to repay calls of its own, which skip its dead rings.
inline bool separates_samples(const Layer& l) {
  constexpr double kFewPixels = 512;
  return l.per == Per::kSample && l.volume(false) > kFewPixels;
}

// The layer that each 2-D call runs.
inline Layer layer_of_slices(Layer l, Index batch) {
  if (separates_samples(l)) l.per = Per::kFilter;
  l.batch = batch, l.deep = {};
  return l;
}

// How the output, or the input gradient, is cut into chunks: several whole samples, or some slices of one.
// sdc_fast/backends/cpu/volumes.py has the same sizes.
class Chunks {
 public:
  Chunks(const Layer& l, bool backward) : batch_(l.batch), depth_(backward ? l.deep.in : l.deep.out) {
    const double inputs = double(l.groups) * l.group_channels * l.down.in * l.across.in,
                 outputs = double(l.filters()) * l.down.out * l.across.out,
                 weights = double(l.filters()) * l.group_channels * l.down.kernel * l.across.kernel;
    const double volume = std::max(inputs * l.deep.in, outputs * l.deep.out);
    const double floats = std::max(kHeldFloats / std::max<Index>(l.deep.kernel, 3), kFloatsPerWeight * weights);
    depth_parts_ = std::min<double>(std::ceil(volume / floats), depth_);
    batch_parts_ = separates_samples(l) ? batch_ : ceil_div(batch_, std::max<Index>(floats / volume, 1));
  }

  Index count() const { return batch_parts_ * depth_parts_; }
  // The first chunk is the largest.
  Span samples(Index i) const { return share(batch_, batch_parts_, i / depth_parts_); }
  Span slices(Index i) const { return share(depth_, depth_parts_, i % depth_parts_); }

 private:
  static constexpr double kHeldFloats = 1536 << 10;  // The results of a chunk's calls stay in the L3 cache.
  static constexpr double kFloatsPerWeight = 8;      // Repays packing the weights for each call.

  Index batch_, depth_, batch_parts_, depth_parts_;
};

// Dense maps in the layer's layout, with the size of the view's.
inline View dense_like(const Layer& l, const View& view, Index channels, void* data, Dtype dtype) {
  return dense_maps(data, dtype, l.channels_last, channels, 1, view.height, view.width);
}

// The slices of some samples of an operand, from which a 2-D call takes those that lie `step` apart.
class Stack {
 public:
  // Several samples are copied as [slice][sample], with the slices sorted by their remainder modulo the step.
  Stack(const Problem& p, const View& view, Index channels, Index depth, Index step, Span samples)
      : view_(view.shifted(samples.begin * view.image)),
        step_(std::min(step, depth)),
        longest_(ceil_div(depth, step_)),
        samples_(samples.size()),
        copied_(view.data && samples_ > 1),
        data_({copied_, step_, longest_, samples_, channels, view.height, view.width}),
        copy_(dense_like(p, view, channels, data_, view.dtype)) {
    parallel_for(p.threads, copied_ ? depth : 0, [&](Index slice) {
      for (Index i = 0; i < samples_; ++i) {
        const View source = view_.shifted(i * view.image + slice * view.slice),
                   to = from(slice).shifted(i * copy_.image);
        view.dtype == Dtype::kFloat32 ? copy_image<float>(source, to, channels)
                                      : copy_image<Float16>(source, to, channels);
      }
    });
  }

  // The batch of images that starts at this slice.
  View from(Index slice) const {
    if (copied_) return copy_.shifted((slice % step_ * longest_ + slice / step_) * samples_ * copy_.image);
    View images = view_.shifted(slice * view_.slice);
    images.image = step_ * view_.slice;
    return images;
  }

 private:
  // `to` is dense.
  template <class T>
  static void copy_image(const View& from, const View& to, Index channels) {
    struct Loop {
      Index count, stride;
    } loops[] = {{channels, from.channel}, {from.height, from.row}, {from.width, from.pixel}};
    if (to.channel == 1) std::rotate(loops, loops + 1, loops + 3);
    auto [outer, middle, inner] = loops;
    if (middle.stride == inner.count * inner.stride) inner.count *= std::exchange(middle.count, 1);
    T* next = static_cast<T*>(to.data);
    for (Index i = 0; i < outer.count; ++i) {
      for (Index j = 0; j < middle.count; ++j, next += inner.count) {
        const T* line = static_cast<const T*>(from.data) + i * outer.stride + j * middle.stride;
        if (inner.stride == 1) std::copy_n(line, inner.count, next);
        for (Index k = 0; inner.stride != 1 && k < inner.count; ++k) next[k] = line[k * inner.stride];
      }
    }
  }

  const View view_;
  const Index step_, longest_, samples_;
  const bool copied_;
  const Scratch data_;
  const View copy_;
};

// The forward or the backward pass over one chunk.
class Chunk {
 public:
  Chunk(const Problem& problem, bool backward, Span samples, Span slices)
      : p(problem),
        backward_(backward),
        samples_(samples),
        slices_(slices),
        result_((backward ? p.dx : p.y).shifted(samples.begin * (backward ? p.dx : p.y).image)),
        channels_(backward ? p.groups * p.group_channels : p.filters()),
        step_(backward ? p.deep.stride : 1),
        radii_(p.radii ? p.radii + (p.per == Per::kSample ? samples.begin * p.filters() : 0) : nullptr),
        radius_count_(layer_of_slices(p, samples.size()).radius_count()) {
    const Phase all = p.deep.forward({0, p.deep.out});
    const Span live = p.deep.window(radii_ ? *std::max_element(radii_, radii_ + radius_count_) : p.outer_ring());
    for (Index tap = live.begin; tap < live.end; ++tap) {
      const Span outputs =
          backward ? all.results_within(tap, slices) : all.results_within(tap, {0, p.deep.in}) & slices;
      if (!outputs.empty()) calls_.push_back({tap, outputs.size(), all.source(outputs.begin, tap), outputs.begin, {}});
    }
  }

  // Writes the chunk of the result, and this chunk's share of the weight gradient to `dw` if that has data.
  void run(const Plan& plan, const View& dw) {
    const Stack x(p, backward_ && !dw.data ? View{} : p.x, p.groups * p.group_channels, p.deep.in, p.deep.stride,
                  samples_);
    const Stack dy(p, backward_ ? p.y : View{}, p.filters(), p.deep.out, 1, samples_);
    const Call* in_place = find_call_in_place();
    const bool adds_bias = p.bias.data && !in_place;
    Index images = adds_bias;
    for (const Call& call : calls_) images += &call == in_place ? 0 : call.count * samples_.size();
    const Scratch data({result_.data != nullptr, images, channels_, result_.height, result_.width});
    const View parts = dense_like(p, result_, channels_, result_.data ? +data : nullptr, Dtype::kFloat32);
    if (dw.data && Index(calls_.size()) < p.deep.kernel) {
      std::memset(dw.data, 0, p.filters() * dw.channel * dw.element_bytes());
    }
    Index used = 0;
    for (Call& call : calls_) {
      if (&call == in_place) {
        call.result = result_.shifted(slices_.begin * result_.slice);
        call.result.image = result_.slice;
      } else {
        call.result = parts.shifted(used * parts.image);
        used += call.count * samples_.size();
      }
      Problem flat = problem_of(call, dw);
      flat.x = x.from(call.input);
      flat.y = backward_ ? dy.from(call.output) : call.result;
      if (&call != in_place) flat.bias.data = nullptr;
      backward_ ? plan.backward(flat) : plan.forward(flat);
    }
    const View bias = adds_bias ? parts.shifted(used * parts.image) : View{};
    if (adds_bias) fill_with_bias(bias);
    if (result_.data && (!in_place || calls_.size() > 1)) add_results(bias);
  }

 private:
  // One depth tap's 2-D call: `count` slices of each sample, from these two on.
  struct Call {
    Index tap, count, input, output;
    View result;
  };

  // A call that has every slice can write to the result itself, unless that would round a partial sum.
  const Call* find_call_in_place() const {
    if (samples_.size() > 1 || (result_.dtype != Dtype::kFloat32 && calls_.size() > 1)) return nullptr;
    for (const Call& call : calls_) {
      if (call.count == slices_.size()) return &call;
    }
    return nullptr;
  }

  // In a slice of ring d, a filter whose radius is below d has no taps, and no tap's ring is below d.
  Problem problem_of(const Call& call, const View& dw) {
    Problem flat = p;
    static_cast<Layer&>(flat) = layer_of_slices(p, call.count * samples_.size());
    const Index first = call.tap * flat.taps();
    flat.w = p.w.shifted(first * p.w.pixel), flat.dw = dw.shifted(first * dw.pixel);
    flat.w.width = flat.dw.width = flat.taps();
    if (backward_) flat.dx = call.result;
    if (!radii_) return flat;
    const int ring = p.deep.ring(call.tap), outer = flat.outer_ring();
    flat_radii_.resize(round_up(flat.radius_count(), kLanes)), flat_scale_.resize(outer + 1);
    for (Index i = 0; i < radius_count_; ++i) flat_radii_[i] = radii_[i] < ring ? -1 : std::min(radii_[i], outer);
    // Each slice of the samples has the radii of the one before.
    for (Index i = radius_count_; i < flat.radius_count(); ++i) flat_radii_[i] = flat_radii_[i - radius_count_];
    for (int i = 0; i <= outer; ++i) flat_scale_[i] = p.scale ? p.scale[std::max(i, ring)] : 1;
    flat.radii = flat_radii_.data(), flat.scale = flat_scale_.data();
    return flat;
  }

  void fill_with_bias(const View& image) const {
    const Scratch values({round_up(channels_, kLanes)});
    load_maps(p.bias, 0, {0, channels_}, Maps::by_pixel(values, p.bias.bounds(), kLanes));
    store_maps(image, 0, {0, channels_}, {values, image.bounds(), 0, 0, kLanes});
  }

  void add_results(const View& bias) const {
    constexpr Index kTaskFloats = 16 << 10;
    // A slice is one run of memory, or one for each channel.
    const Index runs = p.channels_last ? 1 : channels_, length = result_.height * result_.width * channels_ / runs;
    const Grid grid(slices_.size() * samples_.size(), runs, length, kTaskFloats, 1);
    parallel_for(p.threads, grid.count(), [&](Index task) {
      const Region region = grid[task];
      std::vector<View> images;
      std::vector<const float*> terms;
      for (Index i = region.images.begin; i < region.images.end; ++i) {
        const Index slice = slices_.begin + i / samples_.size(), sample = i % samples_.size();
        images.clear();
        for (const Call& call : calls_) {
          const Index past = slice - (backward_ ? call.input : call.output);
          if (past < 0 || past % step_ || past / step_ >= call.count) continue;
          images.push_back(call.result.shifted((past / step_ * samples_.size() + sample) * call.result.image));
        }
        if (bias.data) images.push_back(bias);
        for (Index run = region.rect.rows.begin, first = region.rect.cols.begin; run < region.rect.rows.end; ++run) {
          terms.clear();
          for (const View& image : images)
            terms.push_back(static_cast<float*>(image.data) + run * image.channel + first);
          add_up(result_, sample * result_.image + slice * result_.slice + run * result_.channel + first, terms,
                 region.rect.cols.size());
        }
      }
    });
  }

  const Problem& p;
  const bool backward_;
  const Span samples_, slices_;
  const View result_;
  const Index channels_, step_;  // Of the result, and between its slices in one call.
  const int* const radii_;
  const Index radius_count_;
  std::vector<Call> calls_;
  std::vector<int> flat_radii_;
  std::vector<float> flat_scale_;
};

// It leaves the bias gradient to the caller.
class SlicesPlan : public Plan {
 public:
  static Layer planned_layer(const Layer& l) {
    const Chunks chunks(l, false);
    return layer_of_slices(l, chunks.samples(0).size() * chunks.slices(0).size());
  }

  // `flat` is a plan for `planned_layer`.
  explicit SlicesPlan(std::unique_ptr<Plan> flat) : flat_(std::move(flat)) {}

  void forward(const Problem& p) const override {
    const Chunks chunks(p, false);
    for (Index i = 0; i < chunks.count(); ++i) Chunk(p, false, chunks.samples(i), chunks.slices(i)).run(*flat_, p.dw);
  }

  void backward(const Problem& p) const override {
    const Chunks chunks(p, true);
    sum_weight_gradients(p, chunks.count(), [&](Index i, const View& dw) {
      Chunk(p, true, chunks.samples(i), chunks.slices(i)).run(*flat_, dw);
    });
  }

 private:
  const std::unique_ptr<Plan> flat_;
};

}  // namespace sdc::slices
