// Divides a pass into tasks that each take a chunk of groups through a part of the maps.
#pragma once

#include "schedule.h"

namespace sdc {

// Runs `task(kernels, part, gradients)` for each `size` of the groups and each part. If there is a weight gradient, the
// task adds its share to `gradients`, which start as zeros and are laid out as the kernels are. Otherwise that is null.
template <class Task>
void for_each_chunk(const Problem& p, Channels groups, bool overlaps, Index size, Index parts, Task task) {
  const Taps taps(p);
  const Index chunks = ceil_div(p.groups, size), floats = size / kLanes * Kernels::floats_of_block(p);
  const Scratch shared({p.dw.data && parts > 1, chunks, parts, floats});
  const auto kernels_of = [&](Index chunk) {
    return Kernels(p, taps, groups.part({chunk * size, (chunk + 1) * size}), overlaps);
  };
  parallel_for(p.threads, chunks * parts, [&](Index i) {
    const Index own = dealt(i, chunks * parts, p.threads);
    const Kernels kernels = kernels_of(own / parts);
    const Scratch alone({p.dw.data && parts == 1, floats});
    float* sums = !p.dw.data ? nullptr : parts == 1 ? alone : shared + own * floats;
    if (sums) std::fill_n(sums, floats, 0.0f);
    task(kernels, own % parts, sums);
    if (sums && parts == 1) kernels.store_gradients(sums);
  });
  if (!p.dw.data || parts == 1) return;
  parallel_for(p.threads, chunks, [&](Index chunk) {
    sum_parts(shared + chunk * parts * floats, floats, parts, floats);
    kernels_of(chunk).store_gradients(shared + chunk * parts * floats);
  });
}

}  // namespace sdc
