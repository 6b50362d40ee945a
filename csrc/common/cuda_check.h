// Turns CUDA errors into exceptions. For .cu files only: the rest of the library needs no CUDA headers.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace repro {

inline void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed for it
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " + cudaGetErrorString(status));
}

// Call it right after a launch.
inline void check_launch(const char* kernel) { check_cuda(cudaGetLastError(), kernel); }

}  // namespace repro
