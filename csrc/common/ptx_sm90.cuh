// Named wrappers for Hopper's barriers, bulk copies and clusters, and the stage ring built from them.
// Shared memory, barriers included, is named by its 32-bit address, from shared_address().
#pragma once

#include <cuda.h>

#include <cstdint>

#include "common/ptx_sm80.cuh"

namespace repro::ptx {

// ---- Warps and blocks

// True in one lane of a converged warp. Unlike a test of the lane, it lets the compiler use uniform
// registers.
REPRO_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// This thread's warp in a 1-D block, as a value that the compiler knows to be uniform.
REPRO_DEVICE int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

// A whole warpgroup sets its registers per thread: a multiple of 8 from 24 to 256.
template <int kRegisters>
REPRO_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
REPRO_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Clusters

REPRO_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// All threads of the cluster. A block must not exit while another may still signal its barriers.
REPRO_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same shared address in block `rank` of the cluster.
REPRO_DEVICE uint32_t cluster_address(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// ---- mbarriers: 8 bytes each

REPRO_DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// After the inits, and before the __syncthreads() or cluster_sync() that publishes them.
REPRO_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

REPRO_DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier of block `rank`, which may be this block.
REPRO_DEVICE void mbarrier_arrive_cluster(uint32_t barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(barrier, rank))
               : "memory");
}

// Arrives, and makes the phase wait for `bytes` more of bulk copies.
REPRO_DEVICE void mbarrier_arrive_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits until the phase of this parity is complete. On a fresh barrier, parity 1 passes at once.
REPRO_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred p;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@!p bra retry;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// One role's position in a ring of stages, each with a full and an empty barrier. Every role keeps its own
// copy.
//   producer: wait_empty(); fill `stage`, arriving at full(); advance();
//   consumer: wait_full();  read `stage`, then arrive at empty(); advance();
template <int kStages>
struct StageRing {
  static constexpr int kBytes = 16 * kStages;  // of shared memory at `barriers`, aligned to 8

  uint32_t barriers;
  int stage = 0;
  uint32_t phase = 0;

  // One thread calls this; then the block, or the cluster, synchronises.
  REPRO_DEVICE void init(int full_arrivals, int empty_arrivals) const {
    for (int s = 0; s < kStages; ++s) {
      mbarrier_init(full(s), full_arrivals);
      mbarrier_init(empty(s), empty_arrivals);
    }
    fence_mbarrier_init();
  }

  REPRO_DEVICE uint32_t full(int s) const { return barriers + 8 * s; }
  REPRO_DEVICE uint32_t empty(int s) const { return barriers + 8 * (kStages + s); }
  REPRO_DEVICE uint32_t full() const { return full(stage); }
  REPRO_DEVICE uint32_t empty() const { return empty(stage); }
  REPRO_DEVICE void wait_full() const { mbarrier_wait(full(), phase); }
  REPRO_DEVICE void wait_empty() const { mbarrier_wait(empty(), phase ^ 1); }

  REPRO_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// ---- Bulk copies, issued by one thread. Addresses and sizes are multiples of 16; a tensor box's address, of
// 128.

// Each thread that wrote shared memory with ordinary stores calls this before the barrier after which wgmma
// or a bulk store reads it.
REPRO_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

REPRO_DEVICE void bulk_load(uint32_t target, const void* source, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// One box of a tensor map of rank 3 or 5, at coordinates given innermost first. Outside the tensor it gives
// zeros, which count as bytes.
REPRO_DEVICE void tensor_load(uint32_t target, const CUtensorMap& map, const int (&c)[3], uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5}], "
      "[%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(c[0]), "r"(c[1]), "r"(c[2])
      : "memory");
}

REPRO_DEVICE void tensor_load(uint32_t target, const CUtensorMap& map, const int (&c)[5], uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%3,%4,%5,%6,%7}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4])
      : "memory");
}

// Writes `target` and signals `barrier` in each block whose rank's bit is set in `blocks`.
REPRO_DEVICE void tensor_load_multicast(uint32_t target, const CUtensorMap& map, const int (&c)[3],
                                        uint32_t barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%4,%5,%6}], [%2], %3;" ::"r"(target),
      "l"(&map), "r"(barrier), "h"(blocks), "r"(c[0]), "r"(c[1]), "r"(c[2])
      : "memory");
}

REPRO_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Adds to two floats in global memory, without waiting for them.
REPRO_DEVICE void add_to_global(float2* target, float2 pair) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(pair.x), "f"(pair.y));
}

// The inverse of ldmatrix(), for 2 or 4 matrices.
template <bool kTranspose = false, int kCount>
REPRO_DEVICE void stmatrix(uint32_t row, const uint32_t (&r)[kCount]) {
  static_assert(kCount == 2 || kCount == 4, "stmatrix stores 2 or 4 matrices");
#define REPRO_STMATRIX(trans)                                                                              \
  if constexpr (kCount == 4) {                                                                             \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),      \
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])                                                \
                 : "memory");                                                                              \
  } else {                                                                                                 \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" trans ".shared.b16 [%0], {%1,%2};" ::"r"(row), "r"(r[0]), \
                 "r"(r[1])                                                                                 \
                 : "memory");                                                                              \
  }
  if constexpr (kTranspose) {
    REPRO_STMATRIX(".trans")
  } else {
    REPRO_STMATRIX("")
  }
#undef REPRO_STMATRIX
}

}  // namespace repro::ptx
