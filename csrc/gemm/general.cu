// Any product on any GPU, without tensor cores: true float32, float64, and every dtype before sm_80.
// Tiling: 128 x 128 x 8 (64 x 64 x 8 for float64), double-buffered; a thread keeps 8 x 8 (4 x 4) sums.
// Bound: fused multiply-adds. Limits: none.
#include "common/cuda_check.h"
#include "gemm/strategy.h"

namespace repro {
namespace {

constexpr int kThreads = 256, kDepth = 8;

template <class T>
struct Shape {
  using Sum = Accumulator<T>;
  static constexpr int kRun = 16 / sizeof(Sum);  // a thread has two such runs of rows, and two of columns
  static constexpr int kSide = 32 * kRun;
  using Panel = Sum[kDepth][kSide + kRun];
  struct alignas(16) Run {
    Sum values[kRun];
  };
};

// One thread's share of an operand's panels. Neighbouring threads read along the denser axis.
template <class T>
class PanelLoader {
  static constexpr int kSide = Shape<T>::kSide, kCount = kSide * kDepth / kThreads, kApart = kSide / kCount;

 public:
  __device__ PanelLoader(const Lines& lines, int64_t first) : lines_(lines) {
    const bool along_k = lines.k_stride <= lines.outer_stride;
    k_ = along_k ? threadIdx.x % kDepth : threadIdx.x / kApart;
    outer_ = along_k ? threadIdx.x / kDepth : threadIdx.x % kApart;
    left_ = static_cast<int>(lesser<int64_t>(lines.outer - first, kSide)) - outer_;
    data_ = static_cast<const T*>(lines.data) + (first + outer_) * lines.outer_stride + k_ * lines.k_stride;
  }

  __device__ void fetch(const Step& step, int64_t depth) {
    const T* data = data_ + step.batch * lines_.batch_stride + step.k * lines_.k_stride;
    const int left = step.k + k_ < depth ? left_ : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values_[i] = i * kApart < left ? data[i * kApart * lines_.outer_stride] : T{};
  }

  __device__ void put(typename Shape<T>::Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) panel[k_][outer_ + i * kApart] = widen(values_[i]);
  }

 private:
  const Lines lines_;
  const T* data_;
  int k_, outer_, left_;
  T values_[kCount];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) gemm_general(const __grid_constant__ GemmJob job) {
  using Run = typename Shape<T>::Run;
  constexpr int kRun = Shape<T>::kRun, kSide = Shape<T>::kSide, kHalf = kSide / 2;
  __shared__ alignas(16) typename Shape<T>::Panel panels[2][2];
  const Schedule& s = job.schedule;
  const int64_t item = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (item >= s.items()) return;
  const Work work = s.work(item);
  const int row = threadIdx.x / 16 * kRun, col = threadIdx.x % 16 * kRun;

  PanelLoader<T> a(lines_of_a(job.params), work.tile.row), b(lines_of_b(job.params), work.tile.col);
  Step step = s.step(work.tile, work.first_step);
  const auto fetch = [&] {
    a.fetch(step, job.params.k);
    b.fetch(step, job.params.k);
    s.advance(step);
  };
  Accumulator<T> sums[2 * kRun][2 * kRun] = {};
  if (work.first_step < work.end_step) fetch();
  for (int64_t left = work.end_step - work.first_step; left > 0; --left) {
    auto& [a_panel, b_panel] = panels[left & 1];
    a.put(a_panel);
    b.put(b_panel);
    __syncthreads();
    if (left > 1) fetch();
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const Run x[2] = {reinterpret_cast<Run&>(a_panel[k][row]),
                        reinterpret_cast<Run&>(a_panel[k][row + kHalf])};
      const Run y[2] = {reinterpret_cast<Run&>(b_panel[k][col]),
                        reinterpret_cast<Run&>(b_panel[k][col + kHalf])};
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kRun; ++j)
          sums[i][j] += x[i / kRun].values[i % kRun] * y[j / kRun].values[j % kRun];
      }
    }
  }

  // The sums leave through shared memory, 16 rows at a time, so that a warp writes neighbouring elements.
  auto* staged = reinterpret_cast<Accumulator<T>(*)[kSide]>(panels);
#pragma unroll
  for (int i = 0; i < 2 * kRun; ++i) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 2 * kRun; ++j) staged[row / kRun][col + j / kRun * kHalf + j % kRun] = sums[i][j];
    __syncthreads();
#pragma unroll 1
    for (int line = threadIdx.x / kSide; line < 16; line += kThreads / kSide) {
      const int x = threadIdx.x % kSide;
      store_sum<T>(job, work, line * kRun + i / kRun * kHalf + i % kRun, x, staged[line][x]);
    }
  }
}

}  // namespace

void launch_general(const GemmJob& job, Stream stream) {
  const dim3 grid = grid_of(job.schedule.items());
  dispatch(job.params.dtype,
           [&](auto zero) { gemm_general<decltype(zero)><<<grid, kThreads, 0, stream>>>(job); });
  check_launch("gemm_general");
}

}  // namespace repro
