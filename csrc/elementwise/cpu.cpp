// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "elementwise/kernel.h"

template void repro::run_elementwise(ElementwiseParams, const CpuGrid&);
