// The sliding window of the depthwise kernels. Every lane is another group, so nothing is broadcast or shuffled.
//
// Registers hold `Pixels` results of a row and `Taps` taps of a kernel row. Each source vector is loaded once and
// meets every tap that reaches it: results += tap * source, or for the weight gradient tap += result * source.
// Taps that fall on padding are skipped.
#pragma once

#include "../core/pack.h"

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

// Hides a value from the optimiser, which would otherwise precompute all that follows from it and spill the lot.
template <class T>
SDC_INLINE void opaque(T& value) {
  asm volatile("" : "+r"(value));
}

// Maps that are used in place come from memory, so each block fetches a part of the strip one row below: its share
// in address order if the blocks cover most of a pixel, and else its own lines.
template <int Pixels>
SDC_INLINE void prefetch(const Maps& maps, Index blocks, const float* strip, Index block) {
  if (maps.block != kLanes) return;
  if (4 * blocks * kLanes > 3 * maps.pixel) return prefetch_share<Pixels>(strip, block);
  if (block * kLanes % kLineFloats) return;
  strip += block * kLanes;
  SDC_UNROLL for (int i = 0; i < Pixels; ++i, strip += maps.pixel, opaque(strip)) __builtin_prefetch(strip);
}

// Some taps of each kernel row, on one plane.
struct Pass {
  Index source, kernel;
  unsigned present;  // A bit for each source that is no padding, and from kTapBits up for each tap that exists.
};
constexpr int kTapBits = 24;

// Up to `Pixels` results, and their passes. Every row of results has the same strips.
struct Strip {
  Index source, result, pixels, first_pass, end_pass;
};

struct Strips {
  std::vector<Strip> strips;
  std::vector<Pass> passes;

  // Sources are counted in steps of one pixel if `dense`, and else of one stride.
  void cut(const Slide& s, Index most_pixels, Index most_taps, bool dense) {
    strips.clear();
    passes.clear();
    const Span bounds = s.source.rect.cols;
    const Phase& across = s.across;
    for (Index x = 0; x < across.count; x += most_pixels) {
      const Index pixels = std::min(most_pixels, across.count - x), span = (pixels - 1) * across.stride;
      const Span taps = across.taps_within(x, {bounds.begin - span, bounds.end});
      const Index first_pass = passes.size();
      for (Index tap = taps.begin; tap < taps.end; tap += most_taps) {
        const Index held = std::min(most_taps, taps.end - tap), left = across.source(x, tap);
        const Span inside = dense ? reach(left, 1, span + held, bounds) : reach(left, across.stride, pixels, bounds);
        const unsigned present = ((1u << inside.end) - (1u << inside.begin)) | ((1u << held) - 1) << kTapBits;
        for (Index plane = 0; plane < s.planes; ++plane) {
          passes.push_back({plane * s.source_plane + (left - bounds.begin) * s.source.pixel,
                            plane * s.kernel_plane + across.tap[tap] * kLanes, present});
        }
      }
      strips.push_back({(across.source(x, across.taps / 2) - bounds.begin) * s.source.pixel,
                        (across.out[x] - s.result.rect.cols.begin) * s.result.pixel, pixels, first_pass,
                        static_cast<Index>(passes.size())});
    }
  }
};

// Stride 0 stands for any stride, with one tap at a time.
template <bool Gradient, int Pixels, int Taps, int Stride>
struct Window {
  static constexpr int kStep = Stride ? Stride : 1;
  static constexpr int kSources = (Pixels - 1) * kStep + Taps;
  static constexpr unsigned kAllPresent = ((1u << kSources) - 1) | ((1u << Taps) - 1) << kTapBits;

  // The usual borders, of padding by half the kernel, have code of their own with no branches.
  static constexpr bool kBorders = Taps % 2 == 1 && Taps > 1;
  static constexpr unsigned kLeft = kAllPresent & ~((1u << Taps / 2) - 1);
  static constexpr unsigned kRight = kAllPresent & ~((1u << kSources) - (1u << (kSources - Taps / 2 + kStep - 1)));

  // One kernel row. What is present is `Known`, unless that is 0.
  template <unsigned Known>
  static SDC_INLINE void row(Vec (&results)[Pixels], const float* source, Index source_step, float* kernel,
                             Index kernel_step, unsigned present) {
    const auto has = [&](int bit) SDC_LAMBDA { return __builtin_expect((Known ? Known : present) >> bit & 1, 1); };
    if (!Known) opaque(present);
    Vec held[Taps] = {};
    if constexpr (!Gradient) {
      SDC_UNROLL for (int t = 0; t < Taps; ++t, kernel += kernel_step, opaque(kernel)) {
        if (t == 0 || has(kTapBits + t)) held[t] = load(kernel);
      }
    }
    SDC_UNROLL for (int s = 0; s < kSources; ++s, source += source_step, opaque(source)) {
      if (!has(s)) continue;
      const Vec value = load(source);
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
        if (t == 0 || has(kTapBits + t)) store(kernel + t * kLanes, load(kernel + t * kLanes) + held[t]);
      }
    }
  }

  __attribute__((noinline)) static void run(const Slide& slide) {
    const Slide s = slide;
    thread_local Strips reused;
    Strips& table = reused;
    table.cut(slide, Pixels, Taps, Stride != 0);
    const Pass* const passes = table.passes.data();
    const Index source_step = s.source.pixel * (Stride ? 1 : s.across.stride);
    const Index source_row = s.source.row * s.down.dilation, result_step = s.result.pixel * s.across.out.step;
    const Index kernel_step = s.across.tap.step * kLanes, kernel_row = s.down.tap.step * s.kernel_row;
    // The phases of a strided input gradient interleave, and each prefetches another part of their strip.
    const Index skew = s.across.out.first % s.across.out.step * (Pixels - 1) * s.result.pixel;
    for (Index y = 0; y < s.down.count; ++y) {
      const Span live = s.down.taps_within(y, s.source.rect.rows);
      const Index rows = live.size();
      for (const Strip strip : table.strips) {
        const float* source = s.source.at(s.down.source(y, live.begin), s.source.rect.cols.begin);
        float* result = s.result.at(s.down.out[y], s.result.rect.cols.begin) + strip.result;
        float* kernels = s.kernels + s.down.tap[live.begin] * s.kernel_row;
        float* bias = s.bias;
        const float* next_source = source + rows * source_row + strip.source;
        const float* next_result = result + s.result.row * s.down.out.step + skew;
        const Pass* const end = passes + (rows ? strip.end_pass : strip.first_pass);
        for (Index b = 0; b < s.blocks; ++b) {
          SDC_UNROLL for (int i = 0; i < kStep; ++i) {
            prefetch<Pixels * kStep>(s.source, s.blocks, next_source + i * source_row, b);
          }
          prefetch<Pixels>(s.result, s.blocks, next_result, b);
          Vec results[Pixels] = {};
          const auto for_each_result = [&](auto f) SDC_LAMBDA {
            float* at = result;
            Index pixels = strip.pixels;
            opaque(pixels);
            SDC_UNROLL for (int i = 0; i < Pixels; ++i, at += result_step, opaque(at)) {
              if (__builtin_expect(i == pixels, 0)) break;
              f(results[i], at);
            }
          };
          if constexpr (Gradient) {
            for_each_result([](Vec& value, float* at) SDC_LAMBDA { value = load(at); });
            Vec sum = results[0];
            SDC_UNROLL for (int i = 1; i < Pixels; ++i) sum += results[i];
            store(bias, load(bias) + sum);
          } else {
            SDC_UNROLL for (int i = 0; i < Pixels; ++i) results[i] = load(bias);
          }
          for (const Pass* pass = passes + strip.first_pass; pass < end; ++pass) {
            const float* from = source + pass->source;
            float* kernel = kernels + pass->kernel;
            const unsigned present = pass->present;
            const auto all_rows = [&](auto known) SDC_LAMBDA {
              Index left = rows;
              do row<known()>(results, from, source_step, kernel, kernel_step, present);
              while (from += source_row, kernel += kernel_row, --left);
            };
            if constexpr (kBorders) {
              with_constant<kAllPresent, kLeft, kRight, kLeft & kRight, 0>(present, all_rows);
            } else {
              with_constant<kAllPresent, 0>(present, all_rows);
            }
          }
          if constexpr (!Gradient) for_each_result([](Vec& value, float* at) SDC_LAMBDA { store(at, value); });
          result += s.result.block, source += s.source.block, kernels += s.kernel_block, bias += s.bias_block;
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
  with_constant<4, 7, 8>(s.across.count <= 4                                          ? 4
                         : ceil_div(s.across.count, 7) == ceil_div(s.across.count, 8) ? 7
                                                                                      : 8,
                         [&](auto pixels) {
                           if (stride > 2 || (s.across.dilation > 1 && s.across.taps > 1))
                             return Window<Gradient, pixels(), 1, 0>::run(s);
                           with_constant<1, 2, 3, 4, 5, 7>(sliding::taps_held(s.across.taps), [&](auto taps) {
                             if (stride == 1) return Window<Gradient, decltype(pixels)::value, taps(), 1>::run(s);
                             Window<Gradient, decltype(pixels)::value, taps(), 2>::run(s);
                           });
                         });
}

}  // namespace sdc
