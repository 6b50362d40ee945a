// Chooses the tiles of a stem convolution, and launches it.
#pragma once

#include "conv/halo/planning.h"
#include "conv/stem/kernels.h"
#include "conv/stem/stem.h"

namespace repro::stem {

// Its addresses are null.
struct Plan {
  Geometry geometry;
  Packing packing;
  int64_t blocks;
  int shared_bytes;
};

using Plans = halo::Plans<Plan>;

// Takes one group of up to 4 channels in 16 bits or 2 in TF32, up to 256 terms, and strides up to 3; an input
// gradient only at stride 1. The result must have 16 channels or more, and aligned runs of channels or
// columns.
Plans plan_stem(const ConvParams& params, const Device& device);

// The chunks of the workspace that come before the bias, the terms and the marks, and all of them.
struct PackedSizes {
  int64_t bias, terms, marks, all;

  explicit PackedSizes(const Geometry& g)
      : bias(int64_t{g.channel_tiles} * g.steps * 64),
        terms(bias + g.channel_tiles * 16),
        marks(terms + 2 * g.steps),
        all(marks + ceil_div(g.channel_tiles, 16)) {}
};

}  // namespace repro::stem

template <class AnyGrid>
void repro::run_stem(const ConvParams& params, const Device& device, const AnyGrid& grid) {
  const auto& ranked = halo::cached(stem::plan_stem, params, device).ranked;
  stem::Plan plan = ranked[params.rank % ranked.size()];
  const bool forward = params.pass == ConvPass::kForward;
  const stem::PackedSizes sizes(plan.geometry);
  auto* workspace = static_cast<Chunk*>(grid.workspace(sizes.all * sizeof(Chunk)));
  plan.geometry.source.data = (forward ? params.x : params.y).data;
  plan.geometry.result.data = (forward ? params.y : params.x).data;
  nonfinite::Marks marks{
      nonfinite::meets_padding(params) ? reinterpret_cast<uint8_t*>(workspace + sizes.marks) : nullptr, 0};
  plan.geometry.packed = plan.packing.packed = {
      workspace, workspace + sizes.bias, reinterpret_cast<stem::LaneTerms*>(workspace + sizes.terms), marks};
  plan.packing.weight = params.w.data;
  plan.packing.bias = params.bias;
  const bool overlapped = device.tier == Tier::kSm90;
  dispatch(params.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) <= 4) {
      launch(grid, stem::Pack<T>{plan.packing}, plan.geometry.channel_tiles);
      launch(grid, stem::Convolve<T>{plan.geometry}, plan.blocks, plan.shared_bytes, overlapped);
    }
  });
  marks.note_launch(plan.geometry.channel_tiles);
  nonfinite::add_to_results(params, marks, grid, overlapped);
}
