// Compiles the kernels of this folder for the GPU.
#include "common/gpu_grid.cuh"
#include "conv/nonfinite/terms.h"

namespace repro::nonfinite {

template void add_to_results(const ConvParams&, Marks, const GpuGrid&, bool);
template void add_to_parts(const ConvParams&, const halo::Gradient&, const GpuGrid&, bool);

}  // namespace repro::nonfinite
