// Depthwise windows of up to 3x3 taps, which have so little arithmetic that memory sets their pace.
//
// One block of channels walks along a band of rows, a column at a time. Registers hold the whole kernel and the few
// columns of results that are under way, so each source is loaded once for the band, in its own dtype. The backward
// pass makes both gradients of a band before it moves on.
#pragma once

#include "../core/problem.h"
#include "prefetch.h"

namespace sdc {

// The outputs that lie a dilation apart, and the inputs that they read, form maps of their own with no dilation.
// With a dilation, the stride must be 1.
struct Residue {
  Axis axis;
  Steps outputs, inputs;

  Residue(const Axis& dilated, Index first_output) : axis(dilated), outputs{first_output, dilated.dilation} {
    const Index step = axis.dilation, reach = first_output - axis.padding;
    inputs = {(reach % step + step) % step, step};
    axis.in = ceil_div(axis.in - inputs.first, step), axis.out = ceil_div(axis.out - first_output, step);
    axis.padding = (inputs.first - reach) / step, axis.dilation = 1;
  }
};

// The indices of those rows and columns that lie in the rectangle. Each sequence starts within its first step.
inline Rect thinned_rect(Rect rect, Steps rows, Steps cols) {
  const auto thin = [](Span span, Steps steps) {
    return Span{ceil_div(span.begin - steps.first, steps.step), ceil_div(span.end - steps.first, steps.step)};
  };
  return {thin(rect.rows, rows), thin(rect.cols, cols)};
}

// A rectangle of maps in the kernels' layout, but of any dtype. Strides are in bytes.
struct Pixels {
  char* data = nullptr;
  Rect rect{};
  Index image = 0, row = 0, pixel = 0, block = 0;
  Index lanes = kLanes;  // Of a block. Fewer need `kCanMask`.

  Pixels() = default;
  Pixels(const Maps& maps, Index image_floats)
      : data(reinterpret_cast<char*>(maps.data)),
        rect(maps.rect),
        image(image_floats * sizeof(float)),
        row(maps.row * sizeof(float)),
        pixel(maps.pixel * sizeof(float)),
        block(maps.block * sizeof(float)) {}
  Pixels(const View& view, Index first_image, Channels channels)
      : data(view.at(first_image * view.image + channels.first)),
        rect(view.bounds()),
        image(view.image * view.element_bytes()),
        row(view.row * view.element_bytes()),
        pixel(view.pixel * view.element_bytes()),
        block(kLanes * view.element_bytes()),
        lanes(std::min<Index>(channels.count, kLanes)) {}

  char* at(Index y, Index x) const { return data + (y - rect.rows.begin) * row + (x - rect.cols.begin) * pixel; }

  Pixels thinned(Steps rows, Steps cols) const {
    Pixels thin = *this;
    thin.rect = thinned_rect(rect, rows, cols);
    if (data) thin.data = at(rows[thin.rect.rows.begin], cols[thin.rect.cols.begin]);
    thin.row *= rows.step, thin.pixel *= cols.step;
    return thin;
  }
};

struct Walk {
  Axis down, across;  // Their kernel is the window.
  Dtype dtype = Dtype::kFloat32;
  Pixels x, y, dx;
  Rect outputs{}, inputs{};  // What is computed: of `y` or the weight gradient, and of `dx`.
  Index images = 1, blocks = 0;
  Index overlap = 0;                                 // The last block starts this many lanes early in the maps.
  const float* weights = nullptr;                    // The window's first tap in the first block.
  float* gradients = nullptr;                        // The same for their sums, if they are wanted.
  Index kernel_block = 0, kernel_row = 0, bias = 0;  // The bias lies this far from the first tap.
  const std::int32_t* radii = nullptr;               // Of each lane, for float16 only: see `must_drop_lanes`.
  bool streams = false;                              // The results bypass the caches.
  Prefetcher* prefetcher = nullptr;                  // Advances by one for each vector of results.
  bool fetches = false;                              // Each band is queued there while the one before is computed.
};

// With 16 registers a band's sums spill, and only the conversion that is saved makes up for that.
constexpr bool kWalksFloats = kRegisters >= 32;

// Whether the kernels below take the layer's window of this radius. They multiply nine taps on whole bands, which for
// the smallest windows and maps pays only if it saves converting the maps in a copy.
inline bool can_walk(const Problem& p, Index radius, Dtype maps) {
  const bool converts = maps != Dtype::kFloat32;
  const auto fits = [&](const Axis& a) {
    const Index dilation = a.kernel > 1 ? a.dilation : 1;
    const Index least_size = converts ? 2 : 5;
    return a.window(radius).size() <= 3 && a.stride == p.down.stride && a.stride <= (dilation > 1 ? 1 : 2) &&
           a.in >= least_size * dilation;
  };
  if (!converts && !kWalksFloats) return false;
  return p.group_channels * p.group_filters == 1 && fits(p.down) && fits(p.across) &&
         (converts || p.live_taps(radius) >= 4);
}

namespace walking {

constexpr int kSide = 3, kTaps = kSide * kSide;

// What one block passes in some maps: the rows from `top`, and the columns from `left`. Those out of bounds are absent.
class Track {
 public:
  Track(const Pixels& maps, Rect bounds, Index top, Index height, Index left)
      : at_(maps.at(top, left)),
        row_(maps.row),
        pixel_(maps.pixel),
        lanes_(maps.lanes),
        col_(left - bounds.cols.begin),
        cols_(bounds.cols.size()),
        turn_(std::max<Index>(cols_ - kColumnsAhead, 0)),
        near_((cols_ - turn_) * pixel_),
        wrapped_(maps.block - turn_ * pixel_) {
    const Span inside = reach(top, 1, height, bounds.rows);
    rows_ = inside.empty() ? 0 : (1u << inside.end) - (1u << inside.begin);
  }

  Track shifted(Index bytes) const {
    Track track = *this;
    track.at_ += bytes;
    return track;
  }

  // Unless the next column is absent, calls `f(i, source)` for each of its rows, with zeros for the absent ones.
  template <class T, int Rows, bool Prefetch, class F>
  SDC_INLINE void read_column(F f) {
    next_column<Rows, Prefetch>([&](int i, char* at, bool exists) SDC_LAMBDA {
      const T* const from = reinterpret_cast<const T*>(at);
      f(i, !exists ? Vec{} : kCanMask ? read_first(from, lanes_) : read<kLanes>(from));
    });
  }

  // Writes `result(i)` to each row of the next column.
  template <class T, int Rows, bool Prefetch, class Result>
  SDC_INLINE void write_column(bool streams, Result result) {
    if (kCanStream && std::is_same_v<T, float> && streams) {
      return next_column<Rows, false>([&](int i, char* at, bool exists) SDC_LAMBDA {
        if (exists) stream(reinterpret_cast<float*>(at), result(i));
      });
    }
    next_column<Rows, Prefetch>([&](int i, char* at, bool exists) SDC_LAMBDA {
      if (!exists) return;
      const Vec value = rounded<T, kLanes>(result(i));
      kCanMask ? write_first(reinterpret_cast<T*>(at), value, lanes_)
               : write_rounded<kLanes>(reinterpret_cast<T*>(at), value);
    });
  }

 private:
  static constexpr Index kColumnsAhead = 3;

  // The hardware does not fetch so many rows at once into the L1 cache, so high bands `Prefetch` them.
  template <int Rows, bool Prefetch, class F>
  SDC_INLINE void next_column(F f) {
    const Index ahead = col_ < turn_ ? near_ : wrapped_;
    char* at = std::exchange(at_, at_ + pixel_);
    if (__builtin_expect(std::uint64_t(col_++) >= std::uint64_t(cols_), 0)) return;
    const unsigned present = opaque(rows_);
    SDC_UNROLL for (int i = 0; i < Rows; ++i, at = opaque(at + row_)) {
      if (Prefetch) __builtin_prefetch(at + ahead);
      f(i, at, __builtin_expect(present >> i & 1, 1));
    }
  }

  char* at_;
  Index row_, pixel_, lanes_;
  unsigned rows_;                // A bit for each that is present.
  Index col_, cols_;             // The next column, counted from the first that is present, and their number.
  Index turn_, near_, wrapped_;  // From column `turn_` on, what lies ahead is the start of the next block.
};

// Moves each column `By` places on, and starts the first ones anew.
template <int By, int Rows, int Cols>
SDC_INLINE void rotate(Vec (&columns)[Rows][Cols], Vec start) {
  SDC_UNROLL for (int i = 0; i < Rows; ++i) {
    SDC_UNROLL for (int col = Cols - 1; col >= 0; --col) columns[i][col] = col < By ? start : columns[i][col - By];
  }
}

// Where the window has this tap of the square, or null.
template <class Float>
SDC_INLINE Float* tap_of(const Walk& w, Float* kernel, int i) {
  const bool exists = i / kSide < w.down.kernel && i % kSide < w.across.kernel;
  return __builtin_expect(exists, 1) ? kernel + i / kSide * w.kernel_row + i % kSide * kLanes : nullptr;
}

SDC_INLINE void load_weights(const Walk& w, Index block, Vec (&weights)[kTaps]) {
  SDC_UNROLL for (int i = 0; i < kTaps; ++i) {
    const float* tap = tap_of(w, w.weights + block * w.kernel_block, i);
    weights[i] = tap ? load(tap) : Vec{};
  }
}

template <class T, int Stride>
class Walker {
 public:
  static void forward(const Walk& w) {
    const auto [begin, end] = w.outputs.rows;
    for (Index top = begin, row = begin; top < end; top += kBand) {
      if (w.fetches) fetch_band(w, top + kBand, false);
      take_bands<kBand>(row, top + kBand, end, Stride == 1 && crowded(w.y),
                        [&](auto rows) { outputs<rows()>(w, row); });
    }
  }

  // The input gradient keeps pace with the weight gradient, and so finds the output gradient in the cache.
  static void backward(const Walk& w) {
    const auto [begin, end] = w.outputs.rows;
    const Index input_end = w.inputs.area() ? w.inputs.rows.end : 0;
    Index row = w.gradients ? begin : end, input = input_end ? aligned(w.down, w.inputs.rows.begin) : 0;
    for (Index top = begin; top < end || input < input_end; top += kBand) {
      if (w.fetches) fetch_band(w, top + kBand, true);
      take_bands<kGradientBand>(row, top + kBand, end, false, [&](auto rows) { weight_gradient<rows()>(w, row); });
      const Index ready = top + kBand < end ? (top + kBand) * Stride - w.down.padding : input_end;
      take_bands<kBand * Stride>(input, ready, input_end, crowded(w.dx),
                                 [&](auto rows) { input_gradient<rows()>(w, input); });
    }
  }

 private:
  // The columns of outputs that one step works on.
  static constexpr int kOpen = ceil_div(kSide, Stride);
  // The rows of outputs in a band: as many as 32 registers allow. With 16, some weights are read from memory.
  static constexpr int kBand = kRegisters < 32 ? 4 / Stride : Stride == 1 ? 7 : 4;
  static constexpr int kGradientBand = kRegisters < 32 ? 2 : kBand;
  static constexpr int kLowBand = 2;
  // A running sum of the weight gradient takes this many steps, since the rounding errors of equal terms do not cancel.
  static constexpr Index kStepsPerSum = 256 / kGradientBand;

  // A high band's results would then fall into so few sets of the L1 cache that they evict each other.
  static bool crowded(const Pixels& results) { return results.pixel * Stride % 2048 == 0; }

  // Calls `f(rows)` for each band from `row`, which moves along, up to `ready`. Low bands take a few last rows.
  template <int High, class F>
  static void take_bands(Index& row, Index ready, Index end, bool low, F f) {
    constexpr int kLow = std::min(High, kLowBand);
    while (row < std::min(ready, end)) {
      const Index rows = low || end - row <= High / 2 ? kLow : High;
      with_constant<High, kLow>(rows, f);
      row += rows;
    }
  }

  // The last position up to this one that an output's first tap reads.
  static Index aligned(const Axis& axis, Index input) { return input - ((input + axis.padding) & (Stride - 1)); }

  // Queues what the band from this row of outputs is the first to touch. Past the last row that is the next image.
  __attribute__((noinline)) static void fetch_band(const Walk& w, Index top, bool backward) {
    const auto add = [&](const Pixels& maps, Index first, Index rows, Span cols) {
      w.prefetcher->add(maps.at(first, cols.begin), ((w.blocks - 1) * kLanes + maps.lanes - w.overlap) * sizeof(T),
                        {cols.size(), maps.pixel}, {rows, maps.row});
    };
    const Index input = top * Stride - w.down.padding, halo = kSide - Stride;
    const bool reads_x = !backward || w.gradients;
    w.prefetcher->clear();
    if (backward) add(w.y, top + w.down.padding / Stride, kBand, w.outputs.cols);
    if (reads_x) add(w.x, input + halo, kBand * Stride, w.across.forward(w.outputs.cols).sources() & w.x.rect.cols);
    if (w.inputs.area() && !w.streams) add(w.dx, input, kBand * Stride, w.inputs.cols);
    w.prefetcher->spread_over(w.blocks * kBand * (reads_x * w.outputs.cols.size() + Stride * w.inputs.cols.size()));
  }

  // Calls `f(block, its track, its other track)`.
  template <class F>
  static SDC_INLINE void for_each_block(const Walk& w, const Pixels& x, const Track& first_x, const Track& first_y,
                                        F f) {
    for (Index b = 0; b < w.blocks; ++b) {
      const Index early = b + 1 == w.blocks ? w.overlap * sizeof(T) : 0;
      f(b, first_x.shifted(b * x.block - early), first_y.shifted(b * w.y.block - early));
    }
  }

  static SDC_INLINE Track sources_of(const Walk& w, Index top, Index height) {
    const Phase down = w.down.forward(w.outputs.rows), across = w.across.forward(w.outputs.cols);
    return Track(w.x, Rect{down.sources(), across.sources()} & w.x.rect, top * Stride - w.down.padding,
                 (height - 1) * Stride + kSide, across.origin);
  }

  // Reads the sources of one step, and calls `f(source, output row, open column, tap)` for each of their products.
  template <int Rows, class F>
  static SDC_INLINE void for_each_product(Track& x, F f) {
    SDC_UNROLL for (int phase = 0; phase < Stride; ++phase) {
      x.read_column<T, (Rows - 1) * Stride + kSide, (Rows > kLowBand)>([&](int r, Vec source) SDC_LAMBDA {
        SDC_UNROLL for (int i = 0; i < Rows; ++i) {
          SDC_UNROLL for (int open = 0; open < kOpen; ++open) {
            const int row = r - i * Stride, col = open * Stride + phase;
            if (row >= 0 && row < kSide && col < kSide) f(source, i, open, row * kSide + col);
          }
        }
      });
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void outputs(const Walk& walk, Index top) {
    const Walk w = walk;  // A local copy cannot alias the stores.
    const Track results(w.y, w.outputs, top, Rows, w.outputs.cols.begin - (kOpen - 1));
    for_each_block(w, w.x, sources_of(w, top, Rows), results, [&](Index b, Track x, Track y) SDC_LAMBDA {
      const float* const bias = w.weights + b * w.kernel_block + w.bias;
      Vec weights[kTaps], sums[Rows][kOpen] = {};
      load_weights(w, b, weights);
      for (Index steps = w.outputs.cols.size() + kOpen - 1; steps > 0; --steps) {
        if (w.prefetcher) w.prefetcher->advance(Rows);
        rotate<1>(sums, load(bias));
        for_each_product<Rows>(
            x, [&](Vec source, int i, int open, int tap) SDC_LAMBDA { sums[i][open] += weights[tap] * source; });
        y.write_column<T, Rows, (Rows > kLowBand && Stride == 1)>(w.streams,
                                                                  [&](int i) SDC_LAMBDA { return sums[i][kOpen - 1]; });
      }
    });
  }

  template <int Rows>
  __attribute__((noinline)) static void weight_gradient(const Walk& walk, Index top) {
    const Walk w = walk;
    const Track gradients(w.y, w.outputs, top, Rows, w.outputs.cols.begin);
    for_each_block(w, w.x, sources_of(w, top, Rows), gradients, [&](Index b, Track x, Track y) SDC_LAMBDA {
      float* const kernel = w.gradients + b * w.kernel_block;
      Vec dy[Rows][kOpen] = {};
      for (Index left = w.outputs.cols.size() + kOpen - 1; left > 0; left -= kStepsPerSum) {
        Vec sums[kTaps] = {}, bias = {};
        for (Index steps = std::min(left, kStepsPerSum); steps > 0; --steps) {
          if (w.prefetcher) w.prefetcher->advance(Rows);
          rotate<1>(dy, Vec{});
          y.read_column<T, Rows, (Rows > kLowBand)>([&](int i, Vec value) SDC_LAMBDA { bias += dy[i][0] = value; });
          for_each_product<Rows>(
              x, [&](Vec source, int i, int open, int tap) SDC_LAMBDA { sums[tap] += dy[i][open] * source; });
        }
        SDC_UNROLL for (int i = 0; i < kTaps; ++i) {
          if (float* tap = tap_of(w, kernel, i)) store(tap, load(tap) + sums[i]);
        }
        store(kernel + w.bias, load(kernel + w.bias) + bias);
      }
    });
  }

  // Each column of the output gradient adds to three columns of the input gradient, and completes `Stride` of them.
  template <int Rows>
  __attribute__((noinline)) static void input_gradient(const Walk& walk, Index top) {
    constexpr int kBack = kOpen - 1, kSourceRows = kBack + Rows / Stride;
    const Walk w = walk;
    const Index left = aligned(w.across, w.inputs.cols.begin) - kBack * Stride;
    const Track results(w.dx, w.inputs, top, Rows, left);
    const Track sources(w.y, w.y.rect, (top + w.down.padding) / Stride - kBack, kSourceRows,
                        (left + w.across.padding) / Stride);
    for_each_block(w, w.dx, results, sources, [&](Index b, Track dx, Track dy) SDC_LAMBDA {
      const IntVec kept = std::is_same_v<T, Float16> && w.radii ? load<IntVec>(w.radii + b * kLanes) >= 0 : ~IntVec{};
      Vec weights[kTaps], sums[Rows][kSide] = {};
      load_weights(w, b, weights);
      for (Index steps = ceil_div(w.inputs.cols.end - left, Stride); steps > 0; --steps) {
        if (w.prefetcher) w.prefetcher->advance(Rows * Stride);
        rotate<Stride>(sums, Vec{});
        dy.read_column<T, kSourceRows, (Rows > kLowBand)>([&](int r, Vec source) SDC_LAMBDA {
          SDC_UNROLL for (int row = 0; row < kSide; ++row) {
            const int i = (r - kBack) * Stride + row;
            if (i < 0 || i >= Rows) continue;
            SDC_UNROLL for (int col = 0; col < kSide; ++col) {
              sums[i][kSide - 1 - col] += weights[row * kSide + col] * keep(kept, source);
            }
          }
        });
        SDC_UNROLL for (int col = 0; col < Stride; ++col) {
          dx.write_column<T, Rows, false>(w.streams, [&](int i) SDC_LAMBDA { return sums[i][kSide - 1 - col]; });
        }
      }
    });
  }
};

template <class F>
void for_each_residue(const Walk& w, F f) {
  if (w.down.dilation * w.across.dilation == 1) return f(w);
  Walk thin = w;
  for (Index row = 0; row < w.down.dilation; ++row) {
    for (Index col = 0; col < w.across.dilation; ++col) {
      const Residue down(w.down, row), across(w.across, col);
      thin.down = down.axis, thin.across = across.axis;
      thin.x = w.x.thinned(down.inputs, across.inputs), thin.dx = w.dx.thinned(down.inputs, across.inputs);
      thin.y = w.y.thinned(down.outputs, across.outputs);
      thin.outputs = thinned_rect(w.outputs, down.outputs, across.outputs);
      thin.inputs = thinned_rect(w.inputs, down.inputs, across.inputs);
      f(thin);
    }
  }
}

}  // namespace walking

template <bool Backward>
void walk(Walk w) {
  with_element(w.dtype, [&](auto element) {
    if constexpr (kWalksFloats || !std::is_same_v<decltype(element), float>) {
      with_constant<1, 2>(w.down.stride, [&](auto stride) {
        using Walker = walking::Walker<decltype(element), stride()>;
        for (Index image = 0; image < w.images; ++image) {
          walking::for_each_residue(w, Backward ? Walker::backward : Walker::forward);
          for (Pixels* maps : {&w.x, &w.y, &w.dx}) maps->data += maps->image;
        }
      });
    }
  });
}

}  // namespace sdc
