// A rectangle of one tensor's channels in the kernels' layout: where it lies if it can be, and otherwise staged.
#pragma once

#include "prefetch.h"
#include "shuffle.h"

namespace sdc {

inline Maps cropped(const Maps& maps, Rect rect) {
  return {maps.at(rect.rows.begin, rect.cols.begin), rect, maps.row, maps.pixel, maps.block};
}

class Patch {
 public:
  // A lane stands for a group of `planes` channels, the first of which `channels` names. If they are whole units of
  // a shuffle's order, that moves them.
  Patch(const View& view, Channels channels, Rect rect, Index planes = 1, bool may_stay = true,
        const Shuffle* shuffle = nullptr)
      : view_(view),
        channels_(channels),
        shuffle_(shuffle),
        planes_(planes),
        rect_(rect & view.bounds()),
        stays_(may_stay && usable_in_place(view, channels)),
        block_(spread(rect_.area() * kLanes)),
        plane_(checked_size({channels.blocks(), block_})),
        staged_({!stays_, planes, plane_}) {
    // The planes of small groups that lie side by side are dealt out in one copy, which shuffles whole vectors.
    if (planes == 1 || planes > kLanes || !view.interleaved() || channels.order || channels.count % kLanes) return;
    dealt_.resize(planes * channels.count);
    for (Index i = 0; i < planes; ++i) {
      for (Index group = 0; group < channels.count; ++group) dealt_[i * channels.count + group] = group * planes + i;
    }
  }

  bool stays() const { return stays_; }
  Index plane() const { return plane_; }

  Maps maps(Index image, Index plane = 0) const {
    if (stays_) return cropped(in_place(view_, image, channels_), rect_);
    return {staged_ + plane * plane_, rect_, rect_.cols.size() * kLanes, kLanes, block_};
  }

  // The maps from this block on.
  Maps blocks_from(Index block, Index image, Index plane = 0) const {
    const Maps all = maps(image, plane);
    return all.shifted(block * all.block);
  }

  void load(Index image) const {
    shuffle_ ? shuffle_->copy<false>(view_, image, channels_, maps(image)) : copy(image, load_maps);
  }
  void store(Index image) const {
    shuffle_ ? shuffle_->copy<true>(view_, image, channels_, maps(image)) : copy(image, store_maps);
  }

 private:
  template <class Move>
  void copy(Index image, Move move) const {
    if (stays_) return;
    const auto [first, count, order, step] = channels_;
    if (!dealt_.empty()) return move(view_, image, {first, planes_ * count, dealt_.data()}, maps(image));
    for (Index i = 0; i < planes_; ++i) move(view_, image, {first + i, count, order, step}, maps(image, i));
  }

  const View& view_;
  const Channels channels_;
  const Shuffle* const shuffle_;
  const Index planes_;
  const Rect rect_;
  const bool stays_;
  const Index block_, plane_;
  const Scratch staged_;
  std::vector<int> dealt_;
};

// In float16 the gradient of a filter with no taps overflows, and zero times that is NaN. So those lanes are zeroed.
inline bool must_drop_lanes(const View& dy, IntVec radii) { return dy.dtype == Dtype::kFloat16 && any(radii < 0); }

inline void drop_lanes(const Maps& dy, IntVec radii) {
  for (Index y = dy.rect.rows.begin; y < dy.rect.rows.end; ++y) {
    for (Index x = dy.rect.cols.begin; x < dy.rect.cols.end; ++x)
      store(dy.at(y, x), keep(radii >= 0, load(dy.at(y, x))));
  }
}

}  // namespace sdc
