// What all kernels share: their arguments, number formats, vector access, and the geometry of taps and rings.
//
// A kernel is compiled for one layer. sdc_fast/backends/cuda/program.py puts the element type T, the integer types
// Offset and Unsigned, and each upper-case constant that is not defined in these files ahead of the source. The batch
// size arrives at run time, and so does each size of the maps whose constant is 0. Nothing from the CUDA toolkit is
// included, so NVRTC alone builds it.
//
// The forward pass reads "source" maps x and writes "target" maps y. The input gradient is the same loop with
// TRANSPOSED set: its source is dy and its target dx. The weight gradient reads x as source and dy as target.

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};

struct Arguments {
  const T* source;
  const void* other;  // The weight; dy for a weight gradient's partial sums; those sums for finish.cu.
  const float* levels;  // One for each filter.
  const float* rings;   // Each ring's cutoff, and then each ring's factor.
  T* bias;              // The bias, or its gradient, or null.
  void* result;
  long long batch;
  long long splits;  // How many blocks share the tiles of the same channels.
  long long multiprocessors;
  long long sizes[4];  // The source's height and width, and then the target's.
};

constexpr int WARP = 32;
constexpr int TAPS = KERNEL_H * KERNEL_W;
constexpr int CHANNELS = GROUPS * GROUP_CHANNELS;
constexpr int FILTERS = GROUPS * GROUP_FILTERS;
constexpr Offset WEIGHTS = Offset(FILTERS) * GROUP_CHANNELS * TAPS;
// One split's partial sums: the weight gradient in the weight's memory order, then the bias gradient.
constexpr Offset PARTIALS = WEIGHTS + FILTERS;

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }
constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -((b - 1 - a) / b); }
constexpr int ceil_div(int a, int b) { return floor_div(a + b - 1, b); }
constexpr int power_of_two_up_to(int n) { return n < 2 ? 1 : 2 * power_of_two_up_to(n / 2); }
constexpr int gcd(int a, int b) { return b == 0 ? a : gcd(b, a % b); }

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INLINE __forceinline__

// Number formats. All arithmetic is in float32.

#ifdef __CUDA_ARCH__
INLINE float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
INLINE void narrow(Half& to, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value)); }
#else
INLINE float widen(Half value) { return __builtin_bit_cast(_Float16, value); }
INLINE void narrow(Half& to, float value) { to = __builtin_bit_cast(Half, _Float16(value)); }
#endif

INLINE float widen(BFloat value) { return __uint_as_float(unsigned(value.bits) << 16); }
INLINE void narrow(BFloat& to, float value) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
  const unsigned bits = __float_as_uint(value);
  to.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
#endif
}

INLINE float widen(float value) { return value; }
INLINE void narrow(float& to, float value) { to = value; }

// Vector access: N elements move in one instruction, so their address is a multiple of their size.

template <int BYTES> struct Word;
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

template <class Element, int N>
union Pack {
  using Bits = typename Word<N * sizeof(Element)>::Type;
  Bits bits;
  Element at[N];
};

template <class Bits>
INLINE Bits load_if(const Bits* from, bool wanted) {
  return wanted ? __ldg(from) : Bits();
}

#ifdef __CUDA_ARCH__
// The same for single words. Given a branch, the compiler moves each load's address arithmetic into it, where the loads
// of a window no longer share a base.
#define LOAD_IF(Bits, type)                                                                               \
  INLINE Bits load_if(const Bits* from, bool wanted) {                                                    \
    unsigned word;                                                                                        \
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; mov.b32 %0, 0; @p ld.global.nc." type " %0, [%1]; }"       \
        : "=&r"(word)                                                                                     \
        : "l"(from), "r"(unsigned(wanted)));                                                              \
    return word;                                                                                          \
  }
LOAD_IF(unsigned short, "u16")
LOAD_IF(unsigned, "u32")
#endif

// Read maps[offset] onwards through the read-only cache, or give zeros without touching memory.
template <int N>
INLINE Pack<T, N> fetch(const T* maps, Offset offset, bool wanted) {
  return {load_if(reinterpret_cast<const typename Pack<T, N>::Bits*>(maps + offset), wanted)};
}

INLINE float element(const void* maps, Offset offset, bool wanted = true) {
  return widen(fetch<1>(static_cast<const T*>(maps), offset, wanted).at[0]);
}

// Start to read N floats if `at` is below `limit`, and otherwise leave `values` alone. The test is one instruction,
// and the compiler may not put the read off until the values are needed.
template <int N>
INLINE void load_below(float* values, const float* from, unsigned at, unsigned limit) {
#ifdef __CUDA_ARCH__
  if constexpr (N == 1) {
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %2, %3; @p ld.global.nc.f32 %0, [%1]; }"
                 : "+f"(values[0])
                 : "l"(from), "r"(at), "r"(limit));
  } else if constexpr (N == 2) {
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %3, %4; @p ld.global.nc.v2.f32 {%0, %1}, [%2]; }"
                 : "+f"(values[0]), "+f"(values[1])
                 : "l"(from), "r"(at), "r"(limit));
  } else {
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %5, %6; @p ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "+f"(values[0]), "+f"(values[1]), "+f"(values[2]), "+f"(values[3])
                 : "l"(from), "r"(at), "r"(limit));
  }
#else
  if (at >= limit) return;
  const Pack<float, N> pack = {__ldg(reinterpret_cast<const typename Pack<float, N>::Bits*>(from))};
  for (int i = 0; i < N; ++i) values[i] = pack.at[i];
#endif
}

// An address from which others lie at constant distances, which load and store instructions take for free. The sum is
// hidden from the optimizer, which would add the distances first, outside the loop, at two registers each.
template <class Element>
INLINE Element* anchor(Element* maps, Offset corner) {
  Element* address = maps + corner;
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// The same value, which the optimizer cannot see to be the same. What follows from it is then worked out where it is
// needed, and does not wait in registers from before a loop.
template <class Integer>
INLINE Integer afresh(Integer value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Integer) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

template <int N>
INLINE void store(T* to, const float* values) {
  Pack<T, N> pack;
  UNROLLED for (int i = 0; i < N; ++i) narrow(pack.at[i], values[i]);
  *reinterpret_cast<typename Pack<T, N>::Bits*>(to) = pack.bits;
}

template <int N>
struct alignas(4 * N) Floats {
  float at[N];
};

// Copy COUNT floats from shared memory to registers, N at a time. Loads of values that go unused are compiled away.
template <int COUNT, int N>
INLINE void read_shared(float* values, const float* from) {
  UNROLLED for (int i = 0; i < COUNT; i += N) {
    const Floats<N> floats = *reinterpret_cast<const Floats<N>*>(from + i);
    UNROLLED for (int j = 0; j < N; ++j) values[i + j] = floats.at[j];
  }
}

template <int COUNT, int N>
INLINE void write_shared(float* to, const float* values) {
  UNROLLED for (int i = 0; i < COUNT; i += N) {
    Floats<N> floats;
    UNROLLED for (int j = 0; j < N; ++j) floats.at[j] = values[i + j];
    *reinterpret_cast<Floats<N>*>(to + i) = floats;
  }
}

// A barrier for the whole block, which different warps may reach at different places in the source. `event` names what
// they wait for, and the emulator checks that all agree on it.
#ifdef __CUDA_ARCH__
INLINE void meet(int event) { asm volatile("barrier.sync 0;" ::: "memory"); }
#endif

// Geometry.

// How target position `at` and tap `tap` find their source position along one axis.
template <int SIZE, int STRIDE, int PADDING, int DILATION>
struct Axis {
  // A strided input gradient meets a source position only at every TAP_STEP-th tap, each SOURCE_STEP further on.
  static constexpr int TAP_STEP = TRANSPOSED ? STRIDE / gcd(STRIDE, DILATION) : 1;
  static constexpr int SOURCE_STEP = TRANSPOSED ? -DILATION / gcd(STRIDE, DILATION) : DILATION;

  static constexpr bool meets(int at, int tap) { return !TRANSPOSED || (at + PADDING - tap * DILATION) % STRIDE == 0; }
  static constexpr int source(int at, int tap) {
    return TRANSPOSED ? (at + PADDING - tap * DILATION) / STRIDE : at * STRIDE - PADDING + tap * DILATION;
  }
  // How far the source moves when the target moves by `steps`, which if TRANSPOSED is a multiple of the stride.
  static constexpr int shift(int steps) { return TRANSPOSED ? steps / STRIDE : steps * STRIDE; }
  static constexpr int lowest(int at) {
    return TRANSPOSED ? ceil_div(at + PADDING - (SIZE - 1) * DILATION, STRIDE) : source(at, 0);
  }
  static constexpr int highest(int at) { return TRANSPOSED ? floor_div(at + PADDING, STRIDE) : source(at, SIZE - 1); }

  static constexpr int ring(int tap) { return greater(2 * tap - (SIZE - 1), SIZE - 1 - 2 * tap) / 2; }
  static constexpr int first_live(int radius) { return greater(0, (SIZE - 1) / 2 - radius); }
  static constexpr int last_live(int radius) { return SIZE - 1 - first_live(radius); }
};

using Rows = Axis<KERNEL_H, STRIDE_H, PADDING_H, DILATION_H>;
using Columns = Axis<KERNEL_W, STRIDE_W, PADDING_W, DILATION_W>;

constexpr int OUTER_RING = (greater(KERNEL_H, KERNEL_W) - 1) / 2;
constexpr int ring_of(int tap) { return greater(Rows::ring(tap / KERNEL_W), Columns::ring(tap % KERNEL_W)); }

template <int DEPTH, int HEIGHT, int WIDTH, int SIZES>
struct Maps {
  static constexpr int PIXEL_PITCH = CHANNELS_LAST ? DEPTH : 1;
  static INLINE int height(const Arguments& args) { return HEIGHT ? HEIGHT : int(args.sizes[SIZES]); }
  static INLINE int width(const Arguments& args) { return WIDTH ? WIDTH : int(args.sizes[SIZES + 1]); }
  static INLINE bool has_row(const Arguments& args, int row) { return unsigned(row) < unsigned(height(args)); }
  static INLINE bool has_column(const Arguments& args, int column) { return unsigned(column) < unsigned(width(args)); }
  static INLINE Offset offset(const Arguments& args, Offset sample, int channel, int row, int column) {
    return CHANNELS_LAST ? ((sample * height(args) + row) * width(args) + column) * DEPTH + channel
                         : ((sample * DEPTH + channel) * height(args) + row) * width(args) + column;
  }
};

using Source = Maps<TRANSPOSED ? FILTERS : CHANNELS, SOURCE_H, SOURCE_W, 0>;
using Target = Maps<TRANSPOSED ? CHANNELS : FILTERS, TARGET_H, TARGET_W, 2>;

constexpr Offset weight_offset(int filter, int channel, int tap, bool channels_last = CHANNELS_LAST) {
  return channels_last ? (Offset(filter) * TAPS + tap) * GROUP_CHANNELS + channel
                       : (Offset(filter) * GROUP_CHANNELS + channel) * TAPS + tap;
}

// A kernel may keep its partial sums channels-last when the weight is not.
constexpr Offset partial_offset(int filter, int channel, int tap) {
  return weight_offset(filter, channel, tap, PARTIALS_CHANNELS_LAST);
}

// Radii.

// A ring is live if the filter's level reaches its cutoff. Cutoffs never fall, so the live rings are the inner ones.
INLINE int radius_of(const Arguments& args, int filter) {
  const float level = __ldg(args.levels + filter);
  int radius = -1;
  if constexpr (OUTER_RING < 8) {
    UNROLLED for (int ring = 0; ring <= OUTER_RING; ++ring) radius += level >= __ldg(args.rings + ring);
  } else {
    // A binary search, by steps that halve.
    constexpr int FIRST_STEP = power_of_two_up_to(OUTER_RING + 1);
    ROLLED for (int step = FIRST_STEP; step > 0; step /= 2) {
      if (radius + step <= OUTER_RING && level >= __ldg(args.rings + radius + step)) radius += step;
    }
  }
  return radius;
}

INLINE float scale_of(const Arguments& args, int ring) { return __ldg(args.rings + OUTER_RING + 1 + ring); }

// A live tap's scaled weight. A dead tap's is zero, and is never read.
INLINE float live_weight(const Arguments& args, int filter, int channel, int tap, float scale, bool live) {
  const float weight = element(args.other, weight_offset(filter, channel, tap), live);
  return live ? weight * scale : 0.0f;
}

template <int N>
struct Constant {
  static constexpr int VALUE = N;
};

// Register indices must be known when compiling, so an inner loop has one copy for each of a few radii. Four copies
// are exact up to 7x7; more would cost compile time, and on larger kernels save little.
constexpr int RADIUS_COPIES = lesser(OUTER_RING + 1, 4);

// Call the smallest copy of `body` that covers `radius`, or none for a filter with no taps.
template <int COPY = 1, class Body>
INLINE void with_radius(int radius, Body body) {
  constexpr int COVERED = ceil_div(COPY * (OUTER_RING + 1), RADIUS_COPIES) - 1;
  if (COPY == 1 && radius < 0) return;
  if constexpr (COPY == RADIUS_COPIES) {
    body(Constant<COVERED>());
  } else if (radius <= COVERED) {
    body(Constant<COVERED>());
  } else {
    with_radius<COPY + 1>(radius, body);
  }
}

// The target is cut into tiles of TILE_SAMPLES x TILE_H x TILE_W, numbered in memory order.
struct Corner {
  Offset sample;
  int row, column;
};

template <int TILE_SAMPLES, int TILE_H, int TILE_W>
struct Tiling {
  unsigned down, across;

  INLINE Tiling(const Arguments& args)
      : down(unsigned(Target::height(args) + TILE_H - 1) / TILE_H),
        across(unsigned(Target::width(args) + TILE_W - 1) / TILE_W) {}
  INLINE Offset count(const Arguments& args) const {
    return Unsigned(args.batch + TILE_SAMPLES - 1) / TILE_SAMPLES * down * across;
  }
  INLINE Corner corner(Unsigned tile) const {
    const Unsigned line = tile / across, stack = line / down;
    return {Offset(stack) * TILE_SAMPLES, int(line - stack * down) * TILE_H, int(tile - line * across) * TILE_W};
  }
};
