// The GEMM on the CPU, on the same schedule as the GPU kernels.
// Tiling: each step widens its two panels, and adds their product to the tile one row at a time.
// Bound: the vector units of a portable build, well below a tuned BLAS. Limits: none.
#include <algorithm>
#include <memory>
#include <vector>

#include "common/parallel.h"
#include "gemm/strategy.h"

namespace repro {
namespace {

// Widens `outer` by `depth` elements to panel[o * outer_step + k * k_step], reading along the denser axis.
template <class T>
void load_panel(const Lines& lines, int64_t batch, int64_t first, int64_t first_k, int outer, int depth,
                Accumulator<T>* panel, int outer_step, int k_step) {
  const T* data = static_cast<const T*>(lines.data) + batch * lines.batch_stride +
                  first * lines.outer_stride + first_k * lines.k_stride;
  CopyAxis slow{outer, lines.outer_stride, outer_step}, fast{depth, lines.k_stride, k_step};
  if (depth == 1 || (outer > 1 && slow.src_stride < fast.src_stride)) std::swap(slow, fast);
  for (int64_t i = 0; i < slow.size; ++i) {
    for (int64_t j = 0; j < fast.size; ++j) {
      panel[i * slow.dst_stride + j * fast.dst_stride] =
          widen(data[i * slow.src_stride + j * fast.src_stride]);
    }
  }
}

// sums (rows x cols) += a (rows x depth) * b (depth x cols), all dense.
template <class Sum>
void multiply_panels(const Sum* a, const Sum* b, Sum* sums, int rows, int cols, int depth) {
  constexpr int kStrip = 128 / sizeof(Sum);  // columns whose sums stay in registers
  const auto strip = [&](auto width, int row, int col) {
    constexpr int kWidth = decltype(width)::value;
    Sum partial[kWidth] = {};
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 32
      for (int j = 0; j < kWidth; ++j) partial[j] += a[row * depth + k] * b[k * cols + col + j];
    }
    for (int j = 0; j < width; ++j) sums[row * cols + col + j] += partial[j];
  };
  for (int row = 0; row < rows; ++row) {
    int col = 0;
    for (; col + kStrip <= cols; col += kStrip) strip(std::integral_constant<int, kStrip>{}, row, col);
    for (; col + 4 <= cols; col += 4) strip(std::integral_constant<int, 4>{}, row, col);
    for (; col < cols; ++col) strip(std::integral_constant<int, 1>{}, row, col);
  }
}

template <class T>
void multiply_items(const GemmJob& job, int64_t begin, int64_t end) {
  const GemmParams& p = job.params;
  const Schedule& s = job.schedule;
  std::vector<Accumulator<T>> a(s.shape.m * s.shape.k), b(s.shape.k * s.shape.n), sums(s.area());
  for (int64_t item = begin; item < end; ++item) {
    const Work work = s.work(item);
    const int rows = static_cast<int>(std::clamp<int64_t>(p.m - work.tile.row, 0, s.shape.m));
    const int cols = static_cast<int>(std::min<int64_t>(s.shape.n, p.n - work.tile.col));
    std::fill_n(sums.begin(), rows * cols, 0);
    Step step = s.step(work.tile, work.first_step);
    for (int64_t index = work.first_step; index < work.end_step; ++index, s.advance(step)) {
      const int depth = static_cast<int>(std::min<int64_t>(s.shape.k, p.k - step.k));
      load_panel<T>(lines_of_a(p), step.batch, work.tile.row, step.k, rows, depth, a.data(), depth, 1);
      load_panel<T>(lines_of_b(p), step.batch, work.tile.col, step.k, cols, depth, b.data(), 1, cols);
      multiply_panels(a.data(), b.data(), sums.data(), rows, cols, depth);
    }
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) store_sum<T>(job, work, row, col, sums[row * cols + col]);
    }
  }
}

template <class T>
void multiply(const GemmJob& job) {
  const Schedule& s = job.schedule;
  const auto in_parallel = [&](int64_t first, int64_t count, int64_t steps) {
    const int64_t products =
        std::max<int64_t>(steps, 1) * s.area() * std::clamp<int64_t>(job.params.k, 1, s.shape.k);
    parallel_for(count, ceil_div(1 << 16, products),
                 [&](int64_t begin, int64_t end) { multiply_items<T>(job, first + begin, first + end); });
  };
  in_parallel(0, s.whole, s.steps);
  in_parallel(s.whole, s.parts(), s.split_steps);
  parallel_for(s.split_tiles * s.area(), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) finish<T>(job, static_cast<uint32_t>(i));
  });
}

}  // namespace

void run_on_cpu(const GemmStrategy& strategy) {
  const std::unique_ptr<char[]> workspace(new char[strategy.workspace()]);
  run_slabs(strategy, workspace.get(), copy_cpu, [](const GemmJob& job) {
    dispatch(job.params.dtype, [&](auto zero) { multiply<decltype(zero)>(job); });
  });
}

void gemm_cpu(const GemmParams& params) { run_on_cpu(choose_cpu_strategy(params)); }

}  // namespace repro
