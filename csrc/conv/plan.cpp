#include "conv/plan.h"

#include <algorithm>
#include <string_view>

#include "conv/depthwise/depthwise.h"
#include "conv/general.h"
#include "conv/halo/kernels.h"
#include "conv/product.h"
#include "conv/stem/stem.h"

namespace repro {
namespace {

// In order of preference. The general kernel is last.
const std::vector<const ConvKernel*> kKernels = {
#ifdef REPRO_SM80
    &kConvProduct,
#endif
#ifdef REPRO_CUDA
    &kConvDepthwise,
#endif
#ifdef REPRO_SM80
    &kConvStem,
#endif
#ifdef REPRO_SM90
    &halo::kStencil<Tier::kSm90>,
    &halo::kGradient<Tier::kSm90>,
#endif
#ifdef REPRO_SM80
    &halo::kStencil<Tier::kSm80>,
    &halo::kGradient<Tier::kSm80>,
#endif
#ifdef REPRO_CUDA
    &kConvGeneral,
#endif
};

constexpr int kChoicesPerRank = 16;  // a choice is rank * this + the kernel's place, counted from 1

bool is_empty(const View& view) { return std::count(view.size, view.size + 5, 0) > 0; }

bool is_named(const ConvKernel& kernel, std::string_view family) {
  return std::string_view(kernel.name).find(family) == 0;
}

Fit fit_of(const ConvKernel& kernel, const ConvParams& params, const Device& device) {
  if (kernel.tier > device.tier) return {"this GPU or build has no tensor-core kernels"};
  // Only the general kernel needs to know about sums with no terms.
  if (&kernel != kKernels.back() && (is_empty(params.x) || is_empty(params.w) || is_empty(params.y)))
    return {"a tensor is empty"};
  return kernel.fit(params, device);
}

}  // namespace

ConvPlan plan_conv(ConvParams params, const Device& device, int64_t choice) {
  if (const size_t place = (choice == kGeneralChoice ? kKernels.size() : choice % kChoicesPerRank) - 1;
      place < kKernels.size()) {
    const ConvKernel* kernel = kKernels[place];
    params.rank = narrow<int16_t>(choice / kChoicesPerRank, "the rank of a plan");
    if (const Fit fit = fit_of(*kernel, params, device); !fit.refusal)
      return {kernel, kernel->name, fit.workspace, nullptr, params.rank};
  }
  params.rank = 0;
  const char* refusal = "this GPU or build has no tensor-core kernels";
  for (const ConvKernel* kernel : kKernels) {
    const Fit fit = fit_of(*kernel, params, device);
    if (!fit.refusal)
      return {kernel, kernel->name, fit.workspace, kernel == kKernels.back() ? refusal : nullptr, 0};
    if (is_named(*kernel, params.pass == ConvPass::kGradWeight ? "gradient" : "stencil"))
      refusal = fit.refusal;
  }
  throw std::runtime_error(kKernels.empty() ? "the native kernels were built without CUDA" : refusal);
}

std::vector<int64_t> conv_choices(ConvParams params, const Device& device, int plans) {
  std::vector<int64_t> choices;
  params.rank = plans - 1;
  Tier least = Tier::kGeneral;  // a lower tier of the same kernel is never faster
  for (size_t place = 0; place + 1 < kKernels.size(); ++place) {
    const ConvKernel& kernel = *kKernels[place];
    const Fit fit = kernel.tier < least ? Fit{"it is of a lower tier"} : fit_of(kernel, params, device);
    if (fit.refusal) continue;
    if (kernel.tier == Tier::kSm90) least = kernel.tier;
    for (int rank = 0; rank < std::min(fit.plans, plans); ++rank)
      choices.push_back(rank * kChoicesPerRank + place + 1);
  }
  return choices;
}

}  // namespace repro
