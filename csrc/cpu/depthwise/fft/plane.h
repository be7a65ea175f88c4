// Two-dimensional transforms of a tile: rows first, where rows of padding cost nothing, and then columns.
#pragma once

#include "noise.h"
#include "tiling.h"

namespace sdc::fft {

// The transformed rows of a tile. Two more stand for all those that are not there: one of zeros, and one never read.
class Rows {
 public:
  Rows(const Tiling& tiling, Index most)
      : column_(tiling.column),
        stride_((tiling.row.length() | 1) * kComplex),  // Odd, so that a column spreads over the cache's sets.
        data_({most + 2, stride_}) {
    std::fill_n(+data_, stride_, 0.0f);
  }

  float* operator[](Index i) const { return data_ + (i + 2) * stride_; }

  // The first column, to be read or to be written, with the rows placed so.
  Points to_read(Placement rows) { return points(read_, rows, 0); }
  Points to_write(Placement rows) { return points(written_, rows, stride_); }

 private:
  struct Table {
    std::vector<int> offsets;
    Index count = -1, first = 0;
  };

  Points points(Table& table, Placement rows, Index absent) {
    const Index count = rows.span.size(), first = rows.at[rows.span.begin];
    if (count != table.count || first != table.first) {
      std::vector<int> by_position(column_.length(), absent);
      for (Index i = 0; i < count; ++i) by_position[first + i * rows.at.step] = (i + 2) * stride_;
      table = {column_.positions(), count, first};
      for (int& entry : table.offsets) entry = by_position[entry];
    }
    return {data_, table.offsets.data(), kLanes};
  }

  const Line& column_;
  const Index stride_;
  const Scratch data_;
  Table read_, written_;
};

// The steps of the transforms, and their buffers in the L1 cache. A spectrum is held column by column.
class Plane {
 public:
  explicit Plane(const Tiling& tiling)
      : row_(tiling.row),
        column_(tiling.column),
        reals_({row_.length(), kComplex}),
        work_({2, std::max(row_.length(), column_.length()), kComplex}),
        partner_({column_.length(), kComplex}) {}

  Index points() const { return row_.length() * column_.length(); }

  // Transforms the rows of `maps`, and measures them on the way.
  Sizes analyse_rows(const Maps& maps, Placement down, Placement across, const Rows& to) const {
    std::fill_n(+reals_, row_.length() * kComplex, 0.0f);
    const Index count = across.span.size(), step = across.at.step * kLanes, pixel = maps.pixel;
    float* const reals = reals_ + (count ? across.at[across.span.begin] * kLanes : 0);
    Sizes sizes;
    for (Index y = 0; y < down.span.size(); ++y) {
      const float* from = maps.at(down.span.begin + y, across.span.begin);
      const Index ahead = 2 * maps.row;
      sizes.add(count, [=](Index x) SDC_LAMBDA {
        __builtin_prefetch(from + x * pixel + ahead, 0, 2);
        const Vec value = load(from + x * pixel);
        store(reals + x * step, value);
        return value;
      });
      row_.analyse(row_.reals(reals_), to[y], work_);
    }
    return sizes;
  }

  // Transforms rows back into `maps`, with zero for what is under the floor, and adds the bias. Returns the largest
  // magnitude before that addition.
  IntVec synthesise_rows(const Rows& from, Placement down, Placement across, const Maps& maps, Floor& floor, Vec bias) const {
    const Index count = across.span.size(), step = across.at.step * kLanes, pixel = maps.pixel, ahead = 2 * maps.row;
    const float* const reals = reals_ + across.at[across.span.begin] * kLanes;
    IntVec largest{};
    do {
      const IntVec height = magnitude(floor.height());
      for (Index y = 0; y < down.span.size(); ++y) {
        row_.synthesise(from[y], row_.reals(reals_), work_);
        float* to = maps.at(down.span.begin + y, across.span.begin);
        SDC_UNROLL_TWICE for (Index x = 0; x < count; ++x) {
          __builtin_prefetch(to + x * pixel + ahead, 1, 2);
          const Vec value = load(reals + x * step);
          largest = larger(largest, magnitude(value));
          store(to + x * pixel, magnitude(value) > height ? value + bias : bias);
        }
      }
    } while (floor.raise(largest));
    return largest;
  }

  // Divides a spectrum by the factor that a transform and its inverse leave, and returns the sum of its squares.
  Vec normalise(float* spectrum) const {
    const float factor = 1.0f / points();
    Complex squares{};
    for (float* end = spectrum + points() * kComplex; spectrum < end; spectrum += kComplex) {
      const Complex z = factor * load_complex(spectrum);
      squares.re += z.re * z.re, squares.im += z.im * z.im;
      store_complex(spectrum, z);
    }
    return squares.re + squares.im;
  }

  void analyse_columns(Rows& rows, Placement down, float* spectrum) const {
    if (column_.length() == 1) return void(std::copy_n(rows[0], points() * kComplex, spectrum));
    const Points from = rows.to_read(down);
    for (Index i = 0; i < row_.length(); ++i) column_.analyse(shifted(from, i), spectrum + start(i), work_);
  }

  void synthesise_columns(float* spectrum, Rows& rows, Placement down) const {
    if (column_.length() == 1) return void(std::copy_n(spectrum, points() * kComplex, rows[0]));
    const Points to = rows.to_write(down);
    for (Index i = 0; i < row_.length(); ++i) column_.synthesise(spectrum + start(i), shifted(to, i), work_);
  }

  // Turns the rows of sources into those of results, if there is a `kernel` spectrum, and returns their energy. If
  // there is a `partner`, placed as the results are, the spectrum of its correlation with the sources is added to `sum`.
  Vec correlate_columns(Rows& rows, Placement sources, Placement results, const float* kernel, Rows* partner, float* sum) const {
    Vec energy{};
    if (column_.length() == 1) {
      if (sources.span.empty()) std::fill_n(rows[0], points() * kComplex, 0.0f);
      passes::multiply<1>(rows[0], points(), {kernel, partner ? (*partner)[0] : nullptr, sum, &energy});
      return energy;
    }
    const Points from = rows.to_read(sources), to = rows.to_write(results);
    const Points other = partner ? partner->to_read(results) : Points{};
    for (Index i = 0; i < row_.length(); ++i) {
      if (partner) column_.analyse(shifted(other, i), partner_, work_);
      const Products products{kernel ? kernel + start(i) : nullptr, partner ? +partner_ : nullptr, partner ? sum + start(i) : nullptr, &energy};
      column_.correlate(shifted(from, i), products, shifted(to, i), work_);
    }
    return energy;
  }

 private:
  static Points shifted(Points points, Index column) { return points.data += column * kComplex, points; }
  Index start(Index column) const { return column * column_.length() * kComplex; }

  const Line &row_, &column_;
  const Scratch reals_, work_, partner_;
};

}  // namespace sdc::fft
