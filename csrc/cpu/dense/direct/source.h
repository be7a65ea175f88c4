// What a region of a direct convolution reads: the tensor as it lies, or a copy in the kernels' layout.
#pragma once

#include <optional>

#include "../../core/pack.h"

namespace sdc::direct {

constexpr Index kFewPlanes = 8;  // As many as a set of the L1 cache holds lines.

// Whether products can take their numbers straight from these channels. Many planes would evict each other.
inline bool readable_in_place(const View& view, Channels channels) {
  return view.dtype == Dtype::kFloat32 && channels.consecutive() && (view.channel <= 1 || channels.count <= kFewPlanes);
}

// The same for pairs of bfloat16 channels, each of which must be one aligned word.
inline bool pairs_in_place(const View& view, Channels channels) {
  const Index counts = reinterpret_cast<Index>(view.data) / 2 | view.image | view.slice | view.row | view.pixel;
  return view.channel == 1 && channels.consecutive() && (counts | channels.first | channels.count) % 2 == 0;
}

// Which positions along an axis a buffer holds. Under a large dilation the taps read stretches that lie far apart,
// and what lies between them is left out.
class Stretches {
 public:
  // What the phases' taps read of an axis of this size, with or without the padding. A tap that reads nothing else is
  // never used.
  Stretches(const Phase* phases, Index count, Index size, bool padded) {
    for (const Phase* phase = phases; phase < phases + count; ++phase) {
      for (Index tap = 0; tap < phase->taps; ++tap) {
        if (phase->results_within(tap, {0, size}).empty()) continue;
        const Span read{phase->source(0, tap), phase->source(phase->count - 1, tap) + 1};
        spans_.push_back(padded ? read : read & Span{0, size});
      }
    }
    std::sort(spans_.begin(), spans_.end(), [](Span a, Span b) { return a.begin < b.begin; });
    std::size_t kept = 0;
    for (const Span span : spans_) {
      if (kept && span.begin <= spans_[kept - 1].end) {
        spans_[kept - 1] = spans_[kept - 1] | span;
      } else {
        spans_[kept++] = span;
      }
    }
    spans_.resize(kept);
    for (const Span span : spans_) size_ += span.size();
  }

  const std::vector<Span>& spans() const { return spans_; }
  Index size() const { return size_; }

  // Where the buffer holds a position, or -1.
  Index find(Index position) const {
    Index before = 0;
    for (const Span span : spans_) {
      if (span.has(position)) return before + position - span.begin;
      before += span.size();
    }
    return -1;
  }

 private:
  std::vector<Span> spans_;
  Index size_ = 0;
};

// What computes a region of a pass, or one phase of it.
struct Sweep {
  Phase deep, down, across;

  Index count() const { return deep.count * down.count * across.count; }
};

// Where the elements of a region's source lie, counted from its first image and channel.
class Layout {
 public:
  Index image, slice, row, pixel, channel;  // Strides.

  // The tensor's own. With `pairs`, two bfloat16 channels count as one element.
  explicit Layout(const View& view, bool pairs = false)
      : image(view.image >> pairs),
        slice(view.slice >> pairs),
        row(view.row >> pairs),
        pixel(view.pixel >> pairs),
        channel(view.channel) {}

  // A copy's, of a source that has `depth` slices. It has `lanes` floats for each pixel.
  Layout(Stretches deep, Stretches down, Stretches across, Index depth, Index lanes, bool pairs = false)
      : image(checked_size({deep.size(), down.size(), across.size(), lanes})),
        slice(checked_size({down.size(), across.size(), lanes})),
        row(across.size() * lanes),
        pixel(lanes),
        channel(1),
        copy_({std::move(deep), std::move(down), std::move(across), depth, pairs ? load_pairs : load_maps}) {}

  bool copied() const { return copy_.has_value(); }
  Index offset(Index z, Index y, Index x) const {
    if (copied()) z = copy_->slices.find(z), y = copy_->rows.find(y), x = copy_->cols.find(x);
    return z * slice + y * row + x * pixel;
  }

  // Returns the start of these images and channels, after copying them to `buffer` if this is a copy's layout.
  const float* load(const View& view, Span images, Channels channels, float* buffer) const {
    if (!copied()) return reinterpret_cast<float*>(view.at(images.begin * view.image + channels.first * view.channel));
    float* to = buffer;
    for (Index i = images.begin; i < images.end; ++i) {
      for (const Span zs : copy_->slices.spans()) {
        for (Index z = zs.begin; z < zs.end; ++z, to += slice) {
          load_slice(Span{0, copy_->depth}.has(z) ? view.slices_of(i, z) : View{}, channels, to);
        }
      }
    }
    return buffer;
  }

  // One image of a copy, with the rows of all its slices.
  Maps maps(float* data) const {
    return Maps::by_pixel(data, {{0, copy_->slices.size() * copy_->rows.size()}, {0, copy_->cols.size()}}, pixel);
  }

 private:
  struct Copy {
    Stretches slices, rows, cols;
    Index depth;
    decltype(load_maps)* load;
  };

  // An empty view gives zeros.
  void load_slice(const View& view, Channels channels, float* to) const {
    for (const Span ys : copy_->rows.spans()) {
      float* corner = to;
      for (const Span xs : copy_->cols.spans()) {
        copy_->load(view, 0, channels, {corner, {ys, xs}, row, pixel, kLanes});
        corner += xs.size() * pixel;
      }
      to += ys.size() * row;
    }
  }

  std::optional<Copy> copy_;
};

}  // namespace sdc::direct
