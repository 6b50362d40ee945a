// Runs a kernel of grid.h on the GPU. Kernel::kResident blocks must fit a multiprocessor's registers.
#pragma once

#include "common/chunks.h"
#include "common/cuda_check.h"

namespace repro {

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, Kernel::kResident)
    run_blocks(const __grid_constant__ Kernel kernel, int64_t blocks) {
  extern __shared__ Chunk shared[];
  const int64_t index = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (index < blocks) kernel(Block{index, reinterpret_cast<char*>(shared)});
}

template <class Kernel>
void launch(const GpuGrid& grid, const Kernel& kernel, int64_t blocks, int shared_bytes = 0,
            bool overlapped = false) {
  if (blocks == 0) return;
  launch_kernel(run_blocks<Kernel>, Kernel::kName, {grid_of(blocks), kBlockThreads, shared_bytes, overlapped},
                grid.stream, kernel, blocks);
}

}  // namespace repro
