// Which CUDA kernel runs a convolution.
#pragma once

#include <vector>

#include "common/device.h"
#include "conv/params.h"

namespace repro {

struct ConvKernel {
  const char* name;
  Tier tier;
  Fit (*fit)(const ConvParams&, const Device&);
  void (*launch)(const ConvParams&, const Device&, void* workspace, Stream);
};

struct ConvPlan {
  const ConvKernel* kernel;
  const char* name;
  int64_t workspace;
  const char* refusal;  // why no tuned kernel takes the call; null if one does
  int rank;             // for ConvParams
};

constexpr int64_t kGeneralChoice = -1;

// A choice names a kernel and one of its plans. With 0, or one that does not fit, it is the best-looking plan
// of the first kernel, in order of preference, that the device has and that fits. The general one fits all.
ConvPlan plan_conv(ConvParams params, const Device& device, int64_t choice = 0);

// The choices of the tuned kernels that fit, with up to `plans` for each kernel. The first is what 0 stands
// for.
std::vector<int64_t> conv_choices(ConvParams params, const Device& device, int plans);

}  // namespace repro
