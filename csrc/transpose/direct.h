// The copies that need no shared memory, as the work of one thread. The host compiles them too.
// Tiling: a block takes 1,024 consecutive elements, or 16-byte chunks, in the destination's order.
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

REPRO_HD int misalignment(const void* address, int bytes = sizeof(Chunk)) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) & (bytes - 1));
}

// The 16 bytes that start `shift` bytes into `low` and go on in `high`. No register is indexed at run time.
REPRO_HD Chunk shifted(const Chunk& low, const Chunk& high, int shift) {
  uint32_t w[8] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                   high.words[0], high.words[1], high.words[2], high.words[3]};
  REPRO_UNROLL
  for (int i = 0; i < 6; ++i) w[i] = shift & 8 ? w[i + 2] : w[i];
  REPRO_UNROLL
  for (int i = 0; i < 5; ++i) w[i] = shift & 4 ? w[i + 1] : w[i];
  Chunk result;
  REPRO_UNROLL
  for (int i = 0; i < 4; ++i) {
    result.words[i] = static_cast<uint32_t>((uint64_t{w[i + 1]} << 32 | w[i]) >> (shift & 3) * 8);
  }
  return result;
}

// Each aligned chunk of a destination row is cut from two aligned chunks of the source.
template <class E>
REPRO_HD void copy_rows(const CopyPlan& plan, int64_t block, int thread) {
  constexpr int kChunk = sizeof(Chunk);
  const int64_t first = block * (kCopyThreads * kCopyItems) + thread;
  Chunk low[kCopyItems] = {}, high[kCopyItems] = {};
  char* targets[kCopyItems] = {};
  int shifts[kCopyItems] = {};
  REPRO_UNROLL
  for (int i = 0; i < kCopyItems; ++i) {
    const auto [row, chunk] = plan.row_chunks.divide(first + i * kCopyThreads);
    if (row >= plan.places.count()) continue;
    const Place place = plan.places[row];
    const int64_t at = chunk * kChunk - misalignment(plan.dst + place.dst);
    const char* source = plan.src + place.src + at;
    char* target = plan.dst + place.dst + at;
    const int shift = shifts[i] = misalignment(source);
    if (at >= 0 && at + (shift ? 2 * kChunk - shift : kChunk) <= plan.row_bytes) {
      low[i] = *reinterpret_cast<const Chunk*>(source - shift);
      if (shift) high[i] = *reinterpret_cast<const Chunk*>(source - shift + kChunk);
      targets[i] = target;
      continue;
    }
    constexpr int kCount = kChunk / sizeof(E);
    const auto inside = [&](int j) {
      return static_cast<uint64_t>(at + j * int{sizeof(E)}) < uint64_t(plan.row_bytes);
    };
    E edge[kCount] = {};
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (inside(j)) edge[j] = reinterpret_cast<const E*>(source)[j];
    }
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (inside(j)) reinterpret_cast<E*>(target)[j] = edge[j];
    }
  }
  REPRO_UNROLL
  for (int i = 0; i < kCopyItems; ++i) {
    if (targets[i]) *reinterpret_cast<Chunk*>(targets[i]) = shifted(low[i], high[i], shifts[i]);
  }
}

}  // namespace repro
