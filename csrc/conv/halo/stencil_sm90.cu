#include "conv/halo/stencil.cuh"

namespace repro::halo {

template void launch_stencil<Tier::kSm90, Half, Format::k16Bit>(const StencilPiece&, const Device&, Stream);
template void launch_stencil<Tier::kSm90, BFloat16, Format::k16Bit>(const StencilPiece&, const Device&,
                                                                    Stream);

}  // namespace repro::halo
