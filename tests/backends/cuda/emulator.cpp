// Runs a kernel's blocks one after another, with a fiber for each thread.
//
// Each warp runs alone from one barrier to the next, the most unfair order that a card could choose. A missing barrier
// then gives a wrong result, forwards or backwards. A barrier that not every running thread reaches ends the process.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "emulator.h"

State emulated;

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 1 << 17;
enum { RUNNING = 0, DONE = -1, EXCHANGING = -2 };  // Or the barrier at which a thread waits.

struct Fiber {
  void* resume[5];
  bool started;
  int state;
  unsigned word;
} fibers[MAX_THREADS];

unsigned exchanged[WARP];

void* scheduler[5];
void (*current_kernel)(const void*);
const void* current_arguments;

// ucontext makes system calls, so it only starts each fiber. A jump restores no register, so callers must assume
// nothing about these three functions.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void pause(int state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!__builtin_setjmp(fiber.resume)) jump(scheduler);
}

void serve() {
  for (;;) current_kernel(current_arguments), pause(DONE);
}

__attribute__((noipa)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].started) jump(fibers[thread].resume);
  fibers[thread].started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

void require(bool condition, const char* complaint) {
  if (!condition) fprintf(stderr, "%s\n", complaint), abort();
}

unsigned ordered(unsigned i, unsigned count) { return emulated.backwards ? count - 1 - i : i; }

void run_warp(unsigned first) {
  for (;;) {
    unsigned arrived = 0;
    for (unsigned i = 0; i < WARP; ++i) {
      const unsigned lane = ordered(i, WARP);
      Fiber& fiber = fibers[first + lane];
      if (fiber.state != DONE) resume(first + lane);
      arrived += fiber.state == EXCHANGING;
    }
    if (arrived == 0) return;
    require(arrived == WARP, "part of a warp missed a ballot or a shuffle");
    for (unsigned lane = 0; lane < WARP; ++lane) exchanged[lane] = fibers[first + lane].word;
  }
}

}  // namespace

void emulated_barrier(int line) {
  if (line != emulated.skipped_barrier) pause(line);
}

const unsigned* emulated_exchange(unsigned word) {
  fibers[threadIdx.x].word = word;
  pause(EXCHANGING);
  return exchanged;
}

void emulate(void (*kernel)(const void*), const void* arguments, unsigned blocks, unsigned threads, char* shared,
             char* shared_end) {
  require(blocks > 0 && threads > 0 && threads <= MAX_THREADS && threads % WARP == 0, "no card takes this launch");
  current_kernel = kernel, current_arguments = arguments, gridDim.x = blocks;
  const unsigned count = blocks - emulated.skipped_blocks;
  for (unsigned block = 0; block < count; ++block) {
    blockIdx.x = emulated.skipped_blocks + ordered(block, count);
    if (shared != shared_end) memset(shared, 0xff, shared_end - shared);
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = RUNNING;
    while (fibers[0].state != DONE) {
      for (unsigned warp = 0; warp < threads / WARP; ++warp) run_warp(ordered(warp, threads / WARP) * WARP);
      for (unsigned thread = 0; thread < threads && !emulated.skipped_barrier; ++thread) {
        require(fibers[thread].state == fibers[0].state, "part of a block missed a barrier");
      }
    }
    // With a barrier left out, threads may disagree on how many others there are.
    for (unsigned first = 0; first < threads; first += WARP) {
      for (unsigned thread = first; thread < first + WARP; ++thread) {
        while (fibers[thread].state != DONE) run_warp(first);
      }
    }
  }
}
