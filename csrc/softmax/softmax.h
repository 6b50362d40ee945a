// One step of a softmax whose rows arrive in blocks of columns, as between the two matmuls of attention.
#pragma once

#include "common/dtype.h"
#include "common/grid.h"

namespace repro {

constexpr int kMaxSoftmaxColumns = 8192;

// With top = max(peaks[r], the largest of row r's scores + mask) and decay = exp(peaks[r] - top):
//   weights[r] = exp(scores[r] + mask[r] - top)    totals[r] = totals[r] * decay + the sum of those
//   sums[r] *= decay                               peaks[r] = top
// The rows of scores, weights and mask are aligned to 16 bytes. Those of scores and weights have room for a
// multiple of 8 columns.
struct SoftmaxParams {
  DType dtype;  // of weights and mask: float16 or bfloat16
  int64_t rows;
  int columns;
  int64_t pitch, mask_pitch, width;  // elements in a row of scores and weights, of mask, and of sums
  const float* scores;
  const void* mask;  // or null
  void* weights;
  float *peaks, *totals, *sums;
};

// One launch, no workspace, safe during graph capture.
template <class AnyGrid>
void run_softmax(const SoftmaxParams& params, const AnyGrid& grid);

}  // namespace repro
