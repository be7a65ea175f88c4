// Winograd's products for a 3x3 kernel and at most four tiles, as in the last stage of a network at batch 1.
//
// So few tiles make little use of a transformed weight, and storing it would take longer than multiplying it. The sums
// of one row of points, for every tile, fill the registers, and each weight is transformed on its way to them.
#pragma once

#include "../dense.h"
#include "tiles.h"

namespace sdc::winograd {

class FewTiles {
 public:
  static bool takes(const Layer& l, const TileRows& tiles) {
    return kLanes == 16 && l.down.kernel == 3 && l.taps() == 9 && tiles.size() <= kTiles;
  }

  // Copies the transformed source to where each number is a constant distance from the first of its step, and
  // normalises it in the weights' stead.
  FewTiles(const TileRows& tiles, Transformed source, Index depth)
      : tiles_(tiles), depth_(depth), source_({ceil_div(depth, kLanes), kSide, kRowFloats}) {
    float* to = source_;
    for (Index lane = 0; lane < depth; lane += kLanes) {
      for (int point = 0; point < kSide * kSide; ++point) {
        const int row = point / kSide, col = point % kSide;
        const Index count = tiles.count(TileAxis::kind(row, kSide), TileAxis::kind(col, kSide));
        const float norm = Side::kTables.norm[row] * Side::kTables.norm[col],
                    *from = source.data + point * source.point;
        SDC_UNROLL for (int tile = 0; tile < kTiles; ++tile, to += kLanes) {
          store(to, tile < count ? norm * load(from + tile * source.row + lane) : Vec{});
        }
      }
    }
  }

  // Writes one panel's sums for each point, with room for kTiles rows. `next` says that the following panel is next.
  void multiply(const Dense& d, Index group, Index panel, bool next, Transformed sums) const {
    constexpr Index kTapStride = kLanes * kPanel + kLineFloats;
    const Scratch kernels({9, kTapStride});
    const Index columns = d.live_columns(group, panel, 0), tap = d.transposed ? -kTapStride : kTapStride;
    for (int point = 0; point < kSide * kSide; ++point)
      std::fill_n(sums.data + point * sums.point, kTiles * kPanel, 0.0f);
    // In a network the weights come from memory. A forward panel's are one stretch of it, or nearly so if sorted.
    Lookahead::Lines ahead = Lookahead::Lines::one(kernels);
    if (next && !d.transposed) {
      const View& w = d.p.w;
      const Index start = reinterpret_cast<Index>(w.at((group * d.width + (panel + 1) * kPanel) * w.channel));
      const Index bytes = kPanel * 9 * depth_ * w.element_bytes(), fetches = 2 * kSide * (kPanel / kLanes) * depth_;
      ahead = {start, start + bytes, bytes / fetches};
    }
    for (Index first = 0; columns && first < depth_; first += kLanes) {
      const Span steps{first, std::min<Index>(first + kLanes, depth_)};
      d.load_panel(group, panel, steps, kernels, kTapStride);
      for (int row = 0; row < kSide; ++row) {
        const int kind = TileAxis::kind(row, kSide);
        const float point = kind == 1 ? (row % 2 ? 1 : -1) * Side::kTables.power[(row - 1) / 2][1] : 0;
        for (Index lane = 0; lane < columns; lane += kLanes) {
          const Row job{kernels + (d.transposed ? 8 * kTapStride : 0) + (kind == 2 ? 6 * tap : 0) + lane,
                        tap,
                        source_ + (first / kLanes * kSide + row) * kRowFloats,
                        steps.size(),
                        point,
                        sums.shifted(row * kSide * sums.point + lane)};
          const bool half = tiles_.count(kind, 1) <= kTiles / 2;
          if (kind == 1) {
            half ? add_row<kTiles / 2, true>(job, ahead) : add_row<kTiles, true>(job, ahead);
          } else {
            half ? add_row<kTiles / 2, false>(job, ahead) : add_row<kTiles, false>(job, ahead);
          }
        }
      }
    }
  }

  static constexpr int kTiles = 4;

 private:
  static constexpr int kSide = 6, kRowFloats = kSide * kTiles * kLanes;
  using Side = Points<kSide>;

  // One row of points, for one vector of columns and up to kLanes steps.
  struct Row {
    const float* kernels;
    Index tap_stride;
    const float* source;
    Index steps;
    float point;
    Transformed sums;
  };

  // An `Inner` row evaluates the kernel's rows at its point. The first and the last take one row as it is.
  template <int Tiles, bool Inner>
  static __attribute__((noinline)) void add_row(const Row& job, Lookahead::Lines& lines) {
    Lookahead::Lines ahead = lines;  // A local copy stays in registers.
    const auto evaluate = [](Vec low, Vec middle, Vec high, Vec at)
                              SDC_LAMBDA { return low + at * (middle + at * high); };
    const Vec point = splat(job.point), p = splat(Side::kTables.power[0][1]), q = splat(Side::kTables.power[1][1]);
    const float *kernel = job.kernels, *source = job.source;
    Vec sums[kSide][Tiles] = {};
    SDC_ROLLED for (const float* end = source + job.steps; source < end; ++source, kernel = opaque(kernel + kPanel)) {
      const auto tap = [&](int i) SDC_LAMBDA { return load(kernel + i * job.tap_stride); };
      const auto add = [&](int col, Vec weight) SDC_LAMBDA {
        SDC_UNROLL for (int t = 0; t < Tiles; ++t) sums[col][t] += weight * splat(source[(col * kTiles + t) * kLanes]);
      };
      ahead.fetch_next(), ahead.fetch_next();
      Vec w[3];
      SDC_UNROLL for (int i = 0; i < 3; ++i) w[i] = Inner ? evaluate(tap(i), tap(i + 3), tap(i + 6), point) : tap(i);
      add(0, w[0]);
      add(5, w[2]);
      add(1, evaluate(w[0], w[1], w[2], p));
      add(2, w[0] - p * (w[1] - p * w[2]));
      add(3, evaluate(w[0], w[1], w[2], q));
      add(4, w[0] - q * (w[1] - q * w[2]));
    }
    lines.next = ahead.next;
    float* to = job.sums.data;
    SDC_UNROLL for (int col = 0; col < kSide; ++col, to = opaque(to + job.sums.point)) {
      SDC_UNROLL for (int t = 0; t < Tiles; ++t) store(to + t * kPanel, load(to + t * kPanel) + sums[col][t]);
    }
  }

  const TileRows& tiles_;
  const Index depth_;
  const Scratch source_;  // As [kLanes steps][point][tile][step].
};

}  // namespace sdc::winograd
