// The weight gradient on tensor cores.
// Tiling: see gradient.h. The sums stay in registers over all the tiles of a split.
// Bound: the staging of both operands; where they are prestaged, the tensor cores.
// Limits: see plan_gradient().
#pragma once

#include <utility>

#include "conv/halo/gradient_plan.h"
#include "conv/halo/pipeline.cuh"

namespace repro::halo {

constexpr int kConsumerThreads = kGradientConsumers * kWarpgroup;
constexpr int kVoteBarrier = 1, kStandInBarrier = 2;

// Runs a role's part in the block's works, and once more if a consumer returns true. The `voters` are all
// threads of the warps that use the ring. It is empty when they vote, and the second round goes on in it.
template <class Role>
REPRO_DEVICE void run_rounds(const Gradient& p, int voters, const Role& role) {
#pragma unroll 1
  for (bool again = false;; again = true) {
    const bool spoiled = role(again);
    if (again || !p.marks.data) return;
    __syncwarp();
    const bool any = ptx::barrier_any(kVoteBarrier, voters, spoiled);
    if (threadIdx.x == 0) p.marks.set(blockIdx.x, any);
    __syncwarp();
    if (!any) return;
  }
}

template <Tier kTier, Format kFormat, int kProducers, int kWords>
REPRO_DEVICE void produce(const Gradient& p, Ring<kTier>& ring, int producer) {
  int turn = 0;
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    const GradientWork work = p.work(index);
    for (int tile = work.first_tile; tile < work.end_tile; tile += p.lanes.value, ring.advance()) {
      if (kProducers > 1 && (turn ^= 1) == producer) continue;
      p.for_each_window(work, tile, [&](const Window& window, const Placement& at, int slot) {
        stage<kFormat, kWords>(window, at, threadIdx.x % kWarpgroup, ring.slots() + slot, [&] {
          if (slot == 0) ring.wait_empty();
        });
      });
      ring.filled();
    }
  }
}

template <class HopperRing>
REPRO_DEVICE void fetch_prestaged(const Gradient& p, HopperRing& ring) {
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    const GradientWork work = p.work(index);
    for (int tile = work.first_tile; tile < work.end_tile; tile += p.lanes.value, ring.advance()) {
      ring.wait_empty();
      ptx::mbarrier_arrive_expect(ring.full(), p.stage_slots() * sizeof(Slot));
      p.for_each_prestaged(work, tile, [&](const Slot* from, int first, int slots) {
        ptx::bulk_load(ptx::shared_address(ring.slots() + first), from, slots * sizeof(Slot), ring.full());
      });
    }
  }
}

// One of `warps` warps that prestage the next slab.
template <Format kFormat, int kWords>
REPRO_DEVICE void prestage_windows(const Gradient& p, int warp, int warps) {
  for (int index = warp; index < p.prestaged.next.count * p.prestaged.windows; index += warps)
    p.prestage<kFormat, kWords>(index, threadIdx.x % 32);
}

// For the first slab, beside which nothing is multiplied.
template <Format kFormat>
__global__ void __launch_bounds__(kWarpgroup, 5) prestage_kernel(const __grid_constant__ Gradient p) {
  prestage_windows<kFormat, 48>(p, blockIdx.x * 4 + threadIdx.x / 32, gridDim.x * 4);
}

// All consumers call this on a full stage.
template <Tier kTier, class T>
REPRO_DEVICE void put_stand_ins(const Gradient& p, Slot* slots) {
#pragma unroll 1
  for (int i = threadIdx.x; i < p.stage_slots(); i += kConsumerThreads) {
    Slot slot = slots[i];
    if (stand_in<T>(slot)) slots[i] = slot;
  }
  Engine<kTier>::publish();
  __syncwarp();
  ptx::barrier_wait(kStandInBarrier, kConsumerThreads);
}

// Whether a sum of this warp is infinite or NaN. Finite ones whose total overflows only cost a second round.
template <int kCount>
REPRO_DEVICE bool is_spoiled(const Gradient& p, const float (&sums)[kCount]) {
  float upper = 0, lower = 0;  // of this thread's two rows
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    if (2 * i < p.staged_columns) upper += sums[i] + sums[i + 1], lower += sums[i + 2] + sums[i + 3];
  }
  const int row = threadIdx.x / 32 % 4 * 16;
  const float total = (row < p.staged_rows ? upper : 0) + (row + 8 < p.staged_rows ? lower : 0);
  return __any_sync(0xffffffff, !isfinite(total));
}

// A warp stores its sums up to its first spoiled work in the first round, and from there on in the second.
template <Tier kTier, class T, Format kFormat, int kWidth>
REPRO_DEVICE void consume(const Gradient& p, Ring<kTier>& ring, int warpgroup, bool again,
                          uint32_t& first_spoiled) {
  const uint32_t y_step = p.y.window.group_step, x_step = p.x.window.group_step;
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    const GradientWork work = p.work(index);
    const int tap = p.tap_slot(work, warpgroup), row_steps = tap < 0 ? 0 : p.row_steps;
    float sums[1][kWidth / 2] = {};
    for (int tile = work.first_tile; tile < work.end_tile; tile += p.lanes.value, ring.advance()) {
      add_stage<kTier, kFormat>(sums, [&](auto& into) {
        ring.wait_full();
        if (again) put_stand_ins<kTier, T>(p, ring.slots());
        for_each_product<pieces_of(kFormat)>([&](int a, int b) {
          uint32_t y = ring.first_slot() + a * p.y.window.piece_step + (p.apart[0] << 16);
          uint32_t x = ring.first_slot() + b * p.x.window.piece_step + tap + (p.apart[1] << 16);
#pragma unroll 1
          for (int row = 0; row < row_steps; ++row, y += p.row_advance[0], x += p.row_advance[1]) {
#pragma unroll 1
            for (int column = 0; column < 16 * p.column_steps; column += 16) {
              Engine<kTier>::begin();
              Engine<kTier>::template multiply<Operands<T, kFormat>, true>(
                  into, [&](int) { return Tile{y + column, y_step}; }, {x + column, x_step});
              Engine<kTier>::end();
            }
          }
        });
      });
      ring.release();
    }
    if (tap < 0) continue;
    if (!again && p.marks.data && is_spoiled(p, sums[0])) first_spoiled = lesser(first_spoiled, index);
    if (again != (index >= first_spoiled)) continue;
    float* part = p.part(index, threadIdx.x);
    const bool adds = kTier == Tier::kSm90 && p.prestaged.current.first > 0;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      float2* to = reinterpret_cast<float2*>(part + i % 2 * 8 * kWidth + i / 2 * 8);
      const float2 pair{sums[0][2 * i], sums[0][2 * i + 1]};
      adds ? ptx::add_to_global(to, pair) : void(*to = pair);  // only this thread does, so the order is fixed
    }
  }
}

template <Tier kTier, class T, Format kFormat, int kWidth>
__global__ void __launch_bounds__(
    (kGradientConsumers + gradient_producers(kTier, kFormat, kWidth).warpgroups) * kWarpgroup, 1)
    gradient_kernel(const __grid_constant__ Gradient p) {
  constexpr Producers kProducers = gradient_producers(kTier, kFormat, kWidth);
  Ring<kTier> ring(p.stages, p.stage_slots(), p.prestaged.pillars ? 1 : Ring<kTier>::kArrivals,
                   kGradientConsumers, false);
  const int role = __shfl_sync(0xffffffff, threadIdx.x / kWarpgroup, 0);
  if constexpr (kTier == Tier::kSm90) ptx::let_next_kernel_start();
  const int voters = kConsumerThreads + (p.prestaged.pillars ? 32 : kProducers.warpgroups * kWarpgroup);
  if (role < kGradientConsumers) {
    uint32_t first_spoiled = UINT32_MAX;
    return run_rounds(p, voters, [&](bool again) {
      consume<kTier, T, kFormat, kWidth>(p, ring, role, again, first_spoiled);
      return first_spoiled != UINT32_MAX;
    });
  }
  if constexpr (kTier == Tier::kSm90) {
    if (p.prestaged.pillars) {
      const int warp = ptx::warp_index() - 4 * kGradientConsumers, others = 4 * kProducers.warpgroups - 1;
      if (warp < others)
        return prestage_windows<kFormat, kProducers.words>(p, blockIdx.x * others + warp, gridDim.x * others);
      return run_rounds(p, voters, [&](bool) {
        if (ptx::elect_one()) fetch_prestaged(p, ring);  // the same lane both times
        return false;
      });
    }
  }
  run_rounds(p, voters, [&](bool) {
    constexpr Producers kOwn = gradient_producers(kTier, kFormat, kWidth);
    produce<kTier, kFormat, kOwn.warpgroups, kOwn.words>(p, ring, role - kGradientConsumers);
    return false;
  });
}

constexpr int kReduceThreads = 256;

// A block is blockDim.x elements by blockDim.y shares of the splits.
template <Tier kTier, class T>
__global__ void reduce_kernel(const __grid_constant__ Gradient p, const __grid_constant__ View w,
                              uint32_t elements) {
  __shared__ float shares[kReduceThreads];
  if constexpr (kTier == Tier::kSm90) ptx::wait_for_previous_kernel();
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

template <Tier kTier, class T, Format kFormat, size_t... kIndex>
auto gradient_kernel_at(int index, std::index_sequence<kIndex...>) {
  void (*const kernels[])(Gradient) = {
      gradient_kernel<kTier, T, kFormat, GradientWidths<kTier, kFormat>::kAll[kIndex]>...};
  return kernels[index];
}

template <Tier kTier, class T, Format kFormat>
void launch_gradient(const GradientPlan& plan, const ConvParams& params, const Device& device,
                     void* workspace, Stream stream) {
  const auto kernel = gradient_kernel_at<kTier, T, kFormat>(
      plan.kernel, std::make_index_sequence<std::size(GradientWidths<kTier, kFormat>::kAll)>());
  const int warpgroups =
      kGradientConsumers + gradient_producers(kTier, kFormat, plan.gradient.width).warpgroups;
  const int blocks = persistent_blocks(plan.gradient, device);
  const Gradient last = plan.for_each_launch(params, blocks, workspace, [&](const Gradient& p) {
    if (p.tiles) return launch_persistent(kernel, warpgroups, false, device, stream, p);
    if constexpr (kTier == Tier::kSm90) {
      prestage_kernel<kFormat>
          <<<ceil_div(p.prestaged.next.count * p.prestaged.windows, 4), kWarpgroup, 0, stream>>>(p);
    }
  });
  constexpr bool kOverlapped = kTier == Tier::kSm90;
  nonfinite::add_to_parts(params, last, GpuGrid{{device.multiprocessors}, stream}, kOverlapped);
  const View& w = params.w;
  const int elements = narrow(w.size[0] * w.size[1] * w.size[2] * w.size[3] * w.size[4], "the weight's size");
  const int shares = last.splits < 16 ? 1 : elements < 1 << 14 ? 32 : 8;
  const dim3 block(kReduceThreads / shares, shares);
  launch_kernel(reduce_kernel<kTier, T>, "the weight gradient's reduction",
                {ceil_div(elements, block.x), block, 0, kOverlapped}, stream, last, w,
                static_cast<uint32_t>(elements));
}

}  // namespace repro::halo
