// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "measure/kernel.h"

template void repro::measure::run(const Params&, const GpuGrid&);
