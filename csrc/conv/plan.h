// Which CUDA kernel runs a convolution.
#pragma once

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
  const char* refusal;  // why no tensor-core kernel takes the call; null if one does
};

// The first kernel, in order of preference, that the device has and that fits. The general one always does.
ConvPlan plan_conv(const ConvParams& params, const Device& device);

}  // namespace repro
