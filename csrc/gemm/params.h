// One batched matrix product: out = a * b + bias. Sums are kept in float32, or float64 for float64.
#pragma once

#include "common/dtype.h"

namespace repro {

// A batch of strided matrices. Strides count elements and may be anything that is not negative; 0 broadcasts.
struct Matrix {
  void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t col_stride;
};

inline Matrix transposed(const Matrix& x) { return {x.data, x.batch_stride, x.col_stride, x.row_stride}; }

// No two elements of `out`, nor one of `out` and one of an input, may share memory. Any size may be 0.
struct GemmParams {
  DType dtype;
  bool tf32;  // float32 operands may be rounded to TF32
  int64_t batch, m, n, k;
  Matrix a;     // m x k
  Matrix b;     // k x n
  Matrix bias;  // m x n, or null data. {p, 0, 0, 1} is one value a column, {p, 0, 1, 0} one a row.
  Matrix out;   // m x n
  // Adds up the products of the whole batch, as a weight gradient does. `out` and `bias` are then one matrix.
  bool sum_batch = false;
};

}  // namespace repro
