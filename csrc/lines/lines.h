// Layers that scale each line of a tensor by that line's own statistics, and the gradients of their inputs.
#pragma once

#include "common/dtype.h"
#include "common/grid.h"

namespace repro {

enum class LineKind { kSoftmax, kLogSoftmax, kLayerNorm, kRmsNorm };

constexpr int64_t kMaxLineLength = 1 << 18;  // one block adds up a line

// x, grad and out are dense [outer, length, inner], not empty, and in float16, bfloat16 or float32.
struct LineParams {
  LineKind kind;
  DType dtype;
  int64_t outer, length, inner;
  const void* x;     // for the gradient of a softmax, its output
  const void* grad;  // null for the forward pass
  void* out;
  const void *weight, *bias;  // [length] in x's dtype, or null; only where `inner` is 1
  // [outer, inner], written forward and read backward; null where the kind has none. The scale is a norm's
  // rstd.
  float *mean, *scale;
  float eps;
};

// One launch, no workspace, safe during graph capture.
template <class AnyGrid>
void run_lines(const LineParams& params, const AnyGrid& grid);

}  // namespace repro
