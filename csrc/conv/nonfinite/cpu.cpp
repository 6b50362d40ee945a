// Compiles the kernels of this folder for the CPU, where they serve the tests.
#include "common/cpu_grid.h"
#include "conv/nonfinite/terms.h"

namespace repro::nonfinite {

template void add_to_results(const ConvParams&, Marks, const CpuGrid&, bool);
template void add_to_parts(const ConvParams&, const halo::Gradient&, const CpuGrid&, bool);

}  // namespace repro::nonfinite
