// The Fourier transform of one row or column, as a few passes of butterflies over buffers in the L1 cache.
//
// Outer passes find their points through a table, which also serves for padding and cropping. The inner pass has a
// size coprime to theirs, so it needs no twiddle factors, and it can multiply by a kernel's spectrum and start on the
// way back while its points are in registers. Frequencies come out in no particular order, which a product ignores.
#pragma once

#include <cmath>
#include <vector>

#include "../prefetch.h"
#include "butterflies.h"

namespace sdc::fft {

struct Twiddle {
  float cos, sin;
};

// Real parts lie at `data` plus an offset from the table, and imaginary parts `imaginary` floats further on.
struct Points {
  float* data;
  const int* offsets;
  Index imaginary;
};

// The spectra that meet a source's, S, in the inner pass.
struct Products {
  const float* kernel;   // If not null, S becomes S * conj(kernel), whose squares are added to `energy`.
  const float* partner;  // If not null, S * conj(partner) is added to `sum`.
  float* sum;
  Vec* energy;
};

namespace passes {

template <int Radix, bool Twiddled>
void gather(Points from, const Twiddle* twiddles, Index groups, float* to) {
  const float *re = from.data, *im = from.data + from.imaginary;
  for (const int* offsets = from.offsets; groups--; offsets += Radix, to += Radix * kComplex) {
    Complex z[Radix];
    SDC_UNROLL for (int i = 0; i < Radix; ++i) {
      z[i] = {load(re + offsets[i]), load(im + offsets[i])};
      if constexpr (Twiddled) z[i] = z[i] * Complex{splat(twiddles->cos), splat(twiddles->sin)}, ++twiddles;
    }
    transform(z);
    SDC_UNROLL for (int i = 0; i < Radix; ++i) store_complex(to + i * kComplex, z[i]);
  }
}

template <int Radix, bool Twiddled>
void scatter(Points to, const Twiddle* twiddles, Index groups, float* from) {
  float *re = to.data, *im = to.data + to.imaginary;
  for (const int* offsets = to.offsets; groups--; offsets += Radix, from += Radix * kComplex) {
    Complex z[Radix];
    SDC_UNROLL for (int i = 0; i < Radix; ++i) z[i] = load_complex(from + i * kComplex);
    transform_back(z);
    SDC_UNROLL for (int i = 0; i < Radix; ++i) {
      if constexpr (Twiddled) z[i] = times_conjugate(z[i], {splat(twiddles->cos), splat(twiddles->sin)}), ++twiddles;
      const Index offset = offsets[i];
      store(re + offset, z[i].re), store(im + offset, z[i].im);
    }
  }
}

// In the inner pass, the points of a group lie `groups` apart, and its frequencies side by side.
template <int Radix>
void to_spectrum(float* points, Index groups, float* spectrum) {
  for (Index left = groups; left--; points += kComplex, spectrum += Radix * kComplex) {
    Complex z[Radix];
    SDC_UNROLL for (int i = 0; i < Radix; ++i) z[i] = load_complex(points + i * groups * kComplex);
    transform(z);
    SDC_UNROLL for (int i = 0; i < Radix; ++i) store_complex(spectrum + i * kComplex, z[i]);
  }
}

template <int Radix>
void from_spectrum(float* points, Index groups, float* spectrum) {
  for (Index left = groups; left--; points += kComplex, spectrum += Radix * kComplex) {
    Complex z[Radix];
    SDC_UNROLL for (int i = 0; i < Radix; ++i) z[i] = load_complex(spectrum + i * kComplex);
    transform_back(z);
    SDC_UNROLL for (int i = 0; i < Radix; ++i) store_complex(points + i * groups * kComplex, z[i]);
  }
}

template <int Radix>
void multiply(float* points, Index groups, const Products& products) {
  auto [kernel, partner, sum, energy] = products;
  Complex squares{};
  for (Index left = groups; left--; points += kComplex) {
    Complex z[Radix];
    SDC_UNROLL for (int i = 0; i < Radix; ++i) z[i] = load_complex(points + i * groups * kComplex);
    transform(z);
    if (partner) {
      SDC_UNROLL for (int i = 0; i < Radix; ++i, partner += kComplex, sum += kComplex) {
        const Complex other = load_complex(partner), old = load_complex(sum);
        store_complex(
            sum, {old.re + z[i].re * other.re + z[i].im * other.im, old.im + z[i].im * other.re - z[i].re * other.im});
      }
    }
    if (!kernel) continue;
    SDC_UNROLL for (int i = 0; i < Radix; ++i, kernel += kComplex) {
      z[i] = times_conjugate(z[i], load_complex(kernel));
      squares.re += z[i].re * z[i].re, squares.im += z[i].im * z[i].im;
    }
    transform_back(z);
    SDC_UNROLL for (int i = 0; i < Radix; ++i) store_complex(points + i * groups * kComplex, z[i]);
  }
  *energy += squares.re + squares.im;
}

}  // namespace passes

template <int... Radix>
struct Radices {
  static constexpr int kAll[] = {Radix...};

  template <class F>
  static void with(int radix, F f) {
    with_constant<Radix...>(radix, f);
  }
};
using OuterRadices = Radices<2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14>;
using InnerRadices = Radices<1, 3, 4, 5, 7, 9>;

// The radices of a transform's passes.
struct Factors {
  std::vector<int> outer;
  int inner = 1;

  Index length() const { return std::accumulate(outer.begin(), outer.end(), Index{inner}, std::multiplies<>()); }
};

// What a task lends to its transforms: room for two lines, and the prefetcher that each pass advances by its points.
struct Workspace {
  float* lines;
  Prefetcher prefetcher;
};

class Line {
 public:
  // A `twisted` line holds 2n real numbers as n complex ones, x[j] + i x[j + n], and turns number j by j/n of a right
  // angle. That evaluates x, as a polynomial, at the n roots of z^n = i. So products of spectra are convolutions that
  // wrap around with a minus sign, and real data costs half with no special frequency and nothing to untangle.
  Line(const Factors& factors, bool twisted) : length_(factors.length()), inner_(factors.inner) {
    // Where each point is, and by how much of a turn the next pass must turn it, as [inner][frequency][time].
    struct Point {
      Index place;
      double turn;
    };
    const Index outer = length_ / inner_;
    std::vector<Point> points(length_), next(length_);
    for (Index i = 0; i < length_; ++i) {
      const Index j = (i % outer * inner_ + i / outer * outer) % length_;
      points[i] = {j, 0.25 * j / length_};
    }
    Index times = outer;
    for (const int radix : factors.outer) {
      const bool first = stages_.empty();
      Stage& stage = stages_.emplace_back();
      stage.groups = length_ / radix;
      const Index rest = times / radix;
      for (Index group = 0; group < stage.groups; ++group) {
        for (Index k = 0; k < radix; ++k) {
          const Index time = group % rest, i = group / rest * times + k * rest + time;
          if (first) positions_.push_back(points[i].place);
          stage.offsets.push_back(points[i].place * (first ? kLanes : kComplex));
          stage.twiddles.push_back({float(std::cos(kTurn * points[i].turn)), float(std::sin(kTurn * points[i].turn))});
          next[i] = {group * radix + k, -double(k * time) / times};
        }
      }
      OuterRadices::with(radix, [&](auto size) {
        const bool twiddled = twisted || !first;
        stage.gather = twiddled ? passes::gather<size(), true> : passes::gather<size(), false>;
        stage.scatter = twiddled ? passes::scatter<size(), true> : passes::scatter<size(), false>;
      });
      points.swap(next);
      times = rest;
    }
    groups_ = outer;
    InnerRadices::with(inner_, [&](auto size) {
      to_spectrum_ = passes::to_spectrum<size()>;
      from_spectrum_ = passes::from_spectrum<size()>;
      multiply_ = passes::multiply<size()>;
    });
  }

  Index length() const { return length_; }
  // The position along the line of each entry in the table of a `Points`.
  const std::vector<int>& positions() const { return positions_; }
  // The points of a twisted line whose real numbers lie in order.
  Points reals(float* data) const { return {data, stages_[0].offsets.data(), length_ * kLanes}; }

  // The points that the passes of one transform go through.
  Index work() const { return length_ * (stages_.size() + (inner_ > 1)); }

  void analyse(Points from, float* spectrum, Workspace& space) const {
    gather(from, inner_ > 1 ? space.lines : spectrum, space);
    if (inner_ == 1) return;
    to_spectrum_(space.lines, groups_, spectrum);
    space.prefetcher.advance(length_);
  }

  void synthesise(float* spectrum, Points to, Workspace& space) const {
    if (inner_ == 1) return scatter(spectrum, to, space);
    from_spectrum_(space.lines, groups_, spectrum);
    space.prefetcher.advance(length_);
    scatter(space.lines, to, space);
  }

  void correlate(Points from, const Products& products, Points to, Workspace& space) const {
    gather(from, space.lines, space);
    multiply_(space.lines, groups_, products);
    space.prefetcher.advance(2 * length_);
    if (products.kernel) scatter(space.lines, to, space);
  }

 private:
  struct Stage {
    Index groups;
    std::vector<int> offsets;
    std::vector<Twiddle> twiddles;
    void (*gather)(Points, const Twiddle*, Index, float*);
    void (*scatter)(Points, const Twiddle*, Index, float*);
  };

  // Outer passes write to the two lines in turn, so that the last could write to the first line.
  float* line_after(Index stage, const Workspace& space) const {
    return space.lines + (stages_.size() - 1 - stage) % 2 * length_ * kComplex;
  }

  SDC_INLINE void gather(Points from, float* to, Workspace& space) const {
    for (Index i = 0, last = stages_.size() - 1; i <= last; ++i) {
      const Stage& stage = stages_[i];
      if (i > 0) from = {line_after(i - 1, space), stage.offsets.data(), kLanes};
      stage.gather(from, stage.twiddles.data(), stage.groups, i == last ? to : line_after(i, space));
      space.prefetcher.advance(length_);
    }
  }

  SDC_INLINE void scatter(float* from, Points to, Workspace& space) const {
    for (Index i = stages_.size() - 1; i >= 0; --i) {
      const Stage& stage = stages_[i];
      const Points next = i > 0 ? Points{line_after(i - 1, space), stage.offsets.data(), kLanes} : to;
      stage.scatter(next, stage.twiddles.data(), stage.groups, from);
      space.prefetcher.advance(length_);
      from = next.data;
    }
  }

  Index length_, inner_, groups_;
  std::vector<int> positions_;
  std::vector<Stage> stages_;
  void (*to_spectrum_)(float*, Index, float*);
  void (*from_spectrum_)(float*, Index, float*);
  void (*multiply_)(float*, Index, const Products&);
};

}  // namespace sdc::fft
