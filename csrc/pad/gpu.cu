// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "pad/kernel.h"

template void repro::run_pad(const PadParams&, const GpuGrid&);
