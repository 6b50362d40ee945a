// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "measure/kernel.h"

template void repro::measure::run(const Params&, const CpuGrid&);
