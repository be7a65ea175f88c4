// Depthwise 3-D layers as direct sums, with a channel in each lane.
//
// A task takes a few blocks of channels through a box of the volume, slice by slice, and stages each slice at most
// once. The depth taps are the planes of the 2-D sliding window, so a result stays in its register for all its taps.
#pragma once

#include "../depthwise/chunks.h"
#include "../depthwise/depthwise.h"

namespace sdc::volume {

// A rectangle of some consecutive slices: staged, or with `may_stay` where it lies if it can be. It moves forward
// through the volume.
class Slab {
 public:
  // It has room for twice its window, so that it moves what it keeps only now and then.
  static Index capacity(Index window, Index depth) { return std::min(2 * window, depth); }

  Slab(const View& slices, Index depth, Channels channels, Rect rect, Index window, bool may_stay)
      : view_(slices),
        channels_(channels),
        rect_(rect & slices.bounds()),
        stays_(may_stay && usable_in_place(slices, channels)),
        depth_(depth),
        capacity_(capacity(window, depth)),
        row_((rect_.cols.size() | 1) * kLanes),
        block_(spread(checked_size({rect_.rows.size(), row_}))),
        staged_(spread(channels.blocks() * block_)),
        data_({!stays_, capacity_, staged_}) {}

  Index stride() const { return stays_ ? view_.image : staged_; }
  Maps operator[](Index slice) const {
    if (stays_) return cropped(in_place(view_, slice, channels_), rect_);
    return {data_ + (slice - held_.begin) * staged_, rect_, row_, kLanes, block_};
  }

  // Stages those of these slices that exist. Neither end may lie before that of the last call.
  void hold(Span slices) {
    slices = slices & Span{0, depth_};
    if (slices.empty()) return;
    if (stays_) {
      held_ = slices;
    } else if (slices.begin >= held_.end) {
      held_ = {slices.begin, slices.begin};
    } else if (slices.end - held_.begin > capacity_) {
      std::copy((*this)[slices.begin].data, (*this)[held_.end].data, +data_);
      held_.begin = slices.begin;
    }
    for (; held_.end < slices.end; ++held_.end) load_maps(view_, held_.end, channels_, (*this)[held_.end]);
  }

  // Queues the slices that a step of this `stride` adds, or the first two of them.
  void expect_next(Prefetcher& prefetcher, Index stride = 1) const {
    for (Index i = held_.end; i < std::min(held_.end + std::min<Index>(stride, 2), depth_); ++i) {
      prefetcher.add(view_, i, channels_, rect_);
    }
  }

 private:
  const View view_;
  const Channels channels_;
  const Rect rect_;
  const bool stays_;
  const Index depth_, capacity_;
  const Index row_, block_, staged_;  // The strides of a copy's rows, blocks and slices.
  const Scratch data_;
  Span held_{0, 0};
};

// A box of one sample's outputs, and the inputs whose gradient goes with them.
struct Box {
  Index sample;
  Span output_slices, input_slices;
  Rect outputs, inputs;
};

// How a pass is cut: into chunks of channels, and each of those into boxes.
class Boxes {
 public:
  // `overlaps` says that the last two blocks must be in one chunk.
  Boxes(const Problem& problem, bool overlaps) : p(problem) {
    const Index blocks = ceil_div(p.groups, kLanes);
    // Small kernels wait for memory, which is read fastest in long runs. Large ones gain more from large boxes.
    const Index most = !p.x.interleaved() ? 1 : (p.taps() <= kFewTaps ? kMostChannels : kLineFloats) / kLanes;
    chunk_ = kLanes * ceil_div(blocks, ceil_div(blocks, most));
    while (overlaps && (blocks - 1) * kLanes % chunk_ == 0) chunk_ += kLanes;
    const auto staged = [&] {
      const auto extent = [](const Axis& a, Index parts) {
        return double(std::min(a.in, a.in / parts + a.halo() + 1));
      };
      const Index slices = Slab::capacity(p.deep.halo() + 1, p.deep.in) * (p.dw.data && p.dx.data ? 2 : 1) + 1;
      return extent(p.down, rows_) * extent(p.across, cols_) * slices * chunk_ / kLanes;
    };
    // Each box stages its halo again, so that should stay the smaller part.
    const auto may_cut = [](const Axis& a, Index parts, Index least) {
      return parts < std::min(a.in, a.out) && a.in / (parts + 1) >= std::max(2 * a.halo(), least);
    };
    while (staged() > kStagedVectors) {
      const bool down = may_cut(p.down, rows_, 4), across = may_cut(p.across, cols_, 28);
      if (!down && !across) break;
      across && (!down || p.across.in / cols_ > 4 * p.down.in / rows_) ? ++cols_ : ++rows_;
    }
    const Index most_slices = std::min(p.deep.in, p.deep.out);
    const Index voxels = ceil_div(p.down.out, rows_) * ceil_div(p.across.out, cols_) * p.deep.out;
    slices_ = std::min(most_slices, ceil_div(voxels, kPartVoxels));
    while (!deals_evenly(chunks() * count(), p.threads) && slices_ < most_slices) ++slices_;
    parts_ = std::min(count(), ceil_div(voxels * count() / slices_, kPartVoxels));
    while (!deals_evenly(chunks() * parts_, p.threads) && parts_ < count()) ++parts_;
  }

  static constexpr Index kRecentVoxels = 4096;  // Bounds the length of a running sum.
  static constexpr Index kFewTaps = 64;

  Index chunk() const { return chunk_; }
  Index parts() const { return parts_; }
  Index count() const { return p.batch * slices_ * rows_ * cols_; }

  Box operator[](Index i) const {
    const Index col = i % cols_, row = i / cols_ % rows_, slice = i / cols_ / rows_ % slices_;
    return {i / cols_ / rows_ / slices_,
            share(p.deep.out, slices_, slice),
            share(p.deep.in, slices_, slice),
            {share(p.down.out, rows_, row), share(p.across.out, cols_, col)},
            {share(p.down.in, rows_, row), share(p.across.in, cols_, col)}};
  }

 private:
  static constexpr Index kMostChannels = 128;
  static constexpr Index kStagedVectors = 10 << 10;  // They stay in the L2 cache.
  static constexpr Index kPartVoxels = kRegionsPerSum * kRecentVoxels;

  Index chunks() const { return ceil_div(p.groups, chunk_); }

  const Problem& p;
  Index chunk_, slices_ = 1, rows_ = 1, cols_ = 1, parts_;
};

// Pixels that lie a large power of two apart evict each other from the L1 cache, and more so under a large kernel.
inline bool may_stay(const Layer& l) {
  return l.groups * l.across.dilation % (l.taps() <= Boxes::kFewTaps ? 256 : 64) != 0;
}

// One task: a chunk of channels over some boxes.
class Task {
 public:
  Task(const Problem& problem, const Kernels& kernels, bool with_weights)
      : p(problem),
        k(kernels),
        channels_(k.in_maps(1)),
        weights_({with_weights, k.floats()}),
        selected_({with_weights && p.per == Per::kSample, k.floats()}),
        with_weights_(with_weights),
        fetches_(p.batch * p.groups * p.x.element_bytes() * (p.volume(true) + p.volume(false)) >= kFetchedBytes),
        radii_(k.blocks()) {
    if (with_weights) k.load(weights_);
  }

  void forward(const Box& box) {
    float* const kernels = enter(box.sample);
    const Phase down = p.down.forward(box.outputs.rows), across = p.across.forward(box.outputs.cols);
    Slab x(p.x.slices_of(box.sample), p.deep.in, channels_, {down.sources(), across.sources()}, p.deep.halo() + 1,
           may_stay(p));
    const View results = p.y.slices_of(box.sample);
    const Patch y(results, channels_, box.outputs);
    for (Index slice = box.output_slices.begin; slice < box.output_slices.end; ++slice) {
      const Phase deep = p.deep.forward({slice, slice + 1});
      x.hold(deep.sources());
      if (fetches_) {
        prefetcher_.clear();
        prefetcher_.add(results, slice, channels_, box.outputs);
        x.expect_next(prefetcher_, p.deep.stride);
        prefetcher_.spread_over(k.blocks() * box.outputs.area());
      }
      slide_blocks<false>(deep, down, across, x, p.deep.in, y.maps(slice), kernels);
      y.store(slice);
    }
  }

  // The gradients of the kernels are added to `total`, unless that is null.
  void backward(const Box& box, float* total) {
    float* const kernels = enter(box.sample);
    const Phase down = p.down.forward(box.outputs.rows), across = p.across.forward(box.outputs.cols);
    const Phases phases(p.down, p.across, p.dx.data ? box.inputs : Rect{}, true);
    const Index window = p.dx.data ? p.deep.halo() / p.deep.stride + 1 : 1;
    Slab dy(p.y.slices_of(box.sample), p.deep.out, channels_, box.outputs | phases.sources, window, may_stay(p));
    Slab x(p.x.slices_of(box.sample), total ? p.deep.in : 0, channels_, {down.sources(), across.sources()},
           p.deep.halo() + 1, may_stay(p));
    const View results = p.dx.slices_of(box.sample);
    const Patch dx(results, channels_, p.dx.data ? box.inputs : Rect{});
    const Scratch recent({total != nullptr, k.floats()});
    if (total) std::fill_n(+recent, k.floats(), 0.0f);
    // A slice of the input gradient is made as soon as the last one that it reads of the output gradient is there.
    const auto last_read = [&](Index input) {
      return std::min((input + p.deep.padding) / p.deep.stride, p.deep.out - 1);
    };
    Span inputs = p.dx.data ? box.input_slices : Span{0, 0}, slices = box.output_slices;
    if (p.dx.data) {
      slices = slices | Span{std::max<Index>(last_read(inputs.begin) - window + 1, 0), last_read(inputs.end - 1) + 1};
    }
    for (Index slice = slices.begin, voxels = 0; slice < slices.end; ++slice) {
      const Phase deep = p.deep.forward({slice, slice + 1});
      const bool sums = total && box.output_slices.has(slice);
      dy.hold(Span{slice + 1 - window, slice + 1} & slices);
      if (sums) x.hold(deep.sources());
      if (fetches_) {
        prefetcher_.clear();
        if (!inputs.empty()) prefetcher_.add(results, inputs.begin, channels_, box.inputs);
        dy.expect_next(prefetcher_), x.expect_next(prefetcher_, p.deep.stride);
        prefetcher_.spread_over(k.blocks() * (sums * box.outputs.area() + !inputs.empty() * box.inputs.area()));
      }
      if (sums) slide_blocks<true>(deep, down, across, x, p.deep.in, cropped(dy[slice], box.outputs), recent);
      if (sums && ((voxels += box.outputs.area()) >= Boxes::kRecentVoxels || slice + 1 == box.output_slices.end)) {
        k.collect(box.sample, recent, total);
        voxels = 0;
      }
      if (p.dx.data) k.drop_empty_filters(box.sample, dy[slice], 0);
      for (; !inputs.empty() && last_read(inputs.begin) <= slice; ++inputs.begin) {
        const Phase back = p.deep.backward({inputs.begin, inputs.begin + 1})[0];
        for (const Phase& rows : phases.rows) {
          for (const Phase& cols : phases.cols) {
            slide_blocks<false>(back, rows, cols, dy, p.deep.out, dx.maps(inputs.begin), kernels);
          }
        }
        dx.store(inputs.begin);
      }
    }
  }

 private:
  // Smaller volumes are likely to be in a cache already, and then prefetching them only costs time.
  static constexpr Index kFetchedBytes = 24 << 20;

  // Finds each block's largest radius in this sample, and returns the sample's kernels.
  float* enter(Index sample) {
    for (Index b = 0; b < k.blocks(); ++b) radii_[b] = largest_lane(k.radii_in(sample, b, 0));
    return with_weights_ ? k.of_sample(sample, weights_, selected_) : nullptr;
  }

  // One slice of results, or of the sums of the weight gradient. The source has `depth` slices.
  template <bool Gradient>
  void slide_blocks(const Phase& deep, const Phase& down, const Phase& across, const Slab& source, Index depth,
                    const Maps& result, float* kernels) {
    const Index kernel_row = p.across.kernel * kLanes, kernel_plane = p.down.kernel * kernel_row;
    for (Index b = 0, end; b < k.blocks(); b = end) {
      for (end = b + 1; end < k.blocks() && radii_[end] == radii_[b];) ++end;
      const Phase live = deep.only_taps(p.deep.window(radii_[b]));
      const Span planes = live.taps_within(0, {0, depth});
      const int radius = planes.empty() ? -1 : radii_[b];
      const Maps first = source[live.source(0, planes.begin)];
      float* own = kernels + b * k.block;
      Slide s{down.only_taps(p.down.window(radius)), across.only_taps(p.across.window(radius))};
      s.source = first.shifted(b * first.block), s.result = result.shifted(b * result.block);
      s.blocks = end - b, s.overlap = k.overlap_before(end);
      s.planes = std::max<Index>(planes.size(), 1), s.source_plane = live.dilation * source.stride();
      s.kernels = own + live.tap[planes.begin] * kernel_plane;
      s.kernel_block = k.block, s.kernel_plane = live.tap.step * kernel_plane, s.kernel_row = kernel_row;
      s.bias = k.bias_of(own, 0), s.bias_block = k.block, s.prefetcher = fetches_ ? &prefetcher_ : nullptr;
      slide<Gradient>(s);
    }
  }

  const Problem& p;
  const Kernels& k;
  const Channels channels_;
  const Scratch weights_, selected_;
  const bool with_weights_, fetches_;
  std::vector<int> radii_;
  Prefetcher prefetcher_;
};

class DepthwisePlan : public Plan {
 public:
  void forward(const Problem& p) const override { run(p, false); }
  void backward(const Problem& p) const override { run(p, true); }

 private:
  static void run(const Problem& p, bool backward) {
    const std::optional<Order> order = sort_groups(p);
    // Small kernels would spend as long on a copy as on their sums, so they use even a partial last block in place.
    const bool overlaps = !order && p.groups > kLanes && p.groups % kLanes && p.taps() <= Boxes::kFewTaps &&
                          may_stay(p) &&
                          p.all_maps([](const View& view) { return usable_in_place(view, {0, kLanes}); });
    const Boxes boxes(p, overlaps);
    const Channels groups{0, p.groups, order ? order->filters() : nullptr};
    for_each_chunk(p, groups, overlaps, boxes.chunk(), boxes.parts(),
                   [&](const Kernels& kernels, Index part, float* gradients) {
                     Task task(p, kernels, !backward || p.dx.data);
                     const Span own = share(boxes.count(), boxes.parts(), part);
                     for (Index i = own.begin; i < own.end; ++i)
                       backward ? task.backward(boxes[i], gradients) : task.forward(boxes[i]);
                   });
  }
};

}  // namespace sdc::volume
