// Fetches into the L2 cache, a few lines at a time between the tiles of a product, what the next copy or transform will
// touch. Those do too little arithmetic to hide the wait for memory, and the products have plenty.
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

  // Spreads what has been added over about this many steps.
  void pace(Index steps) { each_ = ceil_div(lines_, std::max<Index>(steps, 1)); }

  SDC_INLINE void step() {
    for (Index wanted = each_; wanted > 0 && next_ < runs_.size();) {
      Runs& run = runs_[next_];
      const Index lines = std::min(wanted, run.lines - done_);
      const char* at = run.first + done_ * kLineBytes;
      for (Index i = 0; i < lines; ++i) __builtin_prefetch(at + i * kLineBytes, 0, 2);
      wanted -= lines, done_ += lines;
      if (done_ < run.lines) return;
      done_ = 0, run.first += run.stride;
      next_ += --run.count == 0;
    }
  }

  void clear() { runs_.clear(), next_ = done_ = lines_ = each_ = 0; }

 private:
  static constexpr Index kLineBytes = kLineFloats * sizeof(float);
  static constexpr Index kMostLines = 8 << 10;  // More would only evict the first.

  struct Runs {
    const char* first;
    Index lines, count, stride;
  };

  void add(const View& view, Index offset, Index length, Index count, Index stride) {
    const Index lines = ceil_div(length * view.element_bytes(), kLineBytes);
    runs_.push_back({view.at(offset), lines, count, stride * view.element_bytes()});
    lines_ += lines * count;
  }

  std::vector<Runs> runs_;
  std::size_t next_ = 0;
  Index done_ = 0, lines_ = 0, each_ = 0;
};

}  // namespace sdc
