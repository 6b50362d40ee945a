// Group, instance and batch norm, and the vector norm over one axis.
#pragma once

#include "common/dtype.h"
#include "common/grid.h"

namespace repro {

// A contiguous vector in the input's dtype or, beside a 16-bit input, in float32. Null if it is absent.
struct NormVector {
  void* data = nullptr;
  DType dtype = DType::kF32;
};

enum class NormTask {
  kStatistics,  // writes mean and rstd; in training, it also updates the running statistics
  kForward,   // and out = (x - mean) * rstd * weight + bias, from statistics that were not rounded to 16 bits
  kBackward,  // writes those of out (the gradient of x), grad_weight and grad_bias that are present
  kVectorNorm,  // mean[batch, channels] = the L2 norm over `spatial`
  kMeanSquare,  // the same for the mean of the squares
};

// x, grad and out are dense, not empty, in one layout, and aligned to 16 bytes. out may be x or grad.
struct NormParams {
  NormTask task;
  DType dtype;
  int64_t batch, channels, spatial;
  bool channels_last;  // [batch, spatial, channels] in memory; else [batch, channels, spatial]
  int64_t groups;      // statistics for each sample; 0 for batch norm, which has one for each channel
  const void* x;
  const void* grad;
  void* out;
  NormVector weight, bias, mean, rstd, running_mean, running_var, grad_weight, grad_bias;
  bool training = true;  // else the statistics are the running ones, and do not depend on x
  double momentum, eps;
};

// At most four launches, safe during graph capture. The workspace is 16 bytes for each channel of each sample
// and for each part that it is cut into, and as many for each statistic.
template <class AnyGrid>
void run_norm(const NormParams& params, const AnyGrid& grid);

}  // namespace repro
