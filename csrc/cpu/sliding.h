// The sliding window of the depthwise kernels. Every lane is another group, so nothing is broadcast or shuffled.
//
// Registers hold `Pixels` results of a row and `Taps` taps of a kernel row. Each source vector is loaded once and
// meets every tap that reaches it: results += tap * source, or for the weight gradient tap += result * source.
// Taps that fall on padding are skipped.
#pragma once

#include "maps.h"

namespace sdc {

struct Slide {
  Phase down, across;
  Maps source, result;  // For the weight gradient, `result` is the output gradient and is only read.
  Index blocks;
  Index planes, source_plane;  // The channels of a group that are summed over, and their stride.
  float* kernels;              // As [block][plane][row][column][kLanes].
  Index kernel_block, kernel_plane, kernel_row;
  float* bias;  // A vector for each block: the start of each result, or the sum of the output gradient.
  Index bias_block;
};

namespace sliding {

// Stride 0 stands for any stride, with one tap at a time.
template <bool Gradient, int Pixels, int Taps, int Stride>
struct Window {
  static constexpr int kStep = Stride ? Stride : 1;
  static constexpr int kSources = (Pixels - 1) * kStep + Taps;

  // One kernel row. With `Edge`, only the sources in the bit set `inside` and the first `taps` taps exist.
  template <bool Edge>
  static SDC_INLINE void row(Vec (&results)[Pixels], const float* source, Index source_step, float* kernel,
                             Index kernel_step, unsigned inside, Index taps) {
    Vec held[Taps];
    SDC_UNROLL for (int t = 0; t < Taps; ++t) {
      held[t] = Gradient || (Edge && t >= taps) ? Vec{} : load(kernel + t * kernel_step);
    }
    SDC_UNROLL for (int s = 0; s < kSources; ++s, source += source_step) {
      if (Edge && !(inside >> s & 1)) continue;
      Vec value = load(source);
#if defined(__AVX2__) && !defined(SDC_LANES)
      asm("" : "+v"(value));  // Or the compiler loads it again for each multiplication.
#endif
      SDC_UNROLL for (int t = 0; t < Taps; ++t) {
        if (s < t || (s - t) % kStep || (s - t) / kStep >= Pixels) continue;
        if constexpr (Gradient) {
          held[t] += results[(s - t) / kStep] * value;
        } else {
          results[(s - t) / kStep] += held[t] * value;
        }
      }
    }
    if constexpr (Gradient) {
      SDC_UNROLL for (int t = 0; t < Taps; ++t) {
        if (!Edge || t < taps) store(kernel + t * kernel_step, load(kernel + t * kernel_step) + held[t]);
      }
    }
  }

  __attribute__((noinline)) static void run(const Slide& slide) {
    const Slide s = slide;
    const Index source_step = s.source.pixel * (Stride ? 1 : s.across.stride);
    const Index source_row = s.source.row * s.down.dilation, result_step = s.result.pixel * s.across.out.step;
    const Index kernel_step = s.across.tap.step * kLanes, kernel_row = s.down.tap.step * s.kernel_row;
    for (Index y = 0; y < s.down.count; ++y) {
      const Span rows = s.down.taps_within(y, s.source.rect.rows);
      float* const first_kernel = s.kernels + s.down.tap[rows.begin] * s.kernel_row + s.across.tap.first * kLanes;
      for (Index x = 0; x < s.across.count; x += Pixels) {
        const Index pixels = std::min<Index>(Pixels, s.across.count - x);
        const Index left = s.across.source(x, 0), span = (pixels - 1) * s.across.stride;
        const Span cols = reach(left, s.across.dilation, s.across.taps, {s.source.rect.cols.begin - span, s.source.rect.cols.end});
        float* result = s.result.at(s.down.out[y], s.across.out[x]);
        const float* source = s.source.at(s.down.source(y, rows.begin), left);
        for (Index b = 0; b < s.blocks; ++b, result += s.result.block, source += s.source.block) {
          Vec results[Pixels];
          Vec bias = load(s.bias + b * s.bias_block);
          SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
            results[i] = !Gradient ? bias : i < pixels ? load(result + i * result_step) : Vec{};
          }
          if constexpr (Gradient) {
            Vec sum = results[0];
            SDC_UNROLL for (int i = 1; i < Pixels; ++i) sum += results[i];
            store(s.bias + b * s.bias_block, bias + sum);
          }
          for (Index col = cols.begin; col < cols.end; col += Taps) {
            const Index taps = s.across.taps - col, shift = col * s.across.dilation;
            const Span inside = reach(left + shift, Stride ? 1 : s.across.stride, (pixels - 1) * kStep + Taps, s.source.rect.cols);
            const unsigned mask = (1u << inside.end) - (1u << inside.begin);
            for (Index plane = 0; plane < s.planes; ++plane) {
              const float* from = source + plane * s.source_plane + shift * s.source.pixel;
              float* kernel = first_kernel + b * s.kernel_block + plane * s.kernel_plane + col * kernel_step;
              if (mask == (1u << kSources) - 1 && taps >= Taps) {
                for (Index i = rows.begin; i < rows.end; ++i, from += source_row, kernel += kernel_row) {
                  row<false>(results, from, source_step, kernel, kernel_step, mask, taps);
                }
              } else {
                for (Index i = rows.begin; i < rows.end; ++i, from += source_row, kernel += kernel_row) {
                  row<true>(results, from, source_step, kernel, kernel_step, mask, taps);
                }
              }
            }
          }
          if constexpr (!Gradient) {
            SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
              if (i < pixels) store(result + i * result_step, results[i]);
            }
          }
        }
      }
    }
  }
};

// How many taps to hold: what wastes least on this many, counting the loads that each further pass repeats.
inline Index taps_held(Index taps) {
  const auto cost = [&](Index held) { return ceil_div(taps, held) * (2 * held + 1); };
  return std::min<Index>({1, 2, 3, 4, 5, 7}, [&](Index a, Index b) { return cost(a) < cost(b); });
}

}  // namespace sliding

template <bool Gradient>
void slide(const Slide& s) {
  using sliding::Window;
  const Index stride = s.across.stride;
  // Seven pixels divide the maps of ImageNet models; eight keep both multipliers busy.
  with_constant<7, 8>(ceil_div(s.across.count, 7) == ceil_div(s.across.count, 8) ? 7 : 8, [&](auto pixels) {
    if (stride > 2 || (s.across.dilation > 1 && s.across.taps > 1)) return Window<Gradient, pixels(), 1, 0>::run(s);
    with_constant<1, 2, 3, 4, 5, 7>(sliding::taps_held(s.across.taps), [&](auto taps) {
      if (stride == 1) return Window<Gradient, decltype(pixels)::value, taps(), 1>::run(s);
      Window<Gradient, decltype(pixels)::value, taps(), 2>::run(s);
    });
  });
}

}  // namespace sdc
