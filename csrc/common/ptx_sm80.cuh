// Named wrappers for the PTX of sm_80 and later. No header is included, so that NVRTC 11.2 compiles this.
// Shared memory is named by its 32-bit address, from shared_address().
#pragma once

#define REPRO_DEVICE __device__ __forceinline__

namespace repro {
namespace ptx {

// What the tensor cores multiply. `Bits` stores one element.
struct F16 {
  using Bits = unsigned short;
};
struct BF16 {
  using Bits = unsigned short;
};
struct TF32 {
  using Bits = unsigned;
};

REPRO_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// A named barrier, from 1 to 15, for `threads` in all: some wait at it, and the others only arrive.
REPRO_DEVICE void barrier_wait(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
REPRO_DEVICE void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Waits at a named barrier, and tells whether any of its threads passed true.
REPRO_DEVICE bool barrier_any(int name, int threads, bool value) {
  unsigned any;
  asm volatile("{.reg .pred p, q; setp.ne.b32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.b32 %0, 1, 0, q;}"
               : "=r"(any)
               : "r"(name), "r"(threads), "r"(static_cast<unsigned>(value))
               : "memory");
  return any;
}

// For an overlapped launch (cuda_check.h), and nothing before sm_90. The wait ends when the previous kernel's
// writes are visible.
REPRO_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

REPRO_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Copies kBytes (4, 8 or 16) to shared memory: the first `valid_bytes` from `source`, and zeros for the rest.
template <int kBytes = 16>
REPRO_DEVICE void cp_async(unsigned target, const void* source, int valid_bytes = kBytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source), "r"(valid_bytes),
                 "n"(kBytes)
                 : "memory");
  }
}

REPRO_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
REPRO_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads kCount (1, 2 or 4) matrices of 8 x 8 halves. Lane 8i + r gives the address of row r of matrix i. Lane
// l receives elements 2(l % 4) and 2(l % 4) + 1 of row l / 4 of each matrix, or of its transpose.
template <bool kTranspose = false, int kCount>
REPRO_DEVICE void ldmatrix(unsigned (&r)[kCount], unsigned row) {
  static_assert(kCount == 1 || kCount == 2 || kCount == 4, "ldmatrix loads 1, 2 or 4 matrices");
#define REPRO_LDMATRIX(trans)                                                             \
  if constexpr (kCount == 4) {                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                         \
                 : "r"(row)                                                               \
                 : "memory");                                                             \
  } else if constexpr (kCount == 2) {                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" trans ".shared.b16 {%0,%1}, [%2];"       \
                 : "=r"(r[0]), "=r"(r[1])                                                 \
                 : "r"(row)                                                               \
                 : "memory");                                                             \
  } else {                                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x1" trans ".shared.b16 {%0}, [%1];"          \
                 : "=r"(r[0])                                                             \
                 : "r"(row)                                                               \
                 : "memory");                                                             \
  }
  if constexpr (kTranspose) {
    REPRO_LDMATRIX(".trans")
  } else {
    REPRO_LDMATRIX("")
  }
#undef REPRO_LDMATRIX
}

// d (16 x 8) += a (16 x k) * b (k x 8), where k spans 32 bytes. With g = lane / 4 and t = lane % 4, a lane
// holds
//   d: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
//   a: word t of row g, word t of row g + 8, word t + 4 of row g, word t + 4 of row g + 8
//   b: words t and t + 4 of column g
template <class T>
REPRO_DEVICE void mma(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

#define REPRO_MMA(T, shape, type)                                                             \
  template <>                                                                                 \
  REPRO_DEVICE void mma<T>(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                      \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                 \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));             \
  }
REPRO_MMA(F16, "m16n8k16", "f16")
REPRO_MMA(BF16, "m16n8k16", "bf16")
REPRO_MMA(TF32, "m16n8k8", "tf32")
#undef REPRO_MMA

// Rounds two floats to nearest and packs them; `low` lands at the lower address.
template <class T>
REPRO_DEVICE unsigned pack(float low, float high);

template <>
REPRO_DEVICE unsigned pack<F16>(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <>
REPRO_DEVICE unsigned pack<BF16>(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds a float's bits to the nearest TF32. The tensor cores would truncate, which biases long sums toward
// zero.
REPRO_DEVICE unsigned round_tf32(unsigned bits) {
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
}

// Loads and stores of 1, 2 or 4 words at a shared address.
template <int kCount>
REPRO_DEVICE void load_shared(unsigned (&r)[kCount], unsigned address) {
  static_assert(kCount == 1 || kCount == 2 || kCount == 4, "an access is 1, 2 or 4 words");
  if constexpr (kCount == 4) {
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(r[0]), "=r"(r[1]) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(r[0]) : "r"(address) : "memory");
  }
}

REPRO_DEVICE unsigned short load_shared_half(unsigned address) {
  unsigned short bits;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(bits) : "r"(address) : "memory");
  return bits;
}

template <int kCount>
REPRO_DEVICE void store_shared(unsigned address, const unsigned (&r)[kCount]) {
  static_assert(kCount == 1 || kCount == 2 || kCount == 4, "an access is 1, 2 or 4 words");
  if constexpr (kCount == 4) {
    asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]),
                 "r"(r[3])
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(address), "r"(r[0]), "r"(r[1]) : "memory");
  } else {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(r[0]) : "memory");
  }
}

}  // namespace ptx
}  // namespace repro
