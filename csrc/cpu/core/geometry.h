// Ranges, the cutting of maps into regions, and which input positions each output position reads.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "runtime.h"

namespace sdc {

struct Span {
  Index begin, end;

  Index size() const { return std::max<Index>(end - begin, 0); }
  bool empty() const { return end <= begin; }
  bool has(Index i) const { return begin <= i && i < end; }
  bool covers(Span other) const { return begin <= other.begin && other.end <= end; }
  bool operator==(Span other) const { return begin == other.begin && end == other.end; }
  Span operator&(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // The least span that holds both.
  Span operator|(Span other) const {
    return empty() ? other : other.empty() ? *this : Span{std::min(begin, other.begin), std::max(end, other.end)};
  }
};

// Part `i` of `total` things cut evenly into `parts`. None is larger than the first. The larger parts are spread out,
// so that any two stretches of as many parts are nearly equal.
inline Span share(Index total, Index parts, Index i) {
  return parts == total ? Span{i, i + 1} : Span{ceil_div(i * total, parts), ceil_div((i + 1) * total, parts)};
}

// Task `i` in an order that takes one from each of `threads` equal ranges in turn. Threads that keep pace then stay in
// a range each, far from one another's cache lines and where torch's operators leave them.
inline Index dealt(Index i, Index count, Index threads) {
  const Index thread = i % threads;
  return thread * (count / threads) + std::min(thread, count % threads) + i / threads;
}

// The j in [0, count) for which first + j * step lies in `bounds`. The step is positive.
inline Span reach(Index first, Index step, Index count, Span bounds) {
  const auto steps_to = [&](Index bound) {
    return bound <= first ? 0 : std::min(count, step == 1 ? bound - first : ceil_div(bound - first, step));
  };
  return {steps_to(bounds.begin), steps_to(bounds.end)};
}

struct Rect {
  Span rows, cols;

  Index area() const { return checked_size({rows.size(), cols.size()}); }
  bool operator==(Rect other) const { return rows == other.rows && cols == other.cols; }
  Rect operator&(Rect other) const { return {rows & other.rows, cols & other.cols}; }
  Rect operator|(Rect other) const { return {rows | other.rows, cols | other.cols}; }
};

// The same rectangle of some slices of several images. An image that is no volume has one slice.
struct Region {
  Span images;
  Rect rect;
  Span slices{0, 1};

  Index volume() const { return slices.size() * rect.area(); }
  Index size() const { return images.size() * volume(); }
  // The shape of one image's slices, one below the other.
  Rect stacked() const { return {{0, slices.size() * rect.rows.size()}, {0, rect.cols.size()}}; }
};

// A batch of maps cut evenly into regions of at most `limit` positions: several whole images, some slices of one, bands
// of rows, or parts of bands if a band would have fewer than `least_rows` rows. Slices are cut too if a region would
// have fewer than `least_slices` of them.
class Grid {
 public:
  Grid(Index batch, Index rows, Index cols, Index limit, Index least_rows, Index depth = 1, Index least_slices = 1)
      : batch_(batch), depth_(depth), rows_(rows), cols_(cols) {
    const Index area = std::max<Index>(limit / std::min(least_slices, depth), 1);
    least_rows = std::clamp<Index>(least_rows, 1, std::min<Index>(rows, std::sqrt(area)));
    col_parts_ = ceil_div(cols, area / least_rows);
    row_parts_ = ceil_div(rows, area / ceil_div(cols, col_parts_));
    depth_parts_ =
        ceil_div(depth, std::max<Index>(limit / (ceil_div(rows, row_parts_) * ceil_div(cols, col_parts_)), 1));
    batch_parts_ = ceil_div(batch, std::max<Index>(limit / (depth * rows * cols), 1));
  }

  // Cuts more finely, where that is possible, until `tasks` for each region can be dealt evenly to the threads.
  Grid& balance(Index threads, Index tasks = 1) {
    while (count() * tasks % threads && batch_parts_ < batch_) ++batch_parts_;
    while (!deals_evenly(count() * tasks, threads) && depth_parts_ < depth_) ++depth_parts_;
    while (!deals_evenly(count() * tasks, threads) && row_parts_ < rows_) ++row_parts_;
    return *this;
  }

  Index count() const { return batch_parts_ * depth_parts_ * row_parts_ * col_parts_; }

  Index positions() const { return batch_ * depth_ * rows_ * cols_; }

  // The first region is the largest in every dimension.
  Region operator[](Index i) const {
    const Index band = i / col_parts_, slab = band / row_parts_;
    return {share(batch_, batch_parts_, slab / depth_parts_),
            {share(rows_, row_parts_, band % row_parts_), share(cols_, col_parts_, i % col_parts_)},
            share(depth_, depth_parts_, slab % depth_parts_)};
  }

 private:
  Index batch_, depth_, rows_, cols_, batch_parts_, depth_parts_, row_parts_, col_parts_;
};

// An arithmetic sequence.
struct Steps {
  Index first, step;

  Index operator[](Index i) const { return first + i * step; }
};

// A correlation along one axis: result i, at position out[i], sums over j the kernel's tap[j] times the source at
// position source(i, j). A strided input gradient is one such phase for each residue, and so multiplies no zeros.
struct Phase {
  Index count, taps;
  Steps out, tap;
  Index origin, stride, dilation;

  Index source(Index i, Index j) const { return origin + i * stride + j * dilation; }
  Span sources() const { return count && taps ? Span{origin, source(count - 1, taps - 1) + 1} : Span{0, 0}; }
  Span taps_within(Index i, Span bounds) const { return reach(source(i, 0), dilation, taps, bounds); }
  Span results_within(Index j, Span bounds) const { return reach(source(0, j), stride, count, bounds); }

  // Keeps the kernel's taps that lie in `window`.
  Phase only_taps(Span window) const {
    const Span kept = tap.step > 0 ? reach(tap.first, tap.step, taps, window)
                                   : reach(-tap.first, -tap.step, taps, {1 - window.end, 1 - window.begin});
    return {count, kept.size(), out, {tap[kept.begin], tap.step}, source(0, kept.begin), stride, dilation};
  }
};

// One spatial axis of the convolution. By default it is one that the layer lacks.
struct Axis {
  Index in = 1, out = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;

  Index ring(Index tap) const { return std::abs(2 * tap - (kernel - 1)) / 2; }
  Index halo() const { return (kernel - 1) * dilation; }

  // The live taps.
  Span window(Index radius) const {
    const Index dead = std::max<Index>((kernel - 1) / 2 - radius, 0);
    return radius < 0 ? Span{0, 0} : Span{dead, kernel - dead};
  }

  // What computes these positions of the output from the input.
  Phase forward(Span outputs) const {
    return {outputs.size(), kernel, {outputs.begin, 1}, {0, 1}, outputs.begin * stride - padding, stride, dilation};
  }

  // The pairs of an output and a live tap that do not fall on padding.
  Index reads(Index radius) const {
    const Phase phase = forward({0, out}).only_taps(window(radius));
    Index count = 0;
    for (Index j = 0; j < phase.taps; ++j) count += phase.results_within(j, {0, in}).size();
    return count;
  }

  // What computes these positions of the input gradient from the output gradient.
  std::vector<Phase> backward(Span inputs) const {
    const Index common = std::gcd(stride, dilation), period = stride / common;
    std::vector<Phase> phases;
    for (Index first = inputs.begin; first < std::min(inputs.end, inputs.begin + stride); ++first) {
      Index last = kernel - 1;
      while (last >= 0 && (first + padding - last * dilation) % stride) --last;
      phases.push_back({ceil_div(inputs.end - first, stride),
                        last < 0 ? 0 : last / period + 1,
                        {first, stride},
                        {last, -period},
                        (first + padding - last * dilation) / stride,
                        1,
                        dilation / common});
    }
    return phases;
  }

  // What computes these positions of the output or, if `transposed`, of the input gradient.
  std::vector<Phase> phases(Span results, bool transposed) const {
    return transposed ? backward(results) : std::vector{forward(results)};
  }
  Index source_size(bool transposed) const { return transposed ? out : in; }
  Index result_size(bool transposed) const { return transposed ? in : out; }
};

// The phases that compute a rectangle of the output or, if `transposed`, of the input gradient.
struct Phases {
  std::vector<Phase> rows, cols;
  Rect sources{};

  Phases(const Axis& down, const Axis& across, Rect results, bool transposed)
      : rows(down.phases(results.rows, transposed)), cols(across.phases(results.cols, transposed)) {
    for (const Phase& phase : rows) sources.rows = sources.rows | phase.sources();
    for (const Phase& phase : cols) sources.cols = sources.cols | phase.sources();
  }
};

}  // namespace sdc
