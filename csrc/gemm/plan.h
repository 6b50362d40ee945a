// The entry points of the GEMM. They take every GemmParams: any size, strides and alignment.
#pragma once

#include "common/device.h"
#include "gemm/params.h"

namespace repro {

struct GemmPlan {
  const char* name;               // of the kernel
  int64_t workspace;              // scratch bytes, at most kMaxWorkspace
  const char* refusal = nullptr;  // why that is no tensor-core kernel
};

// Reads no data, but depends on the pointers' alignment.
GemmPlan plan_gemm(const GemmParams& params, const Device& device);

// `workspace` holds the planned bytes, aligned to 256. Safe during graph capture. Only under REPRO_CUDA.
void launch_gemm(const GemmParams& params, const Device& device, void* workspace, Stream stream);

void gemm_cpu(const GemmParams& params);

}  // namespace repro
