// The matrix product at the heart of the dense kernels. A tile of kTileRows rows by one panel of kPanel columns stays
// in registers; each step broadcasts one number for each row and multiplies it with one row of the panel.
#pragma once

#include "lookahead.h"

namespace sdc {

// Two vectors wide: the narrowest tile that is not bound by loads, and so the finest skipping of filters.
constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;
// The longest run, and half the longest sum in one register. It bounds the rounding error, and so much of a panel
// fits in the L1 cache.
constexpr Index kDepth = 256;

// A stretch of the sum: where it starts in both operands, and its length.
struct Run {
  Index a, b, depth;
};

// Adds a run to a list, as part of the last one if it follows on. Its steps are so far apart in each operand.
SDC_INLINE void append(std::vector<Run>& runs, Run run, Index a_stride, Index b_stride) {
  Run* last = runs.empty() ? nullptr : &runs.back();
  if (last && last->a + last->depth * a_stride == run.a && last->b + last->depth * b_stride == run.b) {
    last->depth += run.depth;
  } else {
    runs.push_back(run);
  }
}

template <int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors] = {};

  // `a(row)` is the number to broadcast.
  template <class A>
  SDC_INLINE void add_step(A a, const float* b) {
    Vec columns[Vectors];
    SDC_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(b + v * kLanes);
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec factor = splat(a(row));
      SDC_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] += factor * columns[v];
    }
  }

  // `c(row)` is where that row goes. Overwriting covers the whole panel, even if half of it was skipped.
  template <class C>
  SDC_INLINE void write(C c, bool accumulate) const {
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {
      float* to = c(row);
      SDC_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(to + v * kLanes, accumulate ? sums[row][v] + load(to + v * kLanes) : sums[row][v]);
      }
      if (Vectors == 1 && !accumulate) store(to + kLanes, Vec{});
    }
  }
};

// Cuts the rows into tiles, and calls `f(height, vectors, rows)` for those of each height. The first two are
// compile-time constants. Tiles differ by at most one row, since a short last tile would wait on its own sums.
template <class F>
SDC_INLINE void for_each_tile_shape(Span rows, Index columns, F f) {
  const Index count = rows.size(), tiles = ceil_div(count, kTileRows);
  Index height = kTileRows;
  while ((height - 1) * tiles >= count) --height;
  Span part{rows.begin, rows.begin + (count - tiles * (height - 1)) * height};
  for (; !part.empty(); part = {part.end, rows.end}, --height) {
    with_constant<2, 1>(columns > kLanes ? 2 : 1, [&](auto vectors) SDC_LAMBDA {
      const auto call = [&](auto constant) SDC_LAMBDA { f(constant, vectors, part); };
      if constexpr (kTileRows == 8) {
        with_constant<8, 7, 6, 5, 4, 3, 2, 1>(height, call);
      } else {
        with_constant<6, 5, 4, 3, 2, 1>(height, call);
      }
    });
  }
}

// How a product reads its first operand.
enum class Form {
  kPlain,       // Its rows are `stride` apart.
  kPicked,      // The same, but a run's steps are `picks[0]`, `picks[1]`, ...
  kTransposed,  // Its steps are `stride` apart. Given `picks`, those are the rows, here and in the result.
};

// c (+)= a b, for panels b and c.
struct Product {
  const float* a;
  Index stride;
  const float* b;
  float* c;
  const Run* runs;
  Index run_count;
  bool accumulate;
  Lookahead* ahead = nullptr;
  const Index* picks = nullptr;
  const Index* result_rows = picks;  // For a result whose rows are not the same.
};

template <Form form, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tiles(const Product& product, Span rows) {
  const Product p = product;
  for (Index first = rows.begin; first < rows.end; first += Rows) {
    Lookahead::Lines ahead = p.ahead ? p.ahead->take(p.runs->depth / 2) : Lookahead::Lines::one(p.b);
    const auto picked = [&](const Index* list, int row)
                            SDC_LAMBDA { return form == Form::kTransposed && list ? list[first + row] : first + row; };
    const auto result = [&](int row) SDC_LAMBDA { return p.c + picked(p.result_rows, row) * kPanel; };
    Index places[Rows];
    SDC_UNROLL for (int row = 0; row < Rows; ++row) places[row] = picked(p.picks, row);
    if (p.accumulate) {  // The sums may have to come from beyond the L2 cache.
      SDC_UNROLL for (int row = 0; row < Rows; ++row) {
        SDC_UNROLL for (int i = 0; i < kPanel; i += kLineFloats) __builtin_prefetch(result(row) + i);
      }
    }
    Tile<Rows, Vectors> tile;
    for (const Run* run = p.runs; run < p.runs + p.run_count; ++run) {
      const float *a = p.a + run->a + (form == Form::kTransposed ? 0 : first * p.stride), *b = p.b + run->b;
      const Index* pick = p.picks;
      const auto add_step = [&]() SDC_LAMBDA {
        if constexpr (form == Form::kPicked) {
          const Index step = *pick++;
          const float* at = opaque(a + step);
          tile.add_step([&](int row) SDC_LAMBDA { return at[row * p.stride]; }, b + step * kPanel);
        } else {
          tile.add_step([&](int row) SDC_LAMBDA { return a[form == Form::kPlain ? row * p.stride : places[row]]; }, b);
          a += form == Form::kPlain ? 1 : p.stride, b += kPanel;
          if (form == Form::kTransposed) a = opaque(a);
        }
      };
      if (run->depth % 2) add_step();
      SDC_ROLLED for (Index pairs = run->depth / 2; pairs > 0; --pairs) ahead.fetch_next(), add_step(), add_step();
    }
    tile.write(result, p.accumulate);
  }
}

template <Form form>
void multiply(const Product& product, Index rows, Index columns) {
  for_each_tile_shape({0, rows}, columns, [&](auto height, auto vectors, Span span) {
    multiply_tiles<form, height(), vectors()>(product, span);
  });
}

}  // namespace sdc
