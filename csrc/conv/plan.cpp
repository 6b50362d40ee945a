#include "conv/plan.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "conv/general.h"
#include "conv/halo/kernels.h"
#include "conv/product.h"

namespace repro {
namespace {

// In order of preference. The general kernel, which always fits, is last.
const std::initializer_list<const ConvKernel*> kKernels = {
#ifdef REPRO_SM80
    &kConvProduct,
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

bool is_empty(const View& view) { return std::count(view.size, view.size + 5, 0) > 0; }

}  // namespace

ConvPlan plan_conv(const ConvParams& params, const Device& device) {
  // Only the general kernel needs to know about sums with no terms.
  const bool empty = is_empty(params.x) || is_empty(params.w) || is_empty(params.y);
  const char* refusal = empty ? "a tensor is empty" : "this GPU or build has no tensor-core kernels";
  const std::string_view family = params.pass == ConvPass::kGradWeight ? "gradient" : "stencil";
  for (const ConvKernel* kernel : kKernels) {
    if (kernel->tier > device.tier || (empty && kernel != *std::rbegin(kKernels))) continue;
    const Fit fit = kernel->fit(params, device);
    if (!fit.refusal)
      return {kernel, kernel->name, fit.workspace, kernel->tier == Tier::kGeneral ? refusal : nullptr};
    if (std::string_view(kernel->name).find(family) == 0) refusal = fit.refusal;
  }
  throw std::runtime_error("the native kernels were built without CUDA");
}

}  // namespace repro
