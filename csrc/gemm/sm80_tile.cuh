// The mma.sync tile: 8 warps of 64 x 64, fed by cp.async in steps of 64 bytes of k.
// It includes no toolkit header, so that NVRTC 11.2 compiles it.
#pragma once

#include "common/ptx_sm80.cuh"

namespace repro {
namespace sm80 {

constexpr int kThreads = 256;
constexpr int kStepBytes = 64;

// One operand's share of a stage: kOuter rows of a or columns of b. Its lines run along k, or else along
// that axis; their 16-byte chunks are swizzled so that ldmatrix meets no bank conflict.
template <class Mma, int kOuter, bool kAlongK>
struct Panel {
  static constexpr int kElement = sizeof(typename Mma::Bits), kDepth = kStepBytes / kElement;
  static constexpr int kBytes = kOuter * kStepBytes;
  static constexpr int kLineChunks = (kAlongK ? kStepBytes : kOuter * kElement) / 16;
  static constexpr int kLinesAtOnce = kThreads / kLineChunks, kRounds = kBytes / 16 / kThreads;
  static_assert(kAlongK || kElement == 2, "ldmatrix transposes only 16-bit elements");

  static REPRO_DEVICE unsigned offset(unsigned line, unsigned chunk) {
    return (line * kLineChunks + (chunk ^ (kAlongK ? line / 2 % 4 : line % 8))) * 16;
  }

  // Copies the panel whose first element is at `source`, with zeros past `outer` and `depth` elements.
  static REPRO_DEVICE void load(unsigned panel, const char* source, long long pitch_bytes, int outer,
                                int depth) {
    const int line = threadIdx.x / kLineChunks, chunk = threadIdx.x % kLineChunks;
    const int bytes = min(max((kAlongK ? depth : outer) * kElement - 16 * chunk, 0), 16);
    source += line * pitch_bytes + 16 * chunk;
#pragma unroll
    for (int i = 0; i < kRounds; ++i, source += kLinesAtOnce * pitch_bytes) {
      const bool exists = line + i * kLinesAtOnce < (kAlongK ? outer : depth);
      ptx::cp_async(panel + offset(line, chunk) + i * kThreads * 16, source, exists ? bytes : 0);
    }
  }

  // 16 rows or columns from `first` on, by one half of the step: four 8 x 8 matrices, in the order that
  // mma() takes for a, or for two b's side by side.
  template <bool kIsA>
  static REPRO_DEVICE void read(unsigned (&r)[4], unsigned panel, unsigned first, unsigned half) {
    const unsigned lane = threadIdx.x % 32, low = lane / 8 % 2, high = lane / 16;
    const unsigned outer = first + 8 * (kIsA ? low : high), k = 2 * half + (kIsA ? high : low);
    ptx::ldmatrix<!kAlongK>(
        r, panel + (kAlongK ? offset(outer + lane % 8, k) : offset(8 * k + lane % 8, outer / 8)));
    if constexpr (kElement == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) r[i] = ptx::round_tf32(r[i]);
    }
  }
};

template <class Mma, int kM, int kN, bool kAlongKA, bool kAlongKB, int kStages = 3>
struct MmaTile {
  using A = Panel<Mma, kM, kAlongKA>;
  using B = Panel<Mma, kN, kAlongKB>;
  static constexpr int kRows = kM, kCols = kN, kDepth = A::kDepth;
  static constexpr int kStageBytes = A::kBytes + B::kBytes, kSharedBytes = kStages * kStageBytes;
  static_assert(kM * kN == 64 * 64 * kThreads / 32, "a warp has 64 x 64 sums");

  // sums[i][j] is mma()'s d for the rows from warp_row() + 16 i and the columns from warp_col() + 8 j.
  float sums[4][8][4] = {};

  static REPRO_DEVICE unsigned warp_row() { return threadIdx.x / 32 % (kM / 64) * 64; }
  static REPRO_DEVICE unsigned warp_col() { return threadIdx.x / 32 / (kM / 64) * 64; }

  // load_next(a_panel, b_panel) starts the copies of the next step; it is called `steps` times.
  template <class Load>
  REPRO_DEVICE void multiply(unsigned shared, int steps, Load load_next) {
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) {
      if (i < steps) load_next(shared + i * kStageBytes, shared + i * kStageBytes + A::kBytes);
      ptx::cp_async_commit();
    }
    unsigned stage = shared, spare = shared + (kStages - 1) * kStageBytes;
    Fragments first, second;
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
    first.read(stage, 0);
#pragma unroll 1
    for (; steps > 0; --steps) {
      second.read(stage, 1);
      if (steps >= kStages) load_next(spare, spare + A::kBytes);
      ptx::cp_async_commit();
      accumulate(first);
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();
      spare = stage;
      stage = stage == shared + (kStages - 1) * kStageBytes ? shared : stage + kStageBytes;
      first.read(stage, 0);
      accumulate(second);
    }
  }

  // Calls visit(row, col, sum, next column's sum) for each pair that this thread holds.
  template <class Visit>
  REPRO_DEVICE void for_each_pair(Visit visit) const {
    const int row = warp_row() + threadIdx.x % 32 / 4, col = warp_col() + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        visit(row + 8 * i, col + 8 * j, sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]);
    }
  }

 private:
  struct Fragments {
    unsigned a[4][4], b[4][4];

    REPRO_DEVICE void read(unsigned stage, int half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        A::template read<true>(a[i], stage, warp_row() + 16 * i, half);
        B::template read<false>(b[i], stage + A::kBytes, warp_col() + 16 * i, half);
      }
    }
  };

  // To and fro, so that each instruction shares an operand with the one before.
  REPRO_DEVICE void accumulate(const Fragments& f) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int turn = 0; turn < 4; ++turn) {
        const int i = j % 2 ? 3 - turn : turn;
        ptx::mma<Mma>(sums[i][j], f.a[i], f.b[j / 2][j % 2 * 2], f.b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
};

}  // namespace sm80
}  // namespace repro
