// The product of a direct convolution. Its rows are pixels, which may lie anywhere, and each step of its sum is one
// channel under one tap. Tables hold the offsets of both, so the same loop reads and writes every layout.
#pragma once

#include "../gemm.h"

namespace sdc::direct {

// Where a pixel lies in the source and in the result.
struct Pixel {
  Index source, result;
};

// Each run starts at `steps[run.a]` and at `weights[run.b]`.
struct PixelProduct {
  const float *source, *weights;
  float* result;
  Index columns;      // Of the result. Nothing beyond them is touched.
  const float* bias;  // What the sums are added to, or null for the result itself.
  float factor = 1;   // For sums of bfloat16 pairs, whose weights are not scaled.
  const Pixel* pixels = nullptr;
  const Index* steps = nullptr;
  // `steps[i + fetches]` is what to fetch during step i, counted from the next tile's first pixel.
  Index fetches = 0;
  const Run* runs = nullptr;
  Index run_count = 0;
};

// Writes the last vector of each row, of which only `count` lanes exist.
__attribute__((noinline)) inline void write_ends(const PixelProduct& p, const Pixel* pixels, const Vec* sums,
                                                 Index rows, Index lane) {
  const Index count = p.columns - lane;
  float* const result = p.result + lane;
  if (p.bias) {
    const Vec bias = load(p.bias + lane);
    for (Index row = 0; row < rows; ++row) write_first(result + pixels[row].result, sums[row] + bias, count);
    return;
  }
  Vec totals[kTileRows];  // All are read first: a load would wait for the masked store before it, which it overlaps.
  for (Index row = 0; row < rows; ++row) totals[row] = sums[row] + read_first(result + pixels[row].result, count);
  for (Index row = 0; row < rows; ++row) write_first(result + pixels[row].result, totals[row], count);
}

// `Sums` is a `Tile`, or `TwoSteps` if the steps of each run lie side by side in pairs.
template <int Rows, int Vectors, bool Pairs, class Sums>
__attribute__((noinline)) void multiply_pixels(const PixelProduct& p, Span span) {
  for (const Pixel* pixels = p.pixels + span.begin; pixels < p.pixels + span.end; pixels += Rows) {
    const float* rows[Rows];
    SDC_UNROLL for (int row = 0; row < Rows; ++row) rows[row] = opaque(p.source + pixels[row].source);
    const float* next = p.source + pixels[std::min<Index>(Rows, p.pixels + span.end - pixels - 1)].source;
    SDC_UNROLL for (int row = 0; row < Rows; ++row) {  // Results written in place may lie beyond the caches.
      const float* result = p.result + pixels[row].result;
      SDC_UNROLL for (int i = 0; i < Vectors * kLanes; i += kLineFloats) __builtin_prefetch(result + i);
    }
    Sums sums;
    for (const Run* run = p.runs; run < p.runs + p.run_count; ++run) {
      const Index *step = p.steps + run->a, *last = step + run->depth - 1;
      const float* b = p.weights + run->b;
      const auto at = [&](Index i) SDC_LAMBDA {
        return [&, offset = step[i]](int row) SDC_LAMBDA { return rows[row] + offset; };
      };
      SDC_ROLLED for (; step < last; step += 2, b += 2 * kPanel) {
        __builtin_prefetch(next + step[p.fetches]);
        if constexpr (std::is_same_v<Sums, Tile<Rows, Vectors, Pairs>>) {
          sums.add_step(at(0), b), sums.add_step(at(1), b + kPanel);
        } else {
          sums.add_steps(at(0), b);
        }
      }
      if (step == last) sums.add_step(at(0), b);
    }
    Tile<Rows, Vectors, Pairs> tile = sums.total();
    tile.check_overflow();
    SDC_UNROLL for (int i = 0; i < Rows * Vectors * Pairs; ++i) tile.sums[i / Vectors][i % Vectors] *= p.factor;
    SDC_UNROLL for (int v = 0; v < Vectors; ++v) {
      if (v == Vectors - 1 && p.columns < Vectors * kLanes) {
        Vec ends[Rows];
        SDC_UNROLL for (int row = 0; row < Rows; ++row) ends[row] = tile.sums[row][v];
        write_ends(p, pixels, ends, Rows, v * kLanes);
        break;
      }
      float* const result = p.result + v * kLanes;
      const float* const bias = p.bias ? p.bias + v * kLanes : nullptr;
      SDC_UNROLL for (int row = 0; row < Rows; ++row) {
        float* to = result + pixels[row].result;
        store(to, tile.sums[row][v] + load(bias ? bias : to));
      }
    }
  }
}

// A result of very few channels would leave most lanes idle. Then each step is instead a vector of source channels,
// which meets one vector of weights for each column, and the lanes are added up at the end.
constexpr int kDotColumns = kRegisters == 32 ? 4 : 3;

template <int Columns>
__attribute__((noinline)) void dot_pixels(const PixelProduct& p, Span span) {
  constexpr int kRows = Columns <= kDotColumns / 2 ? 8 : 4, kFolds = ceil_div(kRows * Columns, kLanes);
  for (Index first = span.begin; first < span.end; first += kRows) {
    const Pixel* pixels = p.pixels + first;
    const Index count = std::min<Index>(kRows, span.end - first);
    const float* rows[kRows];  // A short tile repeats its first pixel.
    SDC_UNROLL for (int row = 0; row < kRows; ++row) rows[row] =
        opaque(p.source + pixels[row < count ? row : 0].source);
    // Each step fetches its line of the same pixels of the next tile.
    const Index ahead = pixels[std::min<Index>(kRows, span.end - first - 1)].source - pixels[0].source;
    Vec sums[kFolds][kLanes] = {};
    for (const Run* run = p.runs; run < p.runs + p.run_count; ++run) {
      const float* b = p.weights + run->b;
      for (const Index *step = p.steps + run->a, *end = step + run->depth; step < end; ++step, b += Columns * kLanes) {
        SDC_UNROLL for (int row = 0; row < kRows; ++row) __builtin_prefetch(rows[row] + (*step + ahead));
        SDC_UNROLL for (int i = 0; i < kRows * Columns; ++i) {
          sums[i / kLanes][i % kLanes] += load(rows[i / Columns] + *step) * load(b + i % Columns * kLanes);
        }
      }
    }
    float totals[kFolds * kLanes];
    SDC_UNROLL for (int i = 0; i < kFolds; ++i) {
      store(totals + i * kLanes, fold_lanes(sums[i], [](Vec a, Vec b) SDC_LAMBDA { return a + b; }));
    }
    for (Index row = 0; row < count; ++row) {
      float* to = p.result + pixels[row].result;
      SDC_UNROLL for (int col = 0; col < Columns; ++col) to[col] =
          totals[row * Columns + col] + (p.bias ? p.bias : to)[col];
    }
  }
}

}  // namespace sdc::direct
