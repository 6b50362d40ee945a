// Interpolation and its gradient, and the gradients of replicate and reflect padding. In each of them, a
// result is a weighted sum of sources that is separable over three axes.
#pragma once

#include "common/dtype.h"
#include "resample/axis.h"

namespace repro {

// src and dst are dense [planes, depth, height, width, channels], not empty, and aligned to 16 bytes.
// A contiguous tensor has 1 for `channels`, and its own channels among the planes.
struct ResampleParams {
  DType dtype;
  const void* src;
  void* dst;
  int64_t planes, channels;
  AxisMap depth, height, width;
};

// At most two launches, safe during graph capture. The workspace is some bytes for each position of an axis.
template <class AnyGrid>
void run_resample(const ResampleParams& params, const AnyGrid& grid);

}  // namespace repro
