// The multiplier warps of the Winograd kernels, which add up the products at each point and transform the sums back.

#include "winograd.cuh"

// Each half of a warp has one point in each half of the points, and each lane up to 8 rows by COLUMNS columns of both.
template <int COLUMNS>
struct Multiplier {
  float* const memory;
  float sums[2][8][COLUMNS];

  INLINE Multiplier(float* memory) : memory(memory) {}

  // Warps 0, 4, 7 and 8 take the inner points. When filters are cut, the windows' loaders gain the most room.
  static INLINE int point_of(unsigned thread) {
    return 2 * (thread < WARP ? 0 : 0x87632541u >> (thread / WARP - 4) * 4 & 15) + thread / 16 % 2;
  }
  // Shared memory serves vectors twice as fast if neighbouring lanes, or next neighbours, read the same one.
  static INLINE int column_lane_of(unsigned thread) { return (thread & 1) | (thread >> 1 & 2); }
  static INLINE int row_lane_of(unsigned thread) { return column_lane_of(thread >> 1); }
  static INLINE bool is_inner() { return point_of(thread_index()) < INNER_POINTS; }

  INLINE void clear() {
    UNROLLED for (int half = 0; half < 2; ++half) {
      UNROLLED for (int row = 0; row < 8; ++row) {
        UNROLLED for (int column = 0; column < COLUMNS; ++column) sums[half][row][column] = 0.0f;
      }
    }
  }

  // Add one half of a chunk to the first ROWS rows of each lane. The operands start at bytes `left` and `right`.
  //
  // The loop stays rolled. Unrolled, it is so short of registers that ptxas stops minding their banks, and half of the
  // products take an extra cycle on Pascal. So it is pipelined by hand: the first four rows and columns of the next k
  // are read as soon as those of this k have been used.
  template <int ROWS, int HALF>
  INLINE void multiply_half(int& left, int& right) {
    float a[8], b[8];
    const auto read = [&](float* values, int byte, int own) {
      const char* const base = reinterpret_cast<const char*>(memory + HALF * CHUNK * PITCH + slot_of(0, own));
      read_shared<4, 4>(values + own, reinterpret_cast<const float*>(base + byte));
    };
    const auto add = [&](int first_row, int first_column) {
      UNROLLED for (int row = first_row; row < lesser(ROWS, first_row + 4); ++row) {
        UNROLLED for (int column = first_column; column < lesser(COLUMNS, first_column + 4); ++column) {
          sums[HALF][row][column] = fmaf(a[row], b[column], sums[HALF][row][column]);
        }
      }
    };
    read(a, left, 0), read(b, right, 0);
    bool more;
    ROLLED do {
      if (COLUMNS > 4) read(b, right, 4);
      if (ROWS > 4) read(a, left, 4);
      left = afresh(left + 4 * PITCH), right = afresh(right + 4 * PITCH), more = left < 4 * CHUNK * PITCH;
      add(0, 0), add(0, 4);
      if (more) read(a, left, 0);
      add(4, 0);
      if (more) read(b, right, 0);
      add(4, 4);
    } while (more);
    left -= 4 * CHUNK * PITCH, right -= 4 * CHUNK * PITCH;
  }

  // Add one chunk or more to the first `rows` rows, of LEAST to MOST. Each count has its own copy of the loop.
  template <int LEAST, int MOST>
  INLINE void multiply(int rows, int chunks) {
    if constexpr (LEAST == MOST) {
      const int thread = thread_index(), point = point_of(thread);
      int left = 4 * (LEFT_OPERAND + operand_index(0, 0, point, slot_of(row_lane_of(thread), 0)));
      int right = 4 * (RIGHT_OPERAND + operand_index(0, 0, point, slot_of(column_lane_of(thread), 0)));
      ROLLED do {
        meet(FIRST_HALF_WRITTEN);
        if (MOST > 0) multiply_half<MOST, 0>(left, right);
        meet(SECOND_HALF_WRITTEN);
        if (MOST > 0) multiply_half<MOST, 1>(left, right);
      } while (--chunks > 0);
    } else if (rows <= (LEAST + MOST) / 2) {
      multiply<LEAST, (LEAST + MOST) / 2>(rows, chunks);
    } else {
      multiply<(LEAST + MOST) / 2 + 1, MOST>(rows, chunks);
    }
  }

  // Turn the sums into N x N results. A result needs all 36 points, so they pass through shared memory, eight "lines"
  // in each round. A line is a row if BY_ROWS, and otherwise a column; lanes lie along the other dimension, which
  // should be the one that is contiguous in the result. Each of eight warps takes one line.
  //
  // `open()` is called once the first round has freed some registers. It returns an object with these members:
  //     place               the place that this lane reads in each line
  //     live_rounds         the rounds from this one on hold nothing but zeros
  //     start(line)         what to add to this lane's results in the line with that place
  //     write(line, values) takes those results
  template <int N, bool BY_ROWS, int ROUNDS, class Open>
  INLINE void drain(Open open) {
    const unsigned thread = thread_index();
    const int line = int(thread / WARP) - 4, row_lane = row_lane_of(thread), column_lane = column_lane_of(thread);
    float* const own = memory + point_of(thread) * SUMS_POINT_PITCH +
                       (BY_ROWS ? row_lane * SUMS_LINE_PITCH + column_lane : column_lane * SUMS_LINE_PITCH + row_lane);
    const auto write_sums = [&](int round) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        UNROLLED for (int i = 0; i < 2; ++i) {
          UNROLLED for (int j = 0; j < 8; ++j) {
            const int row = BY_ROWS ? 2 * round + i : j, column = BY_ROWS ? j : 2 * round + i;
            if (column >= COLUMNS) continue;
            own[half * HALF_POINTS * SUMS_POINT_PITCH + i * 4 * SUMS_LINE_PITCH + j * 4] = sums[half][row][column];
          }
        }
      }
    };
    meet(OPERANDS_READ);
    write_sums(0);
    const auto results = open();
    UNROLLED for (int round = 0; round < ROUNDS; ++round) {
      const bool live = round == 0 || round < results.live_rounds;
      if (round > 0 && live) write_sums(round);
      meet(SUMS_WRITTEN);
      float columns[SIDE][N];
      if (live && line >= 0) {
        const float* const first = memory + line * SUMS_LINE_PITCH + results.place;
        UNROLLED for (int across = 0; across < SIDE; ++across) {
          float column[SIDE];
          UNROLLED for (int down = 0; down < SIDE; ++down) {
            column[down] = first[(down / 3 * HALF_POINTS + point_index(down % 3, across)) * SUMS_POINT_PITCH];
          }
          from_points(column, columns[across]);
        }
      } else {
        UNROLLED for (int at = 0; at < SIDE * N; ++at) columns[at / N][at % N] = 0.0f;
      }
      meet(SUMS_READ);
      if (line < 0) continue;
      const float start = results.start(8 * round + line);
      float values[N][N];
      UNROLLED for (int down = 0; down < N; ++down) {
        float row[SIDE];
        UNROLLED for (int across = 0; across < SIDE; ++across) row[across] = columns[across][down];
        from_points(row, values[down], start);
      }
      results.write(8 * round + line, values);
    }
  }
};
