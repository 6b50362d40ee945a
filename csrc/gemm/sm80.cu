// The mma.sync GEMM, for float16, bfloat16 and TF32 on sm_80 and everything later.
// Tiling: 128 x 256 x 32 for halves and 256 x 128 x 16 for TF32, in three stages (sm80_tile.cuh).
// Bound: the tensor cores' synchronous rate.
// Limits: aligned operands and extents up to 2^30, which slabs.cpp sees to.
#include "common/cuda_check.h"
#include "gemm/sm80_tile.cuh"
#include "gemm/strategy.h"

namespace repro::sm80 {
namespace {

template <class T, bool kAlongKA, bool kAlongKB>
using TileFor = std::conditional_t<
    std::is_same_v<T, float>, MmaTile<ptx::TF32, 256, 128, true, true>,
    MmaTile<std::conditional_t<std::is_same_v<T, Half>, ptx::F16, ptx::BF16>, 128, 256, kAlongKA, kAlongKB>>;

// One operand's panels for one tile.
template <class T, class Panel, bool kAlongK>
struct Source {
  const Lines lines;
  const T* data;
  int outer;

  REPRO_DEVICE Source(const Lines& lines, int64_t first)
      : lines(lines),
        data(static_cast<const T*>(lines.data) + first * lines.outer_stride),
        outer(static_cast<int>(lesser<int64_t>(lines.outer - first, 256))) {}

  REPRO_DEVICE void load(unsigned panel, const Step& step, int depth) const {
    const T* source = data + step.batch * lines.batch_stride + (kAlongK ? step.k : step.k * lines.k_stride);
    const int64_t pitch = kAlongK ? lines.outer_stride : lines.k_stride;
    Panel::load(panel, reinterpret_cast<const char*>(source), pitch * sizeof(T), outer, depth);
  }
};

// A warp's sums pass through shared memory, so that it writes whole rows of 64.
template <class T, class Mma>
REPRO_DEVICE void store_tile(const GemmJob& job, const Work& work, const Mma& tile, float* shared) {
  constexpr int kPitch = 64 + 8;
  const GemmParams& p = job.params;
  const int lane = threadIdx.x % 32, col = Mma::warp_col() + 2 * lane;
  float* staged = shared + threadIdx.x / 32 * 16 * kPitch;
  struct alignas(2 * sizeof(T)) Pair {
    T low, high;
  };
  T* out = address<T>(p.out, work.tile.batch, work.tile.row, work.tile.col + col);
  const bool in_pairs = work.part < 0 && !p.bias.data && p.out.col_stride == 1 &&
                        work.tile.col + col + 1 < p.n &&
                        (reinterpret_cast<uintptr_t>(out) | p.out.row_stride * sizeof(T)) % sizeof(Pair) == 0;
#pragma unroll 1
  for (int part = 0; part < 4; ++part) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i != part) continue;
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        const float* pair = tile.sums[i][j / 2] + j % 2 * 2;
        reinterpret_cast<float2*>(staged + (lane / 4 + j % 2 * 8) * kPitch + j / 2 * 8)[lane % 4] = {pair[0],
                                                                                                     pair[1]};
      }
    }
    __syncwarp();
    const int first = Mma::warp_row() + 16 * part;
    const int rows = static_cast<int>(lesser<int64_t>(p.m - work.tile.row - first, 16));
#pragma unroll 2
    for (int i = 0; i < rows; ++i) {
      const float2 pair = reinterpret_cast<const float2*>(staged + i * kPitch)[lane];
      if (in_pairs) {
        *reinterpret_cast<Pair*>(out + (first + i) * p.out.row_stride) = {round_to<T>(pair.x),
                                                                          round_to<T>(pair.y)};
      } else {
        store_sum<T>(job, work, first + i, col, pair.x);
        store_sum<T>(job, work, first + i, col + 1, pair.y);
      }
    }
  }
}

template <class T, bool kAlongKA, bool kAlongKB>
__global__ void __launch_bounds__(kThreads, 1) gemm_sm80(const __grid_constant__ GemmJob job) {
  using Mma = TileFor<T, kAlongKA, kAlongKB>;
  extern __shared__ __align__(128) float shared[];
  const GemmParams& p = job.params;
  const Schedule& s = job.schedule;
  const int64_t item = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (item >= s.items()) return;
  const Work work = s.work(item);
  const Source<T, typename Mma::A, kAlongKA> a(lines_of_a(p), work.tile.row);
  const Source<T, typename Mma::B, kAlongKB> b(lines_of_b(p), work.tile.col);
  Step step = s.step(work.tile, work.first_step);
  Mma tile;
  tile.multiply(ptx::shared_address(shared), static_cast<int>(work.end_step - work.first_step),
                [&](unsigned a_panel, unsigned b_panel) {
                  const int depth = lesser(static_cast<int>(p.k - step.k), +Mma::kDepth);
                  a.load(a_panel, step, depth);
                  b.load(b_panel, step, depth);
                  s.advance(step);
                });
  store_tile<T>(job, work, tile, shared);
}

template <class T>
void launch_type(const GemmJob& job, Stream stream) {
  const bool a = lines_of_a(job.params).along_k(), b = lines_of_b(job.params).along_k();
  auto kernel = gemm_sm80<T, true, true>;
  if constexpr (sizeof(T) == 2) {
    if (!a) kernel = b ? gemm_sm80<T, false, true> : gemm_sm80<T, false, false>;
    if (a && !b) kernel = gemm_sm80<T, true, false>;
  }
  constexpr int kBytes = TileFor<T, true, true>::kSharedBytes;
  allow_shared_bytes(kernel, "gemm_sm80", kBytes);
  kernel<<<grid_of(job.schedule.items()), kThreads, kBytes, stream>>>(job);
  check_launch("gemm_sm80");
}

}  // namespace
}  // namespace repro::sm80

void repro::launch_sm80(const GemmJob& job, Stream stream) {
  dispatch(job.params.dtype, [&](auto zero) {
    if constexpr (sizeof(zero) < 8) sm80::launch_type<decltype(zero)>(job, stream);
  });
}
