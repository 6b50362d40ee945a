#include "conv/halo/gradient.cuh"

namespace repro::halo {

template void launch_gradient<Tier::kSm80, Half, Format::k16Bit>(const GradientPlan&, const ConvParams&,
                                                                 const Device&, void*, Stream);
template void launch_gradient<Tier::kSm80, BFloat16, Format::k16Bit>(const GradientPlan&, const ConvParams&,
                                                                     const Device&, void*, Stream);
template void launch_gradient<Tier::kSm80, float, Format::kTwoPieces>(const GradientPlan&, const ConvParams&,
                                                                      const Device&, void*, Stream);
template void launch_gradient<Tier::kSm80, float, Format::kThreePieces>(const GradientPlan&,
                                                                        const ConvParams&, const Device&,
                                                                        void*, Stream);

}  // namespace repro::halo
