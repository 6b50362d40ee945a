// Turns CUDA errors into exceptions. For .cu files only: the rest of the library needs no CUDA headers.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/index.h"

namespace repro {

inline void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed for it
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " + cudaGetErrorString(status));
}

// Call it right after a launch.
inline void check_launch(const char* kernel) { check_cuda(cudaGetLastError(), kernel); }

// A grid of `blocks` or a few more, for any count. A block's number is blockIdx.y * gridDim.x + blockIdx.x.
inline dim3 grid_of(int64_t blocks) {
  const int64_t rows = ceil_div(blocks, int64_t{1} << 30);
  return dim3(narrow(ceil_div(blocks, rows), "a grid's width"), narrow<uint16_t>(rows, "a grid's height"));
}

// A kernel must opt in to more than 48 KB. Threads share the setting, so it should not vary with the call.
template <class Kernel>
void allow_shared_bytes(Kernel kernel, const char* name, int bytes) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), name);
}

struct LaunchShape {
  dim3 blocks, threads;
  int shared_bytes;
  // For sm_90: the kernel may start while the one before it on the stream is ending. It must call
  // ptx::wait_for_previous_kernel() before it touches what that one may.
  bool overlapped;
  int cluster = 0;  // blocks in one; 0 for none
};

template <class... Arguments>
void launch_kernel(void (*kernel)(Arguments...), const char* name, const LaunchShape& shape,
                   cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  cudaLaunchConfig_t config{shape.blocks, shape.threads, static_cast<size_t>(shape.shared_bytes), stream};
  config.attrs = attributes + !shape.overlapped;
  config.numAttrs = shape.overlapped + (shape.cluster > 0);
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace repro
