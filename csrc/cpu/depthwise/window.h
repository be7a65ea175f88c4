// The sliding window of the depthwise kernels. Every lane is another group, so nothing is broadcast or shuffled.
//
// Registers hold `Pixels` results of a row and `Taps` taps of a kernel row. Each source vector is loaded once and
// meets every tap that reaches it: results += tap * source, or for the weight gradient tap += result * source.
// Taps that fall on padding are skipped.
#pragma once

#include "prefetch.h"
#include "strips.h"

namespace sdc::sliding {

constexpr Index kMostRows = 14;  // Of a band.
constexpr int kTiny = 4;         // Rows this short have a window of their own.

// One row of results, as offsets from the first source and the first tap of a block.
struct Row {
  Index source, kernel, taps;
};

// A band of rows in one image, for all the blocks. Strides are in floats.
struct Band {
  const float* source;
  float *result, *kernels, *bias;
  const Row *rows, *rows_end;
  Index kernel_rows;  // The taps of all those rows together.
  const Pass* passes;
  Index blocks, overlap;
  Index source_block, result_block, kernel_block, bias_block;
  Index source_row, kernel_row;                 // From one kernel row to the next.
  Index result_row;                             // From one row of the band to the next.
  Index source_step, result_step, kernel_step;  // Along a row.
  bool streams;
  Prefetcher* prefetcher;
};

// What a whole strip has present, if it meets padding by half the kernel on its left, or on its right.
constexpr Present usual(int pixels, int taps, int stride, bool left, bool right) {
  const int sources = (pixels - 1) * stride + taps;
  return bits(left * (taps - 1) / 2, sources - right * std::max(taps / 2 - stride + 1, 0)) | bits(0, taps) << kTapBits;
}

// With one tap at a time, stride 1 stands for any. All passes have `Known` present, unless that is 0.
template <bool Gradient, int Pixels, int Taps, int Stride, Present Known>
class Window {
 public:
  // Takes each block in turn down the band, so that its kernels and sources stay in the L1 cache.
  __attribute__((noinline)) static void run(const Band& band, const Strip& strip) {
    const Band b = band;  // Local copies cannot alias the stores.
    const Index pixels = Known ? Pixels : strip.pixels, rows = b.rows_end - b.rows, first_result = strip.result;
    const Pass *const passes = b.passes + strip.first_pass, *const passes_end = b.passes + strip.end_pass;
    const Pass first = Known ? *passes : Pass{};
    Pacer<kFetched> pacer(b.prefetcher, pixels, rows, b.kernel_rows * (passes_end - passes));
    Vec halves[kHalves ? kMostRows : 1][Pixels];
    for (Index block = 0; block < b.blocks; ++block) {
      const Index early = block + 1 == b.blocks ? b.overlap : 0;
      const float* const sources = b.source + block * b.source_block - early + first.source;
      float* const kernels = b.kernels + block * b.kernel_block + first.kernel;
      float* const bias = b.bias + block * b.bias_block;
      float* result = b.result + block * b.result_block - early + first_result;
      Vec(*half)[Pixels] = halves;
      pacer.start_band();
      for (const Row* r = b.rows; r < b.rows_end; ++r, result += b.result_row, half += kHalves) {
        const auto for_each_result = [&](auto f) SDC_LAMBDA { along(result, b.result_step, pixels, f); };
        pacer.start_row();
        Results results = {};
        if constexpr (Gradient) {
          for_each_result([&](int i, float* at) SDC_LAMBDA { results[0][i] = load(at); });
          store(bias, load(bias) + sum(results[0]));
          // Whatever its size, the input has left the caches since the forward pass. Each row fetches the next one's.
          if (!b.prefetcher) prefetch_row(sources + r->source + r->taps * b.source_row, b.source_step);
        } else {
          SDC_UNROLL for (int i = 0; i < Pixels; ++i) results[0][i] = load(bias);
        }
        if (__builtin_expect(r->taps > 0, 1)) {
          add_passes(results, b, passes, passes_end, sources + r->source, kernels + r->kernel, r->taps, pacer);
        }
        if constexpr (Gradient) continue;
        join(results);
        if (!kCanStream || !b.streams) {
          for_each_result([&](int i, float* at) SDC_LAMBDA { store(at, results[0][i]); });
        } else if (kHalves && block % 2 == 0) {
          SDC_UNROLL for (int i = 0; i < Pixels; ++i) half[0][i] = results[0][i];
        } else {
          for_each_result([&](int i, float* at) SDC_LAMBDA {
            if (kHalves) stream(at - kLanes, half[0][i]);
            stream(at, results[0][i]);
          });
        }
      }
    }
  }

 private:
  static constexpr int kSources = (Pixels - 1) * Stride + Taps;
  static constexpr Present kAll = usual(Pixels, Taps, Stride, false, false);
  // The lines that a kernel row prefetches: enough for the sources and the results of a square window.
  static constexpr int kFetched =
      Taps == 1 ? 4 : ceil_div((Stride * Stride + 1) * Pixels * kLanes, (Taps * kLineFloats));
  // Only whole lines may be streamed. If a vector is half of one, an even block's results wait for the next block's.
  static constexpr bool kHalves = kCanStream && !Gradient && kLanes < kLineFloats;

  // Fewer than eight sums leave the multipliers waiting. So if registers allow, odd taps have sums of their own, and
  // otherwise a result's last two taps do, which takes only one register for the whole row.
  static constexpr bool kWaits = !Gradient && Pixels < 8 && Taps > 3;
  static constexpr int kSums = kWaits && 2 * Pixels + Taps < kRegisters ? 2 : 1;
  static constexpr bool has_tail(Present known, int pixel) {
    return kWaits && kSums == 1 && Stride == 1 && (known >> (pixel + Taps - 2) & 3) == 3;
  }
  using Results = Vec[kSums][Pixels];

  // Calls `f(i, address)` for each result of the strip.
  template <class F>
  static SDC_INLINE void along(float* at, Index step, Index pixels, F f) {
    if (!Known) pixels = opaque(pixels);
    SDC_UNROLL for (int i = 0; i < Pixels; ++i, at = opaque(at + step)) {
      if (__builtin_expect(i == pixels, 0)) break;
      f(i, at);
    }
  }

  static SDC_INLINE void prefetch_row(const float* source, Index step) {
    SDC_UNROLL for (int i = 0; i < kSources; ++i, source = opaque(source + step)) __builtin_prefetch(source);
  }

  static SDC_INLINE Vec sum(const Vec (&values)[Pixels]) {
    Vec sums[2] = {values[0], values[1]};
    SDC_UNROLL for (int i = 2; i < Pixels; ++i) sums[i % 2] += values[i];
    return sums[0] + sums[1];
  }

  // Leaves the whole of each result in its first sum.
  static SDC_INLINE void join(Results& results) {
    SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
      SDC_UNROLL for (int j = 1; j < kSums; ++j) results[0][i] += std::exchange(results[j][i], Vec{});
    }
  }

  // All the passes of one row of results, which has `rows` kernel rows. With `Known`, the addresses are those of the
  // first pass already, which is most often the only one.
  static SDC_INLINE void add_passes(Results& results, const Band& b, const Pass* pass, const Pass* end,
                                    const float* source, float* kernel, Index rows, Pacer<kFetched>& pacer) {
    if constexpr (Known != 0) {
      while (true) {
        add_pass<Known>(results, b, source, kernel, rows, Known, pacer);
        if (__builtin_expect(++pass == end, 1)) return;
        source += pass->source - pass[-1].source, kernel += pass->kernel - pass[-1].kernel;
      }
    } else {
      float earlier[Pixels * kLanes];  // What has been set aside from a long sum.
      bool has_earlier = false;
      for (Index terms = 0; pass < end; ++pass) {
        if (Taps != kNarrowTaps && Pixels != kTiny && pass->present == kAll) {
          add_pass<kAll>(results, b, source + pass->source, kernel + pass->kernel, rows, kAll, pacer);
        } else {
          add_pass<0>(results, b, source + pass->source, kernel + pass->kernel, rows, pass->present, pacer);
        }
        if (Gradient || __builtin_expect((terms += rows * Taps) < kTermsPerSum, 1)) continue;
        if (!has_earlier) std::fill_n(earlier, Pixels * kLanes, 0.0f);
        join(results);
        SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
          store(earlier + i * kLanes, load(earlier + i * kLanes) + std::exchange(results[0][i], Vec{}));
        }
        terms = 0, has_earlier = true;
      }
      if (__builtin_expect(has_earlier, 0)) {
        SDC_UNROLL for (int i = 0; i < Pixels; ++i) results[0][i] += load(earlier + i * kLanes);
      }
    }
  }

  // `Sure` is what is present, unless it is 0.
  template <Present Sure>
  static SDC_INLINE void add_pass(Results& results, const Band& b, const float* source, float* kernel, Index rows,
                                  Present present, Pacer<kFetched>& pacer) {
    do {
      pacer.step();
      row<Sure>(results, source, b.source_step, kernel, b.kernel_step, present);
    } while (source += b.source_row, kernel += b.kernel_row, --rows);
  }

  // One kernel row.
  template <Present Sure>
  static SDC_INLINE void row(Results& results, const float* source, Index source_step, float* kernel, Index kernel_step,
                             Present present) {
    const auto has = [&](int bit) SDC_LAMBDA { return __builtin_expect((Sure ? Sure : present) >> bit & 1, 1); };
    if (!Sure) present = opaque(present);
    if constexpr (Taps == kNarrowTaps) return narrow_row(results, source, source_step, kernel, kernel_step, has);
    Vec held[Taps] = {}, tail = {};
    if constexpr (!Gradient) {
      SDC_UNROLL for (int t = 0; t < Taps; ++t, kernel = opaque(kernel + kernel_step)) {
        if (t == 0 || has(kTapBits + t)) held[t] = load(kernel);
      }
    }
    SDC_UNROLL for (int s = 0; s < kSources; ++s, source = opaque(source + source_step)) {
      if (!has(s)) continue;
      const Vec value = Taps > 1 ? in_register(load(source)) : load(source);
      SDC_UNROLL for (int t = Taps - 1; t >= 0; --t) {
        const int i = (s - t) / Stride;
        if (s < t || (s - t) % Stride || i >= Pixels) continue;
        if constexpr (Gradient) {
          held[t] += results[0][i] * value;
        } else if (t == Taps - 2 && has_tail(Sure, i)) {
          tail = held[t] * value;
        } else if (t == Taps - 1 && has_tail(Sure, i)) {
          results[0][i] += tail + held[t] * value;
        } else {
          results[t % kSums][i] += held[t] * value;
        }
      }
    }
    if constexpr (Gradient) {
      SDC_UNROLL for (int t = 0; t < Taps; ++t, kernel = opaque(kernel + kernel_step)) {
        if (t == 0 || has(kTapBits + t)) store(kernel, load(kernel) + held[t]);
      }
    }
  }

  // Here the sources are held, and the taps pass by.
  template <class Has>
  static SDC_INLINE void narrow_row(Results& results, const float* source, Index source_step, float* kernel,
                                    Index kernel_step, Has has) {
    Vec held[kNarrow] = {};
    source += (kNarrow - 1) * source_step;
    SDC_UNROLL for (int s = 0; s < kNarrow; ++s, source = opaque(source + source_step)) {
      if (has(kNarrow - 1 + s)) held[s] = load(source);
    }
    SDC_UNROLL for (int t = 0; t < Taps; ++t, kernel = opaque(kernel + kernel_step)) {
      if (!has(kTapBits + t)) continue;
      Vec tap = Gradient ? Vec{} : in_register(load(kernel));
      SDC_UNROLL for (int i = 0; i < Pixels; ++i) {
        const int s = i + t - (kNarrow - 1);
        if (s < 0 || s >= kNarrow) continue;
        if constexpr (Gradient) {
          tap += results[0][i] * held[s];
        } else {
          results[t % kSums][i] += tap * held[s];
        }
      }
      if constexpr (Gradient) store(kernel, load(kernel) + tap);
    }
  }
};

// Takes a strip down a band. Whole strips, and those at the usual borders of padding by half the kernel, have code of
// their own with no branches.
template <bool Gradient, int Pixels, int Taps, int Stride>
void run_window(const Band& band, const Strip& strip) {
  const auto runs = [&](auto pixels, auto left, auto right) {
    constexpr Present kKnown = usual(pixels(), Taps, Stride, left(), right());
    const bool fits = strip.pixels == pixels() && strip.uniform == kKnown;
    if (fits) Window<Gradient, pixels(), Taps, Stride, kKnown>::run(band, strip);
    return fits;
  };
  constexpr std::integral_constant<int, Pixels> whole;
  constexpr std::true_type padded;
  constexpr std::false_type inside;
  // Kernels that are rare, or long enough to hide the branches, are not worth the time to compile such code.
  if constexpr (Taps != 4 && (Taps != 7 || Stride == 1) && (Taps != 2 || !Gradient)) {
    if (runs(whole, padded, padded)) return;
    if constexpr (Pixels > kTiny && Taps != kNarrowTaps) {
      if (runs(whole, inside, inside) || runs(whole, padded, inside) || runs(whole, inside, padded)) return;
    }
  }
  // Maps of three and of two columns.
  if constexpr (Pixels == kTiny && (Taps == 3 || Taps == 5)) {
    if (runs(std::integral_constant<int, 3>{}, padded, padded)) return;
  }
  if constexpr (Pixels == kTiny && Taps == 3) {
    if (runs(std::integral_constant<int, 2>{}, padded, padded)) return;
  }
  // The rest of a row may fit a smaller window.
  if constexpr (Pixels > kTiny && Taps != kNarrowTaps && Stride == 1) {
    constexpr int kFewer = Pixels > 8 ? 7 : kTiny;
    if (strip.pixels <= kFewer) return run_window<Gradient, kFewer, Taps, 1>(band, strip);
  }
  Window<Gradient, Pixels, Taps, Stride, 0>::run(band, strip);
}

}  // namespace sdc::sliding
