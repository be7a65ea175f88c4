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
  // a shuffle's order, that moves them. There is room for so many images at once.
  Patch(const View& view, Channels channels, Rect rect, Index images = 1, Index planes = 1, bool may_stay = true,
        const Shuffle* shuffle = nullptr)
      : view_(view),
        channels_(channels),
        shuffle_(shuffle),
        planes_(planes),
        rect_(rect & view.bounds()),
        stays_(may_stay && usable_in_place(view, channels)),
        block_(spread(rect_.area() * kLanes)),
        plane_(checked_size({channels.blocks(), block_})),
        staged_({!stays_, images, planes, plane_}) {
    // The planes of small groups that lie side by side are dealt out in one copy, which shuffles whole vectors.
    if (planes == 1 || planes > kLanes || !view.interleaved() || channels.order || channels.count % kLanes) return;
    dealt_.resize(planes * channels.count);
    for (Index i = 0; i < planes; ++i) {
      for (Index group = 0; group < channels.count; ++group) dealt_[i * channels.count + group] = group * planes + i;
    }
  }

  bool stays() const { return stays_; }
  Index plane() const { return plane_; }
  Index image() const { return stays_ ? view_.image : planes_ * plane_; }

  // Those of the first image that is loaded or stored.
  Maps maps(Index image, Index plane = 0) const {
    if (stays_) return cropped(in_place(view_, image, channels_), rect_);
    return {staged_ + plane * plane_, rect_, rect_.cols.size() * kLanes, kLanes, block_};
  }

  // The maps from this block on.
  Maps blocks_from(Index block, Index image, Index plane = 0) const {
    const Maps all = maps(image, plane);
    return all.shifted(block * all.block);
  }

  void load(Span images) const { copy<false>(images); }
  void store(Span images) const { copy<true>(images); }
  void load(Index image) const { load(Span{image, image + 1}); }
  void store(Index image) const { store(Span{image, image + 1}); }

 private:
  template <bool Store>
  void copy(Span images) const {
    for (Index i = 0; i < images.size() && !stays_; ++i) copy<Store>(images.begin + i, maps(0).shifted(i * image()));
  }

  template <bool Store>
  void copy(Index image, const Maps& staged) const {
    if (shuffle_) return shuffle_->copy<Store>(view_, image, channels_, staged);
    const auto move = Store ? store_maps : load_maps;
    const auto [first, count, order, step] = channels_;
    if (!dealt_.empty()) return move(view_, image, {first, planes_ * count, dealt_.data()}, staged);
    for (Index i = 0; i < planes_; ++i) move(view_, image, {first + i, count, order, step}, staged.shifted(i * plane_));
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

}  // namespace sdc
