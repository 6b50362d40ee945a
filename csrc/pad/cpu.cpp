// Compiles the kernels of this folder for the CPU.
#include "common/cpu_grid.h"
#include "pad/kernel.h"

template void repro::run_pad(const PadParams&, const CpuGrid&);
