// The part of a product that stays in registers: a tile of up to kTileRows rows by one panel of kPanel columns. Each
// step broadcasts one number for each row and multiplies it with one row of the panel. With `Pairs`, each number
// is two of bfloat16.
#pragma once

#include "../core/geometry.h"
#include "../core/pairs.h"

namespace sdc {

// Two vectors wide: the narrowest tile that is not bound by loads, and so the finest skipping of filters.
constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;

template <int Rows, int Vectors, bool Pairs>
struct Tile {
  Vec sums[Rows][Vectors] = {};

  // `a(row)` is the address of the number to broadcast.
  template <class A>
  SDC_INLINE void add_step(A a, const float* b) {
    Vec columns[Vectors];
    SDC_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(b + v * kLanes);
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec factor = splat(*a(row));
      SDC_UNROLL for (int v = 0; v < Vectors; ++v) add_product<Pairs>(sums[row][v], factor, columns[v]);
    }
  }

  SDC_INLINE const Tile& total() const { return *this; }

  // Does for pairs what the processor does for float32.
  SDC_INLINE void check_overflow() const {
    if (!Pairs) return;
    Vec totals[Vectors] = {};
    SDC_UNROLL for (int i = 0; i < Rows * Vectors; ++i) totals[i % Vectors] += sums[i / Vectors][i % Vectors];
    flag_overflow(Vectors == 1 ? totals[0] : totals[0] + totals[Vectors - 1]);
  }

  // `c(row)` is where that row goes. Overwriting covers the whole panel, even if half of it was skipped.
  template <class C>
  SDC_INLINE void write(C c, bool accumulate) const {
    check_overflow();
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {
      float* to = c(row);
      SDC_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(to + v * kLanes, accumulate ? sums[row][v] + load(to + v * kLanes) : sums[row][v]);
      }
      if (Vectors == 1 && !accumulate) store(to + kLanes, Vec{});
    }
  }
};

// A tile of one vector loads a number for every multiplication, which is more than the processor can supply. The next
// two load two adjacent numbers at once, into alternate lanes, and sort the lanes out at the end.
//
// Here they are two steps of a row. With only `Half` a vector of columns, that halves the multiplications too.
template <int Rows, bool Pairs, bool Half = false>
class TwoSteps {
 public:
  // `a(row)` is the address of the first step's number.
  template <class A>
  SDC_INLINE void add_steps(A a, const float* b) {
    add([&](int row) SDC_LAMBDA { return splat_pair(a(row)); }, load(b), load(b + kPanel));
  }

  template <class A>
  SDC_INLINE void add_step(A a, const float* b) {
    add([&](int row) SDC_LAMBDA { return splat(*a(row)); }, load(b), Vec{});
  }

  SDC_INLINE Tile<Rows, 1, Pairs> total() const {
    using Even = std::conditional_t<Half, EverySecond<0>, WithinQuads<0, 2, 4, 6>>;
    using Odd = std::conditional_t<Half, EverySecond<1>, WithinQuads<1, 3, 5, 7>>;
    Tile<Rows, 1, Pairs> tile;
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {
      tile.sums[row][0] = shuffle<Even>(low_[row], high_[row]) + shuffle<Odd>(low_[row], high_[row]);
    }
    return tile;
  }

 private:
  struct InTurns {
    static constexpr int of(int lane) { return lane / 2 + lane % 2 * kLanes; }
  };
  template <int First>
  struct EverySecond {
    static constexpr int of(int lane) { return 2 * lane + First; }
  };

  template <class A>
  SDC_INLINE void add(A a, Vec first, Vec second) {
    const Vec low = shuffle<std::conditional_t<Half, InTurns, WithinQuads<0, 4, 1, 5>>>(first, second);
    const Vec high = shuffle<WithinQuads<2, 6, 3, 7>>(first, second);
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec factors = a(row);
      add_product<Pairs>(low_[row], factors, low);
      if (!Half) add_product<Pairs>(high_[row], factors, high);
    }
  }

  Vec low_[Rows] = {}, high_[Rows] = {};
};

// Here they are two rows of a step. Steps take turns between two sets of sums, so that neither waits for its last
// addition.
template <int Rows, bool Pairs>
class TwoRows {
 public:
  // `a` is the address of the first row's number.
  SDC_INLINE void add_step(int turn, const float* a, const float* b) {
    const Vec columns = load(b);
    const Vec even = shuffle<WithinQuads<0, 0, 2, 2>>(columns, columns),
              odd = shuffle<WithinQuads<1, 1, 3, 3>>(columns, columns);
    SDC_UNROLL for (int row = 0; row + 1 < Rows; row += 2) {
      const Vec factors = splat_pair(a + row);
      add_product<Pairs>(sums_[turn][row], factors, even), add_product<Pairs>(sums_[turn][row + 1], factors, odd);
    }
    if (Rows % 2) add_product<Pairs>(sums_[turn][Rows - 1], splat(a[Rows - 1]), columns);
  }

  SDC_INLINE Tile<Rows, 1, Pairs> total() const {
    Tile<Rows, 1, Pairs> tile;
    SDC_UNROLL for (int row = 0; row < Rows; ++row) tile.sums[row][0] = sums_[0][row] + sums_[1][row];
    SDC_UNROLL for (int row = 0; row + 1 < Rows; row += 2) {
      const Vec even = tile.sums[row][0], odd = tile.sums[row + 1][0];
      tile.sums[row][0] = shuffle<WithinQuads<0, 4, 2, 6>>(even, odd);
      tile.sums[row + 1][0] = shuffle<WithinQuads<1, 5, 3, 7>>(even, odd);
    }
    return tile;
  }

 private:
  Vec sums_[2][Rows] = {};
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

}  // namespace sdc
