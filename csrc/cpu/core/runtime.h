// Threads and scratch memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <deque>
#include <initializer_list>
#include <memory>
#include <new>

#include "simd.h"

namespace sdc {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The size of a buffer, which is a failed allocation if no machine could hold it.
inline Index checked_size(std::initializer_list<Index> factors) {
  Index size = 1;
  for (Index factor : factors) {
    if (__builtin_mul_overflow(size, factor, &size) || size > Index{1} << 44) throw std::bad_alloc();
  }
  return size;
}

// Faulting in fresh memory by 4 KB pages takes longer than a depthwise convolution over it.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 2 << 20;
  const Index begin = round_up(reinterpret_cast<Index>(data), kHugePage);
  const Index end = (reinterpret_cast<Index>(data) + bytes) / kHugePage * kHugePage;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised floats, aligned to a cache line, for the length of a scope. Each thread has its own stack of
// buffers and keeps the smaller ones mapped, because the allocator would hand their pages back after every call.
class Scratch {
 public:
  explicit Scratch(std::initializer_list<Index> shape) {
    const Index floats = round_up(checked_size(shape), kLineFloats);
    Stack& stack = own_stack();
    if (stack.depth == stack.slots.size()) stack.slots.emplace_back();
    slot_ = &stack.slots[stack.depth];
    if (slot_->floats < floats) {
      slot_->release();
      slot_->data = static_cast<float*>(std::aligned_alloc(kLineFloats * sizeof(float), floats * sizeof(float)));
      if (!slot_->data) throw std::bad_alloc();
      slot_->floats = floats;
      prefer_huge_pages(slot_->data, floats * sizeof(float));
    }
    ++stack.depth;
  }
  ~Scratch() {
    if (slot_->floats > kKeptFloats) slot_->release();
    --own_stack().depth;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  operator float*() const { return slot_->data; }

 private:
#if defined(SDC_EXACT_SCRATCH)  // So that a sanitizer sees each buffer's true end.
  static constexpr Index kKeptFloats = 0;
#else
  static constexpr Index kKeptFloats = 3 << 20;
#endif

  struct Slot {
    float* data = nullptr;
    Index floats = 0;
    void release() {
      std::free(data);
      data = nullptr;
      floats = 0;
    }
    ~Slot() { release(); }
  };
  struct Stack {
    std::deque<Slot> slots;
    std::size_t depth = 0;
  };
  static Stack& own_stack() {
    thread_local Stack stack;
    return stack;
  }

  Slot* slot_;
};

// Whether threads that take equal tasks in rounds are at least 93% busy.
constexpr bool deals_evenly(Index tasks, Index threads) { return 15 * tasks >= 14 * round_up(tasks, threads); }

// Whether this thread's arithmetic has overflowed since it was last asked. The processor keeps that flag for free.
inline bool take_overflow() {
  const bool overflowed = std::fetestexcept(FE_OVERFLOW);
  if (overflowed) std::feclearexcept(FE_OVERFLOW);
  return overflowed;
}

// The tasks that one thread takes. Task i belongs to thread i % threads, which therefore meets the same data in every
// call and finds it in its own caches. A thread that has finished its own tasks helps with the others'.
class Tasks {
 public:
  // How many of a thread's tasks have been taken.
  struct alignas(kLineFloats * sizeof(float)) Counter {
    std::atomic<Index> taken{0};
  };

  // `owners` is how many threads' tasks to look at, from `thread` on.
  Tasks(Counter* counters, Index threads, Index count, Index thread, Index owners)
      : counters_(counters), threads_(threads), count_(count), owner_(thread), owners_(owners) {
    next();
  }

  bool done() const { return owners_ == 0; }
  Index current() const { return current_; }

  void next() {
    for (; owners_ > 0; --owners_, owner_ = (owner_ + 1) % threads_) {
      current_ = owner_ + threads_ * counters_[owner_].taken.fetch_add(1, std::memory_order_relaxed);
      if (current_ < count_) return;
    }
  }

 private:
  Counter* const counters_;
  const Index threads_, count_;
  Index owner_, owners_, current_ = 0;
};

// Runs `worker(tasks)` on those of torch's OpenMP threads that get any of `count` tasks. Tasks write to disjoint
// memory, so the results do not depend on which thread takes which. One thread never enters OpenMP, which would hang in
// a forked process. An overflow in any task counts as the caller's.
template <class F>
void parallel_workers(Index threads, Index count, F worker) {
  const auto work = [&worker](Tasks tasks) __attribute__((noinline)) {
    if (!tasks.done()) worker(tasks);
  };
  if (threads == 1 || count <= 1) {
    Tasks::Counter counter;
    return work(Tasks(&counter, 1, count, 0, 1));
  }
  const std::unique_ptr<Tasks::Counter[]> counters(new Tasks::Counter[threads]);
  std::atomic<bool> failed{false}, overflowed{take_overflow()};
#pragma omp parallel for schedule(static) num_threads(threads)
  for (Index thread = 0; thread < threads; ++thread) {
    take_overflow();
    try {
      work(Tasks(counters.get(), threads, count, thread, count > threads ? threads : 1));
    } catch (const std::bad_alloc&) {
      failed = true;
    }
    if (take_overflow()) overflowed = true;
  }
  if (failed) throw std::bad_alloc();
  if (overflowed) std::feraiseexcept(FE_OVERFLOW);
}

// Runs `task(0)` to `task(count - 1)` in that way.
template <class F>
void parallel_for(Index threads, Index count, F task) {
  parallel_workers(threads, count, [&task](Tasks& tasks) {
    for (; !tasks.done(); tasks.next()) task(tasks.current());
  });
}

}  // namespace sdc
