// The forward pass and the input gradient on tensor cores.
// Tiling: see stencil.h. Producer warpgroups take turns to stage windows, or one thread has TMA do it
// (boxes.h).
//   Two consumers multiply and store.
// Bound: memory on narrow layers; shared-memory reads up to 96 channels; the tensor cores beyond.
// Limits: see plan_stencil().
#pragma once

#include <utility>

#include "common/tensor_map.h"
#include "conv/halo/pipeline.cuh"
#include "conv/halo/stencil_plan.h"

namespace repro::halo {

// One thread's arrival at a stage, which then waits for its weights and for `other_slots`. A stage that still
// holds the right weights keeps them, which is the rule for narrow layers.
REPRO_DEVICE void request_weights(const Stencil& p, const Ring<Tier::kSm90>& ring, int block,
                                  int other_slots) {
  const uint32_t bytes = ring.held() == block ? 0 : p.weight_slots * sizeof(Slot);
  ring.held() = block;
  ptx::mbarrier_arrive_expect(ring.full(), bytes + other_slots * sizeof(Slot));
  if (bytes) {
    ptx::bulk_load(ptx::shared_address(ring.slots() + p.window_slots),
                   p.weights + int64_t{block} * p.weight_slots, bytes, ring.full());
  }
}

template <Tier kTier>
REPRO_DEVICE void fetch_weights(const Stencil& p, const Ring<kTier>& ring, int block, int thread) {
  if constexpr (kTier == Tier::kSm90) {
    if (thread == 0) request_weights(p, ring, block, 0);
  } else {
    const Slot* from = p.weights + int64_t{block} * p.weight_slots;
    for (int i = thread; i < p.weight_slots; i += kWarpgroup)
      ptx::cp_async(ptx::shared_address(ring.slots() + p.window_slots + i), from + i);
    ptx::cp_async_commit();
  }
}

template <class HopperRing>
REPRO_DEVICE void produce_boxes(const Stencil& p, const CUtensorMap& source, HopperRing& ring) {
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    const StencilWork work = p.work(p.in_order(index));
    for (int i = 0; i < work.planes; ++i) {
      for (int chunk = 0, chunks = p.chunks_of(work, i); chunk < chunks; ++chunk, ring.advance()) {
        ring.wait_empty();
        request_weights(p, ring, p.weight_block(work, i, chunk), p.box_slots());
        p.for_each_box(work, i, chunk, [&](int slot, const int (&corner)[kBoxRank]) {
          ptx::tensor_load(ptx::shared_address(ring.slots() + slot), source, corner, ring.full());
        });
      }
    }
  }
}

template <Tier kTier, class T, Format kFormat, int kProducers, int kWords>
REPRO_DEVICE void produce(const Stencil& p, Ring<kTier>& ring, int producer) {
  const int thread = threadIdx.x % kWarpgroup;
  int turn = 0;
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    // A lone producer has no registers to spare for runs or a rotation, so its plan has neither.
    const StencilWork work = p.work(kProducers > 1 ? p.in_order(index) : index);
    for (int i = 0; i < work.planes; ++i) {
      for (int chunk = 0, chunks = p.chunks_of(work, i); chunk < chunks; ++chunk, ring.advance()) {
        if (kProducers > 1 && (turn ^= 1) == producer) continue;
        // Nor has it any for the work itself, which it works out again for each stage.
        uint32_t again = index;
        keep_in_place(again);
        const StencilWork same = kProducers > 1 ? work : p.work(again);
        const int block = p.weight_block(same, i, chunk);
        p.fill<T, kFormat, kWords>(same, i, chunk, thread, ring.slots(), [&] {
          ring.wait_empty();
          fetch_weights(p, ring, block, thread);
        });
        if constexpr (kTier == Tier::kSm80) ptx::cp_async_wait<0>();
        ring.filled();
      }
    }
  }
}

// Steps `first` to `end`, for the products kFirst, kFirst + kEvery, ...
template <Tier kTier, class Mma, int kFirst, int kEvery, int kTiles, int kCount>
REPRO_DEVICE void multiply_steps(const Stencil& p, float (&sums)[kTiles][kCount], uint32_t window,
                                 uint32_t weights, int first, int end) {
  constexpr uint32_t kWidth = 2 * kCount;
  const auto multiply = [&](int step) {
    const Tile b{weights + step * 2 * kWidth + (kWidth << 16), 8};
    const auto a = [&](int j) { return Tile{window + p.step_of(step, j), p.strips}; };
    Engine<kTier>::template multiply<Mma, false, kFirst, kEvery>(sums, a, b);
  };
  int step = first;
  // While one warpgroup stores, the other must keep the tensor cores busy alone, so its loop has to be lean.
  constexpr int kRun = kWidth > 16 && kTiles <= kMaxTiles ? 9 : 3;
#pragma unroll 1
  for (; kTier == Tier::kSm90 && kEvery == 1 && step + kRun <= end; step += kRun) {
    Engine<kTier>::begin();
#pragma unroll
    for (int i = 0; i < kRun; ++i) multiply(step + i);
    Engine<kTier>::end();
  }
#pragma unroll 1
  for (; step < end; ++step) {
    Engine<kTier>::begin();
    multiply(step);
    Engine<kTier>::end();
  }
}

template <Tier kTier, class T, Format kFormat, int kChannels, int kTiles, bool kRolling>
REPRO_DEVICE void consume(const Stencil& p, Ring<kTier>& ring, int half) {
  using Mma = Operands<T, kFormat>;
  StencilSums<T, kChannels, kTiles, kRolling> sums;
  for (uint32_t index = blockIdx.x; index < p.works; index += gridDim.x) {
    const StencilWork work = p.work(p.in_order(index));
    sums.template start<0>(p, work, threadIdx.x);
    for (int i = 0; i < work.planes; ++i) {
      for (int chunk = p.chunks_of(work, i); chunk > 0; --chunk, ring.advance()) {
        add_stage<kTier, kFormat>(sums.sum, [&](auto& into) {
          ring.wait_full();
          for_each_product<pieces_of(kFormat)>([&](int a, int b) {
            const uint32_t window =
                ring.first_slot() + p.corner_slot(work, half) + a * p.source.window.piece_step;
            const uint32_t weights =
                ring.first_slot() + p.window_slots + b * (p.weight_slots / pieces_of(kFormat));
            multiply_steps<kTier, Mma, 0, 1>(p, into, window, weights, 0, p.ends[0]);
            if constexpr (!kRolling && sums.kParts == 1) {
              multiply_steps<kTier, Mma, 0, 2>(p, into, window, weights, p.ends[0], p.ends[1]);
              multiply_steps<kTier, Mma, 1, 2>(p, into, window, weights, p.ends[1], p.ends[2]);
            }
          });
        });
        ring.release();
      }
      if (kRolling) sums.finish_plane(p, work, i, threadIdx.x);
    }
    if (!kRolling) sums.store(p, work, work.first_plane, threadIdx.x);
  }
}

template <Tier kTier, class T, Format kFormat, int kChannels, int kTiles, bool kRolling>
__global__ void __launch_bounds__(
    (kStencilConsumers + stencil_producers(kTier, {kChannels, kTiles, kRolling}).warpgroups) * kWarpgroup, 1)
    stencil_kernel(const __grid_constant__ Stencil p, const __grid_constant__ CUtensorMap source) {
  constexpr Producers kProducers = stencil_producers(kTier, {kChannels, kTiles, kRolling});
  constexpr bool kHopper = kTier == Tier::kSm90, kTwo = kProducers.warpgroups == 2;
  // With one group of channels, a step that has no second tap reads zeros.
  Ring<kTier> ring(p.stages, p.stage_slots(), p.boxes.phases ? 1 : Ring<kTier>::kArrivals + kHopper,
                   kStencilConsumers, p.source.window.groups == 1);
  if constexpr (kHopper) {
    ptx::wait_for_previous_kernel();
    if (p.followed) ptx::let_next_kernel_start();
  }
  const int role = __shfl_sync(0xffffffff, threadIdx.x / kWarpgroup, 0);
  if (role >= kStencilConsumers) {
    if constexpr (kHopper) {
      ptx::setmaxnreg_dec<kTwo ? 96 : 56>();
      if (pieces_of(kFormat) == 1 && p.boxes.phases) {
        if (ptx::warp_index() == 4 * kStencilConsumers && ptx::elect_one()) produce_boxes(p, source, ring);
        return;
      }
    }
    produce<kTier, T, kFormat, kProducers.warpgroups, kProducers.words>(p, ring, role - kStencilConsumers);
  } else {
    if constexpr (kHopper) ptx::setmaxnreg_inc<kTwo ? 160 : 224>();
    consume<kTier, T, kFormat, kChannels, kTiles, kRolling>(p, ring, role);
  }
}

template <Tier kTier, class T, Format kFormat>
__global__ void pack_kernel(const __grid_constant__ Packing packing) {
  ptx::let_next_kernel_start();
  packing.run<T, kFormat>(Block{blockIdx.x, nullptr});
}

inline CUtensorMap map_of_source(const Stencil& p) {
  const Boxes& b = p.boxes;
  if (!b.phases) return {};
  const auto axis = [&](int i, int box, int step = 1) {
    return TensorMapAxis{b.size[i], b.stride[i], box, step};
  };
  const bool tf32 = p.source.window.format == Format::kTf32;
  return make_tensor_map(p.source.data,
                         tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                         {axis(0, p.chunk_channels), axis(1, b.row_slots * b.phases, b.phases),
                          axis(2, b.rows), axis(3, 1), axis(4, 1)},
                         p.source.window.groups * sizeof(Slot));
}

template <Tier kTier, class T, Format kFormat, size_t... kIndex>
void launch_stencil_as(const StencilPiece& piece, const Device& device, Stream stream,
                       std::index_sequence<kIndex...>) {
  constexpr auto& kShapes = StencilShapes<kTier, kFormat>::kAll;
  void (*const kernels[])(Stencil,
                          CUtensorMap) = {stencil_kernel<kTier, T, kFormat, kShapes[kIndex].channels,
                                                         kShapes[kIndex].tiles, kShapes[kIndex].rolling>...};
  if (piece.repacked_bytes()) copy_cuda(piece.repacking, stream);
  if (const int blocks = piece.packing.blocks())
    pack_kernel<kTier, T, kFormat><<<blocks, kBlockThreads, 0, stream>>>(piece.packing);
  const int producers = stencil_producers(kTier, piece.stencil.shape).warpgroups;
  launch_persistent(kernels[piece.kernel], kStencilConsumers + producers, kTier == Tier::kSm90, device,
                    stream, piece.stencil, map_of_source(piece.stencil));
}

template <Tier kTier, class T, Format kFormat>
void launch_stencil(const StencilPiece& piece, const Device& device, Stream stream) {
  launch_stencil_as<kTier, T, kFormat>(
      piece, device, stream, std::make_index_sequence<std::size(StencilShapes<kTier, kFormat>::kAll)>());
}

}  // namespace repro::halo
