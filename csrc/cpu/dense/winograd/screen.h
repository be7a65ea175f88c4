// Winograd's guard against outliers. From the peaks of each region it finds the samples that need the direct kernel,
// because a few of their values dwarf the rest.
#pragma once

#include "../dense.h"
#include "peaks.h"
#include "tiles.h"

namespace sdc::winograd {

inline Index taps_of_slice(const Layer& l) { return l.down.kernel * l.across.kernel; }

// What of one call the direct kernel must do. The verdicts do not depend on the order of the tasks.
class Screen {
 public:
  explicit Screen(const Problem& p) : p_(p), refused_(p.batch), notes_(p.dw.data ? p.batch * p.groups : 0) {}

  // The output and the input gradient are refused by the sample.
  bool refuses(Index sample) const { return refused_[sample].load(std::memory_order_relaxed); }
  void refuse(Index sample) { refused_[sample] = true, weight_gradient_refused_ = true; }

  // The weight gradient is a sum over all samples, and is refused as a whole. Only `finish` makes this final.
  bool refuses_weight_gradient() const { return weight_gradient_refused_.load(std::memory_order_relaxed); }

  // The exponents of the peaks. `sheet` is the part of the tensor that they lie in, and `channels` are their group's.
  //
  // Peaks hide a gap if every pixel has one of the large values. Each output then reads one too, but in the other
  // passes a result need not, so with `probe` the channels of one pixel are looked at as well.
  static Exponents exponents(const Peaks& peaks, const View& sheet, Channels channels, bool probe) {
    Exponents found = peaks.exponents();
    const int hidden = probe && !peaks.all_empty() ? hidden_exponent(peaks, sheet, channels) : -1;
    if (hidden >= 0) found.add(hidden);
    return found;
  }

  // Whether some values of this sample and group dwarf all the others, given the exponents of a few of them.
  bool has_gap(const Exponents& found, bool of_dy, Index sample, Index group) const {
    if (!found.has_gap()) return false;
    const Index width = of_dy ? p_.group_filters : p_.group_channels;
    return found.range().has(Exponents::kNotFinite) || gap_remains(found, (of_dy ? p_.y : p_.x).slices_of(sample),
                                                                   p_.deep.source_size(of_dy), {group * width, width});
  }

  // Takes note of one image's part in the weight gradient. That sum mixes the regions of a sample, so a gap between
  // them counts too. `dy` has the peaks of the image's first source, and then of the others.
  void note(const Tiling& tiling, Index image, Index group, const Peaks& x, const Peaks* dy) {
    const Index sample = tiling.sample(image);
    Notes& notes = notes_[sample * p_.groups + group];
    const Exponents of_x =
        exponents(x, tiling.result(p_.x, image), {group * p_.group_channels, p_.group_channels}, true);
    if (has_gap(of_x, false, sample, group)) weight_gradient_refused_ = true;
    notes.x.merge(of_x);
    for (Index i = 0; i < tiling.deep.taps && image % tiling.deep.slots < tiling.deep.results; ++i) {
      notes.dy.merge(dy[i].exponents());
      if (x.all_empty() || dy[i].all_empty()) continue;
      std::atomic<std::uint64_t>& met = notes.met[tiling.deep.taps - 1 - i];
      met.fetch_or(meetings(tiling, x, dy[i], met.load(std::memory_order_relaxed)), std::memory_order_relaxed);
    }
  }

  // Judges the notes. Where both operands have values and a tap joins none of them, as with a no-data value on an
  // empty map, that tap must get exactly nothing from the sample.
  void finish() {
    const Phase deep = p_.deep.forward({0, p_.deep.out});
    for (Index i = 0; i < p_.batch * p_.groups && !refuses_weight_gradient(); ++i) {
      const Notes& notes = notes_[i];
      const Index sample = i / p_.groups, group = i % p_.groups;
      if (notes.x.range().empty() || notes.dy.range().empty()) continue;
      bool refused = has_gap(notes.x, false, sample, group) || has_gap(notes.dy, true, sample, group);
      for (Index slice = 0; slice < p_.deep.kernel; ++slice) {
        refused |= notes.met[slice] != all_taps() && !deep.results_within(slice, {0, p_.deep.in}).empty();
      }
      weight_gradient_refused_ = refused;
    }
  }

 private:
  static constexpr Index kProbedChannels = 16;

  // Of one sample and group.
  struct Notes {
    Exponents x, dy;
    // For each slice of the kernel, a bit for each tap that joins two filled pixels.
    std::atomic<std::uint64_t> met[TileDepth::kMostTaps] = {};
  };

  std::uint64_t all_taps() const { return (std::uint64_t{1} << taps_of_slice(p_)) - 1; }

  // Adds to `met` the taps through which a filled pixel of the input meets one of the output gradient.
  std::uint64_t meetings(const Tiling& tiling, const Peaks& x, const Peaks& dy, std::uint64_t met) const {
    const std::uint64_t all = all_taps();
    const Index height = x.rect.rows.size();
    for (Index i = 0; i < height && met != all; ++i) {
      const Index row = x.rect.rows.begin + (i + height / 2) % height;  // In the middle, no tap reads padding.
      for (Index col = x.rect.cols.begin; col < x.rect.cols.end && met != all; ++col) {
        if (!x.filled(row, col)) continue;
        const auto [rows, cols] = tiling.sources({{row, row + 1}, {col, col + 1}});
        Index tap = taps_of_slice(p_);  // The kernel is reversed.
        for (Index y = rows.begin; y < rows.end; ++y) {
          for (Index j = cols.begin; j < cols.end; ++j) met |= std::uint64_t{dy.filled(y, j)} << --tap;
        }
      }
    }
    return met;
  }

  // The largest exponent that is a gap below every peak, if half of a pixel's values lie there, or else -1. A network
  // often has a few channels that have decayed to nearly nothing, and those should not count.
  static int hidden_exponent(const Peaks& peaks, const View& sheet, Channels channels) {
    const auto [y, x] = peaks.any_filled();
    int hidden = -1, balance = 0;
    for (Index i = 0, step = ceil_div(channels.count, kProbedChannels); i < channels.count; i += step) {
      const float value = element(sheet, channels[i] * sheet.channel + y * sheet.row + x * sheet.pixel);
      const bool below = value != 0 && Exponents::of(value) <= peaks.least - Exponents::kGap;
      balance += 2 * below - (value != 0);
      if (below) hidden = std::max(hidden, Exponents::of(value));
    }
    return balance >= 0 ? hidden : -1;
  }

  // A gap among a few peaks is mostly chance, which the sample's other values soon show by filling it. The
  // tensor has the sample's slices for images.
  static bool gap_remains(Exponents found, const View& tensor, Index depth, Channels channels) {
    struct Dimension {
      Index size, stride;
    } dimensions[] = {{channels.count, tensor.channel}, {tensor.height, tensor.row}, {tensor.width, tensor.pixel}};
    if (tensor.interleaved()) std::rotate(dimensions, dimensions + 1, dimensions + 3);
    const auto [outer, middle, inner] = dimensions;
    bool open[256] = {};
    std::fill(open + found.range().begin + 1, open + found.range().end, true);
    for (Index line = 0; line < depth * outer.size * middle.size; ++line) {
      const Index plane = line / middle.size;
      Index at = plane / outer.size * tensor.image + channels.first * tensor.channel +
                 plane % outer.size * outer.stride + line % middle.size * middle.stride;
      for (Index i = 0; i < inner.size; ++i, at += inner.stride) {
        const int exponent = Exponents::of(element(tensor, at));
        if (!open[exponent]) continue;
        open[exponent] = false;
        found.add(exponent);
        if (!found.has_gap()) return false;
      }
    }
    return true;
  }

  const Problem& p_;
  std::vector<std::atomic<bool>> refused_;
  std::atomic<bool> weight_gradient_refused_{false};
  std::vector<Notes> notes_;
};

}  // namespace sdc::winograd
