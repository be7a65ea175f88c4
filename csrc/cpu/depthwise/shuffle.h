// Sorts the channels of channels-last maps by radius while they are staged.
//
// A full sort would move each element alone. Here a few neighbouring blocks, a unit, are sorted among themselves. Their
// vectors of one pixel fit in registers, where each new vector takes one shuffle for every two old ones.
#pragma once

#include <optional>

#include "prefetch.h"

namespace sdc {

class Shuffle {
 public:
  // Null unless the layer is depthwise and channels-last, and skipping saves more than this costs. `staged` says
  // whether its maps would be copied anyway.
  static std::optional<Shuffle> of(const Problem& p, bool staged) {
    const Index blocks = p.groups / kLanes;
    const auto fits = [](const View& view) { return !view.data || (view.interleaved() && !view.accumulate); };
    if (kLanes < 8 || !p.radii || p.per == Per::kSample || p.group_channels * p.group_filters > 1 || blocks < 2 ||
        p.taps() <= 9 || !fits(p.x) || !fits(p.y) || !fits(p.dx)) {
      return {};
    }
    // All in multiplications of vectors, over the pass.
    const double inputs = double(p.batch) * p.down.in * p.across.in,
                 outputs = double(p.batch) * p.down.out * p.across.out;
    const int sums = p.dx.data && p.dw.data ? 2 : 1;
    // Wide layers are often divided among the threads by units.
    const Index fewest = ceil_div(blocks, kMostBlocks);
    const Index units = fewest > 2 * p.threads ? round_up(fewest, p.threads) : fewest;
    const bool spills = from_memory(p) && ceil_div(blocks, units) * kLanes * p.down.in * p.across.in > kCachedFloats;
    const double each = spills ? kSpilled : staged ? kShuffled : kStaged;
    const double price = blocks * (each * (sums * inputs + outputs) + kPlanned + kWeight * p.taps());
    const std::vector<double> works = p.live_products();
    const double repeats = double(sums) * p.batch;
    if (blocks * repeats * works.back() <= price) return {};

    Shuffle shuffle(p, units);
    double saved = 0;
    for (Index first = 0; first < blocks * kLanes; first += kLanes) {
      saved += works[*std::max_element(p.radii + first, p.radii + first + kLanes) + 1] -
               works[p.radii[shuffle.order_[first]] + 1];
    }
    return repeats * saved > price ? std::optional(std::move(shuffle)) : std::nullopt;
  }

  // The whole blocks are shared evenly among so many units. A last block that is not full stays as it is.
  Index units() const { return units_; }
  // The channel in each lane.
  const int* order() const { return order_.data(); }

  // `load_maps`, or `store_maps`, for whole units of the order, and maps that lie within the image.
  template <bool Store>
  void copy(const View& view, Index image, Channels channels, const Maps& maps) const {
    const Index first = (channels.order - order()) / kLanes;
    const Span rows = maps.rect.rows, cols = maps.rect.cols;
    with_element(view.dtype, [&](auto element) {
      using T = decltype(element);
      for (Index y = rows.begin; y < rows.end; ++y) {
        T* tensor = static_cast<T*>(view.data) + image * view.image + y * view.row + cols.begin * view.pixel;
        for (Index b = first; b < first + channels.blocks(); b += sizes_[b]) {
          with_constant<4, kMostBlocks>(std::max(sizes_[b], 4), [&](auto held) {
            copy_row<Store, held()>(tensor + b * kLanes, view.pixel, maps.at(y, cols.begin) + (b - first) * maps.block,
                                    maps, sizes_[b], (Store ? places_ : picks_).data() + b * kLanes);
          });
        }
      }
    });
  }

 private:
  static constexpr int kMostBlocks = kLanes == 16 ? 6 : 4;
  // What a vector costs to shuffle in a copy; to copy for that alone; and the same if a unit's staged maps are so large
  // that those arriving from memory push them out of the L2 cache. Then what a block costs to sort, and each
  // of its taps to read out of order.
  static constexpr double kShuffled = kLanes == 16 ? 4 : 7, kStaged = 10, kSpilled = 25;
  static constexpr double kPlanned = 1000, kWeight = 6;
  static constexpr Index kCachedFloats = 32 << 10;

  Shuffle(const Problem& p, Index units)
      : units_(units), sizes_(p.groups / kLanes), order_(p.groups), picks_(p.groups), places_(p.groups) {
    const Index sorted = p.groups / kLanes * kLanes;
    std::iota(order_.begin() + sorted, order_.end(), sorted);
    for (Index unit = 0; unit < units; ++unit) {
      const Span blocks = share(sorted / kLanes, units, unit);
      const Index first = blocks.begin * kLanes, end = blocks.end * kLanes;
      sizes_[blocks.begin] = blocks.size();
      sort_by_radius(p.radii, {first, end}, p.outer_ring(), order_.data());
      for (Index lane = first; lane < end; ++lane) {
        picks_[lane] = order_[lane] - first, places_[order_[lane]] = lane - first;
      }
    }
  }

  // One unit on one row. Lane i of the unit's new vectors is lane `picks[i]` of its old ones.
  template <bool Store, int Held, class T>
  __attribute__((noinline)) static void copy_row(T* tensor, Index pixel, float* buffer, const Maps& maps, Index blocks,
                                                 const int* picks) {
    const Index cols = maps.rect.cols.size(), buffer_pixel = maps.pixel, buffer_block = maps.block;
    IntVec own[Held] = {}, from[Held][Held / 2];
    SDC_UNROLL for (int i = 0; i < Held; ++i) {
      if (i < blocks) own[i] = load<IntVec>(picks + i * kLanes);
      SDC_UNROLL for (int pair = 1; pair < Held / 2; ++pair) from[i][pair] = (2 * pair * kLanes - 1 - own[i]) >> 31;
    }
    for (Index x = 0; x < cols; ++x, tensor += pixel, buffer += buffer_pixel) {
      Vec old[Held];
      SDC_UNROLL for (int i = 0; i < Held; ++i) {
        old[i] = i >= blocks ? Vec{} : Store ? load(buffer + i * buffer_block) : read<kLanes>(tensor + i * kLanes);
      }
      SDC_UNROLL for (int i = 0; i < Held; ++i) {
        if (i >= blocks) break;
        IntVec bits = bits_as<IntVec>(permute(old[0], old[1], own[i]));
        SDC_UNROLL for (int pair = 1; pair < Held / 2; ++pair) {
          bits ^= (bits ^ bits_as<IntVec>(permute(old[2 * pair], old[2 * pair + 1], own[i]))) & from[i][pair];
        }
        if constexpr (Store) {
          write_rounded<kLanes>(tensor + i * kLanes, rounded<T, kLanes>(bits_as<Vec>(bits)));
        } else {
          store(buffer + i * buffer_block, bits);
        }
      }
    }
  }

  Index units_;
  std::vector<int> sizes_;  // Of each unit, at its first block.
  std::vector<int> order_;
  std::vector<int> picks_, places_;  // Within a unit: the channel in each lane, and the lane of each channel.
};

}  // namespace sdc
