// The convolution kernels that take any call: every pass, dtype, stride and size.
#pragma once

#include "conv/plan.h"

namespace repro {

extern const ConvKernel kConvGeneral;

void conv_cpu(const ConvParams& params);

// A model of a library that keeps byte offsets into the input in 32 bits: wrong on purpose past 2^31 bytes.
// It drops the bits that do not fit, so it reads an earlier element, and never one outside the input.
void conv_cpu_with_int32_offsets(const ConvParams& params);

}  // namespace repro
