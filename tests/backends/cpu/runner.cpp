// Runs one call of the kernels as a program of its own, so that any build can be tested: under sanitizers, from
// another compiler, or for another processor. See builds.py for the other end.
//
// Arguments: the algorithm, and "forward" or "backward".
// In: the layer; the call; the number of buffers; and for each, the field that points to it, its size and its bytes.
// Out: the buffers; the number of basic blocks that ran, if built with -fsanitize-coverage=trace-pc; and whether
// anything overflowed.
#include <cstdio>

#include "call.h"

using sdc::Index;

static thread_local Index blocks_run;

#if defined(COUNT_BLOCKS)
extern "C" __attribute__((no_sanitize_coverage)) void __sanitizer_cov_trace_pc() { ++blocks_run; }
#endif

static void receive(void* to, Index bytes) {
  if (std::fread(to, 1, bytes, stdin) != static_cast<std::size_t>(bytes)) std::abort();
}

template <class Call>
static void serve(const sdc::BoundPlan& plan) {
  Index fields[sizeof(Call) / sizeof(Index)], count;
  receive(fields, sizeof fields);
  receive(&count, sizeof count);
  std::vector<std::vector<char>> buffers(count);
  for (auto& buffer : buffers) {
    Index field_and_size[2];
    receive(field_and_size, sizeof field_and_size);
    buffer.resize(field_and_size[1]);
    receive(buffer.data(), buffer.size());
    fields[field_and_size[0]] = reinterpret_cast<Index>(buffer.data());
  }
  blocks_run = 0;
  const bool overflowed = plan.run(sdc::load<Call>(fields));
  const Index outcome[] = {blocks_run, overflowed};
  for (const auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
  std::fwrite(outcome, sizeof outcome, 1, stdout);
}

int main(int, char** arguments) {
  sdc::Layer layer;
  receive(&layer, sizeof layer);
  const sdc::BoundPlan plan(arguments[1], layer);
  std::string_view(arguments[2]) == "forward" ? serve<sdc::ForwardCall>(plan) : serve<sdc::BackwardCall>(plan);
}
