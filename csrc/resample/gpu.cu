// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "resample/plan.h"

template void repro::run_resample(const ResampleParams&, const GpuGrid&);
