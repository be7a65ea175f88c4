// The plan of the two Winograd kernels, and what all their warps share: the transforms, shared memory and the sort.
//
// F(4x4, 3x3) turns a tile of 4x4 pixels into 36 products for each pair of channels, where a direct sum takes 144. It
// takes a 6x6 window, a 3x3 kernel or a 4x4 tile of dy to 36 "points". Each point then has a matrix product of its own:
//
//     sums[point][row][column] += left[point][k][row] * right[point][k][column]
//
//                       left (a row is)        right (a column is)       k
//     output            weights (a filter)     windows of x (a tile)     channel
//     input gradient    weights (a channel)    windows of dy (a tile)    filter
//     weight gradient   tiles of dy (a filter) windows of x (a channel)  tile
//
// One block stays on each multiprocessor and walks over units of 32 rows by 32 columns. Its warps have different jobs.
// Three "loaders" read the next CHUNK values of k, transform them and put them into shared memory. Nine "multipliers"
// meanwhile keep the unit's 36 x 32 x 32 sums in registers, and transform them back at the end.
//
// Shared memory on Pascal is too small for two whole chunks. So the points come in two halves of 18, and the loaders
// write one half while the multipliers read the other.
//
// A filter of radius 0 needs only the 16 inner points, and one with no taps needs none.

#pragma once

#include "common.cuh"

constexpr int TILE = 4, SIDE = 6, HALF_POINTS = 18, INNER_POINTS = 8;  // The inner points of one half.
constexpr int CHUNK = 4, PANEL = 32;
constexpr unsigned ALL_LANES = ~0u;

static_assert(THREADS == (HALF_POINTS / 2 + 3) * WARP && KERNEL_H == 3 && KERNEL_W == 3);

// Transforms. Along an axis the points are 0, +NEAR, -NEAR, and then infinity, +FAR, -FAR. The first of each three is
// outer: it serves an outer tap alone. These values have a third of the rounding error of the usual 1 and 2.

constexpr float NEAR = 0.75f, FAR = 1.5f;

// Take N values along one axis to the three points of one half. A kernel or a tile is evaluated as a polynomial. A
// window is multiplied by the coefficients of the polynomial that is zero at every other point.
template <int HALF, int N>
INLINE void to_points(const float (&v)[N], float* points) {
  constexpr float ROOT = HALF ? FAR : NEAR, OTHER = HALF ? NEAR : FAR;
  float even, odd;
  if constexpr (N == SIDE) {
    points[0] = v[HALF + 4] - (NEAR * NEAR + FAR * FAR) * v[HALF + 2] + (NEAR * NEAR * FAR * FAR) * v[HALF];
    even = v[4] - OTHER * OTHER * v[2], odd = v[3] - OTHER * OTHER * v[1];
  } else {
    points[0] = v[HALF ? N - 1 : 0];
    even = v[0] + ROOT * ROOT * v[2], odd = N == 4 ? v[1] + ROOT * ROOT * v[N - 1] : v[1];
  }
  points[1] = even + ROOT * odd, points[2] = even - ROOT * odd;
}

// Take the sums at six points back to N values, and add `start` to each. The divisions that Lagrange's formula needs
// all happen here, once for each result, and not in the stream of operands.
template <int N>
INLINE void from_points(const float (&m)[SIDE], float (&v)[N], float start = -0.0f) {
  constexpr double A = NEAR, B = FAR;
  constexpr double AT_ZERO = 1 / (A * A * B * B), AT_A = 0.5 / (A * A * (A * A - B * B));
  constexpr double AT_B = 0.5 / (B * B * (B * B - A * A));
  const float even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[4] + m[5], odd_b = m[4] - m[5];
  v[0] = start + float(AT_ZERO) * m[0] + float(AT_A) * even_a + float(AT_B) * even_b;
  v[1] = start + float(AT_A * A) * odd_a + float(AT_B * B) * odd_b;
  if constexpr (N == 3) {
    v[2] = start + m[3] + float(AT_A * A * A) * even_a + float(AT_B * B * B) * even_b;
  } else {
    v[2] = start + float(AT_A * A * A) * even_a + float(AT_B * B * B) * even_b;
    v[3] = start + m[3] + float(AT_A * A * A * A) * odd_a + float(AT_B * B * B * B) * odd_b;
  }
}

// Where point (`down` of its half's three, `across` of six) lies within its half. The inner ones come first.
constexpr int point_index(int down, int across) {
  if (down == 0) return INNER_POINTS + across;
  if (across % 3 == 0) return INNER_POINTS + SIDE + (down - 1) * 2 + across / 3;
  return (down - 1) * 4 + across / 3 * 2 + across % 3 - 1;
}

// Shared memory. An operand lies as [half][k][point][slot], where a slot holds a row or a column. The padding puts the
// lanes that write different k on different banks.
constexpr int PITCH = HALF_POINTS * PANEL + 8, OPERAND_FLOATS = 2 * CHUNK * PITCH;
constexpr int LEFT_OPERAND = 0, RIGHT_OPERAND = OPERAND_FLOATS;
constexpr int operand_index(int half, int k, int point, int slot) {
  return (half * CHUNK + k) * PITCH + point * PANEL + slot;
}

// At the end of a unit the same memory holds sums, as [point][line][place], padded so that a warp's writes miss each
// other's banks.
constexpr int SUMS_LINE_PITCH = PANEL + 4, SUMS_POINT_PITCH = 8 * SUMS_LINE_PITCH + 16;
constexpr int SHARED_FLOATS = greater(2 * OPERAND_FLOATS, 2 * HALF_POINTS * SUMS_POINT_PITCH);

// A point's product is shared by 4 x 4 lanes. Each has eight rows and eight columns, in two vectors of four slots.
constexpr int slot_of(int lane, int own) { return own / 4 * 16 + lane * 4 + own % 4; }
// "Places" count the rows or columns as they are dealt out to the lanes in turn, which leaves each lane the fewest
// when not all 32 are needed. The same function takes a slot back to its place.
constexpr int dealt_slot(unsigned place) { return slot_of(place % 4, place / 4); }

// What the warps of a block wait for at a barrier.
enum { FIRST_HALF_WRITTEN = 1, SECOND_HALF_WRITTEN, OPERANDS_READ, SUMS_WRITTEN, SUMS_READ };

// The multipliers have no registers to spare for what can be worked out again.
INLINE unsigned thread_index() { return afresh(threadIdx.x); }
INLINE int lane_index() { return thread_index() % WARP; }
INLINE int warp_index() { return thread_index() / WARP; }

// Likewise for what follows from the sizes, such as the reciprocals that a division takes.
INLINE Arguments with_sizes_afresh(Arguments args) {
  args.splits = afresh(int(args.splits));
  UNROLLED for (int i = 0; i < 4; ++i) args.sizes[i] = afresh(int(args.sizes[i]));
  return args;
}

// Warp w issues on scheduler w % 4. Scheduler 0 has three multipliers, and each other one has two and a loader. The
// loaders come first, since schedulers favour older warps, and a loader that falls behind has no one to hide its waits.
constexpr int FIRST_WINDOW_LOADER = 1, LEFT_LOADER = 3;

// Up to 32 neighbouring filters, one for each lane, in order of falling radius. Neighbours stay together in bundles of
// BUNDLE, at the radius of the larger.
template <int BUNDLE = 1>
struct Ranking {
  unsigned whole, live;  // The lanes whose filter has radius 1, and those whose filter has any tap.

  INLINE Ranking(const Arguments& args, int group, int first) {
    const int filter = first + lane_index();
    const int radius = filter < GROUP_FILTERS ? radius_of(args, group * GROUP_FILTERS + filter) : -1;
    whole = __ballot_sync(ALL_LANES, radius > 0), live = __ballot_sync(ALL_LANES, radius >= 0);
  }

  static constexpr unsigned bundled(unsigned lanes) {
    return BUNDLE == 1 ? lanes : ((lanes | lanes >> 1) & 0x55555555u) * 3;
  }
  INLINE int radius(int lane) const { return int(whole >> lane & 1) + int(live >> lane & 1) - 1; }
  // How many places it takes to hold all filters that have an outer point, or an inner one.
  INLINE int places(bool inner) const { return __popc(bundled(inner ? live : whole)); }

  INLINE int place(int lane) const {
    const unsigned first = bundled(whole), second = bundled(live), before = (1u << lane) - 1;
    if (first >> lane & 1) return __popc(first & before);
    return __popc(second >> lane & 1 ? first | (second & before) : second | before);
  }

  // Return the lane whose filter has the place of this lane's number.
  INLINE int inverse() const {
    const int own = place(lane_index());
    unsigned found = ALL_LANES;
    UNROLLED for (int bit = 1; bit < WARP; bit *= 2) {
      found &= __ballot_sync(ALL_LANES, own & bit) ^ (lane_index() & bit ? 0 : ALL_LANES);
    }
    return __popc(found - 1);
  }
};

// Counts a block's units. A unit is one of PANELS panels of rows, at some position in the other dimensions. Blocks that
// run together take the panels of the same few positions, and so find each other's operands in L2. Panels differ in
// their radii, so a block that would meet the same one every time moves on by one.
template <int PANELS>
struct Turn {
  Unsigned unit = blockIdx.x, rotation = 0;

  INLINE Unsigned position() const { return unit / PANELS; }
  INLINE int panel() const { return (unit + rotation) % PANELS; }
  INLINE Turn again() const { return {afresh(unit), afresh(rotation)}; }
  INLINE void operator++() { unit += gridDim.x, rotation += gridDim.x % PANELS == 0; }
};

using Tiles = Tiling<1, TILE, TILE>;

// Call body(Constant<V>()) with the most pixels of a tile's row that can move at once. The choice is made at run time,
// so that one program serves every image size.
template <class Body>
INLINE void with_pixel_vector(int width, Body body) {
  if (CHANNELS_LAST || width % 2 != 0) {
    body(Constant<1>());
  } else if (width % 4 != 0) {
    body(Constant<CHANNELS_LAST ? 1 : 2>());
  } else {
    body(Constant<CHANNELS_LAST ? 1 : 4>());
  }
}
