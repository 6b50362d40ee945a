// The operand type of the tensor-core instruction that multiplies elements of type T.
#pragma once

#include "common/element.h"
#include "common/ptx_sm80.cuh"

namespace repro {

template <class T>
using MmaTypeOf = std::conditional_t<std::is_same_v<T, float>, ptx::TF32,
                                     std::conditional_t<std::is_same_v<T, Half>, ptx::F16, ptx::BF16>>;

}  // namespace repro
