// The weight gradient on tensor cores.
// Tiling: see gradient.h. The sums stay in registers over all the tiles of a split.
// Bound: the staging of both operands, which wide layers use for only nine taps.
// Limits: see plan_gradient().
#pragma once

#include <utility>

#include "conv/halo/gradient_plan.h"
#include "conv/halo/pipeline.cuh"

namespace repro::halo {

template <Tier kTier, int kProducers, int kWords>
REPRO_DEVICE void produce(const Gradient& p, Ring<kTier>& ring, int producer) {
  int turn = 0;
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    const GradientWork work = p.work(index);
    for (int tile = work.first_tile; tile < work.end_tile; tile += p.lanes.value, ring.advance()) {
      if (kProducers > 1 && (turn ^= 1) == producer) continue;
      p.for_each_window(work, tile, [&](const Window& window, const Placement& at, int slot) {
        stage<kWords>(window, at, threadIdx.x % kWarpgroup, ring.slots() + slot, [&] {
          if (slot == 0) ring.wait_empty();
        });
      });
      ring.filled();
    }
  }
}

template <Tier kTier, class T, int kWidth>
REPRO_DEVICE void consume(const Gradient& p, Ring<kTier>& ring, int warpgroup) {
  const uint32_t y_step = p.y.window.group_step, x_step = p.x.window.group_step;
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    const GradientWork work = p.work(index);
    const int tap = p.tap_slot(work, warpgroup), row_steps = tap < 0 ? 0 : p.row_steps;
    float sums[kWidth / 2] = {};
    for (int tile = work.first_tile; tile < work.end_tile; tile += p.lanes.value, ring.advance()) {
      uint32_t y = ring.first_slot() + (p.apart[0] << 16), x = ring.first_slot() + tap + (p.apart[1] << 16);
      ring.wait_full();
#pragma unroll 1
      for (int row = 0; row < row_steps; ++row, y += p.row_advance[0], x += p.row_advance[1]) {
#pragma unroll 1
        for (int column = 0; column < 16 * p.column_steps; column += 16) {
          Engine<kTier>::begin();
          Engine<kTier>::template multiply<T, true>(sums, {y + column, y_step}, {x + column, x_step});
          Engine<kTier>::end();
        }
      }
      Engine<kTier>::drain();
      ptx::pin_registers(sums);
      ring.release();
    }
    if (tap < 0) continue;
    float* part = p.part(index, threadIdx.x);
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      *reinterpret_cast<float2*>(part + i % 2 * 8 * kWidth + i / 2 * 8) = {sums[2 * i], sums[2 * i + 1]};
    }
  }
}

template <Tier kTier, class T, int kWidth>
__global__ void __launch_bounds__((kGradientConsumers + gradient_producers(kTier, kWidth).warpgroups) *
                                      kWarpgroup,
                                  1) gradient_kernel(const __grid_constant__ Gradient p) {
  constexpr Producers kProducers = gradient_producers(kTier, kWidth);
  Ring<kTier> ring(p.stages, p.stage_slots(), Ring<kTier>::kArrivals, kGradientConsumers, false);
  const int role = __shfl_sync(0xffffffff, threadIdx.x / kWarpgroup, 0);
  if (role >= kGradientConsumers) {
    produce<kTier, kProducers.warpgroups, kProducers.words>(p, ring, role - kGradientConsumers);
  } else {
    consume<kTier, T, kWidth>(p, ring, role);
  }
}

constexpr int kReduceThreads = 256;

// A block is blockDim.x elements by blockDim.y shares of the splits.
template <Tier kTier, class T>
__global__ void reduce_kernel(const __grid_constant__ Gradient p, const __grid_constant__ View w,
                              uint32_t elements) {
  __shared__ float shares[kReduceThreads];
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  int64_t offset;
  if (index < elements)
    shares[threadIdx.y * blockDim.x + threadIdx.x] =
        p.reduce(index, threadIdx.y, blockDim.y, w.stride, offset);
  __syncthreads();
  if (index >= elements || threadIdx.y != 0) return;
  float sum = 0;
  for (int share = 0; share < blockDim.y; ++share) sum += shares[share * blockDim.x + threadIdx.x];
  static_cast<T*>(w.data)[offset] = round_to<T>(sum);
}

template <Tier kTier, class T, size_t... kIndex>
void launch_gradient_as(const GradientPlan& plan, const Device& device, Stream stream,
                        std::index_sequence<kIndex...>) {
  void (*const kernels[])(Gradient) = {gradient_kernel<kTier, T, GradientWidths<kTier>::kAll[kIndex]>...};
  const int producers = gradient_producers(kTier, plan.gradient.width).warpgroups;
  launch_persistent(kernels[plan.kernel], kGradientConsumers + producers, device, stream, plan.gradient);
}

template <Tier kTier, class T>
void launch_gradient(const GradientPlan& plan, const View& w, const Device& device, Stream stream) {
  launch_gradient_as<kTier, T>(plan, device, stream,
                               std::make_index_sequence<std::size(GradientWidths<kTier>::kAll)>());
  const int elements = narrow(w.size[0] * w.size[1] * w.size[2] * w.size[3] * w.size[4], "the weight's size");
  const int shares = plan.gradient.splits < 16 ? 1 : elements < 1 << 14 ? 32 : 8;
  const dim3 block(kReduceThreads / shares, shares);
  reduce_kernel<kTier, T><<<ceil_div(elements, block.x), block, 0, stream>>>(plan.gradient, w, elements);
  check_launch("the weight gradient's reduction");
}

}  // namespace repro::halo
