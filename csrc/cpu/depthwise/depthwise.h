// Depthwise layers, and grouped ones whose groups are too narrow to fill a panel.
//
// Groups fill the lanes, sorted by radius where that pays, and each block of them slides its own largest window. A
// task takes a chunk of blocks over a range of regions. Channels-last float32 maps are used where they lie; others
// are staged region by region. The backward pass makes all its gradients from one read of the output gradient.
#pragma once

#include "../core/problem.h"
#include "sliding.h"

namespace sdc {

class Depthwise {
 public:
  explicit Depthwise(const Problem& problem)
      : p(problem),
        taps_(p),
        order_(sort_groups(p)),
        blocks_(ceil_div(p.groups, kLanes)),
        kernel_floats_(p.taps() * kLanes),
        filter_floats_(checked_size({p.group_channels, kernel_floats_}) + kLanes),
        block_floats_(checked_size({p.group_filters, filter_floats_})),
        in_place_(p.group_channels * p.group_filters == 1 && usable_in_place(p.x, {0, kLanes, order_.filters()}) &&
                  p.taps() <= most_taps_in_place(p.x)),
        chunks_(cut_chunks()),
        grid_(cut_regions()) {}

  void forward() const {
    const Scratch all_kernels({blocks_, block_floats_});
    for_each_piece([&](Span blocks) { load_kernels(blocks, all_kernels + blocks.begin * block_floats_); });
    for_each_task(splits(1), [&](Span blocks, Span regions, Index) {
      float* kernels = all_kernels + blocks.begin * block_floats_;
      const Scratch selected({p.per == Per::kSample, blocks.size(), block_floats_});
      for (Index r = regions.begin; r < regions.end; ++r) {
        const auto [images, rect] = grid_[r];
        const Phase down = p.down.forward(rect.rows), across = p.across.forward(rect.cols);
        const Operand x(*this, p.x, p.group_channels, blocks, {down.sources(), across.sources()});
        const Operand y(*this, p.y, p.group_filters, blocks, rect);
        for (Index image = images.begin; image < images.end; ++image) {
          float* live = kernels_of_sample(image, blocks, kernels, selected);
          x.load(image);
          slide_filters<false>(image, blocks, down, across, x, y, live);
          y.store(image);
        }
      }
    });
  }

  void backward() const {
    const Index parts = splits(p.dw.data ? ceil_div(grid_.count(), kRegionsPerSum) : 1);
    const Index part_floats = blocks_ * block_floats_;
    const Scratch sums({p.dw.data != nullptr, parts, part_floats}), all_kernels({p.dx.data != nullptr, part_floats});
    if (p.dx.data)
      for_each_piece([&](Span blocks) { load_kernels(blocks, all_kernels + blocks.begin * block_floats_); });
    for_each_task(parts, [&](Span blocks, Span regions, Index part) {
      const Index floats = blocks.size() * block_floats_;
      float* kernels = p.dx.data ? all_kernels + blocks.begin * block_floats_ : nullptr;
      const Scratch selected({p.per == Per::kSample, floats}), recent({floats});
      float* total = p.dw.data ? sums + part * part_floats + blocks.begin * block_floats_ : nullptr;
      if (total) std::fill_n(total, floats, 0.0f), std::fill_n(+recent, floats, 0.0f);
      for (Index r = regions.begin; r < regions.end; ++r) {
        const auto [images, rect] = grid_[r];
        const Phase down = p.down.forward(rect.rows), across = p.across.forward(rect.cols);
        const Rect inputs{owned_inputs(p.down, rect.rows), owned_inputs(p.across, rect.cols)};
        const Phases phases(p.down, p.across, p.dx.data ? inputs : Rect{}, true);
        const Operand dy(*this, p.y, p.group_filters, blocks, rect | phases.sources);
        const Operand x(*this, p.x, p.group_channels, blocks, total ? Rect{down.sources(), across.sources()} : Rect{});
        const Operand dx(*this, p.dx, p.group_channels, blocks, p.dx.data ? inputs : Rect{});
        for (Index image = images.begin; image < images.end; ++image) {
          dy.load(image);
          if (total) {
            x.load(image);
            slide_filters<true>(image, blocks, down, across, x, dy, recent);
            if (p.per == Per::kSample) select_sample(image, blocks, recent, recent);
            if (p.per == Per::kSample || image + 1 == images.end) move_sums(recent, total, floats);
          }
          if (p.dx.data) {
            slide_channels(image, blocks, phases, dy, dx, kernels_of_sample(image, blocks, kernels, selected));
            dx.store(image);
          }
        }
      }
    });
    if (!p.dw.data) return;
    for_each_piece([&](Span blocks) {
      float* total = sums + blocks.begin * block_floats_;
      sum_parts(total, blocks.size() * block_floats_, parts, part_floats);
      store_gradients(blocks, total);
    });
  }

 private:
  static constexpr Index kKernelFloats = 48 << 10;  // A chunk's kernels stay in the L2 cache.
  static constexpr Index kSmallFloats = 8 << 10;    // Small staged maps stay in the L1 cache.
  static constexpr Index kRegionFloats = 48 << 10;  // Larger ones stay in the L2 cache.
  static constexpr Index kInPlaceFloats = 1 << 20;  // Unstaged, long streams matter more, and the L3 cache will do.
  static constexpr Index kTasksPerThread = 4;       // Evens out skipping; each adds a set of sums.
  static constexpr Index kRegionPixels = 4096;      // Bounds the length of a running sum.

  // One tensor's channels for a chunk of blocks, a plane for each channel of the groups: in place, or staged.
  class Operand {
   public:
    Operand(const Depthwise& layer, const View& view, Index planes, Span blocks, Rect rect)
        : view_(view),
          channels_(layer.lanes(blocks, planes, 0)),
          planes_(planes),
          rect_(rect & view.bounds()),
          direct_(usable_in_place(view, channels_) && layer.p.taps() <= most_taps_in_place(view)),
          block_(spread(rect_.area() * kLanes)),
          plane_(checked_size({blocks.size(), block_})),
          staged_({!direct_, planes, plane_}) {}

    Index plane() const { return plane_; }
    Maps maps(Index image, Index i) const {
      if (direct_) return in_place(view_, image, channels_);
      return {staged_ + i * plane_, rect_, rect_.cols.size() * kLanes, kLanes, block_};
    }
    void load(Index image) const {
      for (Index i = 0; !direct_ && i < planes_; ++i) load_maps(view_, image, channels(i), maps(image, i));
    }
    void store(Index image) const {
      for (Index i = 0; !direct_ && i < planes_; ++i) store_maps(view_, image, channels(i), maps(image, i));
    }

   private:
    Channels channels(Index i) const { return {channels_.first + i, channels_.count, channels_.order, channels_.step}; }

    const View& view_;
    const Channels channels_;
    const Index planes_;
    const Rect rect_;
    const bool direct_;
    const Index block_, plane_;
    const Scratch staged_;
  };

  // Larger kernels reread their source often enough to repay a copy, the sooner if pixels crowd into few cache sets.
  static Index most_taps_in_place(const View& view) {
    return view.pixel % 128 ? 11 * 11 : view.pixel % 256 ? 7 * 7 : 5 * 5;
  }

  static Order sort_groups(const Problem& p) {
    std::vector<int> radii(p.groups, -1);
    for (Index filter = 0; filter < p.filters(); ++filter) {
      radii[filter / p.group_filters] = std::max(radii[filter / p.group_filters], p.widest(filter));
    }
    // In multiplications for each pixel: scalar copies of channels-last maps, or just less orderly reads.
    const double price = p.x.interleaved() || p.y.interleaved() ? 300 : 2;
    return Order(
        std::move(radii), p.outer_ring(), kLanes, kLanes, [&](int radius) { return p.live_taps(radius); }, price);
  }

  // Channel or filter `i` of each group in the blocks, where a group has `size` of them.
  Channels lanes(Span blocks, Index size, Index i) const {
    return Channels{i, p.groups, order_.filters(), size}.part({blocks.begin * kLanes, blocks.end * kLanes});
  }

  std::vector<Span> cut_chunks() const {
    const Index row = kLanes * std::max(p.group_channels, p.group_filters) * p.across.in;
    Index size = kKernelFloats / block_floats_;
    if (!p.x.interleaved()) {
      size = std::min(size, kSmallFloats / (row * p.down.in));
    } else if (!in_place_) {
      size = std::min(size, kRegionFloats / (row * std::min(p.down.in, 2 * p.down.halo() + 1)));
    }
    // A last block that is not full cannot be used in place, so it is a chunk of its own.
    const Index whole = p.groups / kLanes, unit = p.x.interleaved() ? kLineFloats / kLanes : 1;
    const Index units = ceil_div(whole, unit), count = ceil_div(units, std::max<Index>(size / unit, 1));
    std::vector<Span> chunks;
    for (Index i = 0; i < count; ++i) {
      const Span part = share(units, count, i);
      chunks.push_back({part.begin * unit, std::min(part.end * unit, whole)});
    }
    if (whole < blocks_) chunks.push_back({whole, blocks_});
    return chunks;
  }

  Grid cut_regions() const {
    const double strides = std::min(p.down.stride, p.down.in) * std::min(p.across.stride, p.across.in);
    const double pixel = chunks_[0].size() * kLanes * std::max<double>(p.group_channels * strides, p.group_filters);
    // Staging copies the halo again for each region, so it should be a small part.
    const Index rows = in_place_ ? 4 : ceil_div(4 * p.down.halo(), p.down.stride) + 1;
    const Index least = std::min(rows, p.down.out) * std::min(p.across.out, std::max<Index>(128, 4 * p.across.halo()));
    const Index floats = in_place_ && p.y.interleaved() ? kInPlaceFloats : kRegionFloats;
    Index limit = std::min(std::max<Index>(floats / pixel, least), kRegionPixels);
    // Small maps are staged one at a time, so a region of many costs no memory.
    if (limit >= p.down.out * p.across.out) limit = std::max<Index>(limit, kRegionPixels / 4);
    return Grid(p.batch, p.down.out, p.across.out, limit, rows).balance(p.threads, chunks_.size());
  }

  // Into how many ranges the regions are cut, so that each thread has several tasks.
  Index splits(Index least) const {
    const Index wanted = p.threads == 1 ? 1 : ceil_div(kTasksPerThread * p.threads, chunks_.size());
    return std::min(grid_.count(), std::max(least, wanted));
  }

  // Shares out work on the kernels alone.
  template <class F>
  void for_each_piece(F f) const {
    const Index pieces = std::min(blocks_, ceil_div(blocks_ * block_floats_, kSmallFloats));
    parallel_for(p.threads, pieces, [&](Index i) { f(share(blocks_, pieces, i)); });
  }

  template <class Task>
  void for_each_task(Index parts, Task task) const {
    const Index chunks = chunks_.size();
    parallel_for(p.threads, parts * chunks, [&](Index i) {
      // Tasks that run at the same time take different regions, and so do not write to the same cache lines.
      task(chunks_[i / parts], share(grid_.count(), parts, i % parts), i % parts);
    });
  }

  // The positions of the input gradient that the region with these outputs writes.
  static Span owned_inputs(const Axis& axis, Span outputs) {
    const auto first = [&](Index output) {
      const Index centre = output * axis.stride - axis.padding + axis.halo() / 2;
      return output == 0 ? 0 : output == axis.out ? axis.in : std::clamp<Index>(centre, 0, axis.in);
    };
    return {first(outputs.begin), first(outputs.end)};
  }

  // Kernels, and their gradients, are held as [block][filter]([channel][tap][kLanes], then the bias).
  Maps kernel_maps(float* data, Index filter) const {
    return {data + filter * filter_floats_, p.w.bounds(), kernel_floats_, kLanes, block_floats_};
  }
  Maps bias_maps(float* data, Index filter) const {
    return {data + (filter + 1) * filter_floats_ - kLanes, p.bias.bounds(), 0, 0, block_floats_};
  }

  template <class Radius>
  IntVec radii(Index block, Index filter, Radius radius) const {
    const Channels filters = lanes({block, block + 1}, p.group_filters, filter);
    IntVec radii = IntVec{} - 1;
    for (Index lane = 0; lane < filters.count; ++lane) radii[lane] = radius(filters[lane]);
    return radii;
  }

  // Scales the taps that are live in any sample, and zeroes the others.
  void select(Span blocks, float* data) const {
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      for (Index filter = 0; filter < p.group_filters; ++filter, data += filter_floats_) {
        for (Index channel = 0; channel < p.group_channels; ++channel) {
          const auto radius = [&](Index i) { return p.per == Per::kSample ? p.widest(i) : p.radius(0, i, channel); };
          taps_.select(data + channel * kernel_floats_, kLanes, radii(block, filter, radius));
        }
      }
    }
  }

  void select_sample(Index sample, Span blocks, const float* from, float* to) const {
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      for (Index filter = 0; filter < p.group_filters; ++filter, from += kLanes, to += kLanes) {
        const IntVec radius = radii(block, filter, [&](Index i) { return p.radius(sample, i, 0); });
        for (Index channel = 0; channel < p.group_channels; ++channel) {
          for (Index tap = 0; tap < p.taps(); ++tap, from += kLanes, to += kLanes) {
            sdc::store(to, keep(radius >= taps_.ring(tap), sdc::load(from)));
          }
        }
        sdc::store(to, sdc::load(from));
      }
    }
  }

  float* kernels_of_sample(Index sample, Span blocks, float* kernels, float* selected) const {
    if (p.per != Per::kSample) return kernels;
    select_sample(sample, blocks, kernels, selected);
    return selected;
  }

  void load_kernels(Span blocks, float* to) const {
    for (Index filter = 0; filter < p.group_filters; ++filter) {
      const Channels filters = lanes(blocks, p.group_filters, filter);
      load_maps(p.w, 0, filters, kernel_maps(to, filter));
      const Maps bias = bias_maps(to, filter);
      for (Index b = 0; b < blocks.size(); ++b) sdc::store(bias.data + b * bias.block, Vec{});
      if (p.bias.data) load_maps(p.bias, 0, filters, bias);
    }
    select(blocks, to);
  }

  void store_gradients(Span blocks, float* from) const {
    select(blocks, from);
    for (Index filter = 0; filter < p.group_filters; ++filter) {
      const Channels filters = lanes(blocks, p.group_filters, filter);
      store_maps(p.dw, 0, filters, kernel_maps(from, filter));
      if (p.dbias.data) store_maps(p.dbias, 0, filters, bias_maps(from, filter));
    }
  }

  static void move_sums(float* from, float* to, Index floats) {
    for (Index i = 0; i < floats; i += kLanes) {
      sdc::store(to + i, sdc::load(to + i) + sdc::load(from + i));
      sdc::store(from + i, Vec{});
    }
  }

  // Calls `f(first, count, radius)` for each run of the chunk's blocks that have the same largest radius.
  template <class F>
  void for_each_window(Span blocks, F f) const {
    const auto widest = [&](Index block) { return order_.widest({block * kLanes, (block + 1) * kLanes}); };
    for (Index begin = blocks.begin, end; begin < blocks.end; begin = end) {
      const int radius = widest(begin);
      for (end = begin + 1; end < blocks.end && widest(end) == radius;) ++end;
      f(begin - blocks.begin, end - begin, radius);
    }
  }

  // The output, or the gradients of the kernels and biases.
  template <bool Gradient>
  void slide_filters(Index image, Span blocks, const Phase& down, const Phase& across, const Operand& x,
                     const Operand& y, float* kernels) const {
    for_each_window(blocks, [&](Index first, Index count, int radius) {
      float* own = kernels + first * block_floats_;
      for (Index filter = 0; filter < p.group_filters; ++filter) {
        const Maps source = x.maps(image, 0), result = y.maps(image, filter);
        slide<Gradient>({down.only_taps(p.down.window(radius)), across.only_taps(p.across.window(radius)),
                         source.shifted(first * source.block), result.shifted(first * result.block), count,
                         p.group_channels, x.plane(), own + filter * filter_floats_, block_floats_, kernel_floats_,
                         p.across.kernel * kLanes, bias_maps(own, filter).data, block_floats_});
      }
    });
  }

  // The input gradient.
  void slide_channels(Index image, Span blocks, const Phases& phases, const Operand& dy, const Operand& dx,
                      float* kernels) const {
    if (p.y.dtype == Dtype::kFloat16) drop_empty_filters(image, blocks, dy);
    float zeros[kLanes] = {};
    for_each_window(blocks, [&](Index first, Index count, int radius) {
      for (Index channel = 0; channel < p.group_channels; ++channel) {
        const Maps source = dy.maps(image, 0), result = dx.maps(image, channel);
        for (const Phase& down : phases.rows) {
          for (const Phase& across : phases.cols) {
            slide<false>({down.only_taps(p.down.window(radius)), across.only_taps(p.across.window(radius)),
                          source.shifted(first * source.block), result.shifted(first * result.block), count,
                          p.group_filters, dy.plane(), kernels + first * block_floats_ + channel * kernel_floats_,
                          block_floats_, filter_floats_, p.across.kernel * kLanes, zeros, 0});
          }
        }
      }
    });
  }

  // In float16 the gradient of a filter with no taps overflows, and zero times that is NaN.
  void drop_empty_filters(Index image, Span blocks, const Operand& dy) const {
    for (Index filter = 0; filter < p.group_filters; ++filter) {
      const Channels filters = lanes(blocks, p.group_filters, filter);
      for (Index lane = 0; lane < filters.count; ++lane) {
        const int radius = p.per == Per::kSample ? p.radius(image, filters[lane], 0) : p.widest(filters[lane]);
        if (radius < 0) dy.maps(image, filter).fill_lane(lane, 0);
      }
    }
  }

  const Problem& p;
  const Taps taps_;
  const Order order_;
  const Index blocks_, kernel_floats_, filter_floats_, block_floats_;
  const bool in_place_;
  const std::vector<Span> chunks_;
  const Grid grid_;
};

}  // namespace sdc
