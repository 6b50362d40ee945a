// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "conv/depthwise/plan.h"

namespace repro {

const ConvKernel kConvDepthwise{
    "depthwise", Tier::kGeneral,
    [](const ConvParams& params, const Device& device) {
      return fit_depthwise(params, device.multiprocessors);
    },
    [](const ConvParams& params, const Device& device, void* workspace, Stream stream) {
      run_depthwise(params, GpuGrid{{device.multiprocessors, [=](int64_t) { return workspace; }}, stream});
    }};

}  // namespace repro
