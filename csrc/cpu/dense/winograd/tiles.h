// How Winograd's algorithm cuts maps into tiles, and the transforms of whole regions of them.
#pragma once

#include "../../core/pack.h"
#include "../gemm.h"
#include "transforms.h"

namespace sdc::winograd {

struct TileShape {
  Index size, points;
};

// The tiles along one axis of a pass.
//
// With dilation d, the positions that are equal modulo d form an undilated convolution of their own, a sheet. All
// positions here count within a sheet. Where the tiles overhang the results, they do so at both ends if they can: the
// first point serves only a tile's first result, and the last point its last, so such tiles skip those products.
struct TileAxis {
  Index size, points, kernel, dilation, sheets, count;
  Index before, after;  // The overhang.
  Index padding;

  TileAxis(const Axis& axis, TileShape shape, bool transposed)
      : size(shape.size), points(shape.points), kernel(axis.kernel), dilation(kernel > 1 ? axis.dilation : 1) {
    const Index results = transposed ? axis.in : axis.out, longest = ceil_div(results, dilation);
    sheets = std::min(dilation, results);
    count = ceil_div(longest, size);
    before = (count * size - longest) / 2;
    after = count * size - longest - before;
    padding = transposed ? kernel - 1 - axis.padding / dilation : axis.padding / dilation;
  }

  Span results(Span tiles) const { return {tiles.begin * size - before, tiles.end * size - before}; }
  Span sources(Span results) const { return {results.begin - padding, results.end - padding + kernel - 1}; }

  // Points are of three kinds: 0 for the first, 2 for the last, and 1 for those that every tile needs.
  static constexpr int kind(int point, int points) { return points == 1 ? 1 : (point > 0) + (point == points - 1); }
  Span needing(int kind, Span tiles) const {
    return tiles & Span{kind == 0 && before > 0, count - (kind == 2 && after > 0)};
  }
};

// The depth of a volume, along which the sum is a direct one. Slices count as images, and result i reads sources i to
// i + taps - 1. So a sample has `slots` of each: its slices, and enough empty ones to keep it from the next sample.
struct TileDepth {
  static constexpr Index kMostTaps = 7;

  Index taps, padding, sources, results, slots;

  TileDepth(const Axis& axis, bool transposed)
      : taps(axis.kernel),
        padding(transposed ? taps - 1 - axis.padding : axis.padding),
        sources(axis.source_size(transposed)),
        results(axis.result_size(transposed)),
        slots(std::max(results, sources + padding)) {}
};

// The tiles of a pass. Each sheet of each sample counts as an image, or each slot if the layer is 3-D.
struct Tiling {
  TileAxis down, across;
  TileDepth deep;

  Index points() const { return down.points * across.points; }
  Index sheets() const { return down.sheets * across.sheets; }
  Index sample(Index image) const { return image / (sheets() * deep.slots); }
  Rect results(Rect tiles) const { return {down.results(tiles.rows), across.results(tiles.cols)}; }
  Rect sources(Rect results) const { return {down.sources(results.rows), across.sources(results.cols)}; }

  // A region transforms the slices of its halo again, so it should have many of its own.
  Grid grid(Index batch, Index tiles) const {
    const Index least_rows = deep.taps > 1 ? 1 : 2, least_slices = std::max<Index>(4 * (deep.taps - 1), 1);
    return Grid(batch * sheets(), down.count, across.count, tiles, least_rows, deep.results, least_slices);
  }
  // The images of a region of that grid.
  Region images_of(const Region& region) const {
    if (region.images.empty()) return region;
    const auto [samples, rect, slices] = region;
    return {{samples.begin * deep.slots + slices.begin, (samples.end - 1) * deep.slots + slices.end}, rect};
  }
  Span sources(Span images) const { return {images.begin, images.end + (deep.taps - 1) * !images.empty()}; }

  // The result, or the source, with this image as its first and only one.
  View result(const View& view, Index image) const { return sheet(view, image, 0, deep.results); }
  View source(const View& view, Index image) const { return sheet(view, image, deep.padding, deep.sources); }

 private:
  View sheet(const View& view, Index image, Index padding, Index depth) const {
    if (deep.slots * deep.taps > 1) {
      const Index slice = image % deep.slots - padding;
      View part = view.slices_of(image / deep.slots, slice);
      if (slice < 0 || slice >= depth) part.height = 0;
      return part;
    }
    if (down.dilation * across.dilation == 1) return view.shifted(image * view.image);
    const Index y = image / across.sheets % down.sheets, x = image % across.sheets;
    View part = view.shifted(sample(image) * view.image + y * view.row + x * view.pixel);
    part.height = ceil_div(view.height - y, down.dilation), part.row *= down.dilation;
    part.width = ceil_div(view.width - x, across.dilation), part.pixel *= across.dilation;
    return part;
  }
};

// A region's tiles as the rows of each point's product. The tiles that need a point take its first rows. The others
// share the next row, which nothing multiplies.
class TileRows {
 public:
  TileRows(const Tiling& tiling, const Region& region) : tiling(tiling), region(region), rows_(region.size()) {
    if (tiling.down.after == 0 && tiling.across.after == 0) {  // Every tile needs every point.
      for (int tile = 0; tile < size(); ++tile)
        rows_[tile] = {{{tile, tile, tile}, {tile, tile, tile}, {tile, tile, tile}}};
      for (int a = 0; a < 3; ++a) std::fill_n(counts_[a], 3, size()), std::fill_n(each_[a], 3, region.rect.area());
      return;
    }
    for (int a = 0; a < 3; ++a) {
      for (int b = 0; b < 3; ++b) {
        const Rect needed{tiling.down.needing(a, region.rect.rows), tiling.across.needing(b, region.rect.cols)};
        each_[a][b] = needed.area();
        const int count = counts_[a][b] = region.images.size() * each_[a][b];
        int next = 0, tile = 0;
        for (Index image = region.images.begin; image < region.images.end; ++image) {
          for (Index y = region.rect.rows.begin; y < region.rect.rows.end; ++y) {
            for (Index x = region.rect.cols.begin; x < region.rect.cols.end; ++x) {
              rows_[tile++].of[a][b] = needed.rows.has(y) && needed.cols.has(x) ? next++ : count;
            }
          }
        }
      }
    }
  }

  const Tiling& tiling;
  const Region region;

  Index size() const { return rows_.size(); }
  Index count(int row_kind, int col_kind) const { return counts_[row_kind][col_kind]; }
  // The rows of one image, which follow each other.
  Index each(int row_kind, int col_kind) const { return each_[row_kind][col_kind]; }

  // Calls `f(rows, y, x)` for each tile of one image, with its row for each kind of point and its first result.
  template <class F>
  SDC_INLINE void for_each_tile(Index image, F f) const {
    const auto [rows, cols] = tiling.results(region.rect);
    const Rows* tile = rows_.data() + (image - region.images.begin) * region.rect.area();
    for (Index y = rows.begin; y < rows.end; y += tiling.down.size) {
      for (Index x = cols.begin; x < cols.end; x += tiling.across.size) f(tile++->of, y, x);
    }
  }

 private:
  struct Rows {
    int of[3][3];
  };
  std::vector<Rows> rows_;
  int counts_[3][3], each_[3][3];
};

// Values at the points, as [point][row][channel].
struct Transformed {
  float* data;
  Index point, row;  // Strides.

  Transformed shifted(Index floats) const { return {data + floats, point, row}; }
};

// The most channels that one call of a transform takes.
constexpr Index kMostLanes = 256;

// The transforms for one shape of tile. Maps count as zero outside their rectangle, and are written only inside it.
class Transforms {
 public:
  Transforms(TileShape down, TileShape across, double gain) : down(down), across(across), gain(gain) {}
  virtual ~Transforms() = default;

  const TileShape down, across;
  const double gain;  // How much they amplify rounding errors.

  // Each of these takes `blocks` adjacent blocks of channels of one image's tiles: for `gather`, a panel at most.
  virtual void interpolate(const TileRows&, Index image, Index blocks, const Maps& from, Transformed to) const = 0;
  virtual void evaluate(const TileRows&, Index image, Index blocks, const Maps& from, Transformed to) const = 0;
  virtual void gather(const TileRows&, Index image, Index blocks, Transformed from, const float* bias,
                      const Maps& to) const = 0;

  // These take `steps` rows of a panel, whose taps or points are a stride apart. Taps may run backwards.
  virtual void evaluate_kernels(Index steps, Index blocks, const float* from, Index tap_stride, float* to,
                                Index point_stride) const = 0;
  virtual void gather_kernels(Index steps, Index blocks, const float* from, Index point_stride, float* to,
                              Index tap_stride) const = 0;
};

// The offsets of a grid, line after line, at one addition each.
class Walk {
 public:
  SDC_INLINE Walk(Index first, Index between_lines, Index within_line)
      : line_(first - between_lines), between_(between_lines), within_(within_line) {}

  // `place` is 0 at the start of a line.
  SDC_INLINE Index next(int place) { return at_ = place ? opaque(at_ + within_) : (line_ = opaque(line_ + between_)); }

 private:
  Index line_, at_ = 0;
  const Index between_, within_;
};

// The address of each pixel of a tile. All those outside the maps get the address `outside`, so that tiles at the
// border need no code of their own.
template <int Rows, int Cols>
class Pixels {
 public:
  SDC_INLINE Pixels(const Maps& maps, const float* outside) : maps_(maps), outside_(reinterpret_cast<Index>(outside)) {}

  SDC_INLINE void move_to(Index y, Index x) {
    constexpr Index kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, kBytes = sizeof(float);
    const Index corner = reinterpret_cast<Index>(maps_.data) + maps_.offset(y, x) * kBytes - outside_;
    const Rect rect = maps_.rect;
    SDC_UNROLL for (int col = 0; col < Cols; col += kWidth) {
      const Addresses cols = load<Addresses>(kNumbers + col), offsets = cols * (maps_.pixel * kBytes) + corner;
      const Addresses inside = (cols >= rect.cols.begin - x) & (cols < rect.cols.end - x);
      SDC_UNROLL for (int row = 0; row < Rows; ++row) {
        const Addresses kept = inside & -Index{rect.rows.begin - y <= row && row < rect.rows.end - y};
        store(&table_[row][col], ((offsets + row * maps_.row * kBytes) & kept) + outside_);
      }
    }
    asm volatile("" : "+m"(table_));  // Loading an address costs less than taking it out of a vector.
  }

  SDC_INLINE float* at(int row, int col) const { return reinterpret_cast<float*>(table_[row][col]); }

 private:
  static constexpr int kWidth = kLanes / 2;
  using Addresses = Simd<Index, kWidth>;

  const Maps maps_;
  const Index outside_;
  alignas(sizeof(Vec)) Index table_[Rows][round_up(Cols, kWidth)];
};

// With a `Line` for each axis.
template <class Down, class Across>
class TransformsOf : public Transforms {
 public:
  TransformsOf() : Transforms({MH, NH}, {MW, NW}, Down::kGain * Across::kGain) {}

  void interpolate(const TileRows& tiles, Index image, Index blocks, const Maps& from, Transformed to) const override {
    const Index top = tiles.tiling.down.padding, left = tiles.tiling.across.padding;
    read_tiles<typename Down::Interpolate, typename Across::Interpolate>(tiles, image, blocks, from, top, left, to);
  }

  void evaluate(const TileRows& tiles, Index image, Index blocks, const Maps& from, Transformed to) const override {
    read_tiles<typename Down::EvaluateResults, typename Across::EvaluateResults>(tiles, image, blocks, from, 0, 0, to);
  }

  void gather(const TileRows& tiles, Index image, Index blocks, Transformed from, const float* bias,
              const Maps& maps) const override {
    alignas(sizeof(Vec)) float unused[kPanel];
    Pixels<MH, MW> pixels(maps, unused);
    tiles.for_each_tile(image, [&](const int (&rows)[3][3], Index y, Index x) SDC_LAMBDA {
      const Places places(rows, from);
      pixels.move_to(y, x);
      for (Index lane = 0; lane < blocks * kLanes; lane += kLanes) {
        const Vec offset = load(bias + lane);
        Walk walk(lane, NW * from.point, from.point);
        transform<typename Down::GatherResults, typename Across::GatherResults>(
            [&](int row, int col) SDC_LAMBDA { return load(places.first(row, col) + walk.next(col)); },
            [&](int row, int col, Vec v) SDC_LAMBDA { store(pixels.at(row, col) + lane, v + offset); });
      }
    });
  }

  void evaluate_kernels(Index steps, Index blocks, const float* from, Index tap_stride, float* to,
                        Index point_stride) const override {
    transform_panel<typename Down::EvaluateKernel, typename Across::EvaluateKernel>(steps, blocks, from, tap_stride, to,
                                                                                    point_stride);
  }

  void gather_kernels(Index steps, Index blocks, const float* from, Index point_stride, float* to,
                      Index tap_stride) const override {
    transform_panel<typename Down::GatherKernel, typename Across::GatherKernel>(steps, blocks, from, point_stride, to,
                                                                                tap_stride);
  }

 private:
  static constexpr int MH = Down::kResults, NH = Down::kPoints, MW = Across::kResults, NW = Across::kPoints;

  // Where the first point of one tile would lie, for each kind of point.
  struct Places {
    float* of_kind[3][3];

    SDC_INLINE Places(const int (&rows)[3][3], const Transformed& t) {
      SDC_UNROLL for (int i = 0; i < 9; ++i) of_kind[i / 3][i % 3] = t.data + rows[i / 3][i % 3] * t.row;
    }
    SDC_INLINE float* first(int row, int col) const {
      return of_kind[TileAxis::kind(row, NH)][TileAxis::kind(col, NW)];
    }
  };

  template <class D, class A>
  static SDC_INLINE void read_tiles(const TileRows& tiles, Index image, Index blocks, const Maps& from, Index top,
                                    Index left, Transformed to) {
    alignas(sizeof(Vec)) static constexpr float kZeros[kMostLanes] = {};
    Pixels<D::kIn, A::kIn> pixels(from, kZeros);
    tiles.for_each_tile(image, [&](const int (&rows)[3][3], Index y, Index x) SDC_LAMBDA {
      const Places places(rows, to);
      pixels.move_to(y - top, x - left);
      for (Index lane = 0; lane < blocks * kLanes; lane += kLanes) {
        Walk walk(lane, to.point, NW * to.point);
        transform<D, A>([&](int row, int col) SDC_LAMBDA { return load(pixels.at(row, col) + lane); },
                        [&](int row, int col, Vec v) SDC_LAMBDA { store(places.first(row, col) + walk.next(row), v); });
      }
    });
  }

  template <class D, class A>
  static SDC_INLINE void transform_panel(Index steps, Index blocks, const float* from, Index from_stride, float* to,
                                         Index to_stride) {
    static_assert(kPanel == 2 * kLanes);
    for (Index at = 0, step = kPanel / blocks; at < steps * kPanel; at += step) {
      Walk in(at, A::kIn * from_stride, from_stride), out(at, to_stride, A::kOut * to_stride);
      transform<D, A>([&](int, int col) SDC_LAMBDA { return load(from + in.next(col)); },
                      [&](int row, int, Vec v) SDC_LAMBDA { store(to + out.next(row), v); });
    }
  }
};

template <class Down, class Across>
const Transforms* transforms_of() {
  static const TransformsOf<Down, Across> transforms;
  return &transforms;
}

// Null if there are none for this kernel. sdc_fast/backends/cpu/dense.py has the same table. On inputs with a large
// mean the weight gradient rounds twice as badly as the other passes, so it avoids the tiles that amplify most.
inline const Transforms* transforms_for(Index height, Index width, bool weight_gradient) {
  using None = Line<1, 1>;
  using Seven = TwoLines<3, 4>;
  const auto is = [&](Index h, Index w) { return height == h && width == w; };
  if (is(2, 2)) return transforms_of<Line<5, 2>, Line<5, 2>>();
  if (is(3, 3)) return transforms_of<Line<4, 3>, Line<4, 3>>();
  if (is(4, 4)) return transforms_of<Line<3, 4>, Line<5, 4>>();
  if (is(5, 5) && weight_gradient) return transforms_of<Line<4, 5>, Line<2, 5>>();
  if (is(5, 5)) return transforms_of<Line<4, 5>, Line<4, 5>>();
  if (is(7, 7) && weight_gradient) return transforms_of<Seven, Seven>();
  if (is(7, 7)) return transforms_of<Line<4, 7>, Seven>();
  if (is(1, 3)) return transforms_of<None, Line<6, 3>>();
  if (is(1, 4)) return transforms_of<None, Line<5, 4>>();
  if (is(1, 5)) return transforms_of<None, Line<6, 5>>();
  if (is(1, 7) && weight_gradient) return transforms_of<None, TwoLines<5, 4>>();
  if (is(1, 7)) return transforms_of<None, Line<4, 7>>();
  if (is(1, 9)) return transforms_of<None, TwoLines<6, 5>>();
  if (is(1, 11)) return transforms_of<None, TwoLines<5, 6>>();
  if (is(3, 1)) return transforms_of<Line<6, 3>, None>();
  if (is(5, 1)) return transforms_of<Line<4, 5>, None>();
  if (is(7, 1) && weight_gradient) return transforms_of<TwoLines<5, 4>, None>();
  if (is(7, 1)) return transforms_of<Line<4, 7>, None>();
  return nullptr;
}

}  // namespace sdc::winograd
