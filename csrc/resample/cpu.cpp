// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "resample/plan.h"

template void repro::run_resample(const ResampleParams&, const CpuGrid&);
