// Chooses the kernel and the tiling for a weight gradient.
#pragma once

#include "conv/halo/gradient.h"
#include "conv/halo/planning.h"

namespace repro::halo {

// The widths of product that each tier compiles.
template <Tier kTier>
struct GradientWidths {
  static constexpr int kAll[] = {96};
};

template <>
struct GradientWidths<Tier::kSm90> {
  static constexpr int kAll[] = {48, 96, 128, 144, 192};
};

REPRO_HD constexpr Producers gradient_producers(Tier tier, int width) {
  return tier == Tier::kSm90 && width <= 128 ? Producers{2, 48} : Producers{1, 72};
}

// Its addresses are null until bind().
struct GradientPlan {
  Fit fit;
  int kernel;  // in GradientWidths
  Gradient gradient;
  double cycles;

  GradientPlan bind(const ConvParams& params, void* workspace) const;
};

// Every tiling that can do it, the one that looks fastest first.
std::vector<GradientPlan> gradient_candidates(const ConvParams& params, const Device& device);

// Takes 16-bit dtypes, a stride along the width that is a power of 2 up to 16, and a y that holds 16 columns,
// or 8 columns and 2 rows.
GradientPlan plan_gradient(const ConvParams& params, const Device& device);

// Defined in gradient.cuh, and compiled for each tier and each of Half and BFloat16.
template <Tier kTier, class T>
void launch_gradient(const GradientPlan& plan, const View& w, const Device& device, Stream stream);

}  // namespace repro::halo
