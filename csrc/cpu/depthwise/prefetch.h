// Fetches the cache lines that a task will need next, a few at a time while it computes.
//
// The hardware cannot foresee one block of channels out of each pixel, nor fetch ahead while the kernels work from
// their own buffers. Asking for all the lines at once would only wait for them there.
#pragma once

#include "../core/problem.h"

namespace sdc {

// The bytes of the maps that a pass reads and writes.
inline Index bytes_of_pass(const Problem& p) {
  const Index inputs = p.groups * p.group_channels * p.down.in * p.across.in * (p.dx.data && p.dw.data ? 2 : 1);
  return p.batch * (inputs + p.filters() * p.down.out * p.across.out) * p.x.element_bytes();
}

// Smaller maps are likely to be in a cache already, and then prefetching them only costs time: more of it where a
// whole line goes with each vector of work.
inline bool from_memory(const Problem& p) { return bytes_of_pass(p) >= (kLanes == kLineFloats ? 18 : 12) << 20; }

class Prefetcher {
 public:
  struct Loop {
    Index count, step;
    const int* order = nullptr;

    Index operator[](Index i) const { return (order ? order[i] : i) * step; }
  };

  // Forgets what has not been fetched.
  void clear() { count_ = current_ = left_ = lines_ = 0; }

  bool idle() const { return current_ == count_ && !left_; }

  // Queues a rectangle of some channels, each with the others of its group. Up to four may wait.
  void add(const View& view, Index image, Channels channels, Rect rect) {
    const auto [rows, cols] = rect & view.bounds();
    if (!view.data || rows.empty() || cols.empty()) return;
    const Index bytes = view.element_bytes();
    Loop loops[3] = {{cols.size(), view.pixel * bytes},
                     {rows.size(), view.row * bytes},
                     {channels.count * channels.step, view.channel * bytes, channels.order}};
    if (view.channel == 1) std::rotate(loops, loops + 2, loops + 3);
    if (loops[0].step != bytes || (channels.order && (view.channel == 1 || channels.step > 1))) return;
    const Index offset =
        image * view.image + channels.first * view.channel + rows.begin * view.row + cols.begin * view.pixel;
    add(view.at(offset), loops[0].count * bytes, loops[1], loops[2]);
  }

  // The same for several images. Only whole ones that adjoin can be queued together.
  void add(View view, Span images, Channels channels, Rect rect) {
    if (images.size() > 1) {
      if (view.image != view.height * view.row) return;
      rect.rows = {0, view.height *= images.size()};
    }
    add(view, images.begin, channels, rect);
  }

  // Queues a run of bytes at each step of two loops.
  void add(const char* first, Index bytes, Loop inner, Loop outer) {
    if (!inner.count || !outer.count) return;
    Loop loops[3] = {{bytes, 1}, inner, outer};
    // Joins the innermost loop with those that continue it.
    const auto merge = [&] {
      for (int i = 0;
           i < 2 && !loops[1].order && (loops[1].count == 1 || loops[1].step == loops[0].count * loops[0].step); ++i) {
        loops[0].count *= loops[1].count, loops[1] = loops[2], loops[2] = {1, 0};
      }
    };
    merge();
    loops[0] = {ceil_div(loops[0].count, kLineBytes), kLineBytes};
    if (loops[0].count == 1 && !loops[1].order) std::rotate(loops, loops + 1, loops + 3), merge();
    queue_[count_++] = {first, {loops[0], loops[1], loops[2]}, 0, 0};
    lines_ += loops[0].count * loops[1].count * loops[2].count;
  }

  // Spreads what is queued over this many units of work.
  void spread_over(Index work) { rate_ = ceil_div(lines_ << 8, std::max<Index>(work, 1)); }

  // Called for each piece of work.
  SDC_INLINE void advance(Index work) { fetch_now(lines_for(work)); }

  // The same for a kernel that can spread adjacent lines over the work, since a burst of prefetches holds up the loads
  // behind it. Returns the first of the `lines_for(work)` that it should fetch, or null if they are not adjacent.
  SDC_INLINE const char* claim(Index work) {
    const Index lines = lines_for(work);
    if ((!left_ && !next_run()) || left_ < lines || step_ != kLineBytes) return nullptr;
    left_ -= lines;
    return std::exchange(at_, at_ + lines * kLineBytes);
  }

  Index lines_for(Index work) const { return (work * rate_ + 255) >> 8; }

  static constexpr Index kLineBytes = kLineFloats * sizeof(float);

 private:
  struct Box {
    const char* first;
    Loop loops[3];
    Index middle, outer;
  };

  SDC_INLINE void fetch_now(Index wanted) {
    while (wanted > 0) {
      if (__builtin_expect(!left_, 0) && !next_run()) return;
      const Index count = std::min(wanted, left_), step = step_;
      const char* at = at_;
      for (Index i = 0; i < count; ++i, at += step) __builtin_prefetch(at, 0, 2);
      at_ = at, left_ -= count, wanted -= count;
    }
  }

  bool next_run() {
    if (current_ == count_) return false;
    Box& box = queue_[current_];
    at_ = box.first + box.loops[1][box.middle] + box.loops[2][box.outer];
    left_ = box.loops[0].count, step_ = box.loops[0].step;
    if (++box.middle == box.loops[1].count) box.middle = 0, current_ += ++box.outer == box.loops[2].count;
    return true;
  }

  Box queue_[4];
  const char* at_ = nullptr;
  Index count_ = 0, current_ = 0, left_ = 0, step_ = 0, lines_ = 0;
  Index rate_ = 0;  // In 256ths of a line, for each unit of work.
};

// Spreads a prefetcher's lines evenly over the steps of a kernel, each of which has room for `Lines` prefetches. The
// kernel goes through bands of `rows` rows, with `work` units of work in a row and `steps` steps in a band.
template <int Lines>
class Pacer {
 public:
  SDC_INLINE Pacer(Prefetcher* prefetcher, Index work, Index rows, Index steps)
      : prefetcher_(prefetcher), work_(work), rows_(rows) {
    if (!prefetcher) return;
    const Index pace = ceil_div(prefetcher->lines_for(work * rows) * kBytes, std::max<Index>(steps, 1));
    if (pace <= (Lines + 1) * kBytes) pace_ = pace;
  }

  SDC_INLINE void start_band() {
    ahead_ = pace_ ? prefetcher_->claim(work_ * rows_) : nullptr;
    by_rows_ = !ahead_ && prefetcher_ && !prefetcher_->idle();
  }

  // If a band's lines are not adjacent, a row's may be. Failing that, they are fetched in a burst.
  SDC_INLINE void start_row() {
    if (__builtin_expect(!by_rows_, 1)) return;
    ahead_ = pace_ ? prefetcher_->claim(work_) : nullptr;
    if (!ahead_) prefetcher_->advance(work_);
  }

  SDC_INLINE void step() {
    if (!ahead_) return;
    SDC_UNROLL for (int i = 0; i < Lines; ++i) __builtin_prefetch(ahead_ + i * kBytes, 0, 2);
    ahead_ += pace_;
  }

 private:
  static constexpr Index kBytes = Prefetcher::kLineBytes;

  Prefetcher* const prefetcher_;
  const Index work_, rows_;
  Index pace_ = 0;  // In bytes a step. It stays 0 if the steps could not keep up.
  const char* ahead_ = nullptr;
  bool by_rows_ = false;
};

}  // namespace sdc
