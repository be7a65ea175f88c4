// Runs a dense plan on channels-last copies of channels-first maps, a few samples at a time.
//
// Winograd's algorithm takes a dilated layer as several undilated ones, each of which has every d-th pixel of a row. In
// planes those would move one element at a time, and each cache line d times.
#pragma once

#include "chunked.h"
#include "dense/bias.h"

namespace sdc {

// Some samples of a tensor as channels-last float32. One that is absent, or channels-last already, is not copied.
class ChannelsLastCopy {
 public:
  ChannelsLastCopy(const Problem& p, const View& tensor, Index channels)
      : tensor_(tensor),
        channels_{0, channels},
        copied_(tensor.data && tensor.channel != 1),
        threads_(p.threads),
        batch_(p.batch),
        pixel_(spread(channels)),
        data_({copied_, p.batch, tensor.height, tensor.width, pixel_}) {}

  View view() const {
    if (!copied_) return tensor_;
    const Index row = tensor_.width * pixel_;
    return {data_, Dtype::kFloat32, tensor_.height, tensor_.width, tensor_.height * row, 1, row, pixel_};
  }

  void load() const { copy(load_maps); }
  void store() const { copy(store_maps); }

 private:
  static constexpr Index kTaskFloats = 64 << 10;
  static constexpr Index kLeastPixels = 256;  // Shorter runs of a plane are read slowly.

  template <class Move>
  void copy(Move move) const {
    if (!copied_) return;
    const Grid grid(batch_, tensor_.height, tensor_.width, std::max(kTaskFloats / pixel_, kLeastPixels), 1);
    parallel_for(threads_, grid.count(), [&](Index task) {
      const Region region = grid[task];
      for (Index image = region.images.begin; image < region.images.end; ++image) {
        move(tensor_, image, channels_, in_place(view(), image, channels_).within(region.rect));
      }
    });
  }

  const View tensor_;
  const Channels channels_;
  const bool copied_;
  const Index threads_, batch_, pixel_;
  const Scratch data_;
};

class ChannelsLastPlan : public Plan {
 public:
  explicit ChannelsLastPlan(std::unique_ptr<Plan> inner) : inner_(std::move(inner)) {}

  void forward(const Problem& p) const override {
    for (Index i = 0; i < chunks(p); ++i) {
      Problem part = chunk(p, i);
      const ChannelsLastCopy x(part, part.x, channels(p)), y(part, part.y, p.filters());
      part.x = x.view(), part.y = y.view();
      x.load();
      inner_->forward(part);
      y.store();
    }
  }

  void backward(const Problem& p) const override {
    if (p.dbias.data) bias_gradient(p);
    sum_weight_gradients(p, chunks(p), [&](Index i, const View& dw) {
      Problem part = chunk(p, i);
      if (!dw.data) part.x.data = nullptr;
      const ChannelsLastCopy x(part, part.x, channels(p)), dy(part, part.y, p.filters()),
          dx(part, part.dx, channels(p));
      part.x = x.view(), part.y = dy.view(), part.dx = dx.view(), part.dw = dw, part.dbias.data = nullptr;
      x.load(), dy.load();
      inner_->backward(part);
      dx.store();
    });
  }

 private:
  static constexpr double kHeldFloats = 1 << 20;  // Of each copy, so that all stay in the L3 cache.
  static constexpr double kFloatsPerWeight = 8;   // Repays transforming the weights for each chunk.

  static Index channels(const Layer& l) { return l.groups * l.group_channels; }

  static Index chunks(const Problem& p) {
    // One depth tap of a volume has gaps in its weight gradient, and its slices are a chunk already.
    if (p.dw.channel != p.group_channels * p.taps()) return 1;
    const double sample = std::max(double(spread(channels(p))) * p.down.in * p.across.in,
                                   double(spread(p.filters())) * p.down.out * p.across.out);
    const double floats = std::max(kHeldFloats, kFloatsPerWeight * p.filters() * p.dw.channel);
    return ceil_div(p.batch, std::max<Index>(floats / sample, 1));
  }

  static Problem chunk(const Problem& p, Index i) {
    Problem part = p.samples(share(p.batch, chunks(p), i));
    part.channels_last = true;
    return part;
  }

  const std::unique_ptr<Plan> inner_;
};

}  // namespace sdc
