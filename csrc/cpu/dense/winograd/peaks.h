// The largest magnitude over the channels of each pixel, which is all that Winograd's guard needs to know of most data.
#pragma once

#include "../../core/guard.h"

namespace sdc::winograd {

// Calls `f(data, number, count)` for the pixels of a rectangle, kLanes at a time where there are so many. They are
// numbered row by row.
template <class F>
SDC_INLINE void for_each_vector_of_pixels(const Maps& maps, Rect rect, F f) {
  Index rows = rect.rows.size(), cols = rect.cols.size();
  if (maps.row == cols * maps.pixel) cols *= std::exchange(rows, 1);
  for (Index y = 0; y < rows && cols > 0; ++y) {
    const float* from = maps.at(rect.rows.begin + y, rect.cols.begin);
    Index x = 0;
    for (; x + kLanes <= cols; x += kLanes)
      f(from + x * maps.pixel, y * cols + x, std::integral_constant<int, kLanes>{});
    if (x < cols) f(from + x * maps.pixel, y * cols + x, int(cols - x));
  }
}

// These bits, below the 64th, of a word.
inline std::uint64_t bit_range(Span bits) { return ((std::uint64_t{1} << bits.size()) - 1) << bits.begin; }

// Magnitudes are held as their bits, whose order is theirs, with NaN the largest.
class Peaks {
 public:
  explicit Peaks(Rect rect) : rect(rect), bits_(rect.area() + kLanes) {}

  const Rect rect;
  // Set by `summarise`: the exponents of the least and the greatest peak above zero, and whether any peak is zero.
  int least = 0, greatest = -1;
  bool has_empty = false;

  bool all_empty() const { return greatest < 0; }
  bool filled(Index y, Index x) const {
    return rect.rows.has(y) && rect.cols.has(x) && row(y)[x - rect.cols.begin] != 0;
  }
  const int* row(Index y) const { return bits_.data() + (y - rect.rows.begin) * rect.cols.size(); }

  // Takes in more channels. `counted(block)` marks the lanes that count.
  template <class Counted>
  void add(const Maps& maps, Index blocks, Counted counted) {
    const Index pixel = maps.pixel, stride = maps.block;
    for_each_vector_of_pixels(maps, rect, [&](const float* from, Index first, auto count) SDC_LAMBDA {
      IntVec v[kLanes] = {};
      for (Index block = 0; block < blocks; ++block, from += stride) {
        const IntVec mask = counted(block) & 0x7fffffff;
        SDC_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i < count) v[i] = larger(v[i], load<IntVec>(from + i * pixel) & mask);
        }
      }
      const IntVec peaks = fold_lanes(v, [](IntVec a, IntVec b) SDC_LAMBDA { return larger(a, b); });
      store(&bits_[first], larger(load<IntVec>(&bits_[first]), peaks));
    });
  }

  void summarise() {
    using Bits = Simd<std::uint32_t, kLanes>;
    const Index area = rect.area();
    IntVec highest{}, empty{};
    Bits lowest = ~Bits{};  // Less one, so that zero comes last.
    for (Index i = 0; i < area; i += kLanes) {
      const IntVec peaks = load<IntVec>(bits_.data() + i);
      const Bits shifted = bits_as<Bits>(peaks) - 1;
      highest = larger(highest, peaks);
      lowest = shifted < lowest ? shifted : lowest;
      empty |= (peaks == 0) & (lane_numbers() < int(std::min<Index>(area - i, kLanes)));
    }
    std::uint32_t low = ~0u;
    int high = 0, any_empty = 0;
    for (int i = 0; i < kLanes; ++i)
      low = std::min(low, +lowest[i]), high = std::max(high, +highest[i]), any_empty |= empty[i];
    has_empty = any_empty;
    if (high) least = (low + 1) >> 23, greatest = high >> 23;
  }

  // If the least and the greatest are too close for a gap, those between are left out.
  Exponents exponents() const {
    Exponents found;
    if (all_empty()) return found;
    found.add(least), found.add(greatest);
    if (greatest - least < Exponents::kGap) return found;
    bool seen[256] = {};
    for (int peak : bits_) seen[peak >> 23] = true;
    for (int exponent = least + 1; exponent < greatest; ++exponent) {
      if (seen[exponent]) found.add(exponent);
    }
    return found;
  }

  // A bit for each of these pixels of a row, which are fewer than 64, that is not empty.
  std::uint64_t filled_bits(Index y, Span cols) const {
    const Span held = cols & rect.cols;
    if (!rect.rows.has(y) || held.empty()) return 0;
    const int* peaks = row(y) + (held.begin - rect.cols.begin);
    std::uint64_t bits = 0;
    for (Index x = 0; x < held.size(); x += kLanes) bits |= std::uint64_t{lane_bits(load<IntVec>(peaks + x))} << x;
    return (bits & bit_range({0, held.size()})) << (held.begin - cols.begin);
  }

  // The row and the column of some pixel that is not empty.
  std::pair<Index, Index> any_filled() const {
    const Index i = std::find_if(bits_.begin(), bits_.end(), [](int peak) { return peak; }) - bits_.begin();
    return {rect.rows.begin + i / rect.cols.size(), rect.cols.begin + i % rect.cols.size()};
  }

 private:
  static SDC_INLINE IntVec larger(IntVec a, IntVec b) { return a > b ? a : b; }

  std::vector<int> bits_;  // With a vector of zeros at the end.
};

}  // namespace sdc::winograd
