// Chooses the kernel and the tiling for a forward pass or an input gradient.
#pragma once

#include "conv/halo/lowering.h"
#include "conv/halo/planning.h"
#include "conv/halo/stencil.h"

namespace repro::halo {

// The kernels that each tier compiles.
template <Tier kTier>
struct StencilShapes {
  static constexpr StencilShape kAll[] = {{16, 4, false}, {64, 2, false}};
};

template <>
struct StencilShapes<Tier::kSm90> {
  static constexpr StencilShape kAll[] = {{16, 4, false}, {32, 4, false},  {64, 2, false},  {64, 4, false},
                                          {96, 2, false}, {128, 2, false}, {192, 2, false}, {8, 4, true},
                                          {16, 4, true},  {32, 2, true},   {64, 2, true}};
};

// The registers that the sums leave go to the producers.
REPRO_HD constexpr Producers stencil_producers(Tier tier, StencilShape shape) {
  return tier == Tier::kSm80 ? Producers{1, 48} : shape.sums() <= 128 ? Producers{2, 48} : Producers{1, 24};
}

// One launch. Its addresses are null until bind().
struct StencilPiece {
  int kernel;  // in StencilShapes
  Stencil stencil;
  Packing packing;
  int64_t result_offset;
  double cycles;

  int64_t workspace() const;
  StencilPiece bind(const ConvParams& params, void* workspace) const;
};

// Every tiling that can do it, the one that looks fastest first.
std::vector<StencilPiece> stencil_candidates(const Lowered& lowered, const Device& device);

struct StencilPlan {
  Fit fit;
  std::vector<StencilPiece> pieces;
};

// Takes 16-bit dtypes, a forward stride of 1, 2, 4 or 8 along the width, and up to 64 taps in a plane.
StencilPlan plan_stencil(const ConvParams& params, const Device& device);

// Defined in stencil.cuh, and compiled for each tier and each of Half and BFloat16.
template <Tier kTier, class T>
void launch_stencil(const StencilPiece& piece, const Device& device, Stream stream);

}  // namespace repro::halo
