// Runs the tensor-core convolutions' own plans, staging and stores on host memory, thread by thread. Only the
// matrix product and the barriers are imitated. Slow; it lets a CPU test the index arithmetic.
#pragma once

#include "common/device.h"
#include "conv/params.h"

namespace repro::halo {

// `choice` picks among the tilings, modulo their number; 0 is the planned one. False if the plan refuses.
bool emulate(const ConvParams& params, const Device& device, int64_t choice);

}  // namespace repro::halo
