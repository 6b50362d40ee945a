// The copy that needs no shared memory, as the work of one thread. The host compiles it too.
// Tiling: a block takes 1,024 consecutive elements in the destination's order.
// Bound: memory. Limits: none.
#pragma once

#include "transpose/plan.h"

namespace repro {

template <class E>
REPRO_HD void copy_elements(const CopyPlan& plan, int64_t block, int thread) {
  const int64_t first = block * (kCopyThreads * kCopyItems) + thread;
  E values[kCopyItems];
  int64_t targets[kCopyItems];
  REPRO_UNROLL
  for (int i = 0; i < kCopyItems; ++i) {
    const Place place = plan.places[lesser(first + i * kCopyThreads, plan.places.count() - 1)];
    values[i] = *reinterpret_cast<const E*>(plan.src + place.src);
    targets[i] = place.dst;
  }
  REPRO_UNROLL
  for (int i = 0; i < kCopyItems; ++i) {
    if (first + i * kCopyThreads < plan.places.count())
      *reinterpret_cast<E*>(plan.dst + targets[i]) = values[i];
  }
}

}  // namespace repro
