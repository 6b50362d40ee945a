// What tools/fit_costs.py asks of the planners.
#pragma once

#include <map>
#include <string>

#include "conv/halo/cost.h"

namespace repro::halo {

// The name of the plan of params.rank. The call is a forward pass or a weight gradient that a tensor-core
// kernel takes.
inline std::string name_of_plan(const ConvParams& params, const Device& device) {
  if (params.pass == ConvPass::kGradWeight)
    return cached(plan_gradient, params, device).ranked.at(params.rank).name();
  return cached(plan_stencil, params, device).ranked.at(params.rank).front().name();
}

// The cycles of the named plans, once for each set of coefficients, which are in the order of coefficients.h.
inline std::map<std::string, std::vector<double>> estimates(const ConvParams& params, const Device& device,
                                                            const std::vector<std::string>& names,
                                                            const std::vector<std::vector<double>>& sets) {
  std::map<std::string, std::vector<double>> found;
  const auto add = [&](const auto& candidate, const auto& cycles) {
    const std::string name = candidate.name();
    if (!std::count(names.begin(), names.end(), name) || found.count(name)) return;
    for (const std::vector<double>& values : sets) {
      size_t next = 0;
#define REPRO_NEXT(name, value) values.at(next++),
      found[name].push_back(cycles(Coefficients{REPRO_COEFFICIENTS(REPRO_NEXT)}));
#undef REPRO_NEXT
    }
  };
  if (params.pass == ConvPass::kGradWeight) {
    for (const GradientPlan& plan : gradient_candidates(params, device))
      add(plan, [&](const Coefficients& c) {
        return GradientCost(plan.gradient, device, c).cycles(plan.gradient.splits);
      });
  } else {
    for (const StencilPiece& piece : stencil_candidates(lower(params).front(), device))
      add(piece, [&](const Coefficients& c) { return estimate(piece, device, c); });
  }
  return found;
}

}  // namespace repro::halo
