// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "conv/depthwise/plan.h"

template void repro::run_depthwise(const ConvParams&, const CpuGrid&);
