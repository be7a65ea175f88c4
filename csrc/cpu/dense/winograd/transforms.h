// Winograd's transforms for M results of a K-tap filter, on N = M + K - 1 points: 0, pairs +p and -p, and infinity.
//
//   y  = gather<M>(normalise(evaluate<K>(w)) * interpolate(x))
//   dx = the same, from dy and the reversed w
//   dw = the reverse of gather<K>(normalise(sum of evaluate<M>(x) * interpolate(dy)))
//
// `evaluate` is a polynomial's values at the points and `gather` its transpose. `interpolate` applies the points'
// Lagrange polynomials, whose denominators `normalise` supplies. Each pair of points shares its even and odd parts.
#pragma once

#include "../../core/simd.h"

namespace sdc {

template <int N>
struct Points {
  static constexpr int kPairs = N / 2 - 1;

  // Of all sixteenths, which are exact in float32, these points amplify rounding errors least, or within 2% of that.
  // The gains of two axes multiply, and the tolerance allows about 30.
  static_assert(kPairs >= 2 && kPairs <= 4);
  static constexpr double kGain = kPairs == 2 ? 2.5 : kPairs == 3 ? 5.5 : 12.5;
  static constexpr double point(int pair) {
    constexpr int kSixteenths[][4] = {{11, 23}, {16, 8, 32}, {13, 20, 7, 35}};
    return kSixteenths[kPairs - 2][pair] / 16.0;
  }

  struct Tables {
    float power[kPairs][N] = {};
    // Coefficients, in x^2, of the product of (x^2 - p^2): over all pairs but one, and last over all.
    float product[kPairs + 1][kPairs + 1] = {};
    float norm[N] = {};

    constexpr Tables() {
      for (int left_out = 0; left_out <= kPairs; ++left_out) {
        const double square = left_out < kPairs ? point(left_out) * point(left_out) : 0;
        double terms[kPairs + 1] = {1}, value = 1;
        for (int pair = 0; pair < kPairs; ++pair) {
          if (pair == left_out) continue;
          const double root = point(pair) * point(pair);
          for (int i = kPairs; i >= 0; --i) terms[i] = (i ? terms[i - 1] : 0) - root * terms[i];
          value *= square - root;
        }
        for (int i = 0; i <= kPairs; ++i) product[left_out][i] = terms[i];
        if (left_out == kPairs) {
          norm[0] = 1 / value;
        } else {
          norm[2 * left_out + 1] = norm[2 * left_out + 2] = 1 / (2 * square * value);
          for (int i = 0; i < N; ++i) power[left_out][i] = i ? power[left_out][i - 1] * point(left_out) : 1;
        }
      }
      norm[N - 1] = 1;
    }
  };
  static constexpr Tables kTables{};

  struct Interpolate {
    static constexpr int kIn = N, kOut = N;
    static SDC_INLINE void apply(const Vec* in, Vec* out) {
      // The leading coefficient is 1.
      const auto sum = [&](int product, int degree, int first) SDC_LAMBDA {
        Vec total = in[first + 2 * degree];
        SDC_UNROLL for (int i = 0; i < degree; ++i) total += kTables.product[product][i] * in[first + 2 * i];
        return total;
      };
      out[0] = sum(kPairs, kPairs, 0);
      out[N - 1] = sum(kPairs, kPairs, 1);
      SDC_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const Vec odd = sum(pair, kPairs - 1, 1), even = sum(pair, kPairs - 1, 2);
        out[2 * pair + 1] = even + kTables.power[pair][1] * odd;
        out[2 * pair + 2] = even - kTables.power[pair][1] * odd;
      }
    }
  };

  template <int Size, bool Normalise>
  struct Evaluate {
    static constexpr int kIn = Size, kOut = N;
    static SDC_INLINE void apply(const Vec* in, Vec* out) {
      out[0] = Normalise ? kTables.norm[0] * in[0] : in[0];
      out[N - 1] = in[Size - 1];
      SDC_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const float norm = Normalise ? kTables.norm[2 * pair + 1] : 1;
        Vec even = norm * in[0], odd = in[1];
        SDC_UNROLL for (int i = 2; i < Size; i += 2) even += norm * kTables.power[pair][i] * in[i];
        SDC_UNROLL for (int i = 3; i < Size; i += 2) odd += kTables.power[pair][i - 1] * in[i];
        out[2 * pair + 1] = even + norm * kTables.power[pair][1] * odd;
        out[2 * pair + 2] = even - norm * kTables.power[pair][1] * odd;
      }
    }
  };

  template <int Size, bool Normalise>
  struct Gather {
    static constexpr int kIn = N, kOut = Size;
    static SDC_INLINE void apply(const Vec* in, Vec* out) {
      out[0] = Normalise ? kTables.norm[0] * in[0] : in[0];
      out[Size - 1] = in[N - 1];
      SDC_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const float norm = Normalise ? kTables.norm[2 * pair + 1] : 1;
        const Vec even = in[2 * pair + 1] + in[2 * pair + 2], odd = in[2 * pair + 1] - in[2 * pair + 2];
        SDC_UNROLL for (int i = 0; i < Size; ++i) {
          const Vec term = norm * kTables.power[pair][i] * (i % 2 ? odd : even);
          out[i] = pair == 0 && i != 0 && i != Size - 1 ? term : out[i] + term;
        }
      }
    }
  };
};

// The five transforms of one axis, for M results of a K-tap filter.
template <int M, int K>
struct Line {
  static constexpr int kResults = M, kPoints = M + K - 1;
  static constexpr double kGain = Points<kPoints>::kGain;
  using Interpolate = typename Points<kPoints>::Interpolate;
  using EvaluateResults = typename Points<kPoints>::template Evaluate<M, false>;
  using EvaluateKernel = typename Points<kPoints>::template Evaluate<K, true>;
  using GatherResults = typename Points<kPoints>::template Gather<M, false>;
  using GatherKernel = typename Points<kPoints>::template Gather<K, true>;
};

// A single tap needs no transform.
template <>
struct Line<1, 1> {
  static constexpr int kResults = 1, kPoints = 1;
  static constexpr double kGain = 1;
  struct Interpolate {
    static constexpr int kIn = 1, kOut = 1;
    static SDC_INLINE void apply(const Vec* in, Vec* out) { out[0] = in[0]; }
  };
  using EvaluateResults = Interpolate;
  using EvaluateKernel = Interpolate;
  using GatherResults = Interpolate;
  using GatherKernel = Interpolate;
};

// Many taps on one set of points would round too badly, so a longer filter is the sum of two of T taps: its first T,
// and a zero followed by the others. That zero makes the second filter's first point zero, and it is left out.
template <int M, int T>
struct TwoLines {
  using Half = Line<M, T>;
  static constexpr int kTaps = 2 * T - 1, kShared = Half::kPoints - 1;
  static constexpr int kResults = M, kPoints = 2 * kShared + 1;
  static constexpr double kGain = Half::kGain;

  // From the two halves' inputs to the points.
  template <class Transform>
  static SDC_INLINE void join(const Vec* first, const Vec* second, Vec* out) {
    Transform::apply(second, out + kShared);
    Transform::apply(first, out);
  }

  struct Interpolate {
    static constexpr int kIn = M + kTaps - 1, kOut = kPoints;
    static SDC_INLINE void apply(const Vec* in, Vec* out) { join<typename Half::Interpolate>(in, in + T - 1, out); }
  };
  struct EvaluateResults {
    static constexpr int kIn = M, kOut = kPoints;
    static SDC_INLINE void apply(const Vec* in, Vec* out) { join<typename Half::EvaluateResults>(in, in, out); }
  };
  struct EvaluateKernel {
    static constexpr int kIn = kTaps, kOut = kPoints;
    static SDC_INLINE void apply(const Vec* in, Vec* out) {
      Vec second[T] = {};
      SDC_UNROLL for (int i = 1; i < T; ++i) second[i] = in[T - 1 + i];
      join<typename Half::EvaluateKernel>(in, second, out);
    }
  };
  struct GatherResults {
    static constexpr int kIn = kPoints, kOut = M;
    static SDC_INLINE void apply(const Vec* in, Vec* out) {
      Vec sums[Half::kPoints] = {in[0]};
      SDC_UNROLL for (int i = 1; i < Half::kPoints; ++i) sums[i] = in[i] + in[i + kShared];
      Half::GatherResults::apply(sums, out);
    }
  };
  struct GatherKernel {
    static constexpr int kIn = kPoints, kOut = kTaps;
    static SDC_INLINE void apply(const Vec* in, Vec* out) {
      Half::GatherKernel::apply(in + kShared, out + T - 1);
      Half::GatherKernel::apply(in, out);  // Overwrites the gradient of the zero.
    }
  };
};

// Applies one transform along each axis, from `get(row, col)` to `put(row, col, value)`.
template <class Down, class Across, class Get, class Put>
SDC_INLINE void transform(Get get, Put put) {
  Vec half[Across::kOut][Down::kIn];
  const auto transform_row = [&](int row) SDC_LAMBDA {
    Vec in[Across::kIn], out[Across::kOut];
    SDC_UNROLL for (int col = 0; col < Across::kIn; ++col) in[col] = get(row, col);
    Across::apply(in, out);
    SDC_UNROLL for (int col = 0; col < Across::kOut; ++col) half[col][row] = out[col];
  };
  const auto transform_col = [&](int col) SDC_LAMBDA {
    Vec out[Down::kOut];
    Down::apply(half[col], out);
    SDC_UNROLL for (int row = 0; row < Down::kOut; ++row) put(row, col, out[row]);
  };
  // Unrolled, `half` stays in registers if most of it fits.
  if constexpr (Across::kOut * Down::kIn <= kRegisters + 4) {
    SDC_UNROLL for (int row = 0; row < Down::kIn; ++row) transform_row(row);
    SDC_UNROLL for (int col = 0; col < Across::kOut; ++col) transform_col(col);
  } else {
    SDC_ROLLED for (int row = 0; row < Down::kIn; ++row) transform_row(row);
    SDC_ROLLED for (int col = 0; col < Across::kOut; ++col) transform_col(col);
  }
}

}  // namespace sdc
