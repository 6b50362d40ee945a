// The activations that kernels can apply on the way.
#pragma once

#include <cmath>

#include "common/index.h"

namespace repro {

enum class Activation { kNone, kRelu, kLeakyRelu, kSilu };

REPRO_HD double sigmoid(double value) { return 1 / (1 + exp(-value)); }

REPRO_HD float sigmoid(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-value));
#else
  return 1 / (1 + expf(-value));
#endif
}

}  // namespace repro
