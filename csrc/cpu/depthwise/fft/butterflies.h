// Fourier transforms of a few points, small enough for the registers. Every lane is another channel.
#pragma once

#include <numeric>

#include "../../core/simd.h"

namespace sdc::fft {

struct Complex {
  Vec re, im;
};
constexpr Index kComplex = 2 * kLanes;  // Floats.

SDC_INLINE Complex load_complex(const float* from) { return {load(from), load(from + kLanes)}; }
SDC_INLINE void store_complex(float* to, Complex z) { store(to, z.re), store(to + kLanes, z.im); }

SDC_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
SDC_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
SDC_INLINE Complex operator*(float a, Complex b) { return {a * b.re, a * b.im}; }
SDC_INLINE Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
SDC_INLINE Complex times_conjugate(Complex a, Complex b) {
  return {a.re * b.re + a.im * b.im, a.im * b.re - a.re * b.im};
}

constexpr double kTurn = 6.283185307179586476925;

// The sine of k/n of a turn, by its series, because std::sin cannot run at compile time.
constexpr double sine(int k, int n) {
  const double angle = kTurn * (k % n) / n;
  double term = angle, sum = angle;
  for (int i = 2; i < 50; i += 2) sum += term *= -angle * angle / (i * (i + 1));
  return sum;
}

template <int N>
struct Circle {
  double cos[N] = {}, sin[N] = {};

  constexpr Circle() {
    for (int k = 0; k < N; ++k) cos[k] = sine(4 * k + N, 4 * N), sin[k] = sine(k, N);
  }
};
template <int N>
constexpr Circle<N> kCircle;

// Turns `z` clockwise by k/N. The common factor comes last, where the compiler fuses it into the next addition.
template <int N>
SDC_INLINE Complex turned(Complex z, int k) {
  if (k == 0) return z;
  if (4 * k == N) return {z.im, -z.re};
  const float tangent = kCircle<N>.sin[k] / kCircle<N>.cos[k];
  return float(kCircle<N>.cos[k]) * Complex{z.re + tangent * z.im, z.im - tangent * z.re};
}

// The first of the two factors into which a size is split: all its twos if it has other primes too. 1 for a prime.
constexpr int first_factor(int n) {
  const int twos = n & -n;
  return n == 9 ? 3 : n == 16 ? 4 : n == 2 ? 1 : twos == n ? 2 : twos;
}

// z[k] becomes the sum of z[j] * exp(-2 pi i j k / N).
template <int N>
SDC_INLINE void transform(Complex (&z)[N]) {
  if constexpr (N == 2) {
    const Complex sum = z[0] + z[1];
    z[1] = z[0] - z[1], z[0] = sum;
  } else if constexpr (N > 2 && first_factor(N) == 1) {
    // Points j and N - j meet the same cosines and opposite sines.
    Complex sums[N / 2 + 1], differences[N / 2 + 1];
    const Complex first = z[0];
    SDC_UNROLL for (int j = 1; j <= N / 2; ++j) {
      sums[j] = z[j] + z[N - j], differences[j] = z[j] - z[N - j];
      z[0] = z[0] + sums[j];
    }
    SDC_UNROLL for (int k = 1; k <= N / 2; ++k) {
      Complex even = first, odd = differences[1];
      SDC_UNROLL for (int j = 1; j <= N / 2; ++j) {
        even = even + float(kCircle<N>.cos[j * k % N]) * sums[j];
        if (j > 1) odd = odd + float(kCircle<N>.sin[j * k % N] / kCircle<N>.sin[k]) * differences[j];
      }
      odd = float(kCircle<N>.sin[k]) * odd;
      z[k] = {even.re + odd.im, even.im - odd.re};
      z[N - k] = {even.re - odd.im, even.im + odd.re};
    }
  } else if constexpr (N > 2) {
    // Cooley and Tukey's split or, for coprime factors, Good's, which needs no turns between the two steps.
    constexpr int A = first_factor(N), B = N / A;
    constexpr bool coprime = std::gcd(A, B) == 1;
    Complex rows[A][B];
    SDC_UNROLL for (int b = 0; b < B; ++b) {
      Complex column[A];
      SDC_UNROLL for (int a = 0; a < A; ++a) column[a] = z[coprime ? (a * B + b * A) % N : a * B + b];
      transform(column);
      SDC_UNROLL for (int a = 0; a < A; ++a) rows[a][b] = turned<N>(column[a], coprime ? 0 : a * b);
    }
    SDC_UNROLL for (int a = 0; a < A; ++a) transform(rows[a]);
    SDC_UNROLL for (int k = 0; k < N; ++k) z[k] = rows[k % A][coprime ? k % B : k / A];
  }
}

// The inverse, but for a factor of N.
template <int N>
SDC_INLINE void transform_back(Complex (&z)[N]) {
  SDC_UNROLL for (int i = 0; i < N; ++i) z[i] = {z[i].im, z[i].re};
  transform(z);
  SDC_UNROLL for (int i = 0; i < N; ++i) z[i] = {z[i].im, z[i].re};
}

// About how many vector operations `transform` takes.
constexpr int operations(int n) {
  if (n <= 2) return 4 * (n - 1);
  const int a = first_factor(n), b = n / a;
  if (a == 1) return (n - 1) * (n + 3);
  return b * operations(a) + a * operations(b) + (std::gcd(a, b) == 1 || n == 4 ? 0 : 2 * (a - 1) * (b - 1));
}

}  // namespace sdc::fft
