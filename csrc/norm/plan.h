// The launches of each NormTask.
#pragma once

#include "norm/sums.h"

namespace repro {

// The most steps wanted of a thread. More spread the cost of its set-up, but leave a longer last wave of
// blocks.
constexpr int64_t kSumSteps = 64, kApplySteps = 32;

// With `whole_groups`, a contiguous group counts as one long channel, as nothing tells its channels apart.
inline NormShape shape_of(const NormParams& p, bool whole_groups) {
  const int64_t group = p.groups ? p.channels / p.groups : 1;
  const bool channels_last = p.channels > 1 && (p.channels_last || p.spatial == 1);
  if (channels_last && !p.groups) return {1, p.batch * p.spatial, Divisor(p.channels), Divisor(), 0, true};
  if (whole_groups && p.groups && (!channels_last || p.spatial == 1 || p.groups == 1)) {
    return {p.batch, p.spatial * group, Divisor(p.groups), Divisor(), p.groups, false};
  }
  return {p.batch, p.spatial, Divisor(p.channels), Divisor(group), p.groups, channels_last};
}

// Returns scratch memory for `extra` more pairs.
template <class Sums, class AnyGrid>
Pair* launch_sums(Sums& sums, int64_t extra, const AnyGrid& grid) {
  sums.partials.pairs = static_cast<Pair*>(grid.workspace((sums.pair_count() + extra) * sizeof(Pair)));
  launch(grid, sums, sums.walk.blocks, sums.shared_bytes());
  return sums.partials.pairs + sums.pair_count();
}

template <class T, class AnyGrid>
void launch_totals(const NormTotals<T>& totals, const AnyGrid& grid) {
  launch(grid, totals, totals.blocks(), totals.kSharedBytes);
}

template <class T, bool kBackward, class AnyGrid>
void launch_apply(const NormParams& p, const Pair* slopes, const AnyGrid& grid) {
  const NormShape shape = shape_of(p, false);
  const Walk walk(shape, kPerChunk<T>,
                  Walk::steps_for(shape, kPerChunk<T>, grid.multiprocessors, kApplySteps));
  const NormApply<T, kBackward> apply{
      walk,  Affine<T>(p), static_cast<const T*>(p.x), static_cast<const T*>(p.grad), static_cast<T*>(p.out),
      slopes};
  launch(grid, apply, walk.blocks);
}

template <class T, class AnyGrid>
void norm_forward(NormParams p, const AnyGrid& grid) {
  const NormShape shape = shape_of(p, true);
  const int64_t count = shape.statistics();
  const bool rounds = p.out && (size_of(p.mean.dtype) == 2 || size_of(p.rstd.dtype) == 2);
  NormSums<T, Sum::kMoments> sums(p, shape,
                                  Walk::steps_for(shape, kPerChunk<T>, grid.multiprocessors, kSumSteps));
  const int64_t extra = rounds ? count : 0;
  void* exact = p.training ? launch_sums(sums, extra, grid) : grid.workspace(extra * sizeof(Pair));
  NormTotals<T> totals(p.training ? Total::kStatistics : Total::kRunning, p, shape,
                       p.training ? sums.partials : Partials{});
  if (rounds) {
    p.mean = totals.exact_mean = {exact, DType::kF32};
    p.rstd = totals.exact_rstd = {static_cast<float*>(exact) + count, DType::kF32};
  }
  launch_totals(totals, grid);
  if (p.out) launch_apply<T, false>(p, nullptr, grid);
}

template <class T, class AnyGrid>
void norm_backward(const NormParams& p, const AnyGrid& grid) {
  const bool needs_slopes = p.out && p.training, needs_channels = p.grad_weight.data || p.grad_bias.data;
  Pair* slopes = nullptr;
  if (needs_slopes || needs_channels) {
    const NormShape shape = shape_of(p, false);
    NormSums<T, Sum::kGradient> sums(p, shape,
                                     Walk::steps_for(shape, kPerChunk<T>, grid.multiprocessors, kSumSteps));
    Pair* extra = launch_sums(sums, shape.statistics(), grid);
    if (needs_slopes) slopes = extra;
    if (needs_channels || !p.groups) {
      NormTotals<T> totals(Total::kChannel, p, shape, sums.partials);
      if (!p.groups) totals.slopes = slopes;
      launch_totals(totals, grid);
    }
    if (needs_slopes && p.groups) {
      NormTotals<T> totals(Total::kSlopes, p, shape, sums.partials);
      totals.slopes = slopes;
      launch_totals(totals, grid);
    }
  }
  if (p.out) launch_apply<T, true>(p, slopes, grid);
}

template <class T, class AnyGrid>
void vector_norm(const NormParams& p, const AnyGrid& grid) {
  const NormShape shape{p.batch, p.spatial, Divisor(p.channels), Divisor(), p.channels, p.channels_last};
  // If the results alone fill the GPU, cutting their sums into parts would only add traffic.
  const bool fills =
      p.channels_last && p.batch * p.channels >= int64_t{grid.multiprocessors} * kBlockThreads * kPerChunk<T>;
  NormSums<T, Sum::kSquares> sums(
      p, shape, fills ? 512 : Walk::steps_for(shape, kPerChunk<T>, grid.multiprocessors, kSumSteps));
  sums.partials.result = p.mean;
  sums.partials.mean_factor = p.task == NormTask::kMeanSquare ? 1.0 / p.spatial : 0;
  if (sums.partials.parts == 1) return launch(grid, sums, sums.walk.blocks, sums.shared_bytes());
  launch_sums(sums, 0, grid);
  launch_totals(NormTotals<T>(Total::kSquares, p, shape, sums.partials), grid);
}

template <class AnyGrid>
void run_norm(const NormParams& params, const AnyGrid& grid) {
  dispatch(params.dtype, [&](auto zero) {
    using T = decltype(zero);
    switch (params.task) {
      case NormTask::kStatistics:
      case NormTask::kForward:
        return norm_forward<T>(params, grid);
      case NormTask::kBackward:
        return norm_backward<T>(params, grid);
      default:
        return vector_norm<T>(params, grid);
    }
  });
}

}  // namespace repro
