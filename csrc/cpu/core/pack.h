// Moving data between tensors, of any strides and dtype, and the kernels' one layout: float32 with channels in the
// lanes of a vector. Layout changes, sorting, padding and conversion all happen in this one copy.
#pragma once

#include "geometry.h"
#include "pairs.h"

namespace sdc {

// A 4-D tensor.
struct View {
  void* data;
  Dtype dtype;
  Index height, width;
  Index image, channel, row, pixel;  // Strides.
  bool accumulate = false;           // Writing adds to what is there.
  Index slice = 0;                   // The stride of a volume's depth.

  Rect bounds() const { return {{0, height}, {0, width}}; }
  Index element_bytes() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
  char* at(Index offset) const { return static_cast<char*>(data) + offset * element_bytes(); }
  View shifted(Index offset) const {
    View view = *this;
    if (data) view.data = at(offset);
    return view;
  }
  // One sample of a volume, with its slices for images.
  View slices_of(Index sample) const {
    View slices = shifted(sample * image);
    slices.image = slice;
    return slices;
  }
  // The same from this slice on.
  View slices_of(Index sample, Index first) const { return slices_of(sample).shifted(first * slice); }
  // Channels lie side by side, so taking them out of order costs shuffles.
  bool interleaved() const { return channel == 1 && pixel != 1; }
  // This goes by the tensor and not by the layer, whose operands a plan may have widened.
  bool takes_pairs() const { return dtype == Dtype::kBfloat16 && multiplies_pairs(); }
};

inline View dense_maps(void* data, Dtype dtype, bool channels_last, Index channels, Index depth, Index height,
                       Index width) {
  const Index pixel = channels_last ? channels : 1, row = width * pixel, volume = depth * height * width;
  return {data, dtype, height, width, channels * volume, channels_last ? 1 : volume, row, pixel, false, height * row};
}

// Which of a tensor's channels fill the lanes, block after block.
struct Channels {
  Index first, count;
  const int* order = nullptr;
  Index step = 1;

  Index operator[](Index lane) const { return first + (order ? order[lane] : lane) * step; }
  Index blocks() const { return ceil_div(count, kLanes); }
  bool consecutive() const { return !order && step == 1; }
  Channels part(Span lanes) const {
    const Index size = std::min(lanes.end, count) - lanes.begin;
    return order ? Channels{first, size, order + lanes.begin, step}
                 : Channels{first + lanes.begin * step, size, nullptr, step};
  }
};

// A rectangle of feature maps in the kernels' layout. Lanes past the last channel hold anything.
struct Maps {
  float* data;
  Rect rect;
  Index row, pixel, block;  // Strides; a block is kLanes channels.

  // All the channels of a pixel together.
  static Maps by_pixel(float* data, Rect rect, Index pixel) {
    return {data, rect, rect.cols.size() * pixel, pixel, kLanes};
  }

  Index offset(Index y, Index x) const { return (y - rect.rows.begin) * row + (x - rect.cols.begin) * pixel; }
  float* at(Index y, Index x) const { return data + offset(y, x); }
  Maps within(Rect part) const { return {at(part.rows.begin, part.cols.begin), part, row, pixel, block}; }
  Maps shifted(Index floats) const { return {data + floats, rect, row, pixel, block}; }

  // Keeps the marked bits of the first block, and sets those of `others`.
  void keep_bits(IntVec kept, Vec others = Vec{}) const {
    if (!any(~kept)) return;
    const Maps m = *this;  // A local copy cannot alias the stores.
    for (Index y = 0; y < m.rect.rows.size(); ++y) {
      float* at = m.data + y * m.row;
      for (Index x = m.rect.cols.size(); x > 0; --x, at += m.pixel) {
        store(at, (load<IntVec>(at) & kept) | bits_as<IntVec>(others));
      }
    }
  }
};

// A stride for `floats` that is no multiple of a large power of two, which would send every row to one cache set.
inline Index spread(Index floats) {
  const Index stride = round_up(floats, kLanes);
  return stride % (4 * kLineFloats) ? stride : stride + kLineFloats;
}

// Whether the tensor already is in the kernels' layout.
inline bool usable_in_place(const View& view, Channels channels) {
  return view.dtype == Dtype::kFloat32 && view.channel == 1 && !view.accumulate && channels.consecutive() &&
         channels.count % kLanes == 0;
}

inline Maps in_place(const View& view, Index image, Channels channels) {
  return {static_cast<float*>(view.data) + image * view.image + channels.first, view.bounds(), view.row, view.pixel,
          kLanes};
}

// Kernels read channels-last maps across their lines, which the hardware does not foresee. So while one goes through
// the blocks of `Pixels` pixels, each block fetches its share of the pixels that come later, in address order.
template <int Pixels>
SDC_INLINE void prefetch_share(const float* pixels, Index block) {
  SDC_UNROLL for (int i = 0; i < Pixels * kLanes; i += kLineFloats)
      __builtin_prefetch(pixels + block * Pixels * kLanes + i);
}

namespace copying {

constexpr Index kPixelsAhead = 16;  // Enough lines in flight to cover the latency of memory.
constexpr Index kFloatsAhead = 64;  // The same for each plane of a block.
constexpr Index kShortRow = 64;     // Longer rows lose little to a last, overlapping square.

// `kLoadPairs` leaves bfloat16 as it is, so that a block fills half a vector.
enum class Mode { kLoad, kLoadPairs, kStore, kAdd };

// How to reorder the channels of a pixel, one block of the destination at a time. Sorting by radius keeps the order
// of equals, so each block draws on few blocks of the source, and takes one shuffle for each.
struct Reordering {
  struct Piece {
    std::int32_t picks[kLanes];  // For each lane its place in the source's block, or -1.
    Index source;
  };
  std::vector<Piece> pieces;
  std::vector<Index> ends;  // Where each block's pieces end.

  // `sources[i]` is where channel i of the destination lies in the source.
  explicit Reordering(const std::vector<int>& sources) {
    pieces.reserve(sources.size() / 4 + kLanes);
    for (std::size_t first = 0; first < sources.size(); first += kLanes) {
      const std::size_t begin = pieces.size();
      for (std::size_t i = first; i < std::min(first + kLanes, sources.size()); ++i) {
        std::size_t piece = pieces.size();
        while (piece > begin && pieces[piece - 1].source != sources[i] / kLanes) --piece;
        if (piece == begin) {
          pieces.push_back({{}, sources[i] / kLanes});
          store(pieces.back().picks, IntVec{} - 1);
          piece = pieces.size();
        }
        pieces[piece - 1].picks[i - first] = sources[i] % kLanes;
      }
      ends.push_back(pieces.size());
    }
  }
};

// One copy, in the tensor's strides and the buffer's.
template <class T, Mode mode>
struct Copy {
  T* tensor;
  float* buffer;
  Channels channels;
  Index rows, cols, channel, row, pixel, buffer_row, buffer_pixel, block;

  static constexpr bool kLoads = mode == Mode::kLoad || mode == Mode::kLoadPairs;

  static SDC_INLINE void fill(float* lanes, Vec value) {
    mode == Mode::kLoadPairs ? store(lanes, pair_neighbours(value)) : store(lanes, value);
  }

  template <int N>
  static SDC_INLINE Simd<float, N> take(const float* lanes) {
    return rounded<T, N>(load<Simd<float, N>>(lanes));
  }

  // Writes what `take` returned. Only float32, which that leaves alone, is ever added to.
  template <int N>
  static SDC_INLINE void put(T* to, Simd<float, N> value) {
    write_rounded<N>(to, mode == Mode::kAdd ? value + read<N>(to) : value);
  }

  static SDC_INLINE void put_first(T* to, Vec value, Index count) {
    if (count >= kLanes) return put<kLanes>(to, value);
    write_first(to, mode == Mode::kAdd ? value + read_first(to, count) : value, count);
  }

  // Up to a block of one pixel, element by element.
  template <class Offset>
  static SDC_INLINE void move_lanes(T* elements, float* lanes, Index count, Offset offset) {
    if constexpr (kLoads) fill(lanes, Vec{});
    for (Index lane = 0; lane < count; ++lane) {
      if constexpr (mode == Mode::kLoadPairs) {
        store(reinterpret_cast<T*>(lanes) + lane, elements[offset(lane)]);
      } else if constexpr (kLoads) {
        lanes[lane] = read<1>(elements + offset(lane))[0];
      } else {
        put<1>(elements + offset(lane), take<1>(lanes + lane));
      }
    }
  }

  template <class F>
  SDC_INLINE void for_each_pixel(F f) const {
    for (Index y = 0; y < rows; ++y) {
      for (Index x = 0; x < cols; ++x) f(tensor + y * row + x * pixel, buffer + y * buffer_row + x * buffer_pixel);
    }
  }

  void vectors() const {
    const Copy c = *this;  // A local copy cannot alias the stores.
    const Index whole = c.channels.count / kLanes, rest = c.channels.count % kLanes;
    const Index strided = 2 * c.channels.count <= c.pixel ? c.channels.count : 0;
    c.for_each_pixel([&](T* elements, float* lanes) SDC_LAMBDA {
      elements += c.channels.first;
      // The hardware does not follow a few lines out of each pixel.
      for (Index i = 0; i < strided; i += kLineFloats) __builtin_prefetch(elements + kPixelsAhead * c.pixel + i);
      for (Index b = 0; b < whole; ++b, elements += kLanes, lanes += c.block) {
        if constexpr (kLoads) {
          fill(lanes, read<kLanes>(elements));
        } else {
          put<kLanes>(elements, take<kLanes>(lanes));
        }
      }
      if (rest == 0) return;
      if constexpr (kLoads) {
        fill(lanes, read_first(elements, rest));
      } else {
        put_first(elements, take<kLanes>(lanes), rest);
      }
    });
  }

  // Channels that lie side by side but are taken out of order. Returns false, with nothing done, for a store that
  // leaves gaps between them: those may belong to another thread.
  bool reorder() const {
    constexpr Index kPixels = 4;
    const Copy c = *this;
    const auto [lowest, highest] = std::minmax_element(c.channels.order, c.channels.order + c.channels.count);
    const Index span = *highest + 1 - *lowest;
    if (!kLoads && span != c.channels.count) return false;
    std::vector<int> sources(c.channels.count);
    for (int lane = 0; lane < c.channels.count; ++lane) {
      const int place = c.channels.order[lane] - *lowest;
      kLoads ? sources[lane] = place : sources[place] = lane;
    }
    const Reordering plan(sources);
    for (Index y = 0; y < c.rows; ++y) {
      for (Index x = 0; x < c.cols; x += kPixels) {
        T* elements[kPixels];
        float* lanes[kPixels];
        SDC_UNROLL for (int i = 0; i < kPixels; ++i) {
          elements[i] = c.tensor + y * c.row + std::min(x + i, c.cols - 1) * c.pixel + c.channels.first + *lowest;
          lanes[i] = c.buffer + y * c.buffer_row + std::min(x + i, c.cols - 1) * c.buffer_pixel;
        }
        const Reordering::Piece* piece = plan.pieces.data();
        for (Index b = 0; b < c.channels.blocks(); ++b) {
          Vec v[kPixels] = {};
          for (const auto* end = plan.pieces.data() + plan.ends[b]; piece < end; ++piece) {
            const IntVec picks = load<IntVec>(piece->picks);
            const Index at = piece->source * (kLoads ? kLanes : c.block);
            SDC_UNROLL for (int i = 0; i < kPixels; ++i) {
              const Vec from = !kLoads               ? load(lanes[i] + at)
                               : at + kLanes <= span ? read<kLanes>(elements[i] + at)
                                                     : read_first(elements[i] + at, span - at);
              v[i] = picks < 0 ? v[i] : permute(from, picks);
            }
          }
          SDC_UNROLL for (int i = 0; i < kPixels; ++i) {
            if constexpr (kLoads) {
              fill(lanes[i] + b * c.block, v[i]);
            } else if (x + i < c.cols) {
              put_first(elements[i] + b * kLanes, rounded<T, kLanes>(v[i]), span - b * kLanes);
            }
          }
        }
      }
    }
    return true;
  }

  // An expanded tensor, such as the gradient of a sum.
  void broadcast() const {
    const Copy c = *this;
    c.for_each_pixel([&](T* elements, float* lanes) SDC_LAMBDA {
      const Vec value = splat(read<1>(elements)[0]);
      for (Index b = 0; b < c.channels.blocks(); ++b) fill(lanes + b * c.block, value);
    });
  }

  void scalars() const {
    const Copy c = *this;
    std::vector<Index> table(c.channels.count);
    for (Index lane = 0; lane < c.channels.count; ++lane) table[lane] = c.channels[lane] * c.channel;
    const Index whole = c.channels.count / kLanes, rest = c.channels.count % kLanes;
    c.for_each_pixel([&](T* elements, float* lanes) SDC_LAMBDA {
      const Index* offsets = table.data();
      const auto offset = [&](Index lane) { return offsets[lane]; };
      for (Index b = 0; b < whole; ++b, offsets += kLanes, lanes += c.block)
        move_lanes(elements, lanes, kLanes, offset);
      if (rest) move_lanes(elements, lanes, rest, offset);
    });
  }

  // Finds the plane of each lane in a block, and returns their number. Lanes past the last channel repeat it.
  template <bool whole>
  SDC_INLINE Index find_planes(Index b, T* (&planes)[kLanes]) const {
    const Index count = whole ? kLanes : channels.count - b * kLanes;
    for (int lane = 0; lane < kLanes; ++lane) {
      planes[lane] = tensor + channels[b * kLanes + std::min<Index>(lane, count - 1)] * channel;
    }
    return count;
  }

  // Moves a square of kLanes planes by kLanes pixels, from `plane(lane)` to `pixel(i)` or back. The first `done` pixels
  // were in the square before, and only `count` planes exist.
  template <class Plane, class Pixel>
  static SDC_INLINE void move_square(Plane plane, Pixel pixel, Index done, Index count, bool prefetch) {
    Vec v[kLanes];
    if constexpr (kLoads) {
      SDC_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = read<kLanes>(plane(i));
      if (prefetch) {
        SDC_UNROLL for (int i = 0; i < kLanes; ++i) __builtin_prefetch(plane(i) + kFloatsAhead);
      }
      transpose_square(v);
      SDC_UNROLL for (int i = 0; i < kLanes; ++i) fill(pixel(i), v[i]);
    } else {
      SDC_UNROLL for (int i = 0; i < kLanes; ++i) v[i] =
          mode == Mode::kAdd && i < done ? Vec{} : take<kLanes>(pixel(i));
      transpose_square(v);
      SDC_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < count) put<kLanes>(plane(i), v[i]);
      }
    }
  }

  // Runs of `joined` rows whose pixels, at least kLanes, are adjacent in the tensor. They are transposed in squares,
  // which touch each cache line once: planes a power of two apart would evict each other between touches. The last
  // square may overlap the one before. `places` says where pixels go in the buffer, counted from a row's start.
  template <bool whole>
  void transpose_squares(Index b, Index joined, const Index* places) const {
    const Copy c = *this;
    T* planes[kLanes];
    const Index count = c.find_planes<whole>(b, planes), length = joined * c.cols;
    for (Index y = 0; y < c.rows; y += joined) {
      for (Index next = 0; next < length; next += kLanes) {
        const Index x = std::min(next, length - kLanes), at = y * c.row + x;
        const Index down = joined > 1 ? unsigned(x) / unsigned(c.cols) : 0;
        float* lanes = c.buffer + b * c.block + (y + down) * c.buffer_row + (joined > 1 ? 0 : x * c.buffer_pixel);
        const Index* place = joined > 1 ? places + x - down * c.cols : places;
        move_square([&](int i) SDC_LAMBDA { return planes[i] + at; },
                    [&](int i) SDC_LAMBDA { return lanes + place[i]; }, next - x, count, c.channel > kFloatsAhead);
      }
    }
  }

  // The same for whole blocks whose planes and pixels are both evenly spaced, which need no tables.
  void transpose_even_squares(Index blocks) const {
    const Copy c = *this;
    const Index stride = c.channels.step * c.channel;
    for (Index b = 0; b < blocks; ++b) {
      for (Index y = 0; y < c.rows; ++y) {
        for (Index next = 0; next < c.cols; next += kLanes) {
          const Index x = std::min(next, c.cols - kLanes);
          T* first = c.tensor + c.channels.first * c.channel + b * kLanes * stride + y * c.row + x;
          float* lanes = c.buffer + b * c.block + y * c.buffer_row + x * c.buffer_pixel;
          move_square([&](int i) SDC_LAMBDA { return first + i * stride; },
                      [&](int i) SDC_LAMBDA { return lanes + i * c.buffer_pixel; }, next - x, kLanes,
                      stride > kFloatsAhead);
        }
      }
    }
  }

  // Rows of at least four adjacent pixels, transposed four at a time. The last four may overlap those before.
  template <bool whole>
  void transpose_block(Index b) const {
    const Copy c = *this;
    T* planes[kLanes];
    const Index count = c.find_planes<whole>(b, planes);
    for (Index y = 0; y < c.rows; ++y) {
      for (Index next = 0; next < c.cols; next += 4) {
        const Index x = std::min(next, c.cols - 4), at = y * c.row + x;
        float* lanes = c.buffer + b * c.block + y * c.buffer_row + x * c.buffer_pixel;
        Vec v[4];
        if constexpr (kLoads) {
          SDC_UNROLL for (int i = 0; i < 4; ++i) {
            v[i] = join_quads([&](int quad) SDC_LAMBDA { return read<4>(planes[4 * quad + i] + at); });
          }
          transpose_quads(v);
          SDC_UNROLL for (int i = 0; i < 4; ++i) fill(lanes + i * c.buffer_pixel, v[i]);
        } else {
          SDC_UNROLL for (int i = 0; i < 4; ++i) {
            v[i] = mode == Mode::kAdd && x + i < next ? Vec{} : take<kLanes>(lanes + i * c.buffer_pixel);
          }
          transpose_quads(v);
          SDC_UNROLL for (int i = 0; i < 4; ++i) {
            split_quads(v[i], [&](int quad, Quad value) SDC_LAMBDA {
              if (4 * quad + i < count) put<4>(planes[4 * quad + i] + at, value);
            });
          }
        }
      }
    }
  }

  // Planes of `Size` pixels that follow each other, as the taps of short 1-D kernels do. A block is `Size` vectors in
  // the tensor and in the buffer, and each of the one draws on all of the other.
  template <int Size>
  void short_planes() const {
    const Copy c = *this;
    for (Index y = 0; y < c.rows; ++y) {
      for (Index b = 0; b < c.channels.blocks(); ++b) {
        T* const elements = c.tensor + y * c.row + (c.channels.first + b * kLanes) * Size;
        float* const lanes = c.buffer + y * c.buffer_row + b * c.block;
        const Index count = (c.channels.count - b * kLanes) * Size;
        Vec v[Size];
        SDC_UNROLL for (int i = 0; i < Size; ++i) {
          v[i] =
              kLoads ? read_some(elements + i * kLanes, count - i * kLanes) : take<kLanes>(lanes + i * c.buffer_pixel);
        }
        SDC_UNROLL for (int i = 0; i < Size; ++i) {
          const IntVec place = kLoads ? lane_numbers() * Size + i : lane_numbers() + i * kLanes;
          const IntVec picks = kLoads ? place : place / Size, owners = kLoads ? place / kLanes : place % Size;
          Vec value = permute(v[0], picks);
          SDC_UNROLL for (int j = 1; j < Size; ++j) value = owners == j ? permute(v[j], picks) : value;
          if constexpr (kLoads) {
            fill(lanes + i * c.buffer_pixel, value);
          } else if (count > i * kLanes) {
            put_first(elements + i * kLanes, value, count - i * kLanes);
          }
        }
      }
    }
  }

  void run() {
    if (row == 1 && rows >= 4 && (pixel != 1 || cols < 4)) {
      std::swap(rows, cols);
      std::swap(row, pixel);
      std::swap(buffer_row, buffer_pixel);
    }
    if (row == cols * pixel && buffer_row == cols * buffer_pixel) cols *= std::exchange(rows, 1);
    const Index whole = channels.count / kLanes, rest = channels.count % kLanes;
    const Index joined = row == cols && cols <= kShortRow && rows < (1 << 24) ? rows : 1;
    if (pixel == 1 && joined * cols >= kLanes) {
      const bool even = joined == 1 && !channels.order;
      if (even) transpose_even_squares(whole);
      if (even && !rest) return;
      Index places[kShortRow + kLanes];
      for (Index i = 0, period = joined > 1 ? cols : kLanes; i < (joined > 1 ? cols : 0) + kLanes; ++i) {
        places[i] = i < period ? i * buffer_pixel : places[i - period] + buffer_row;
      }
      for (Index b = 0; b < whole && !even; ++b) transpose_squares<true>(b, joined, places);
      if (rest) transpose_squares<false>(whole, joined, places);
    } else if (pixel == 1 && cols >= 4) {
      for (Index b = 0; b < whole; ++b) transpose_block<true>(b);
      if (rest) transpose_block<false>(whole);
    } else if (channel == 1 && channels.consecutive()) {
      vectors();
    } else if (pixel == 1 && channel == cols && channels.consecutive()) {
      cols == 2 ? short_planes<2>() : short_planes<3>();
    } else if (channel == 0 && kLoads) {
      broadcast();
    } else if (kLanes == 4 || channel != 1 || channels.step != 1 || rows * cols < 4 || !reorder()) {
      scalars();
    }
  }
};

template <Mode mode>
void copy(const View& view, Index image, Channels channels, const Maps& maps) {
  const auto [rows, cols] = maps.rect & view.bounds();
  if (rows.empty() || cols.empty() || channels.count <= 0) return;
  const auto run = [&, rows = rows, cols = cols](auto element) {
    using T = decltype(element);
    T* tensor = static_cast<T*>(view.data) + image * view.image + rows.begin * view.row + cols.begin * view.pixel;
    Copy<T, mode>{tensor,      maps.at(rows.begin, cols.begin),
                  channels,    rows.size(),
                  cols.size(), view.channel,
                  view.row,    view.pixel,
                  maps.row,    maps.pixel,
                  maps.block}
        .run();
  };
  if constexpr (mode == Mode::kAdd) {
    run(float{});  // Narrower sums would round twice.
  } else if constexpr (mode == Mode::kLoadPairs) {
    run(Bfloat16{});
  } else {
    with_element(view.dtype, run);
  }
}

template <Mode mode>
void load_padded(const View& view, Index image, Channels channels, const Maps& maps) {
  const auto zero = [&, blocks = channels.blocks(), pixel = maps.pixel, block = maps.block](Index y, Span cols) {
    if (cols.empty()) return;
    float* to = maps.at(y, cols.begin);
    for (Index x = 0; x < cols.size(); ++x) {
      for (Index b = 0; b < blocks; ++b) Copy<Bfloat16, mode>::fill(to + x * pixel + b * block, Vec{});
    }
  };
  const auto [rows, cols] = maps.rect;
  if (!view.bounds().rows.covers(rows) || !view.bounds().cols.covers(cols)) {
    for (Index y = rows.begin; y < rows.end; ++y) {
      if (view.bounds().rows.has(y)) {
        zero(y, cols & Span{cols.begin, 0});
        zero(y, cols & Span{view.width, cols.end});
      } else {
        zero(y, cols);
      }
    }
  }
  copy<mode>(view, image, channels, maps);
}

}  // namespace copying

// Fills the maps from one image of the tensor, with zeros where they reach beyond it.
inline void load_maps(const View& view, Index image, Channels channels, const Maps& maps) {
  copying::load_padded<copying::Mode::kLoad>(view, image, channels, maps);
}

// The same for a bfloat16 tensor, with a pair of channels in each lane. An odd last one gets zero or itself beside it.
inline void load_pairs(const View& view, Index image, Channels channels, const Maps& maps) {
  const Maps halves{maps.data, maps.rect, maps.row, maps.pixel, maps.block / 2};
  if constexpr (kHasPairs) copying::load_padded<copying::Mode::kLoadPairs>(view, image, channels, halves);
}

// Writes the part of the maps that lies within one image of the tensor.
inline void store_maps(const View& view, Index image, Channels channels, const Maps& maps) {
  if (view.accumulate) return copying::copy<copying::Mode::kAdd>(view, image, channels, maps);
  copying::copy<copying::Mode::kStore>(view, image, channels, maps);
}

}  // namespace sdc
