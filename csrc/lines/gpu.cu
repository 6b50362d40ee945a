// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "lines/kernel.h"

template void repro::run_lines(const LineParams&, const GpuGrid&);
