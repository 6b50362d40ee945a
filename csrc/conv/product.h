// Convolutions that are a plain matrix product: a kernel of one tap, or one that covers the whole input.
#pragma once

#include <optional>

#include "conv/plan.h"
#include "gemm/params.h"

namespace repro {

// Empty if the call is not one, or if its strides do not let it be read as matrices.
std::optional<GemmParams> as_product(const ConvParams& params);

// Runs such a call on the GEMM's tensor-core kernels. Only under REPRO_CUDA.
extern const ConvKernel kConvProduct;

}  // namespace repro
