// A forward pass or an input gradient, as the stencils that one launch each computes.
#pragma once

#include <vector>

#include "conv/halo/planning.h"

namespace repro::halo {

// Along one axis, output i sums source[origin + i * step + tap * tap_step] * weight[offset + tap * stride].
struct Taps {
  int64_t count, origin, step, tap_step;  // both steps are positive
  int64_t weight_offset, weight_stride;

  int64_t reach() const { return count ? (count - 1) * tap_step : 0; }
};

struct Lowered {
  View source, result;
  int64_t result_offset;  // in elements, from the start of the written tensor
  int64_t groups;
  int64_t weight_group_stride, weight_result_stride, weight_source_stride;
  Format format;
  bool has_bias;
  Taps depth, rows;
  // One, or two for an input gradient at stride 2: the taps of the even columns and those of the odd ones.
  std::vector<Taps> columns;
};

// They write disjoint parts of the output, and together all of it.
std::vector<Lowered> lower(const ConvParams& params);

}  // namespace repro::halo
