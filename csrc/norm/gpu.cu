// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "norm/plan.h"

template void repro::run_norm(const NormParams&, const GpuGrid&);
