// Compiles the kernels of this folder for the CPU, where they serve the tests.
#include "common/cpu_grid.h"
#include "conv/stem/plan.h"

template void repro::run_stem(const ConvParams&, const Device&, const CpuGrid&);
