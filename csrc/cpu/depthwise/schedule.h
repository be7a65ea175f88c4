// How the direct depthwise kernels cut a layer into tasks: chunks of blocks of groups, over ranges of regions.
#pragma once

#include "kernels.h"
#include "walking.h"

namespace sdc {

// Some outputs, and the tensors as they are seen from there.
struct Piece {
  Axis down;
  View x, y, dx;
  Span images;
  Rect outputs;
};

class Schedule {
 public:
  // If `units` is not 0, the blocks are sorted within so many even shares, which chunks may not cut.
  Schedule(const Problem& problem, bool sorted, Index units)
      : p(problem),
        walks_(!sorted && (kCanMask || p.groups >= kLanes) && can_walk(p, p.outer_ring(), p.x.dtype) &&
               p.all_maps([&](const View& view) {
                 return (view.channel == 1 || p.groups == 1) && !view.accumulate && view.dtype == p.x.dtype;
               })),
        all_in_place_(walks_ ||
                      (!sorted && p.groups >= kLanes && p.all_maps([&](const View& view) { return stays(p, view); }))),
        in_place_(all_in_place_ || (!sorted && stays(p, p.x))),
        residues_(count_residues()),
        down_(residue(0).down),
        grain_(p.x.interleaved() && !units ? kLineFloats / kLanes : 1),
        whole_blocks_(p.groups / kLanes),
        units_(units ? units : ceil_div(whole_blocks_, grain_)),
        whole_chunks_(count_whole_chunks()),
        grid_(cut_regions()) {}

  // Larger kernels reread their source often enough to repay a copy, the sooner if pixels crowd into few cache sets.
  static bool may_stay(const Problem& p, const View& view) {
    const Index step = view.pixel * p.across.dilation;
    return p.taps() <= (step % 128 ? 13 * 13 : step % 512 ? 7 * 7 : step % 1024 ? 5 * 5 : 4 * 4);
  }

  static bool stays(const Problem& p, const View& view) {
    return p.group_channels * p.group_filters == 1 && usable_in_place(view, {0, kLanes}) && may_stay(p, view);
  }

  // Whether the walking kernels take the whole layer, where it lies.
  bool walks() const { return walks_; }
  // Whether no maps are staged.
  bool all_in_place() const { return all_in_place_; }

  // If all else is used in place, a last block that is not full overlaps the one before: see `Kernels`. Otherwise it is
  // a chunk of its own.
  bool overlaps() const { return all_in_place_ && whole_blocks_; }
  Index chunks() const { return whole_chunks_ + (p.groups % kLanes && !overlaps()); }

  Span groups_of(Index chunk) const {
    if (chunk == whole_chunks_) return {whole_blocks_ * kLanes, p.groups};
    const Span units = share(units_, whole_chunks_, chunk);
    return {first_group(units.begin), chunk + 1 == chunks() ? p.groups : first_group(units.end)};
  }

  Index regions() const { return residues_ * grid_.count(); }

  Piece region(Index i) const {
    Piece piece = residue(i % residues_);
    const Region region = grid_[i / residues_];
    piece.images = region.images, piece.outputs = region.rect & piece.y.bounds();
    return piece;
  }

  // Into how many ranges the regions are cut, so that each thread has several tasks.
  Index parts(Index least) const {
    const Index wanted = p.threads == 1 ? 1 : ceil_div(kTasksPerThread * p.threads, std::max<Index>(whole_chunks_, 1));
    return std::min(regions(), std::max(least, wanted));
  }

 private:
  static constexpr Index kKernelFloats = 48 << 10;    // A chunk's kernels stay in the L2 cache.
  static constexpr Index kSmallFloats = 8 << 10;      // Small staged maps stay in the L1 cache.
  static constexpr Index kRegionFloats = 48 << 10;    // Larger ones stay in the L2 cache.
  static constexpr Index kInPlaceFloats = 128 << 10;  // Unstaged, the output gradient stays there for its second use.
  static constexpr Index kFetchedFloats = 32 << 10;   // From memory, the next region must fit beside this one.
  static constexpr Index kTasksPerThread = 4;         // Evens out skipping; each adds a set of sums.
  static constexpr Index kRegionPixels = 4096;        // Bounds the length of a running sum.
  static constexpr Index kFewPixels = 1024;           // With fewer, reading the weights is much of the work.

  Index first_group(Index unit) const {
    return std::min(share(ceil_div(whole_blocks_, grain_), units_, unit).begin * grain_, whole_blocks_) * kLanes;
  }

  // Rows a dilation apart form a map of their own with no dilation, whose regions have a small halo.
  Index count_residues() const {
    const Axis& a = p.down;
    const bool possible = a.stride == 1 && a.kernel > 1 && a.dilation <= std::min(a.in, a.out);
    return possible && a.halo() >= 8 && a.out * p.across.out > kRegionPixels ? a.dilation : 1;
  }

  // The map of the output rows that leave this remainder.
  Piece residue(Index first_output) const {
    Piece piece{p.down, p.x, p.y, p.dx, {}, {}};
    if (residues_ == 1) return piece;
    const Residue rows(p.down, first_output);
    const auto thin = [&](View& view, Index first) {
      view = view.shifted(first * view.row);
      view.height = ceil_div(view.height - first, residues_), view.row *= residues_;
    };
    thin(piece.x, rows.inputs.first), thin(piece.dx, rows.inputs.first), thin(piece.y, first_output);
    piece.down = rows.axis;
    return piece;
  }

  // Threads that write neighbouring channels of small images take cache lines from each other, as each one's hardware
  // fetches ahead. That costs more than it saves them to read only some of the weights, unless the images are few.
  bool by_images() const {
    const Index taps = std::min(p.down.kernel, p.down.in) * std::min(p.across.kernel, p.across.in);
    return p.batch >= 4 * p.threads && p.batch * p.down.out * p.across.out > 16 * taps;
  }

  Index count_whole_chunks() const {
    const Index row = kLanes * std::max(p.group_channels, p.group_filters) * p.across.in;
    Index blocks = kKernelFloats / Kernels::floats_of_block(p);
    if (!p.x.interleaved()) {
      blocks = std::min(blocks, kSmallFloats / (row * down_.in));
    } else if (!in_place_) {
      blocks = std::min(blocks, kRegionFloats / (row * std::min(down_.in, 2 * down_.halo() + 1)));
    }
    const Index count = ceil_div(units_, std::max<Index>(blocks * units_ / std::max<Index>(whole_blocks_, 1), 1));
    const Index pixels = p.batch * p.down.out * p.across.out;
    const bool by_groups =
        !by_images() && pixels < kFewPixels && (deals_evenly(units_, p.threads) || 8 * pixels < kFewPixels);
    return by_groups ? std::min(round_up(count, p.threads), units_) : count;
  }

  Grid cut_regions() const {
    const Axis &down = down_, &across = p.across;
    const double strides = std::min(down.stride, down.in) * std::min(across.stride, across.in);
    const double pixel =
        round_up(groups_of(0).size(), kLanes) * std::max<double>(p.group_channels * strides, p.group_filters);
    // Staging copies the halo again for each region, so it should be a small part.
    const auto outputs_of = [](const Axis& axis, Index halos, Index least) {
      return std::min(axis.out, std::max(ceil_div(halos * axis.halo(), axis.stride) + 1, least));
    };
    const Index rows = in_place_ ? (down.out < 8 ? down.out : 4) : outputs_of(down, 4, 1);
    const Index least = std::min(rows, down.out) * outputs_of(across, 4, 128);
    const Index most = std::max(kRegionPixels, in_place_ ? 0 : outputs_of(down, 1, 1) * outputs_of(across, 2, 1));
    const Index floats = walks_                           ? kRegionPixels * pixel
                         : in_place_ && p.y.interleaved() ? (from_memory(p) ? kFetchedFloats : kInPlaceFloats)
                                                          : kRegionFloats;
    Index limit = std::min(std::max<Index>(floats / pixel, least), most);
    // Small maps are staged one at a time, so a region of many costs no memory.
    if (limit >= down.out * across.out) limit = std::max(limit, kFewPixels);
    return Grid(p.batch, down.out, across.out, limit, most > kRegionPixels ? outputs_of(down, 1, 1) : rows)
        .balance(p.threads, residues_ * (by_images() ? 1 : std::max<Index>(whole_chunks_, 1)));
  }

  const Problem& p;
  const bool walks_, all_in_place_, in_place_;
  const Index residues_;
  const Axis down_;
  const Index grain_;  // The blocks that share a cache line stay together.
  const Index whole_blocks_, units_, whole_chunks_;
  const Grid grid_;
};

}  // namespace sdc
