// The tensor-core convolutions, as rows for the table in conv/plan.cpp.
#pragma once

#include "conv/halo/gradient_plan.h"
#include "conv/halo/stencil_plan.h"
#include "conv/plan.h"

namespace repro::halo {

inline Device at_tier(Device device, Tier tier) { return device.tier = tier, device; }

template <Tier kTier>
constexpr ConvKernel kStencil{
    kTier == Tier::kSm90 ? "stencil_sm90" : "stencil_sm80", kTier,
    [](const ConvParams& params, const Device& device) -> Fit {
      const StencilPlans& plans = cached(plan_stencil, params, at_tier(device, kTier));
      if (plans.refusal) return {plans.refusal};
      Fit fit{nullptr, 0, static_cast<int>(plans.ranked.size())};
      for (const StencilPiece& piece : plans.ranked[params.rank % fit.plans])
        fit.workspace = std::max(fit.workspace, piece.workspace());
      return fit;
    },
    [](const ConvParams& params, const Device& device, void* workspace, Stream stream) {
      const auto& ranked = cached(plan_stencil, params, at_tier(device, kTier)).ranked;
      dispatch_format<Format::kTf32>(params, [&](auto zero, auto format) {
        constexpr auto kLaunch = launch_stencil<kTier, decltype(zero), format>;
        const nonfinite::Marks marks =
            run_pieces(ranked[params.rank % ranked.size()], params, workspace,
                       [&](const StencilPiece& piece) { kLaunch(piece, device, stream); });
        nonfinite::add_to_results(params, marks, GpuGrid{{device.multiprocessors}, stream},
                                  kTier == Tier::kSm90);
      });
    }};

template <Tier kTier>
constexpr ConvKernel kGradient{
    kTier == Tier::kSm90 ? "gradient_sm90" : "gradient_sm80", kTier,
    [](const ConvParams& params, const Device& device) -> Fit {
      const auto& [refusal, ranked] = cached(plan_gradient, params, at_tier(device, kTier));
      if (refusal) return {refusal};
      return {nullptr, ranked[params.rank % ranked.size()].workspace(), static_cast<int>(ranked.size())};
    },
    [](const ConvParams& params, const Device& device, void* workspace, Stream stream) {
      const auto& ranked = cached(plan_gradient, params, at_tier(device, kTier)).ranked;
      dispatch_format<Format::kTwoPieces>(params, [&](auto zero, auto format) {
        launch_gradient<kTier, decltype(zero), format>(ranked[params.rank % ranked.size()], params, device,
                                                       workspace, stream);
      });
    }};

}  // namespace repro::halo
