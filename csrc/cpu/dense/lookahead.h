// Fetches, a line at a time between the steps of a product, what the next copy or transform will touch. Those do too
// little arithmetic to hide the wait for memory, and the products have plenty. A burst of fetches would hold up the
// product's own loads.
#pragma once

#include "../core/pack.h"

namespace sdc {

class Lookahead {
 public:
  // Adds a rectangle of one image. Only dense planes or pixels are worth it.
  void add(const View& view, Rect rect, Channels channels) {
    const auto [rows, cols] = rect & view.bounds();
    if (rows.empty() || cols.empty() || channels.count <= 0 || lines_ > kMostLines) return;
    const Index corner = rows.begin * view.row + cols.begin * view.pixel;
    if (view.pixel == 1 && 2 * cols.size() > (rows.size() > 1 ? view.row : 0)) {
      const Index length = (rows.size() - 1) * view.row + cols.size();
      for (Index lane = 0, count = channels.order ? 1 : channels.count; lane < channels.count; lane += count) {
        add(view, corner + channels[lane] * view.channel, length, count, view.channel);
      }
    } else if (view.interleaved() && (channels.consecutive() || 2 * channels.count > view.pixel)) {
      if (2 * channels.count > view.pixel) return add(view, corner, cols.size() * view.pixel, rows.size(), view.row);
      const Index joined = view.row == cols.size() * view.pixel ? rows.size() : 1;
      for (Index y = 0; y < rows.size(); y += joined) {
        add(view, corner + y * view.row + channels.first, channels.count, joined * cols.size(), view.pixel);
      }
    }
  }

  // Spreads what has been added over about this many calls of `take`.
  void pace(Index calls) { each_ = ceil_div(lines_, std::max<Index>(calls, 1)), end_ = runs_.size(); }

  // Evenly spaced addresses. The last one repeats, which costs nothing.
  struct Lines {
    Index next, last, step;

    static Lines one(const void* at) { return {reinterpret_cast<Index>(at), reinterpret_cast<Index>(at), 0}; }

    SDC_INLINE void fetch_next() {
      __builtin_prefetch(reinterpret_cast<const void*>(next));
      next = std::min(next + step, last);
    }
  };

  // The lines that are due, as far as one run goes, for a caller that can fetch `most`.
  SDC_INLINE Lines take(Index most) {
    if (next_ == end_) return Lines::one(this);
    Runs& run = runs_[next_];
    const Index count = std::min({due_ += each_, most, run.lines - done_}), first = run.first + done_ * run.step;
    due_ -= count, done_ += count;
    if (done_ == run.lines) done_ = 0, run.first += run.stride, next_ += --run.count == 0;
    return {first, first + (count - 1) * run.step, run.step};
  }

  void clear() { runs_.clear(), next_ = end_ = done_ = lines_ = each_ = due_ = 0; }

 private:
  static constexpr Index kLineBytes = kLineFloats * sizeof(float);
  static constexpr Index kMostLines = 8 << 10;  // More would only evict the first.
  static constexpr Index kShortRun = 4;         // Runs of so few lines are walked across: one line of each in turn.

  struct Runs {
    Index first, lines, step, count, stride;
  };

  // Adds `count` runs of `length` elements, `stride` apart.
  void add(const View& view, Index offset, Index length, Index count, Index stride) {
    const Index lines = ceil_div(length * view.element_bytes(), kLineBytes), apart = stride * view.element_bytes();
    const Index first = reinterpret_cast<Index>(view.at(offset));
    const bool across = lines <= kShortRun && lines < count;
    runs_.push_back(across ? Runs{first, count, apart, lines, kLineBytes}
                           : Runs{first, lines, kLineBytes, count, apart});
    lines_ += lines * count;
  }

  std::vector<Runs> runs_;
  Index next_ = 0, end_ = 0, done_ = 0, lines_ = 0, each_ = 0, due_ = 0;
};

}  // namespace sdc
