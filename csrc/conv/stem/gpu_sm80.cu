// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "conv/stem/plan.h"

namespace repro {

const ConvKernel kConvStem{
    "stem", Tier::kSm80, fit_stem,
    [](const ConvParams& params, const Device& device, void* workspace, Stream stream) {
      run_stem(params, device, GpuGrid{{device.multiprocessors, [=](int64_t) { return workspace; }}, stream});
    }};

}  // namespace repro
