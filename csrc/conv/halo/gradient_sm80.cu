#include "conv/halo/gradient.cuh"

namespace repro::halo {

template void launch_gradient<Tier::kSm80, Half>(const GradientPlan&, const View&, const Device&, Stream);
template void launch_gradient<Tier::kSm80, BFloat16>(const GradientPlan&, const View&, const Device&, Stream);

}  // namespace repro::halo
