// Chooses the kernel and the tiling for a weight gradient.
#pragma once

#include <functional>

#include "conv/halo/gradient.h"
#include "conv/halo/planning.h"

namespace repro::halo {

// The widths of product that each tier compiles for each format. Three pieces keep two sets of sums.
template <Tier kTier, Format kFormat>
struct GradientWidths {
  static constexpr int kAll[] = {96};
};

template <>
struct GradientWidths<Tier::kSm90, Format::k16Bit> {
  static constexpr int kAll[] = {48, 96, 128, 144, 192};
};

template <>
struct GradientWidths<Tier::kSm90, Format::kTwoPieces> {
  static constexpr int kAll[] = {96, 128, 192};
};

REPRO_HD constexpr Producers gradient_producers(Tier tier, Format format, int width) {
  return tier == Tier::kSm90 && width <= 128 && format != Format::kThreePieces ? Producers{2, 48}
                                                                               : Producers{1, 72};
}

// Its addresses are null until for_each_launch().
struct GradientPlan {
  int kernel;  // in GradientWidths
  Gradient gradient;
  double cycles;

  int family() const { return 2 * kernel + (gradient.prestaged.pillars > 0); }
  std::string name() const;
  int64_t workspace() const;

  // Where windows are prestaged, the first launch has no work but that. Any other takes `blocks`.
  // Returns the parameters of the last one, with the marks of all.
  Gradient for_each_launch(const ConvParams& params, int blocks, void* workspace,
                           const std::function<void(const Gradient&)>& launch) const;
};

// Where windows are prestaged, the workspace holds the parts and two slabs.
constexpr int64_t kSlabBytes = 88'000'000;

// Every tiling that can do it, and that the cutoff admits.
std::vector<GradientPlan> gradient_candidates(const ConvParams& params, const Device& device,
                                              int64_t slab_bytes = kSlabBytes, Cutoff cutoff = {});

using GradientPlans = Plans<GradientPlan>;

// Takes a stride along the width that is a power of 2 up to 16, and a y that holds 16 columns, or 8 columns
// and 2 rows.
GradientPlans plan_gradient(const ConvParams& params, const Device& device);

// Defined in gradient.cuh.
template <Tier kTier, class T, Format kFormat>
void launch_gradient(const GradientPlan& plan, const ConvParams& params, const Device& device,
                     void* workspace, Stream stream);

}  // namespace repro::halo
