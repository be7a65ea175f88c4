// The matrix product at the heart of the dense kernels.
#pragma once

#include "lookahead.h"
#include "registers.h"

namespace sdc {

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

// How a product reads its first operand.
enum class Form {
  kPlain,       // Its rows are `stride` apart.
  kPicked,      // The same, but the steps of each run are `picks[0]`, `picks[1]`, ...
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

// Sums the tile that starts at row `first`.
template <Form form, int Rows, int Vectors, bool Pairs>
SDC_INLINE Tile<Rows, Vectors, Pairs> sum_tile(const Product& p, Index first) {
  Lookahead::Lines ahead = p.ahead ? p.ahead->take(p.runs->depth / 2 * p.run_count) : Lookahead::Lines::one(p.b);
  const float *a, *b;
  const Index* pick;
  // Calls `one()` for an odd step of each run, and `two()` for each pair.
  const auto for_each_step = [&](Index offset, auto one, auto two) SDC_LAMBDA {
    for (const Run* run = p.runs; run < p.runs + p.run_count; ++run) {
      a = p.a + run->a + offset, b = p.b + run->b, pick = p.picks;
      if (run->depth % 2) one();
      SDC_ROLLED for (Index pairs = run->depth / 2; pairs > 0; --pairs) ahead.fetch_next(), two();
    }
  };
  const auto advance = [&](Index steps) SDC_LAMBDA {
    a = form == Form::kTransposed ? opaque(a + p.stride) : a + steps, b += steps * kPanel;
  };
  if constexpr (Vectors == 1 && form == Form::kPlain) {
    TwoSteps<Rows, Pairs> tile;
    const auto at = [&](int row) SDC_LAMBDA { return a + row * p.stride; };
    for_each_step(
        first * p.stride, [&]() SDC_LAMBDA { tile.add_step(at, b), advance(1); },
        [&]() SDC_LAMBDA { tile.add_steps(at, b), advance(2); });
    return tile.total();
  } else {
    if constexpr (Vectors == 1 && form == Form::kTransposed) {
      if (!p.picks) {
        TwoRows<Rows, Pairs> tile;
        const auto step = [&](int turn) SDC_LAMBDA { tile.add_step(turn, a, b), advance(1); };
        for_each_step(first, [&]() SDC_LAMBDA { step(1); }, [&]() SDC_LAMBDA { step(0), step(1); });
        return tile.total();
      }
    }
    Index places[Rows];
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {
      places[row] = form != Form::kTransposed ? row * p.stride : p.picks ? p.picks[first + row] : first + row;
    }
    Tile<Rows, Vectors, Pairs> tile;
    const auto step = [&]() SDC_LAMBDA {
      const Index picked = form == Form::kPicked ? *pick++ : 0;
      const float* at = form == Form::kPicked ? opaque(a + picked) : a;
      tile.add_step([&](int row) SDC_LAMBDA { return at + places[row]; }, b + picked * kPanel);
      if (form != Form::kPicked) advance(1);
    };
    for_each_step(form == Form::kTransposed ? 0 : first * p.stride, step, [&]() SDC_LAMBDA { step(), step(); });
    return tile;
  }
}

template <Form form, int Rows, int Vectors, bool Pairs>
__attribute__((noinline)) void multiply_tiles(const Product& product, Span rows) {
  const Product p = product;
  for (Index first = rows.begin; first < rows.end; first += Rows) {
    const auto result = [&](int row) SDC_LAMBDA {
      return p.c + (form == Form::kTransposed && p.result_rows ? p.result_rows[first + row] : first + row) * kPanel;
    };
    if (p.accumulate) {  // The sums may have to come from beyond the L2 cache.
      SDC_UNROLL for (int row = 0; row < Rows; ++row) {
        SDC_UNROLL for (int i = 0; i < Vectors * kLanes; i += kLineFloats) __builtin_prefetch(result(row) + i);
      }
    }
    sum_tile<form, Rows, Vectors, Pairs>(p, first).write(result, p.accumulate);
  }
}

template <Form form, bool Pairs = false>
void multiply(const Product& product, Index rows, Index columns) {
  for_each_tile_shape({0, rows}, columns, [&](auto height, auto vectors, Span span) {
    multiply_tiles<form, height(), vectors(), Pairs>(product, span);
  });
}

}  // namespace sdc
