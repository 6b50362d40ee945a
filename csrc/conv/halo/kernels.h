// The tensor-core convolutions, as rows for the table in conv/plan.cpp.
#pragma once

#include "conv/halo/gradient_plan.h"
#include "conv/halo/stencil_plan.h"
#include "conv/plan.h"

namespace repro::halo {

template <Tier kTier>
constexpr ConvKernel kStencil{
    kTier == Tier::kSm90 ? "stencil_sm90" : "stencil_sm80", kTier,
    [](const ConvParams& params, const Device& device) {
      return cached(plan_stencil, params, {kTier, device.multiprocessors, device.shared_bytes}).fit;
    },
    [](const ConvParams& params, const Device& device, void* workspace, Stream stream) {
      const auto launch =
          params.dtype == DType::kF16 ? launch_stencil<kTier, Half> : launch_stencil<kTier, BFloat16>;
      for (const StencilPiece& piece :
           cached(plan_stencil, params, {kTier, device.multiprocessors, device.shared_bytes}).pieces) {
        launch(piece.bind(params, workspace), device, stream);
      }
    }};

template <Tier kTier>
constexpr ConvKernel kGradient{
    kTier == Tier::kSm90 ? "gradient_sm90" : "gradient_sm80", kTier,
    [](const ConvParams& params, const Device& device) {
      return cached(plan_gradient, params, {kTier, device.multiprocessors, device.shared_bytes}).fit;
    },
    [](const ConvParams& params, const Device& device, void* workspace, Stream stream) {
      const auto launch =
          params.dtype == DType::kF16 ? launch_gradient<kTier, Half> : launch_gradient<kTier, BFloat16>;
      const GradientPlan& plan =
          cached(plan_gradient, params, {kTier, device.multiprocessors, device.shared_bytes});
      launch(plan.bind(params, workspace), params.w, device, stream);
    }};

}  // namespace repro::halo
