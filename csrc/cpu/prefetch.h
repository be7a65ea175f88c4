// Fetches the maps of the next step while the kernel computes this one. The hardware does not foresee a kernel's
// strided reads, and without this the time for memory and the time for arithmetic add up.
#pragma once

#include <tuple>

#include "maps.h"

namespace sdc {

class Prefetch {
 public:
  void clear() {
    ranges_.clear();
    next_ = bytes_ = step_ = 0;
    at_ = end_ = nullptr;
  }

  void add(const View& view, Index image, Channels channels, Rect rect) {
    const auto [rows, cols] = rect & view.bounds();
    if (!view.data || rows.empty() || cols.empty()) return;
    const Index first = image * view.image + rows.begin * view.row + cols.begin * view.pixel;
    if (view.pixel == 1) {
      const bool whole_rows = view.row == cols.size();
      for (Index lane = 0; lane < channels.count; ++lane) {
        const Index plane = first + channels[lane] * view.channel;
        add_rows(view, plane, whole_rows ? rows.size() * view.row : cols.size(), whole_rows ? 1 : rows.size(), view.row);
      }
    } else if (view.channel == 1 && !channels.order) {
      for (Index y = 0; y < rows.size(); ++y) {
        add_rows(view, first + y * view.row + channels.first, channels.count * channels.step, cols.size(), view.pixel);
      }
    }
  }

  // Spreads what was added over this many calls of `advance`.
  void spread_over(Index calls) { step_ = round_up(ceil_div(bytes_, std::max<Index>(calls, 1)), kLineBytes); }

  SDC_INLINE void advance() {
    for (Index left = step_; left > 0;) {
      if (at_ >= end_) {
        if (next_ == static_cast<Index>(ranges_.size())) return;
        std::tie(at_, end_) = ranges_[next_++];
      }
      const char* at = at_;
      const char* stop = std::min(at + left, end_);
      for (; at < stop; at += kLineBytes) __builtin_prefetch(at, 0, 3);
      left -= at - at_;
      at_ = at;
    }
  }

 private:
  static constexpr Index kLineBytes = kLineFloats * sizeof(float);

  void add_rows(const View& view, Index first, Index length, Index count, Index stride) {
    if (length == stride) length *= std::exchange(count, 1);
    for (Index i = 0; i < count; ++i) {
      const char* begin = view.at(first + i * stride);
      const char* end = view.at(first + i * stride + length);
      if (!ranges_.empty() && ranges_.back().second == begin) {
        ranges_.back().second = end;
      } else {
        begin -= reinterpret_cast<std::uintptr_t>(begin) % kLineBytes;
        ranges_.emplace_back(begin, end);
      }
      bytes_ += end - begin;
    }
  }

  std::vector<std::pair<const char*, const char*>> ranges_;
  Index next_ = 0, bytes_ = 0, step_ = 0;
  const char *at_ = nullptr, *end_ = nullptr;
};

}  // namespace sdc
