// Chooses the axis of a depthwise convolution's runs, and makes its launches.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "conv/depthwise/depthwise.h"
#include "conv/depthwise/kernels.h"

namespace repro::depthwise {

struct Plan {
  Walk walk;
  int weights, channel_stride, tap_stride;  // see Weights
  int64_t places;                           // runs, in all samples of one channel
  int64_t jobs[3], parts;                   // of a weight gradient
  double instructions;
};

// The one that looks fastest first. The call is not empty, and fit_depthwise() has found its sizes in range.
std::vector<Plan> plans(const ConvParams& params, int multiprocessors);

template <class T, int kWidth, int kTaps, int kStride, class AnyGrid>
void launch_plan(const ConvParams& p, const Plan& plan, const AnyGrid& grid) {
  const bool transposed = p.pass == ConvPass::kGradInput;
  const int64_t* size = p.w.size;
  Weights<T> weights{
      p.w,
      static_cast<float*>(grid.workspace(std::max<int64_t>(plan.parts, 1) * plan.weights * sizeof(float))),
      plan.weights,
      static_cast<int>(plan.parts),
      plan.tap_stride > 1,
      transposed,
      plan.walk.result_channels,
      plan.weights / plan.walk.result_channels,
      {size[1], size[2], size[3], size[4]},
      static_cast<int>(size[0] / p.groups)};
  const Tensors tensors{static_cast<const char*>((transposed ? p.y : p.x).data),
                        static_cast<char*>((transposed ? p.x : p.y).data),
                        p.bias,
                        weights.values,
                        plan.channel_stride,
                        static_cast<int>(size[2] * size[3] * size[4]) * plan.tap_stride};
  const Walk& walk = plan.walk;
  if (p.pass == ConvPass::kGradWeight) {
    using Kernel = WeightGradient<T, kWidth, kTaps, kStride>;
    const auto [others, taps, channels] = plan.jobs;
    launch(grid,
           Kernel{walk,
                  tensors,
                  {others, taps, channels},
                  walk.axes[0].taps,
                  static_cast<uint32_t>(plan.places),
                  static_cast<uint32_t>(ceil_div(plan.places, plan.parts)),
                  plan.weights},
           others * taps * channels * walk.lane_tiles.value * plan.parts, Kernel::kSharedBytes);
  }
  launch(grid, weights, weights.blocks(), weights.kSharedBytes);
  if (p.pass != ConvPass::kGradWeight) {
    const int64_t threads = plan.places * walk.lanes.value * walk.lane_tiles.value;
    launch(grid, Correlate<T, kWidth, kTaps, kStride>{walk, tensors, static_cast<uint32_t>(threads)},
           ceil_div(threads, kBlockThreads));
  }
}

template <class T, int kWidth, class AnyGrid, size_t... kIndex>
void launch_as(const ConvParams& params, const Plan& plan, const AnyGrid& grid,
               std::index_sequence<kIndex...>) {
  void (*const launches[])(const ConvParams&, const Plan&, const AnyGrid&) = {
      launch_plan<T, kWidth, kShapes[kIndex].taps, kShapes[kIndex].stride>...};
  launches[plan.walk.shape](params, plan, grid);
}

}  // namespace repro::depthwise

template <class AnyGrid>
void repro::run_depthwise(const ConvParams& params, const AnyGrid& grid) {
  const auto all = depthwise::plans(params, grid.multiprocessors);
  const depthwise::Plan& plan = all[params.rank % all.size()];
  const auto shapes = std::make_index_sequence<std::size(depthwise::kShapes)>();
  dispatch(params.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) == 2) {
      if (plan.walk.width > 1) return depthwise::launch_as<T, depthwise::kPack>(params, plan, grid, shapes);
    }
    if constexpr (sizeof(T) < 8) depthwise::launch_as<T, 1>(params, plan, grid, shapes);
  });
}
