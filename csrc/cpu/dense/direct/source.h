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
  const Index counts = reinterpret_cast<Index>(view.data) / 2 | view.image | view.row | view.pixel;
  return view.channel == 1 && channels.consecutive() && (counts | channels.first | channels.count) % 2 == 0;
}

// Which positions along an axis a buffer holds. Under a large dilation the taps read stretches that lie far apart,
// and what lies between them is left out.
class Stretches {
 public:
  // What the phases' taps read, within `limit`. A tap that reads only outside `bounds` is never used.
  Stretches(const Phase* phases, Index count, Span bounds, Span limit) {
    for (const Phase* phase = phases; phase < phases + count; ++phase) {
      for (Index tap = 0; tap < phase->taps; ++tap) {
        if (phase->results_within(tap, bounds).empty()) continue;
        spans_.push_back(Span{phase->source(0, tap), phase->source(phase->count - 1, tap) + 1} & limit);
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

// Where the elements of a region's source lie, counted from its first image and channel.
class Layout {
 public:
  Index image, row, pixel, channel;  // Strides.

  // The tensor's own. With `pairs`, two bfloat16 channels count as one element.
  explicit Layout(const View& view, bool pairs = false)
      : image(view.image >> pairs), row(view.row >> pairs), pixel(view.pixel >> pairs), channel(view.channel) {}

  // A copy's, with `lanes` floats for each pixel.
  Layout(Stretches down, Stretches across, Index lanes, bool pairs = false)
      : image(checked_size({down.size(), across.size(), lanes})),
        row(across.size() * lanes),
        pixel(lanes),
        channel(1),
        rows_(std::move(down)),
        cols_(std::move(across)),
        load_(pairs ? load_pairs : load_maps) {}

  bool copied() const { return rows_.has_value(); }
  Index offset(Index y, Index x) const {
    return copied() ? rows_->find(y) * row + cols_->find(x) * pixel : y * row + x * pixel;
  }

  // Returns the start of these images and channels, after copying them to `buffer` if this is a copy's layout.
  const float* load(const View& view, Span images, Channels channels, float* buffer) const {
    if (!copied()) return reinterpret_cast<float*>(view.at(images.begin * view.image + channels.first * view.channel));
    for (Index i = 0; i < images.size(); ++i) {
      for (const Span ys : rows_->spans()) {
        for (const Span xs : cols_->spans()) {
          float* corner = buffer + i * image + offset(ys.begin, xs.begin);
          load_(view, images.begin + i, channels, {corner, {ys, xs}, row, pixel, kLanes});
        }
      }
    }
    return buffer;
  }

  // One image of a copy.
  Maps maps(float* data) const { return Maps::by_pixel(data, {{0, rows_->size()}, {0, cols_->size()}}, pixel); }

 private:
  std::optional<Stretches> rows_, cols_;
  decltype(load_maps)* load_ = nullptr;
};

}  // namespace sdc::direct
