// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "softmax/kernel.h"

template void repro::run_softmax(const SoftmaxParams&, const CpuGrid&);
