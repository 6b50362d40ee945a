#include "conv/halo/stencil.cuh"

namespace repro::halo {

template void launch_stencil<Tier::kSm90, float, Format::kTf32>(const StencilPiece&, const Device&, Stream);
template void launch_stencil<Tier::kSm90, float, Format::kThreePieces>(const StencilPiece&, const Device&,
                                                                       Stream);

}  // namespace repro::halo
