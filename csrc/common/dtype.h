// The element types that convolutions and GEMMs compute in.
#pragma once

#include "common/index.h"

namespace repro {

enum class DType { kF16, kBF16, kF32, kF64 };

REPRO_HD constexpr int size_of(DType dtype) {
  return dtype == DType::kF64 ? 8 : dtype == DType::kF32 ? 4 : 2;
}

}  // namespace repro
