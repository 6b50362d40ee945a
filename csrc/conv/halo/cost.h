// Estimates, in cycles of one multiprocessor of an H100, by which the planners rank tilings.
#pragma once

#include "conv/halo/coefficients.h"
#include "conv/halo/gradient_plan.h"
#include "conv/halo/stencil_plan.h"

namespace repro::halo {

struct Coefficients {
#define REPRO_FIELD(name, value) double name = value;
  REPRO_COEFFICIENTS(REPRO_FIELD)
#undef REPRO_FIELD
};

// The whole launch.
double estimate(const StencilPiece& piece, const Device& device, const Coefficients& c = {});

// All launches of a weight gradient, whatever its number of splits.
class GradientCost {
 public:
  GradientCost(const Gradient& p, const Device& device, const Coefficients& c = {});

  double cycles(int64_t splits) const;

 private:
  int64_t jobs_, tiles_, multiprocessors_;
  double stage_, per_split_;
  double slabs_ = 1, before_ = 0, beside_ = 0,
         launch_ = 0;  // with prestaging: of the first slab, and of each later one
};

}  // namespace repro::halo
