// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "norm/plan.h"

template void repro::run_norm(const NormParams&, const CpuGrid&);
