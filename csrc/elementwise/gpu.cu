// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "elementwise/kernel.h"

template void repro::run_elementwise(ElementwiseParams, const GpuGrid&);
