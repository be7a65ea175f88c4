// One task of the direct depthwise kernels: a chunk of groups over a range of regions.
#pragma once

#include "patch.h"
#include "schedule.h"
#include "sliding.h"

namespace sdc {

class SlidingTask {
 public:
  SlidingTask(const Problem& problem, const Schedule& schedule, const Kernels& kernels, const Shuffle* shuffle,
              Span regions, bool with_weights)
      : p(problem),
        schedule_(schedule),
        k(kernels),
        shuffle_(k.members(1).count % kLanes ? nullptr : shuffle),
        regions_(regions),
        overlap_(k.members(1).order ? schedule.overlap() : 0),
        channels_(overlap_ ? Channels{k.members(1)[0], k.blocks() * kLanes} : k.members(p.group_channels)),
        filters_(overlap_ ? channels_ : k.members(p.group_filters)),
        weights_({with_weights, k.floats()}),
        selected_({with_weights && p.per == Per::kSample, k.floats()}) {
    if (with_weights) k.load(weights_);
    if (p.per != Per::kSample && !schedule.walks()) find_windows(0);
  }

  void forward() {
    for (Index r = regions_.begin; r < regions_.end; ++r) {
      const Piece piece = schedule_.region(r);
      if (schedule_.walks()) {
        walk_in_place<false>(piece, nullptr, nullptr);
        continue;
      }
      const Phase down = piece.down.forward(piece.outputs.rows), across = p.across.forward(piece.outputs.cols);
      const Patch x = patch(piece.x, channels_, {down.sources(), across.sources()}),
                  y = patch(piece.y, filters_, piece.outputs);
      for (Index image = piece.images.begin; image < piece.images.end; ++image) {
        if (p.per == Per::kSample) find_windows(image);
        x.load(image);
        prefetch(piece, r, image, x, y, nullptr);
        slide_filters<false>(piece, image, down, across, x, y, weights_of(image));
        y.store(image);
      }
    }
    end_streams();
  }

  // The gradients of the kernels are written to `total`, unless that is null.
  void backward(float* total) {
    const Scratch recent({total != nullptr, k.floats()});
    if (total) std::fill_n(total, k.floats(), 0.0f), std::fill_n(+recent, k.floats(), 0.0f);
    for (Index r = regions_.begin; r < regions_.end; ++r) {
      const Piece piece = schedule_.region(r);
      if (piece.outputs.rows.empty()) continue;
      if (schedule_.walks()) {
        walk_in_place<true>(piece, recent, total);
        continue;
      }
      const Phase down = piece.down.forward(piece.outputs.rows), across = p.across.forward(piece.outputs.cols);
      const Rect inputs = p.dx.data ? owned_inputs(piece) : Rect{};
      const Phases phases(piece.down, p.across, inputs, true);
      const Patch dy = patch(piece.y, filters_, piece.outputs | phases.sources);
      const Patch x = patch(piece.x, channels_, total ? Rect{down.sources(), across.sources()} : Rect{});
      const Patch dx = patch(piece.dx, channels_, inputs);
      for (Index image = piece.images.begin; image < piece.images.end; ++image) {
        if (p.per == Per::kSample) find_windows(image);
        dy.load(image);
        if (total) x.load(image);
        prefetch(piece, r, image, x, dy, &dx);
        if (total) {
          slide_filters<true>(piece, image, down, across, x, dy, recent);
          if (p.per == Per::kSample || image + 1 == piece.images.end) collect(image, recent, total);
        }
        if (p.dx.data) {
          slide_channels(piece, image, phases, dy, dx);
          dx.store(image);
        }
      }
    }
    end_streams();
  }

 private:
  // If a pass's maps have this many bytes, its results would leave the L3 cache before anything read them.
  static constexpr Index kStreamedBytes = 32 << 20;

  // Consecutive blocks with the same largest radius.
  struct Window {
    Index first, count;
    int radius;
  };

  bool streams(const View& view) const {
    return kCanStream && bytes_of_pass(p) >= kStreamedBytes && p.groups % kLanes == 0 &&
           view.pixel % kLineFloats == 0 && reinterpret_cast<std::uintptr_t>(view.data) % sizeof(Vec) == 0;
  }

  Patch patch(const View& view, Channels channels, Rect rect) const {
    return Patch(view, channels, rect, channels.step, Schedule::may_stay(p, view), shuffle_);
  }

  void find_windows(Index sample) {
    windows_.clear();
    for (Index b = 0; b < k.blocks(); ++b) {
      int radius = p.radii ? -1 : p.outer_ring();
      for (Index i = 0; i < p.group_filters && radius < p.outer_ring(); ++i) {
        radius = std::max(radius, largest_lane(k.radii_in(sample, b, i)));
      }
      if (windows_.empty() || windows_.back().radius != radius) windows_.push_back({b, 0, radius});
      ++windows_.back().count;
    }
  }

  float* weights_of(Index sample) const {
    if (p.per != Per::kSample) return weights_;
    k.select_sample(sample, weights_, selected_);
    return selected_;
  }

  // Moves the recent sums of the weight gradient to the total, without the taps that are dead in this sample.
  void collect(Index sample, float* recent, float* total) const {
    if (p.per == Per::kSample) k.select_sample(sample, recent, recent);
    move_sums(recent, total, k.floats());
  }

  Index overlap_of(const Window& window) const { return window.first + window.count == k.blocks() ? overlap_ : 0; }

  // The walk of some blocks over one image's outputs, with no maps yet. Either of the kernels may be null.
  Walk walk_of(const Piece& piece, const Window& window, float* weights, float* gradients, bool in_place) {
    const Span rows = piece.down.window(window.radius), cols = p.across.window(window.radius);
    const Index tap = (rows.begin * p.across.kernel + cols.begin) * kLanes, first = window.first * k.block + tap;
    const auto cut = [](Axis axis, Span taps) {
      axis.kernel = taps.size(), axis.padding -= taps.begin * axis.dilation;
      if (axis.kernel == 1) axis.dilation = 1;
      return axis;
    };
    Walk w{cut(piece.down, rows), cut(p.across, cols)};
    w.outputs = piece.outputs, w.blocks = window.count, w.overlap = overlap_of(window);
    w.weights = weights ? weights + first : nullptr, w.gradients = gradients ? gradients + first : nullptr;
    w.kernel_block = k.block, w.kernel_row = p.across.kernel * kLanes, w.bias = k.kernel - tap;
    w.fetches = in_place && from_memory(p);
    w.prefetcher = w.fetches ? &prefetcher_ : prefetcher();
    return w;
  }

  // A whole pass on a region. Such windows are too small for skipping to save anything.
  template <bool Backward>
  void walk_in_place(const Piece& piece, float* recent, float* total) {
    const Index images = p.per == Per::kSample ? 1 : piece.images.size();
    for (Index image = piece.images.begin; image < piece.images.end; image += images) {
      Walk w = walk_of(piece, {0, k.blocks(), int(p.outer_ring())},
                       !Backward || p.dx.data ? weights_of(image) : nullptr, total ? recent : nullptr, true);
      w.dtype = p.x.dtype, w.images = images;
      w.x = {piece.x, image, channels_}, w.y = {piece.y, image, channels_};
      if (p.dx.data) w.dx = {piece.dx, image, channels_}, w.inputs = owned_inputs(piece);
      w.streams = w.dtype == Dtype::kFloat32 && streams(Backward ? p.dx : p.y);
      std::vector<std::int32_t> radii(p.dx.data && p.radii && w.dtype == Dtype::kFloat16 ? k.blocks() * kLanes : 0);
      for (Index i = 0; i < Index(radii.size()); i += kLanes) store(&radii[i], k.radii_in(image, i / kLanes, 0));
      w.radii = radii.empty() ? nullptr : radii.data();
      walk<Backward>(w);
      if (total) collect(image, recent, total);
    }
  }

  // The positions of the input gradient that the region with these outputs writes.
  static Span owned_inputs(const Axis& axis, Span outputs) {
    const auto first = [&](Index output) {
      const Index centre = output * axis.stride - axis.padding + axis.halo() / 2;
      return output == 0 ? 0 : output == axis.out ? axis.in : std::clamp<Index>(centre, 0, axis.in);
    };
    return {first(outputs.begin), first(outputs.end)};
  }
  Rect owned_inputs(const Piece& piece) const {
    return {owned_inputs(piece.down, piece.outputs.rows), owned_inputs(p.across, piece.outputs.cols)};
  }

  // Has the staged result of this image, and the operands of the next, fetched while this one is computed. If all the
  // maps are in place, the kernels fetch them band by band.
  void prefetch(const Piece& piece, Index r, Index image, const Patch& x, const Patch& y, const Patch* dx) {
    // A shuffle keeps the channels of a chunk among themselves.
    const Channels channels = shuffle_ ? Channels{channels_.order - shuffle_->order(), channels_.count} : channels_;
    const Channels filters = shuffle_ ? channels : filters_;
    prefetcher_.clear();
    if ((x.stays() && y.stays()) || !from_memory(p)) return;
    if (!dx && !y.stays()) prefetcher_.add(piece.y, image, filters, piece.outputs);
    if (dx && !dx->stays()) prefetcher_.add(piece.dx, image, channels, owned_inputs(piece));
    const bool last = image + 1 == piece.images.end;
    if (!last || r + 1 < regions_.end) {
      const Piece next = last ? schedule_.region(r + 1) : piece;
      const Index next_image = last ? next.images.begin : image + 1;
      const Rect sources{next.down.forward(next.outputs.rows).sources(), p.across.forward(next.outputs.cols).sources()};
      if (dx) prefetcher_.add(next.y, next_image, filters, next.outputs);
      if (!dx || p.dw.data) prefetcher_.add(next.x, next_image, channels, sources);
    }
    const Index outputs = !dx || p.dw.data ? piece.outputs.area() * p.group_filters : 0;
    prefetcher_.spread_over(k.blocks() * (outputs + (p.dx.data ? owned_inputs(piece).area() * p.group_channels : 0)));
  }

  Prefetcher* prefetcher() { return prefetcher_.idle() ? nullptr : &prefetcher_; }

  // The output, or the gradients of the kernels and biases.
  template <bool Gradient>
  void slide_filters(const Piece& piece, Index image, const Phase& down, const Phase& across, const Patch& x,
                     const Patch& y, float* kernels) {
    const bool streamed = !Gradient && y.stays() && streams(p.y), fetched = x.stays() && y.stays() && from_memory(p);
    for (const Window& window : windows_) {
      const auto [first, count, radius] = window;
      if (can_walk(p, radius, Dtype::kFloat32)) {
        Walk w =
            walk_of(piece, window, Gradient ? nullptr : kernels, Gradient ? kernels : nullptr, x.stays() && y.stays());
        w.x = x.blocks_from(first, image), w.y = y.blocks_from(first, image);
        w.streams = streamed;
        walk<Gradient>(w);
        continue;
      }
      float* own = kernels + first * k.block;
      for (Index filter = 0; filter < p.group_filters; ++filter) {
        slide<Gradient>({down.only_taps(piece.down.window(radius)), across.only_taps(p.across.window(radius)),
                         x.blocks_from(first, image), y.blocks_from(first, image, filter), count, p.group_channels,
                         x.plane(), own + filter * k.filter, k.block, k.kernel, p.across.kernel * kLanes,
                         k.bias_of(own, filter), k.block, fetched, fetched && !streamed, streamed, prefetcher(),
                         overlap_of(window)});
      }
    }
  }

  // The input gradient.
  void slide_channels(const Piece& piece, Index image, const Phases& phases, const Patch& dy, const Patch& dx) {
    if (p.dtype == Dtype::kFloat16 && p.radii) drop_empty_filters(image, dy);
    float* const kernels = weights_of(image);
    const bool streamed = dx.stays() && streams(p.dx), fetched = dy.stays() && dx.stays() && from_memory(p);
    float zeros[kLanes] = {};
    for (const Window& window : windows_) {
      const auto [first, count, radius] = window;
      if (can_walk(p, radius, Dtype::kFloat32)) {
        Walk w = walk_of(piece, window, kernels, nullptr, dy.stays() && dx.stays());
        w.y = dy.blocks_from(first, image), w.dx = dx.blocks_from(first, image), w.inputs = w.dx.rect;
        w.streams = streamed;
        walk<true>(w);
        continue;
      }
      for (Index channel = 0; channel < p.group_channels; ++channel) {
        const Maps source = dy.blocks_from(first, image), result = dx.blocks_from(first, image, channel);
        for (const Phase& down : phases.rows) {
          for (const Phase& across : phases.cols) {
            // The phases interleave, so the first of them fetches for the others.
            const bool first_col = &across == &phases.cols[0];
            slide<false>({down.only_taps(piece.down.window(radius)), across.only_taps(p.across.window(radius)), source,
                          result, count, p.group_filters, dy.plane(), kernels + first * k.block + channel * k.kernel,
                          k.block, k.filter, p.across.kernel * kLanes, zeros, 0,
                          fetched && !p.dw.data && first_col && &down == &phases.rows[0],
                          fetched && first_col && !streamed, streamed, prefetcher(), overlap_of(window)});
          }
        }
      }
    }
  }

  void drop_empty_filters(Index image, const Patch& dy) const {
    for (Index filter = 0; filter < p.group_filters; ++filter) {
      const Maps maps = dy.maps(image, filter);
      for (Index b = 0; b < k.blocks(); ++b) {
        const IntVec radii = k.radii_in(image, b, filter);
        if (must_drop_lanes(p.y, radii)) drop_lanes(maps.shifted(b * maps.block), radii);
      }
    }
  }

  const Problem& p;
  const Schedule& schedule_;
  const Kernels& k;
  const Shuffle* const shuffle_;
  const Span regions_;
  const Index overlap_;  // Of the last block, if that is among these.
  const Channels channels_, filters_;
  const Scratch weights_, selected_;
  std::vector<Window> windows_;
  Prefetcher prefetcher_;
};

}  // namespace sdc
