// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "softmax/kernel.h"

template void repro::run_softmax(const SoftmaxParams&, const GpuGrid&);
