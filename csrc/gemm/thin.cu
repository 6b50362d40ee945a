// Products with too few rows or columns to fill a tile: a matrix times a vector, a dot, a batch of tiny ones.
// Tiling: 1 to 32 neighbouring threads share one element of the result.
// Bound: reading the larger operand. Limits: none.
#include "common/cuda_check.h"
#include "gemm/strategy.h"

namespace repro {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) gemm_thin(const __grid_constant__ GemmJob job) {
  const GemmParams& p = job.params;
  const Schedule& s = job.schedule;
  const int lanes = s.shape.k / kThinItems, lane = threadIdx.x & (lanes - 1);
  const int64_t thread = (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
  const int64_t item = thread >> (__ffs(lanes) - 1);
  // Threads past the end repeat the last item, as the shuffles need whole warps.
  const Work work = s.work(lesser(item, s.items() - 1));
  const int64_t a_step = lanes * p.a.col_stride, b_step = lanes * p.b.row_stride;

  Accumulator<T> sum = 0;
  Step step = s.step(work.tile, work.first_step);
  for (int64_t index = work.first_step; index < work.end_step; ++index, s.advance(step)) {
    const T* a = address<T>(p.a, step.batch, work.tile.row, step.k + lane);
    const T* b = address<T>(p.b, step.batch, step.k + lane, work.tile.col);
    const int left = static_cast<int>(lesser<int64_t>(p.k - step.k, s.shape.k)) - lane;
    T from_a[kThinItems] = {}, from_b[kThinItems] = {};
#pragma unroll
    for (int i = 0; i < kThinItems; ++i, a += a_step, b += b_step) {
      if (i * lanes < left) from_a[i] = *a, from_b[i] = *b;
    }
    Accumulator<T> partial = 0;
#pragma unroll
    for (int i = 0; i < kThinItems; ++i) partial += widen(from_a[i]) * widen(from_b[i]);
    sum += partial;
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (lane == 0 && item < s.items()) store_sum<T>(job, work, 0, 0, sum);
}

}  // namespace

void launch_thin(const GemmJob& job, Stream stream) {
  const dim3 grid = grid_of(ceil_div(job.schedule.items() * (job.schedule.shape.k / kThinItems), kThreads));
  dispatch(job.params.dtype,
           [&](auto zero) { gemm_thin<decltype(zero)><<<grid, kThreads, 0, stream>>>(job); });
  check_launch("gemm_thin");
}

}  // namespace repro
