// As much of CUDA as csrc/cuda uses, for a host compiler. emulator.cpp runs each thread of a block as a fiber.
// No standard header is included, which keeps a kernel's build near a tenth of a second.

struct Index {
  unsigned x;
};

// Shared with rig.py.
struct State {
  long long products, loaded_bytes;  // Counted by the kernel.
  int backwards;                     // Run warps, and the lanes of each, from last to first.
  int skipped_barrier;               // The line of a barrier to leave out, or 0.
  unsigned skipped_blocks;           // How many of the first blocks to leave out.
  Index thread, block;
};

#pragma GCC visibility push(default)
extern "C" {
extern State emulated;
void emulate(void (*kernel)(const void*), const void* arguments, unsigned blocks, unsigned threads, char* shared,
             char* shared_end);
void emulated_barrier(int line);
unsigned emulated_ballot(bool vote);
}
#pragma GCC visibility pop

#define threadIdx emulated.thread
#define blockIdx emulated.block
#define __global__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulated_barrier(__LINE__)
#define __ballot_sync(mask, vote) emulated_ballot(vote)
#define __popc __builtin_popcount
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define fmaf(a, b, c) (++emulated.products, (a) * (b) + (c))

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
