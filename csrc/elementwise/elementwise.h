// A cast, or one arithmetic operation, between strided and broadcast tensors of any float dtypes.
#pragma once

#include <vector>

#include "common/dtype.h"
#include "common/grid.h"

namespace repro {

enum class Arithmetic { kCast, kAdd, kMultiply, kDivide };  // a, a + alpha * b, a * b, a / b

// Operands are in the order out, a, b.
struct ElementwiseAxis {
  int64_t size;
  int64_t strides[3];  // in elements; 0 to broadcast
};

// Computes in float64 if any operand has it, else in float32, and rounds once.
// out is not empty. It may be a or b, but must not overlap them in any other way.
struct ElementwiseParams {
  Arithmetic arithmetic;
  double alpha;
  void* data[3];  // kCast takes a as b too
  DType dtypes[3];
  std::vector<ElementwiseAxis> axes;  // in any order
};

// One launch for each 2^30 threads, no workspace, safe during graph capture.
// Throws if over 12 axes are left after merging.
template <class AnyGrid>
void run_elementwise(ElementwiseParams params, const AnyGrid& grid);

}  // namespace repro
