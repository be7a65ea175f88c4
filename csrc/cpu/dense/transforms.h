// Winograd's transforms for M results of a K-tap filter, on N = M + K - 1 points: 0, pairs +p and -p, and infinity.
//
//   y  = gather<M>(normalise(evaluate<K>(w)) * interpolate(x))
//   dw = gather<K>(normalise(sum of evaluate<M>(dy) * interpolate(x)))
//
// `evaluate` is a polynomial's values at the points and `gather` its transpose. `interpolate` applies the points'
// Lagrange polynomials, whose denominators `normalise` supplies. Each pair of points shares its even and odd parts.
#pragma once

#include "../core/simd.h"

namespace sdc {

template <int N>
struct Points {
  static constexpr int kPairs = N / 2 - 1;

  // Of all sixteenths, which are exact in float32, these amplify rounding errors least. A third pair would allow
  // 7x7 kernels, but its errors come too close to the tolerance.
  static_assert(kPairs == 2);
  static constexpr double point(int pair) { return pair == 0 ? 11.0 / 16 : 23.0 / 16; }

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

// Applies a transform along both axes, from `get(row, col)` to `put(row, col, value)`.
template <class Transform, class Get, class Put>
SDC_INLINE void transform(Get get, Put put) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vec half[kOut][kIn];
  SDC_ROLLED for (int row = 0; row < kIn; ++row) {
    Vec in[kIn], out[kOut];
    SDC_UNROLL for (int col = 0; col < kIn; ++col) in[col] = get(row, col);
    Transform::apply(in, out);
    SDC_UNROLL for (int col = 0; col < kOut; ++col) half[col][row] = out[col];
  }
  SDC_ROLLED for (int col = 0; col < kOut; ++col) {
    Vec out[kOut];
    Transform::apply(half[col], out);
    SDC_UNROLL for (int row = 0; row < kOut; ++row) put(row, col, out[row]);
  }
}

}  // namespace sdc
