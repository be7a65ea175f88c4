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
    Index count = -1, first = 0, step = 0;
  };

  Points points(Table& table, Placement rows, Index absent) {
    const Index count = rows.span.size(), first = rows.at[rows.span.begin];
    if (count != table.count || first != table.first || rows.at.step != table.step) {
      std::vector<int> by_position(column_.length(), absent);
      for (Index i = 0; i < count; ++i) by_position[first + i * rows.at.step] = (i + 2) * stride_;
      table = {column_.positions(), count, first, rows.at.step};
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
        partner_({column_.length(), kComplex}),
        space_{work_, {}} {}

  Prefetcher& prefetcher() { return space_.prefetcher; }
  // The work of one transform of so many rows, in the prefetcher's units.
  Index work(Index rows) const { return rows * row_.work() + row_.length() * column_.work(); }

  Index points() const { return row_.length() * column_.length(); }

  // Transforms the rows of `maps`, and measures them on the way.
  Sizes analyse_rows(const Maps& maps, Placement down, Placement across, const Rows& to) const {
    std::fill_n(+reals_, row_.length() * kComplex, 0.0f);
    const Index count = across.span.size(), step = across.at.step * kLanes;
    float* const reals = reals_ + (count ? across.at[across.span.begin] * kLanes : 0);
    Sizes sizes;
    for (Index y = 0; y < down.span.size(); ++y) {
      read_row(maps.at(down.span.begin + y, across.span.begin), maps, reals, step, count, sizes);
      row_.analyse(row_.reals(reals_), to[y], space_);
    }
    return sizes;
  }

  // Transforms rows back into `maps`, with zero for what is under the floor, and adds the bias. Returns the largest
  // magnitude before that addition.
  IntVec synthesise_rows(const Rows& from, Placement down, Placement across, const Maps& maps, Floor& floor,
                         Vec bias) const {
    const Index count = across.span.size(), step = across.at.step * kLanes;
    const float* const reals = reals_ + across.at[across.span.begin] * kLanes;
    IntVec largest{};
    do {
      for (Index y = 0; y < down.span.size(); ++y) {
        row_.synthesise(from[y], row_.reals(reals_), space_);
        const IntVec own =
            write_row(reals, step, maps.at(down.span.begin + y, across.span.begin), maps, count, floor.height(), bias);
        largest = larger(largest, own);
      }
    } while (floor.raise(largest));
    return largest;
  }

  struct Powers {
    Vec sum, largest;  // Of the squared magnitudes.
  };

  // Divides a spectrum by the factor that a transform and its inverse leave. Inlined, it would sum in memory.
  __attribute__((noinline)) Powers normalise(float* spectrum) const {
    const float factor = 1.0f / points();
    Vec sum{};
    IntVec largest{};
    for (float* end = spectrum + points() * kComplex; spectrum < end; spectrum += kComplex) {
      const Complex z = factor * load_complex(spectrum);
      const Vec power = z.re * z.re + z.im * z.im;
      sum += power, largest = larger(largest, bits_as<IntVec>(power));
      store_complex(spectrum, z);
    }
    return {sum, bits_as<Vec>(largest)};
  }

  void analyse_columns(Rows& rows, Placement down, float* spectrum) const {
    if (column_.length() == 1) return void(std::copy_n(rows[0], points() * kComplex, spectrum));
    const Points from = rows.to_read(down);
    for (Index i = 0; i < row_.length(); ++i) column_.analyse(shifted(from, i), spectrum + start(i), space_);
  }

  void synthesise_columns(float* spectrum, Rows& rows, Placement down) const {
    if (column_.length() == 1) return void(std::copy_n(spectrum, points() * kComplex, rows[0]));
    const Points to = rows.to_write(down);
    for (Index i = 0; i < row_.length(); ++i) column_.synthesise(spectrum + start(i), shifted(to, i), space_);
  }

  // Turns the rows of sources into those of results, if there is a `kernel` spectrum, and returns their energy. If
  // there is a `partner`, placed as the results are, the spectrum of its correlation with the sources is added to
  // `sum`.
  Vec correlate_columns(Rows& rows, Placement sources, Placement results, const float* kernel, Rows* partner,
                        float* sum) const {
    Vec energy{};
    if (column_.length() == 1) {
      if (sources.span.empty()) std::fill_n(rows[0], points() * kComplex, 0.0f);
      passes::multiply<1>(rows[0], points(), {kernel, partner ? (*partner)[0] : nullptr, sum, &energy});
      return energy;
    }
    const Points from = rows.to_read(sources), to = rows.to_write(results);
    const Points other = partner ? partner->to_read(results) : Points{};
    for (Index i = 0; i < row_.length(); ++i) {
      if (partner) column_.analyse(shifted(other, i), partner_, space_);
      const Products products{kernel ? kernel + start(i) : nullptr, partner ? +partner_ : nullptr,
                              partner ? sum + start(i) : nullptr, &energy};
      column_.correlate(shifted(from, i), products, shifted(to, i), space_);
    }
    return energy;
  }

 private:
  // The prefetcher cannot keep a large channels-last tile in the L2 cache, since its lines share few sets.
  static constexpr Index kRowsAhead = 2;

  // Not inlined, or its vectors would be kept in memory across the caller's calls.
  __attribute__((noinline)) static IntVec write_row(const float* from, Index step, float* to, const Maps& maps,
                                                    Index count, Vec floor, Vec bias) {
    const Index pixel = maps.pixel, ahead = kRowsAhead * maps.row;
    IntVec largest{};
    SDC_UNROLL_TWICE for (Index x = 0; x < count; ++x, from += step, to += pixel) {
      __builtin_prefetch(to + ahead, 1, 2);
      const Vec value = load(from);
      largest = larger(largest, magnitude(value));
      store(to, keep(magnitude(value) > bits_as<IntVec>(floor), value) + bias);
    }
    return largest;
  }

  __attribute__((noinline)) static void read_row(const float* from, const Maps& maps, float* to, Index step,
                                                 Index count, Sizes& sizes) {
    const Index pixel = maps.pixel, ahead = kRowsAhead * maps.row;
    sizes.add(count, [&]() SDC_LAMBDA {
      __builtin_prefetch(from + ahead, 0, 2);
      const Vec value = load(from);
      store(to, value);
      from += pixel, to += step;
      return value;
    });
  }

  static Points shifted(Points points, Index column) { return points.data += column * kComplex, points; }
  Index start(Index column) const { return column * column_.length() * kComplex; }

  const Line &row_, &column_;
  const Scratch reals_, work_, partner_;
  mutable Workspace space_;
};

}  // namespace sdc::fft
