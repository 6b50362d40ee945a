// Kernels that are written once for the GPU and the CPU. Such a kernel is a struct of its arguments, whose
// operator() does the work of one Block. launch() is in gpu_grid.cuh and cpu_grid.h, and the code that plans
// the launches is a template over the grid, compiled once for each.
#pragma once

#include <functional>

#include "common/device.h"

namespace repro {

constexpr int kBlockThreads = 256;
constexpr int kMaxSharedBytes = 48 * 1024;  // what every GPU gives a block

struct Block {
  int64_t index;
  char* shared;  // aligned to 16 bytes

  // Calls body(thread) for every thread of the block. The CPU runs one after the other.
  template <class Body>
  REPRO_HD void threads(const Body& body) const {
#ifdef __CUDA_ARCH__
    body(static_cast<int>(threadIdx.x));
#else
    for (int thread = 0; thread < kBlockThreads; ++thread) body(thread);
#endif
  }

  // The same, followed by a barrier: later code sees what the threads wrote to shared memory.
  template <class Body>
  REPRO_HD void threads_then_sync(const Body& body) const {
    threads(body);
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }

  // The same, and tells every thread whether the body returned true for any of them.
  template <class Body>
  REPRO_HD bool any_thread(const Body& body) const {
    bool any = false;
    threads([&](int thread) { any |= body(thread); });
#ifdef __CUDA_ARCH__
    any = __syncthreads_or(any);
#endif
    return any;
  }
};

struct Grid {
  int multiprocessors;                      // the work is cut for this many
  std::function<void*(int64_t)> workspace;  // scratch bytes, aligned to 16; a second call ends the first's
};

struct CpuGrid : Grid {};

struct GpuGrid : Grid {
  Stream stream;
};

// Checks what the planner guarantees and a GPU would punish only with a crash. Only the CPU checks.
REPRO_HD void expect([[maybe_unused]] bool holds, [[maybe_unused]] const char* what) {
#ifndef __CUDA_ARCH__
  if (!holds) [&]() __attribute__((noinline, cold, noreturn)) { throw std::logic_error(what); }();
#endif
}

}  // namespace repro
