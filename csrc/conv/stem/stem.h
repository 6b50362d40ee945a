// Convolutions from very few channels to many, on the tensor cores of sm_80 and later.
#pragma once

#include "common/grid.h"
#include "conv/plan.h"

namespace repro {

Fit fit_stem(const ConvParams& params, const Device& device);

template <class AnyGrid>
void run_stem(const ConvParams& params, const Device& device, const AnyGrid& grid);

// Only under REPRO_SM80.
extern const ConvKernel kConvStem;

}  // namespace repro
