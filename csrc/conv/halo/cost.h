// Estimates, in cycles of one multiprocessor, by which the planners rank tilings. The coefficients are fitted
// to the times of several thousand tilings of two dozen layers on an H100.
#pragma once

#include "conv/halo/gradient_plan.h"
#include "conv/halo/stencil_plan.h"

namespace repro::halo {

// The whole launch.
double estimate(const Stencil& p, const Device& device);

// One tile.
double stage_cycles(const Gradient& p, const Device& device);

}  // namespace repro::halo
