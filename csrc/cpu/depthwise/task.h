// One task of the direct depthwise kernels: a chunk of groups over a range of regions.
#pragma once

#include "apart.h"
#include "patch.h"
#include "schedule.h"

namespace sdc {

class SlidingTask {
 public:
  SlidingTask(const Problem& problem, const Schedule& schedule, const Kernels& kernels, const Shuffle* shuffle,
              Span regions, bool with_weights)
      : p(problem),
        schedule_(schedule),
        k(kernels),
        shuffle_(k.in_maps(1).count % kLanes ? nullptr : shuffle),
        regions_(regions),
        channels_(k.in_maps(p.group_channels)),
        filters_(k.in_maps(p.group_filters)),
        at_once_(images_at_once()),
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
      const Patch x = patch(piece.x, channels_, sources_of(piece)), y = patch(piece.y, filters_, piece.outputs);
      for_each_span(piece, [&](Span images) {
        x.load(images);
        prefetch(piece, r, images, y, false);
        slide_filters<false>(piece, images, down, across, x, y, weights_of(images.begin));
        y.store(images);
      });
    }
    end_streams();
  }

  // The gradients of the kernels are written to `total`, unless that is null.
  void backward(float* total) {
    const Scratch recent({total != nullptr, k.floats()});
    if (total) std::fill_n(total, k.floats(), 0.0f), std::fill_n(+recent, k.floats(), 0.0f);
    Index summed = 0;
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
      const Patch x = patch(piece.x, channels_, total ? sources_of(piece) : Rect{});
      const Patch dx = patch(piece.dx, channels_, inputs);
      for_each_span(piece, [&](Span images) {
        dy.load(images);
        if (total) x.load(images);
        prefetch(piece, r, images, dx, true);
        if (total) {
          slide_filters<true>(piece, images, down, across, x, dy, recent);
          summed += images.size() * piece.outputs.area();
          if (p.per == Per::kSample || summed >= kSummedPixels) k.collect(images.begin, recent, total), summed = 0;
        }
        if (p.dx.data) {
          slide_channels(piece, images, phases, dy, dx);
          dx.store(images);
        }
      });
    }
    if (summed) move_sums(recent, total, k.floats());
    end_streams();
  }

 private:
  static constexpr Index kSummedPixels = 1024;  // Bounds the length of a running sum.
  // If a pass's maps have this many bytes, its results would leave the L3 cache before anything read them.
  static constexpr Index kStreamedBytes = 32 << 20;

  static constexpr Index kAtOnceInPlace = 32 << 10, kAtOnceStaged = 4 << 10;  // The floats of several images.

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
    return Patch(view, channels, rect, at_once_, channels.step, Schedule::may_stay(p, view), shuffle_);
  }

  // Small images go several at once, or preparing each would take longer than computing it. Their staged maps stay in
  // the L1 cache, which leaves no time to prefetch from memory.
  Index images_at_once() const {
    const Index pixels =
        std::max(p.down.in * p.across.in * p.group_channels, p.down.out * p.across.out * p.group_filters);
    const bool in_place = schedule_.all_in_place();
    if (p.per == Per::kSample || (!in_place && from_memory(p))) return 1;
    return std::clamp<Index>((in_place ? kAtOnceInPlace : kAtOnceStaged) / (pixels * k.blocks() * kLanes), 1, p.batch);
  }

  // Calls `f(images)` for those of the region that go at once.
  template <class F>
  void for_each_span(const Piece& piece, F f) {
    for (Index image = piece.images.begin; image < piece.images.end; image += at_once_) {
      if (p.per == Per::kSample) find_windows(image);
      f(span_from(piece, image));
    }
  }

  Span span_from(const Piece& piece, Index image) const {
    return {image, std::min(image + at_once_, piece.images.end)};
  }

  Rect sources_of(const Piece& piece) const {
    return {piece.down.forward(piece.outputs.rows).sources(), p.across.forward(piece.outputs.cols).sources()};
  }

  void find_windows(Index sample) {
    windows_.clear();
    const int outer = p.outer_ring();
    for (Index b = 0; b < k.blocks(); ++b) {
      int radius = p.radii ? -1 : outer;
      for (Index i = 0; i < p.group_filters && radius < outer; ++i) {
        const IntVec radii = k.radii_in(sample, b, i);
        radius = any(radii == outer) ? outer : std::max(radius, largest_lane(radii));
      }
      if (windows_.empty() || windows_.back().radius != radius) windows_.push_back({b, 0, radius});
      ++windows_.back().count;
    }
  }

  float* weights_of(Index sample) const { return k.of_sample(sample, weights_, selected_); }

  // The walk of some blocks over one image's outputs, with no maps yet. Either of the kernels may be null.
  Walk walk_of(const Piece& piece, const Window& window, float* weights, float* gradients) {
    const Span rows = piece.down.window(window.radius), cols = p.across.window(window.radius);
    const Index tap = (rows.begin * p.across.kernel + cols.begin) * kLanes, first = window.first * k.block + tap;
    const auto cut = [](Axis axis, Span taps) {
      axis.kernel = taps.size(), axis.padding -= taps.begin * axis.dilation;
      if (axis.kernel == 1) axis.dilation = 1;
      return axis;
    };
    Walk w{cut(piece.down, rows), cut(p.across, cols)};
    w.outputs = piece.outputs, w.blocks = window.count, w.overlap = k.overlap_before(window.first + window.count);
    w.weights = weights ? weights + first : nullptr, w.gradients = gradients ? gradients + first : nullptr;
    w.kernel_block = k.block, w.kernel_row = p.across.kernel * kLanes, w.bias = k.kernel - tap;
    w.prefetcher = prefetcher();
    return w;
  }

  // A whole pass on a region. Such windows are too small for skipping to save anything.
  template <bool Backward>
  void walk_in_place(const Piece& piece, float* recent, float* total) {
    const Index images = p.per == Per::kSample ? 1 : piece.images.size();
    for (Index image = piece.images.begin; image < piece.images.end; image += images) {
      Walk w = walk_of(piece, {0, k.blocks(), int(p.outer_ring())},
                       !Backward || p.dx.data ? weights_of(image) : nullptr, total ? recent : nullptr);
      w.fetches = from_memory(p), w.prefetcher = w.fetches ? &prefetcher_ : nullptr;
      w.dtype = p.x.dtype, w.images = images;
      w.x = {piece.x, image, channels_}, w.y = {piece.y, image, channels_};
      if (p.dx.data) w.dx = {piece.dx, image, channels_}, w.inputs = owned_inputs(piece);
      w.streams = w.dtype == Dtype::kFloat32 && streams(Backward ? p.dx : p.y);
      std::vector<std::int32_t> radii(p.dx.data && p.radii && w.dtype == Dtype::kFloat16 ? k.blocks() * kLanes : 0);
      for (Index i = 0; i < Index(radii.size()); i += kLanes) store(&radii[i], k.radii_in(image, i / kLanes, 0));
      w.radii = radii.empty() ? nullptr : radii.data();
      walk<Backward>(w);
      if (total) k.collect(image, recent, total);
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

  // Has the results of these images, and the operands that come next, fetched while these are computed.
  void prefetch(const Piece& piece, Index r, Span images, const Patch& result, bool backward) {
    prefetcher_.clear();
    if (!from_memory(p)) return;
    // A shuffle keeps the channels of a chunk among themselves.
    Channels channels = shuffle_ ? Channels{channels_.order - shuffle_->order(), channels_.count} : channels_;
    channels.count -= k.overlap();
    const Channels filters = shuffle_ || k.overlap() ? channels : filters_;
    const auto add_result = [&](const Piece& of, Span which) {
      if (backward) return prefetcher_.add(of.dx, which, channels, owned_inputs(of));
      prefetcher_.add(of.y, which, filters, of.outputs);
    };
    // A staged result is written once it is complete, and one in place from the start.
    if (!result.stays()) add_result(piece, images);
    const bool last = images.end == piece.images.end;
    if (!last || r + 1 < regions_.end) {
      const Piece next = last ? schedule_.region(r + 1) : piece;
      const Span which = span_from(next, last ? next.images.begin : images.end);
      Rect sources = sources_of(next);
      if (which == images && next.x.data == piece.x.data && next.outputs.cols == piece.outputs.cols) {
        sources.rows.begin = std::max(sources.rows.begin, sources_of(piece).rows.end);
      }
      if (backward) prefetcher_.add(next.y, which, filters, next.outputs);
      if (!backward || p.dw.data) prefetcher_.add(next.x, which, channels, sources);
      if (result.stays() && !streams(backward ? p.dx : p.y)) add_result(next, which);
    }
    const Index outputs = !backward || p.dw.data ? piece.outputs.area() * p.group_filters : 0;
    prefetcher_.spread_over(images.size() * k.blocks() *
                            (outputs + (p.dx.data ? owned_inputs(piece).area() * p.group_channels : 0)));
  }

  Prefetcher* prefetcher() { return prefetcher_.idle() ? nullptr : &prefetcher_; }

  // What the slides of some blocks share, from one plane of `source` on, into one plane of `result`.
  Slide slide_of(const Piece& piece, Span images, const Window& window, const Phase& down, const Phase& across,
                 const Patch& source, const Patch& result, Index plane) {
    Slide s{down.only_taps(piece.down.window(window.radius)), across.only_taps(p.across.window(window.radius))};
    s.source = source.blocks_from(window.first, images.begin), s.source_plane = source.plane();
    s.result = result.blocks_from(window.first, images.begin, plane);
    s.images = images.size(), s.source_image = source.image(), s.result_image = result.image();
    s.blocks = window.count, s.overlap = k.overlap_before(window.first + window.count);
    s.kernel_block = k.block, s.kernel_row = p.across.kernel * kLanes;
    s.prefetcher = prefetcher();
    return s;
  }

  static Pixels pixels_of(const Patch& patch, const Window& window, Span images) {
    return {patch.blocks_from(window.first, images.begin), patch.image()};
  }

  // The output, or the gradients of the kernels and biases.
  template <bool Gradient>
  void slide_filters(const Piece& piece, Span images, const Phase& down, const Phase& across, const Patch& x,
                     const Patch& y, float* kernels) {
    const bool streamed = !Gradient && y.stays() && streams(p.y);
    for (const Window& window : windows_) {
      if (can_walk(p, window.radius, Dtype::kFloat32)) {
        Walk w = walk_of(piece, window, Gradient ? nullptr : kernels, Gradient ? kernels : nullptr);
        w.x = pixels_of(x, window, images), w.y = pixels_of(y, window, images);
        w.images = images.size(), w.streams = streamed;
        walk<Gradient>(w);
        continue;
      }
      float* own = kernels + window.first * k.block;
      for (Index filter = 0; filter < p.group_filters; ++filter) {
        Slide s = slide_of(piece, images, window, down, across, x, y, filter);
        s.planes = p.group_channels, s.kernels = own + filter * k.filter, s.kernel_plane = k.kernel;
        s.bias = k.bias_of(own, filter), s.bias_block = k.block, s.may_stream = streamed;
        const bool gathers = !Gradient && apart::gathers(s);
        gathers ? apart::gather(s) : slide<Gradient>(s);
      }
    }
  }

  // The input gradient.
  void slide_channels(const Piece& piece, Span images, const Phases& phases, const Patch& dy, const Patch& dx) {
    for (Index i = 0; i < images.size(); ++i) {
      k.drop_empty_filters(images.begin + i, dy.maps(images.begin).shifted(i * dy.image()), dy.plane());
    }
    float* const kernels = weights_of(images.begin);
    const bool streamed = dx.stays() && streams(p.dx);
    float zeros[kLanes] = {};
    for (const Window& window : windows_) {
      if (can_walk(p, window.radius, Dtype::kFloat32)) {
        Walk w = walk_of(piece, window, kernels, nullptr);
        w.y = pixels_of(dy, window, images), w.dx = pixels_of(dx, window, images), w.inputs = w.dx.rect;
        w.images = images.size(), w.streams = streamed;
        walk<true>(w);
        continue;
      }
      if (apart::scatters(p)) {
        const Rect outputs = phases.sources & piece.y.bounds();
        const Phase down = piece.down.forward(outputs.rows), across = p.across.forward(outputs.cols);
        for (Index filter = 0; filter < p.group_filters; ++filter) {
          Slide s = slide_of(piece, images, window, down, across, dx, dy, filter);
          s.planes = p.group_channels, s.kernel_plane = k.kernel;
          s.kernels = kernels + window.first * k.block + filter * k.filter;
          apart::scatter(s, filter == 0);
        }
        continue;
      }
      for (Index channel = 0; channel < p.group_channels; ++channel) {
        for (const Phase& down : phases.rows) {
          for (const Phase& across : phases.cols) {
            Slide s = slide_of(piece, images, window, down, across, dy, dx, channel);
            s.planes = p.group_filters, s.kernels = kernels + window.first * k.block + channel * k.kernel;
            s.kernel_plane = k.filter, s.bias = zeros, s.bias_block = 0, s.may_stream = streamed;
            slide<false>(s);
          }
        }
      }
    }
  }

  const Problem& p;
  const Schedule& schedule_;
  const Kernels& k;
  const Shuffle* const shuffle_;
  const Span regions_;
  const Channels channels_, filters_;
  const Index at_once_;  // How many images go at once.
  const Scratch weights_, selected_;
  std::vector<Window> windows_;
  Prefetcher prefetcher_;
};

}  // namespace sdc
