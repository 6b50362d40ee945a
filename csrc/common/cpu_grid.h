// Runs a kernel of grid.h on the CPU's threads, block by block.
#pragma once

#include <vector>

#include "common/chunks.h"
#include "common/parallel.h"

namespace repro {

template <class Kernel>
void launch(const CpuGrid&, const Kernel& kernel, int64_t blocks, int shared_bytes = 0,
            bool /*overlapped*/ = false) {
  expect(shared_bytes <= kMaxSharedBytes, "a kernel asks for too much shared memory");
  parallel_for(blocks, 4, [&](int64_t begin, int64_t end) {
    // Filled with NaNs, so that a read of what no thread wrote shows.
    std::vector<Chunk> shared(ceil_div(shared_bytes, sizeof(Chunk)), Chunk{{~0u, ~0u, ~0u, ~0u}});
    for (int64_t index = begin; index < end; ++index)
      kernel(Block{index, reinterpret_cast<char*>(shared.data())});
  });
}

}  // namespace repro
