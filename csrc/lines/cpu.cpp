// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "lines/kernel.h"

template void repro::run_lines(const LineParams&, const CpuGrid&);
