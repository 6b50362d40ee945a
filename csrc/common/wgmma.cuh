// Hopper's warpgroup matrix multiply, and the descriptors of its shared-memory operands. Needs sm_90a.
#pragma once

#include <type_traits>

#include "common/ptx_sm90.cuh"

namespace repro::ptx {

// Rows of 128 bytes, swizzled as TMA does it, in a tile aligned to 8 rows. A row runs along K. In a
// transposed operand it runs along M or N instead, and the next 128 bytes of M or N lie `mn_step` bytes away.
// The low bits count 16 bytes, so `descriptor + bytes / 16` describes the same layout further on.
REPRO_DEVICE uint64_t swizzled_descriptor(uint32_t address, uint32_t mn_step) {
  const uint32_t low = (address & 0x3ffff) >> 4 | mn_step >> 4 << 16;
  const uint32_t high = 8 * 128 >> 4 | 1 << 30;  // between groups of 8 rows, and the swizzle
  return uint64_t{high} << 32 | low;
}

// Where that swizzle puts the byte at `offset` in such a tile.
REPRO_DEVICE uint32_t swizzle(uint32_t offset) { return offset ^ (offset >> 3 & (128 - 16)); }

// Before the first wgmma, and whenever other instructions have touched its registers.
REPRO_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

REPRO_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
REPRO_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// After the wgmma_wait() that finishes `d`: keeps the compiler from moving reads of it above that wait.
template <int kCount>
REPRO_DEVICE void pin_registers(float (&d)[kCount]) {
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

namespace detail {

// Inline PTX numbers its operands, so each N lists its accumulators and the five numbers that follow them.
// clang-format off
#define REPRO_NAMES_8 "%0,%1,%2,%3"
#define REPRO_NAMES_16 REPRO_NAMES_8 ",%4,%5,%6,%7"
#define REPRO_NAMES_24 REPRO_NAMES_16 ",%8,%9,%10,%11"
#define REPRO_NAMES_32 REPRO_NAMES_24 ",%12,%13,%14,%15"
#define REPRO_NAMES_40 REPRO_NAMES_32 ",%16,%17,%18,%19"
#define REPRO_NAMES_48 REPRO_NAMES_40 ",%20,%21,%22,%23"
#define REPRO_NAMES_64 REPRO_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define REPRO_NAMES_72 REPRO_NAMES_64 ",%32,%33,%34,%35"
#define REPRO_NAMES_96 REPRO_NAMES_72 ",%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define REPRO_NAMES_128 REPRO_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define REPRO_NAMES_144 REPRO_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define REPRO_NAMES_192 REPRO_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87" ",%88,%89,%90,%91,%92,%93,%94,%95"
#define REPRO_NAMES_256 REPRO_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define REPRO_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define REPRO_D16(i) REPRO_D4(i), REPRO_D4(i + 4), REPRO_D4(i + 8), REPRO_D4(i + 12)
#define REPRO_D_8 REPRO_D4(0)
#define REPRO_D_16 REPRO_D_8, REPRO_D4(4)
#define REPRO_D_24 REPRO_D_16, REPRO_D4(8)
#define REPRO_D_32 REPRO_D_24, REPRO_D4(12)
#define REPRO_D_40 REPRO_D_32, REPRO_D4(16)
#define REPRO_D_48 REPRO_D_40, REPRO_D4(20)
#define REPRO_D_64 REPRO_D_48, REPRO_D4(24), REPRO_D4(28)
#define REPRO_D_72 REPRO_D_64, REPRO_D4(32)
#define REPRO_D_96 REPRO_D_72, REPRO_D4(36), REPRO_D4(40), REPRO_D4(44)
#define REPRO_D_128 REPRO_D_96, REPRO_D16(48)
#define REPRO_D_144 REPRO_D_128, REPRO_D4(64), REPRO_D4(68)
#define REPRO_D_192 REPRO_D_144, REPRO_D16(72), REPRO_D4(88), REPRO_D4(92)
#define REPRO_D_256 REPRO_D_192, REPRO_D16(96), REPRO_D16(112)

#define REPRO_WGMMA_ASM(N, types, accumulate, operands, transposes, ...)                         \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #accumulate ", 0;\n"                            \
               "wgmma.mma_async.sync.aligned.m64n" #N types " {" REPRO_NAMES_##N "}, " operands  \
               ", p, 1, 1" transposes ";}" : REPRO_D_##N : __VA_ARGS__)

#define REPRO_WGMMA_TYPES(N, accumulate, operands, transposes, ...)                 \
  if constexpr (std::is_same_v<T, F16>) {                                           \
    REPRO_WGMMA_ASM(N, "k16.f32.f16.f16", accumulate, operands, transposes, __VA_ARGS__);    \
  } else if constexpr (std::is_same_v<T, BF16>) {                                   \
    REPRO_WGMMA_ASM(N, "k16.f32.bf16.bf16", accumulate, operands, transposes, __VA_ARGS__);  \
  } else {                                                                          \
    REPRO_WGMMA_ASM(N, "k8.f32.tf32.tf32", accumulate, operands, "", __VA_ARGS__);  \
  }

#define REPRO_WGMMA(N, i0, i1, i2, i3, i4)                                                                  \
  template <class T, int kTransA, int kTransB>                                                              \
  REPRO_DEVICE void issue(float (&d)[N / 2], uint64_t a, uint64_t b, int accumulate) {                      \
    REPRO_WGMMA_TYPES(N, i0, "%" #i1 ", %" #i2, ", %" #i3 ", %" #i4,                                        \
                      "r"(accumulate), "l"(a), "l"(b), "n"(kTransA), "n"(kTransB))                          \
  }

REPRO_WGMMA(16, 8, 9, 10, 11, 12)
REPRO_WGMMA(24, 12, 13, 14, 15, 16)
REPRO_WGMMA(32, 16, 17, 18, 19, 20)
REPRO_WGMMA(40, 20, 21, 22, 23, 24)
REPRO_WGMMA(48, 24, 25, 26, 27, 28)
REPRO_WGMMA(64, 32, 33, 34, 35, 36)
REPRO_WGMMA(96, 48, 49, 50, 51, 52)
REPRO_WGMMA(128, 64, 65, 66, 67, 68)
REPRO_WGMMA(144, 72, 73, 74, 75, 76)
REPRO_WGMMA(192, 96, 97, 98, 99, 100)
REPRO_WGMMA(256, 128, 129, 130, 131, 132)
// clang-format on

}  // namespace detail

// d (64 x N) = a (64 x k) * b (k x N), plus d if `accumulate`; k spans 32 bytes. `a` and `b` are descriptors.
// A transposed operand is contiguous along M or N instead of K.
// Warp w of the warpgroup holds rows 16w to 16w + 15, and d[4j] to d[4j + 3] are mma()'s d for columns 8j to
// 8j + 7.
template <class T, int N, bool kTransA = false, bool kTransB = false>
REPRO_DEVICE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate = true) {
  static_assert(!std::is_same_v<T, TF32> || !(kTransA || kTransB), "TF32 operands cannot be transposed");
  detail::issue<T, kTransA, kTransB>(d, a, b, accumulate);
}

// The same for bfloat16 and N = 128, with `a` in registers as mma() takes it.
REPRO_DEVICE void wgmma_from_registers(float (&d)[64], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  REPRO_WGMMA_ASM(128, "k16.f32.bf16.bf16", 64, "{%65,%66,%67,%68}, %69", ", 0", "r"(int{accumulate}),
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

}  // namespace repro::ptx
