// As much of CUDA as csrc/cuda uses, for a host compiler. emulator.cpp runs each thread of a block as a fiber.
// No standard header is included, which keeps a kernel's build near a tenth of a second.

// A barrier is known by its line, or if it is a `meet`, by its event counted from here.
constexpr int FIRST_EVENT = 100000;

struct Index {
  unsigned x;
};

// Shared with fixture.py.
struct State {
  long long products[4];             // Counted by the kernel, for each of the four warp schedulers.
  long long loaded_bytes;
  int backwards;                     // Run warps, and the lanes of each, from last to first.
  int skipped_barrier;               // A barrier to leave out, or 0.
  unsigned skipped_blocks;           // How many of the first blocks to leave out.
  Index thread, block, grid;
};

#pragma GCC visibility push(default)
extern "C" {
extern State emulated;
void emulate(void (*kernel)(const void*), const void* arguments, unsigned blocks, unsigned threads, char* shared,
             char* shared_end);
void emulated_barrier(int line);
// Every lane of a warp gives a word, and gets those of all 32.
const unsigned* emulated_exchange(unsigned word);
}
#pragma GCC visibility pop

#define threadIdx emulated.thread
#define blockIdx emulated.block
#define gridDim emulated.grid
#define __global__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulated_barrier(__LINE__)
#define meet(event) emulated_barrier(FIRST_EVENT + (event))
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define fmaf(a, b, c) (++emulated.products[threadIdx.x / 32 % 4], (a) * (b) + (c))

// Shared memory has a section of its own, so that each block can start with it full of NaN. AddressSanitizer puts no
// guards around variables in such a section.
#ifdef __SANITIZE_ADDRESS__
#define __shared__ static
#else
#define __shared__ __attribute__((section("shared_memory"))) static
#endif
extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* const votes = emulated_exchange(vote);
  unsigned found = 0;
  for (int lane = 0; lane < 32; ++lane) found |= votes[lane] << lane;
  return found;
}

template <class Value>
Value __shfl_sync(unsigned mask, Value value, unsigned lane) {
  if constexpr (sizeof(Value) == 8) {
    const unsigned long long low = __shfl_sync(mask, unsigned(value), lane);
    return low | static_cast<unsigned long long>(__shfl_sync(mask, unsigned(value >> 32), lane)) << 32;
  } else {
    return __builtin_bit_cast(Value, emulated_exchange(__builtin_bit_cast(unsigned, value))[lane % 32]);
  }
}

// A lane with no such neighbour keeps its own value.
inline float shifted(float value, int by) {
  const unsigned own = threadIdx.x % 32;
  return __shfl_sync(~0u, value, own + by < 32 ? own + by : own);
}
#define __shfl_up_sync(mask, value, by) shifted(value, -(by))
#define __shfl_down_sync(mask, value, by) shifted(value, by)

template <class Value>
Value __ldg(const Value* from) {
  emulated.loaded_bytes += sizeof(Value);
  return *from;
}

#define EXPORT_KERNEL(kernel)                                                                       \
  extern "C" __attribute__((visibility("default"))) void launch(const void* arguments, unsigned blocks, \
                                                                unsigned threads) {                 \
    emulate([](const void* args) { kernel(*static_cast<const Arguments*>(args)); }, arguments, blocks, threads, \
            __start_shared_memory, __stop_shared_memory);                                           \
  }
