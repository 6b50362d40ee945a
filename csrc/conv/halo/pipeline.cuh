// What both tensor-core convolutions share on the GPU: a ring of stages between producer and consumer
// warpgroups, and a warpgroup's matrix product, for each tier.
#pragma once

#include "common/cuda_check.h"
#include "common/element.h"
#include "common/wgmma.cuh"
#include "conv/halo/planning.h"
#include "conv/mma_type.cuh"

namespace repro::halo {

// The pieces of a float32 value are bfloat16.
template <class T, Format kFormat>
using Operands = MmaTypeOf<std::conditional_t<pieces_of(kFormat) == 1, T, BFloat16>>;

// A matrix in shared memory, in slots. Its two words are those of a wgmma descriptor.
struct Tile {
  uint32_t start;  // its first slot; in the high half, how far on the second half of the sum's terms lies
  uint32_t step;   // between groups of 8 rows or columns; for boxes, with their swizzle_bits()
};

template <Tier kTier>
struct Engine;

template <>
struct Engine<Tier::kSm90> {
  static REPRO_DEVICE void wait(uint32_t barrier, uint32_t parity) { ptx::mbarrier_wait(barrier, parity); }
  static REPRO_DEVICE void publish() { ptx::fence_proxy_async(); }
  static REPRO_DEVICE void begin() { ptx::wgmma_fence(); }

  static REPRO_DEVICE void end() { ptx::wgmma_commit(); }
  static REPRO_DEVICE void drain() { ptx::wgmma_wait<0>(); }

  // Adds a(j) * b to the sums j = kFirst, kFirst + kEvery, ...
  // A slot runs along the sum, or with kAcross along the rows of a and the columns of b.
  template <class Mma, bool kAcross, int kFirst = 0, int kEvery = 1, int kTiles, int kCount, class Left>
  static REPRO_DEVICE void multiply(float (&sums)[kTiles][kCount], const Left& a, Tile b) {
#pragma unroll
    for (int j = kFirst; j < kTiles; j += kEvery) {
      ptx::wgmma<Mma, 2 * kCount, kAcross, kAcross>(sums[j], uint64_t{a(j).step} << 32 | a(j).start,
                                                    uint64_t{b.step} << 32 | b.start);
    }
  }
};

template <>
struct Engine<Tier::kSm80> {
  static REPRO_DEVICE void wait(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{.reg .pred p;\n"
        "retry: mbarrier.test_wait.parity.shared.b64 p, [%0], %1;\n"
        "@!p nanosleep.u32 20;\n"
        "@!p bra retry;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }

  static REPRO_DEVICE void publish() {}
  static REPRO_DEVICE void begin() {}
  static REPRO_DEVICE void end() {}
  static REPRO_DEVICE void drain() {}

  template <class Mma, bool kAcross, int kFirst = 0, int kEvery = 1, int kTiles, int kCount, class Left>
  static REPRO_DEVICE void multiply(float (&sums)[kTiles][kCount], const Left& a, Tile b) {
    static_assert(kCount % 8 == 0);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, odd = lane / 8 % 2, late = lane / 16;
    const auto row = [&](Tile tile, int group, int half) {
      return 16 * ((tile.start & 0xffff) + group * tile.step + half * (tile.start >> 16) + lane % 8);
    };
    uint32_t left[kTiles][4], right[4];
#pragma unroll
    for (int j = kFirst; j < kTiles; j += kEvery)
      ptx::ldmatrix<kAcross>(left[j], row(a(j), 2 * warp + odd, late));
#pragma unroll
    for (int n = 0; n < kCount / 4; ++n) {
      if (n % 2 == 0) ptx::ldmatrix<kAcross>(right, row(b, n + late, odd));
#pragma unroll
      for (int j = kFirst; j < kTiles; j += kEvery) {
        ptx::mma<Mma>(reinterpret_cast<float (&)[4]>(sums[j][4 * n]), left[j], right[n % 2 * 2],
                      right[n % 2 * 2 + 1]);
      }
    }
  }
};

template <int kTiles, int kCount>
REPRO_DEVICE void pin_all(float (&sums)[kTiles][kCount]) {
#pragma unroll
  for (auto& tile : sums) ptx::pin_registers(tile);
}

// Runs multiply(sums) for one stage, and waits for it. The tensor cores truncate as they add, so where
// float32's accuracy is wanted they sum this stage alone, and plain additions do the rest.
template <Tier kTier, Format kFormat, int kTiles, int kCount, class Multiply>
REPRO_DEVICE void add_stage(float (&sums)[kTiles][kCount], const Multiply& multiply) {
  const auto run = [&](auto& into) {
    pin_all(into);
    multiply(into);
    Engine<kTier>::drain();
    pin_all(into);
  };
  if constexpr (kFormat == Format::kThreePieces) {
    float own[kTiles][kCount] = {};
    run(own);
#pragma unroll
    for (int i = 0; i < kTiles * kCount; ++i) sums[i / kCount][i % kCount] += own[i / kCount][i % kCount];
  } else {
    run(sums);
  }
}

// The start of a block's shared memory. The stages follow it.
struct alignas(128) Control {
  uint64_t full[kMaxStages], empty[kMaxStages];
  int held[kMaxStages];  // which weights a stage has
};
static_assert(sizeof(Control) == kControlBytes);

// One warp's position in the ring. One warpgroup fills a stage, and all consumers read it.
template <Tier kTier>
class Ring {
 public:
  // Of a warpgroup at a barrier. On Hopper one lane arrives for its warp.
  static constexpr int kArrivals = kTier == Tier::kSm90 ? 4 : kWarpgroup;

  // All threads of the block call this. It takes `fillers` arrivals to fill a stage.
  REPRO_DEVICE Ring(int stages, int stage_slots, int fillers, int consumers, bool zeroed)
      : stages_(stages), stage_slots_(stage_slots) {
    if (threadIdx.x < stages) {
      ptx::mbarrier_init(ptx::shared_address(&control().full[threadIdx.x]), fillers);
      ptx::mbarrier_init(ptx::shared_address(&control().empty[threadIdx.x]), kArrivals * consumers);
      control().held[threadIdx.x] = -1;
    }
    if (zeroed) {
      for (int i = threadIdx.x; i < stages * stage_slots; i += blockDim.x) slots()[i] = {};
    }
    Engine<kTier>::publish();
    __syncthreads();
  }

  REPRO_DEVICE Slot* slots() const { return reinterpret_cast<Slot*>(&control() + 1) + stage_ * stage_slots_; }
  REPRO_DEVICE uint32_t first_slot() const { return ptx::shared_address(slots()) / 16; }
  REPRO_DEVICE uint32_t full() const { return ptx::shared_address(&control().full[stage_]); }
  REPRO_DEVICE int& held() const { return control().held[stage_]; }

  REPRO_DEVICE void wait_empty() const { Engine<kTier>::wait(empty(), phase_ ^ 1); }
  REPRO_DEVICE void wait_full() const { Engine<kTier>::wait(full(), phase_); }
  REPRO_DEVICE void release() const { arrive(empty()); }

  REPRO_DEVICE void filled() const {
    Engine<kTier>::publish();
    arrive(full());
  }

  REPRO_DEVICE void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  static REPRO_DEVICE Control& control() {
    extern __shared__ Control shared[];
    return *shared;
  }

  static REPRO_DEVICE void arrive(uint32_t barrier) {
    __syncwarp();
    if (kArrivals == kWarpgroup || threadIdx.x % 32 == 0) ptx::mbarrier_arrive(barrier);
  }

  REPRO_DEVICE uint32_t empty() const { return ptx::shared_address(&control().empty[stage_]); }

  int stages_, stage_slots_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

template <class Params, class... More>
void launch_persistent(void (*kernel)(Params, More...), int warpgroups, bool overlapped, const Device& device,
                       Stream stream, const Params& p, const More&... more) {
  constexpr const char* kName = "a tensor-core convolution";
  allow_shared_bytes(kernel, kName, device.shared_bytes);
  const unsigned blocks = persistent_blocks(p, device);
  launch_kernel(kernel, kName, {blocks, warpgroups * kWarpgroup, shared_bytes(p), overlapped}, stream, p,
                more...);
}

}  // namespace repro::halo
