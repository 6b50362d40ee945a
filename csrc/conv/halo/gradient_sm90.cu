#include "conv/halo/gradient.cuh"

namespace repro::halo {

template void launch_gradient<Tier::kSm90, Half, Format::k16Bit>(const GradientPlan&, const ConvParams&,
                                                                 const Device&, void*, Stream);
template void launch_gradient<Tier::kSm90, BFloat16, Format::k16Bit>(const GradientPlan&, const ConvParams&,
                                                                     const Device&, void*, Stream);
template void launch_gradient<Tier::kSm90, float, Format::kTwoPieces>(const GradientPlan&, const ConvParams&,
                                                                      const Device&, void*, Stream);
template void launch_gradient<Tier::kSm90, float, Format::kThreePieces>(const GradientPlan&,
                                                                        const ConvParams&, const Device&,
                                                                        void*, Stream);

}  // namespace repro::halo
