// Chooses the kernel and the tiling for a forward pass or an input gradient.
#pragma once

#include <functional>

#include "conv/halo/lowering.h"
#include "conv/halo/planning.h"
#include "conv/halo/stencil.h"
#include "transpose/copy.h"

namespace repro::halo {

// The kernels that each tier compiles for each format.
template <Tier kTier, Format kFormat>
struct StencilShapes {
  static constexpr StencilShape kAll[] = {
      {16, 4, false}, {32, 2, false}, {64, 2, false}, {64, 4, false}, {4, 4, false}};
};

template <>
struct StencilShapes<Tier::kSm90, Format::k16Bit> {
  static constexpr StencilShape kAll[] = {{16, 4, false}, {32, 4, false},  {64, 2, false},  {64, 4, false},
                                          {96, 2, false}, {128, 2, false}, {192, 2, false}, {8, 4, true},
                                          {16, 4, true},  {32, 2, true},   {64, 2, true},   {4, 4, false},
                                          {4, 4, true}};
};

template <>
struct StencilShapes<Tier::kSm90, Format::kTf32> {
  static constexpr StencilShape kAll[] = {{16, 4, false}, {32, 4, false},  {64, 2, false},
                                          {96, 2, false}, {128, 2, false}, {8, 4, true},
                                          {32, 2, true},  {4, 4, false},   {4, 4, true}};
};

// These keep two sets of sums.
template <Tier kTier>
struct StencilShapes<kTier, Format::kThreePieces> {
  static constexpr StencilShape kAll[] = {{32, 2, false}, {64, 2, false}};
};

// The registers that the sums leave go to the producers.
REPRO_HD constexpr Producers stencil_producers(Tier tier, StencilShape shape) {
  return tier == Tier::kSm80 ? Producers{1, 48} : shape.sums() <= 128 ? Producers{2, 48} : Producers{1, 24};
}

// One launch. Its addresses are null until run_pieces().
struct StencilPiece {
  int kernel;  // in StencilShapes
  Stencil stencil;
  Packing packing;
  int64_t result_offset;
  // If it has axes, the source is first copied to the workspace, as channels-last, for TMA to stage.
  CopyParams repacking;
  double cycles;

  int family() const { return 2 * kernel + (stencil.boxes.phases > 0); }
  int64_t repacked_bytes() const;
  std::string name() const;
  int64_t workspace() const;
};

// Calls launch for each piece, with its addresses. Returns the marks for nonfinite::add_to_results().
nonfinite::Marks run_pieces(const std::vector<StencilPiece>& pieces, const ConvParams& params,
                            void* workspace, const std::function<void(const StencilPiece&)>& launch);

// Every tiling that can do it, and that the cutoff admits.
std::vector<StencilPiece> stencil_candidates(const Lowered& lowered, const Device& device,
                                             Cutoff cutoff = {});

// Sets the rotation that gives the busiest block the fewest stages in its first turns.
// It takes too long for every candidate.
void balance_blocks(Stencil& p, const Device& device);

using StencilPlans = Plans<std::vector<StencilPiece>>;  // each plan is a list of launches

// Takes a forward stride of 1, 2, 4 or 8 along the width, and up to 64 taps in a plane.
StencilPlans plan_stencil(const ConvParams& params, const Device& device);

// Defined in stencil.cuh.
template <Tier kTier, class T, Format kFormat>
void launch_stencil(const StencilPiece& piece, const Device& device, Stream stream);

}  // namespace repro::halo
