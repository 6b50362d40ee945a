// Convolutions whose groups are too narrow for the tensor cores, in any layout and on any GPU.
#pragma once

#include "common/grid.h"
#include "conv/plan.h"

namespace repro {

// It offers one plan for each axis that a thread's run can follow.
Fit fit_depthwise(const ConvParams& params, int multiprocessors);

template <class AnyGrid>
void run_depthwise(const ConvParams& params, const AnyGrid& grid);

// Only under REPRO_CUDA.
extern const ConvKernel kConvDepthwise;

}  // namespace repro
