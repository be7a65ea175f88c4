// Moving pixels between tensors, of any strides and dtype, and float32 planes.
#pragma once

#include "../../core/pack.h"

namespace sdc::direct_planar {

// A plane for each channel. Writes may run up to a vector past a plane's last row.
struct Planes {
  float* data;
  Index pitch, plane;  // Strides of the rows and of the channels.

  Planes shifted(Index floats) const { return {data + floats, pitch, plane}; }
};

// Evenly spaced pixels of some channels of one image, which may reach beyond it.
struct Window {
  Index image;
  Span channels;
  Steps rows, cols;
  Index height, width;
};

// Writes `count` elements, taking one from each of `ways` planes in turn.
template <class T>
void interleave(T* to, const float* from, Index plane, int ways, Index count) {
  IntVec first_owners{}, first_picks{};
  for (int lane = 0, owner = 0, pick = 0; lane < kLanes; ++lane) {
    first_owners[lane] = owner, first_picks[lane] = pick;
    if (++owner == ways) owner = 0, ++pick;
  }
  // Every `ways` vectors of the result draw on one vector of each plane, in the same pattern.
  IntVec owners = first_owners, picks = first_picks;
  for (Index turn = 0; turn < ways && turn * kLanes < count; ++turn) {
    const float* vectors = from;
    for (Index at = turn * kLanes; at < count; at += ways * kLanes, vectors += kLanes) {
      Vec value = permute(load(vectors), picks);
      for (int way = 1; way < ways; ++way) value = owners == way ? permute(load(vectors + way * plane), picks) : value;
      write_some(to + at, rounded<T, kLanes>(value), count - at);
    }
    owners += kLanes % ways;
    const IntVec carry = owners >= ways;  // True is -1.
    owners -= carry & ways, picks += kLanes / ways - carry;
  }
}

// One copy of the part of a window that lies in the image.
template <class T>
class Copy {
 public:
  Copy(const View& view, const Window& w, Rect inside, Planes planes)
      : tensor_(static_cast<T*>(view.data) + w.image * view.image + w.channels.begin * view.channel +
                w.rows[inside.rows.begin] * view.row + w.cols[inside.cols.begin] * view.pixel),
        planes_(planes.shifted(inside.rows.begin * planes.pitch + inside.cols.begin)),
        channels_(w.channels.size()),
        rows_(inside.rows.size()),
        cols_(inside.cols.size()),
        channel_(view.channel),
        row_(w.rows.step * view.row),
        pixel_(w.cols.step * view.pixel) {
    if (row_ == cols_ * pixel_ && planes.pitch == cols_) cols_ *= std::exchange(rows_, 1);
  }

  // Rows are filled in order, and each is followed by up to a vector of zeros.
  void load() const {
    if (pixel_ == 1) return load_vectors();
    if (pixel_ == 0) return broadcast();
    if (pixel_ <= kLanes && (channel_ != 1 || pixel_ * channels_ <= kSquareShuffles)) return gather();
    if (channel_ == 1 && channels_ > 1) return load_squares();
    const Copy c = *this;
    c.for_each_row([&](const T* from, float* to) SDC_LAMBDA {
      for (Index x = 0; x < c.cols_; ++x) to[x] = read<1>(from + x * c.pixel_)[0];
    });
  }

  // The tensor is dense in one of the two layouts.
  void store() const {
    const Copy c = *this;
    if (pixel_ == 1) {
      return c.for_each_row([&](T* to, const float* from) SDC_LAMBDA {
        for (Index x = 0; x < c.cols_; x += kLanes) {
          write_some(to + x, rounded<T, kLanes>(sdc::load(from + x)), c.cols_ - x);
        }
      });
    }
    if (pixel_ != channels_ || channels_ * channels_ > kSquareShuffles) return store_squares();
    for (Index y = 0; y < rows_; ++y) {
      interleave(tensor_ + y * row_, planes_.data + y * planes_.pitch, planes_.plane, channels_, cols_ * channels_);
    }
  }

 private:
  // Transposing a square takes as long as picking lanes from this many vectors.
  static constexpr Index kSquareShuffles = kLanes * (kLanes == 16 ? 3 : 2);

  template <class F>
  SDC_INLINE void for_each_row(F f) const {
    for (Index channel = 0; channel < channels_; ++channel) {
      for (Index y = 0; y < rows_; ++y) {
        f(tensor_ + channel * channel_ + y * row_, planes_.data + channel * planes_.plane + y * planes_.pitch);
      }
    }
  }

  // Calls `f(elements, floats, pixels, channels)` for each square of channels-last pixels.
  template <class F>
  SDC_INLINE void for_each_square(F f) const {
    for (Index y = 0; y < rows_; ++y) {
      for (Index x = 0; x < cols_; x += kLanes) {
        for (Index channel = 0; channel < channels_; channel += kLanes) {
          f(tensor_ + y * row_ + x * pixel_ + channel, planes_.data + channel * planes_.plane + y * planes_.pitch + x,
            cols_ - x, std::min<Index>(channels_ - channel, kLanes));
        }
      }
    }
  }

  void load_vectors() const {
    const Copy c = *this;  // A local copy cannot alias the stores.
    c.for_each_row([&](const T* from, float* to) SDC_LAMBDA {
      for (Index x = 0; x < c.cols_; x += kLanes) sdc::store(to + x, read_some(from + x, c.cols_ - x));
    });
  }

  // An expanded tensor, such as the gradient of a sum.
  void broadcast() const {
    const Copy c = *this;
    c.for_each_row([&](const T* from, float* to) SDC_LAMBDA {
      const Vec value = splat(read<1>(from)[0]);
      for (Index x = 0; x < c.cols_; x += kLanes)
        sdc::store(to + x, keep(lane_numbers() < int(std::min<Index>(c.cols_ - x, kLanes)), value));
    });
  }

  // Pixels a few elements apart are picked from the vectors that they lie in.
  void gather() const {
    const Copy c = *this;
    const IntVec picks = lane_numbers() * int(c.pixel_);
    const Index length = (c.cols_ - 1) * c.pixel_ + 1;
    c.for_each_row([&](const T* from, float* to) SDC_LAMBDA {
      Index at = 0;
      for (; c.pixel_ == 2 && at + 2 * kLanes <= length; at += 2 * kLanes, to += kLanes) {
        sdc::store(to, permute(read<kLanes>(from + at), read<kLanes>(from + at + kLanes), picks));
      }
      for (; at < length; to += kLanes) {
        Vec value{};
        for (int first = 0; first < c.pixel_ * kLanes; first += kLanes, at += kLanes) {
          value = picks >= first ? permute(read_some(from + at, length - at), picks) : value;
        }
        sdc::store(to, value);
      }
    });
  }

  void load_squares() const {
    const Copy c = *this;
    c.for_each_square([&](const T* from, float* to, Index pixels, Index channels) SDC_LAMBDA {
      Vec v[kLanes];
      SDC_UNROLL for (int i = 0; i < kLanes; ++i, from = opaque(from + c.pixel_)) {
        v[i] = i >= pixels ? Vec{} : kCanMask ? read_first(from, channels) : read_some(from, channels);
      }
      transpose_square(v);
      SDC_UNROLL for (int i = 0; i < kLanes; ++i, to = opaque(to + c.planes_.plane)) {
        if (i < channels) sdc::store(to, v[i]);
      }
    });
  }

  void store_squares() const {
    const Copy c = *this;
    c.for_each_square([&](T* to, const float* from, Index pixels, Index channels) SDC_LAMBDA {
      Vec v[kLanes];
      SDC_UNROLL for (int i = 0; i < kLanes; ++i, from = opaque(from + c.planes_.plane)) {
        v[i] = i < channels ? rounded<T, kLanes>(sdc::load(from)) : Vec{};
      }
      transpose_square(v);
      SDC_UNROLL for (int i = 0; i < kLanes; ++i, to = opaque(to + c.pixel_)) {
        if (i < pixels) kCanMask ? write_first(to, v[i], channels) : write_some(to, v[i], channels);
      }
    });
  }

  T* tensor_;
  Planes planes_;
  Index channels_, rows_, cols_, channel_, row_, pixel_;
};

inline Rect part_inside(const View& view, const Window& w) {
  return {reach(w.rows.first, w.rows.step, w.height, {0, view.height}),
          reach(w.cols.first, w.cols.step, w.width, {0, view.width})};
}

// Fills the window's rows of the planes, with zeros where it reaches beyond the image and up to the pitch.
inline void load_planes(const View& view, const Window& w, Planes planes) {
  const Rect inside = part_inside(view, w);
  const Index rows = inside.cols.empty() ? 0 : inside.rows.size(), end = w.height * planes.pitch;
  for (Index channel = 0; inside.area() < end && channel < w.channels.size(); ++channel) {
    float* const plane = planes.data + channel * planes.plane;
    Index at = 0;
    for (Index y = 0, row = inside.rows.begin * planes.pitch; y < rows; ++y, row += planes.pitch) {
      // The gaps are too short to repay the call of `memset` that the compiler would make of this.
      for (; at < row + inside.cols.begin; at += kLanes) store(opaque(plane + at), Vec{});
      at = row + inside.cols.end;
    }
    for (; at < end; at += kLanes) store(opaque(plane + at), Vec{});
  }
  if (rows) with_element(view.dtype, [&](auto type) { Copy<decltype(type)>(view, w, inside, planes).load(); });
}

// Writes the part of the window that lies within the image. Its columns are adjacent.
inline void store_planes(const View& view, const Window& w, Planes planes) {
  const Rect inside = part_inside(view, w);
  if (inside.area() == 0) return;
  with_element(view.dtype, [&](auto type) { Copy<decltype(type)>(view, w, inside, planes).store(); });
}

}  // namespace sdc::direct_planar
