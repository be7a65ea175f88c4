// How `direct-planar` cuts a pass into regions, and lays out what a region reads.
//
// The rows of a staged plane follow each other at one pitch, and so do the rows of results. A tap then reads at one
// offset from every result, and vectors run on from row to row. The few lanes between rows are computed and ignored.
#pragma once

#include "../../core/problem.h"
#include "../lookahead.h"
#include "copy.h"

namespace sdc::direct_planar {

// What the taps read along one axis, as bands of evenly spaced positions. A stride gives each residue a band.
class Bands {
 public:
  struct Band {
    Index first;  // The position for the first result of the map.
    Index halo;   // How many more positions than results it has.
  };
  struct Tap {
    Index phase, number, band, shift;
  };

  std::vector<Band> bands;
  std::vector<Tap> taps;  // Those that read anything but padding.
  Index phases, step, halo = 0;

  // Taps share a band as long as its halo stays within `most_halo`.
  Bands(const Axis& axis, bool transposed, Index most_halo) {
    const std::vector<Phase> all = axis.phases({0, axis.result_size(transposed)}, transposed);
    phases = all.size(), step = all[0].stride;
    std::vector<std::pair<Index, Tap>> found;
    for (Index i = 0; i < phases; ++i) {
      for (Index j = 0; j < all[i].taps; ++j) {
        if (all[i].results_within(j, {0, axis.source_size(transposed)}).empty()) continue;
        found.push_back({all[i].source(0, j), {i, all[i].tap[j], 0, 0}});
      }
    }
    std::stable_sort(found.begin(), found.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
    for (auto [position, tap] : found) {
      for (; tap.band < Index(bands.size()); ++tap.band) {
        const Index gap = position - bands[tap.band].first;
        if (gap % step == 0 && gap / step <= most_halo) break;
      }
      if (tap.band == Index(bands.size())) bands.push_back({position, 0});
      bands[tap.band].halo = tap.shift = (position - bands[tap.band].first) / step;
      halo = std::max(halo, tap.shift);
      taps.push_back(tap);
    }
  }

  // From the first position that these results read to past the last.
  Span sources(Span results) const {
    Span all{0, 0};
    for (const Band& band : bands) {
      all = all | Span{band.first + results.begin * step, band.first + (results.end - 1 + band.halo) * step + 1};
    }
    return all;
  }
};

// What is staged and computed at once. It has no groups if there is no such piece.
struct Piece {
  Index image;
  Span groups;
  Rect cells;
};

// One pass. Its regions count in cells: a result or, in a strided input gradient, a result of each phase.
class Layout {
 public:
  struct Tap {
    Index number, ring, offset;
  };

  Layout(const Problem& problem, bool transposed)
      : p(problem),
        source(transposed ? p.y : p.x),
        depth(transposed ? p.group_filters : p.group_channels),
        width(transposed ? p.group_channels : p.group_filters),
        bundles(count_bundles(p)),
        grid(cut_regions(transposed)),
        down(p.down, transposed, grid[0].rect.rows.size()),
        // A band's halo is computed as if it were results, so narrow maps have more bands with less of it.
        across(p.across, transposed, std::max<Index>(grid[0].rect.cols.size() / 3, 2)),
        pitch(grid[0].rect.cols.size() + across.halo) {
    Index rows = 0;
    for (const Bands::Band& band : down.bands) {
      band_rows_.push_back(rows);
      rows += grid[0].rect.rows.size() + band.halo;
    }
    band_floats_ = checked_size({rows, pitch});
    source_plane = spread(checked_size({Index(across.bands.size()), band_floats_}) + kLanes);
    result_plane = spread(grid[0].rect.rows.size() * pitch + kOverrun);
    taps.resize(down.phases * across.phases);
    for (const Bands::Tap& row : down.taps) {
      for (const Bands::Tap& col : across.taps) {
        taps[row.phase * across.phases + col.phase].push_back(
            {row.number * p.across.kernel + col.number, p.ring(row.number, col.number),
             col.band * band_floats_ + (band_rows_[row.band] + row.shift) * pitch + col.shift});
      }
    }
  }

  // Products read and write at most so far past a region's last result.
  static constexpr Index kOverrun = 4 * kLanes;

  const Problem& p;
  const View& source;
  const Index depth, width;  // A group's source and result channels.
  const Index bundles;       // Of groups that are staged together.
  const Grid grid;
  const Bands down, across;
  const Index pitch;
  Index source_plane, result_plane;
  std::vector<std::vector<Tap>> taps;  // For each phase.

  Index tasks() const { return grid.count() * bundles; }
  Span groups(Index bundle) const { return share(p.groups, bundles, bundle); }
  Index source_floats() const { return checked_size({groups(0).size(), depth, source_plane}) + kOverrun; }
  // From a region's first result to past its last.
  Index length(Rect cells) const { return (cells.rows.size() - 1) * pitch + cells.cols.size(); }

  // Calls `f(piece, next)` for each image of a task, which is one bundle over one region.
  template <class F>
  void for_each_piece(Index task, Index next_task, F f) const {
    const auto first_piece = [&](Index i) {
      const Region region = grid[i / bundles];
      return std::pair{Piece{region.images.begin, groups(i % bundles), region.rect}, region.images.end};
    };
    for (auto [piece, end] = first_piece(task); piece.image < end; ++piece.image) {
      f(piece, piece.image + 1 < end ? Piece{piece.image + 1, piece.groups, piece.cells}
               : next_task < tasks() ? first_piece(next_task).first
                                     : Piece{});
    }
  }

  // Adds what `load` will read, unless most of the rectangle around that is not read.
  void expect(Lookahead& ahead, const Piece& piece) const {
    const Rect rect{down.sources(piece.cells.rows), across.sources(piece.cells.cols)};
    if (rect.rows.size() * pitch > 2 * band_floats_) return;
    ahead.add(source.shifted(piece.image * source.image), rect,
              {piece.groups.begin * depth, piece.groups.size() * depth});
  }

  void load(const Piece& piece, float* to) const {
    const auto [image, groups, cells] = piece;
    for (const Bands::Band& cols : across.bands) {
      for (std::size_t i = 0; i < down.bands.size(); ++i) {
        const Window window{image,
                            {groups.begin * depth, groups.end * depth},
                            {down.bands[i].first + cells.rows.begin * down.step, down.step},
                            {cols.first + cells.cols.begin * across.step, across.step},
                            cells.rows.size() + down.bands[i].halo,
                            cells.cols.size() + cols.halo};
        load_planes(source, window, {to + band_rows_[i] * pitch, pitch, source_plane});
      }
      to += band_floats_;
    }
  }

 private:
  static constexpr Index kBundleChannels = 64;       // Channels-last maps are transposed in squares, most of them full.
  static constexpr double kRegionFloats = 32 << 10;  // Sources and results stay well within a small L2 cache.
  static constexpr Index kLeastCells = 256, kMostCells = 2048;  // The latter bounds the length of a running sum.

  static Index count_bundles(const Layer& l) {
    const Index groups = l.channels_last ? kBundleChannels / std::max(l.group_channels, l.group_filters) : 1;
    return ceil_div(l.groups, std::max<Index>(groups, 1));
  }

  Grid cut_regions(bool transposed) const {
    const auto cells = [&](const Axis& axis) { return transposed ? ceil_div(axis.in, axis.stride) : axis.out; };
    const auto spanned = [&](const Axis& axis) { return std::min(axis.stride, transposed ? axis.in : axis.kernel); };
    const double floats = (double(p.group_channels) * spanned(p.down) * spanned(p.across) + p.group_filters);
    const Index limit = std::clamp<double>(kRegionFloats / (floats * groups(0).size()), kLeastCells, kMostCells);
    return Grid(p.batch, cells(p.down), cells(p.across), limit, 2 * p.down.halo() / p.down.stride)
        .balance(p.threads, bundles);
  }

  std::vector<Index> band_rows_;  // Where each band of rows starts.
  Index band_floats_;             // Of each band of columns.
};

}  // namespace sdc::direct_planar
