// The inside of a plan: the kernel, and the slabs in which a product is fed to it.
// Tensor-core kernels need aligned operands and 32-bit extents. Any other operand is repacked into the
// workspace, and any product that is too large for that or for those extents is cut into slabs.
#pragma once

#include <functional>

#include "gemm/plan.h"
#include "gemm/schedule.h"
#include "transpose/copy.h"

namespace repro {

enum class GemmKernel { kThin, kGeneral, kSm80, kSm90, kPiecesSm90, kCpu };

constexpr TileShape kPiecesTile{128, 128, 32};

constexpr int kThinItems = 8;  // products that a thread of the thin kernel has in flight

// An operand as `outer` lines along k, where outer is m for `a` and n for `b`.
struct Lines {
  void* data;
  int64_t outer, batch_stride, outer_stride, k_stride;

  REPRO_HD bool along_k() const { return k_stride == 1; }
  REPRO_HD int64_t pitch() const { return along_k() ? outer_stride : k_stride; }
};

REPRO_HD Lines lines_of_a(const GemmParams& p) {
  return {p.a.data, p.m, p.a.batch_stride, p.a.row_stride, p.a.col_stride};
}

REPRO_HD Lines lines_of_b(const GemmParams& p) {
  return {p.b.data, p.n, p.b.batch_stride, p.b.col_stride, p.b.row_stride};
}

struct Extents {
  int64_t batch, m, n, k;
};

// Tests lower these, to reach with small operands what only huge ones would.
struct SlabLimits {
  int64_t extent = int64_t{1} << 30;
  int64_t packed_bytes = 160'000'000;
};

struct GemmStrategy {
  GemmParams params;  // the caller's, transposed if `out` is column-major
  GemmKernel kernel;
  Tiling tiling;
  Extents slab;
  bool carries;  // the sum of an element spans several slabs
  // The workspace, in this order. An operand with no bytes is read in place.
  int64_t part_bytes, carry_bytes, a_bytes, b_bytes;

  bool empty() const { return params.m == 0 || params.n == 0 || (params.batch == 0 && !params.sum_batch); }
  int64_t workspace() const { return part_bytes + carry_bytes + a_bytes + b_bytes; }
};

// Picks the kernel and its tiling.
GemmStrategy choose_strategy(const GemmParams& params, const Device& device, const SlabLimits& limits = {});
GemmStrategy choose_cpu_strategy(const GemmParams& params);

// Whether a tensor-core kernel reads this operand in place.
bool is_aligned(const Lines& lines, const GemmParams& params);

// Given the kernel and its tiling, fills in the slabs and the workspace.
void cut_into_slabs(GemmStrategy& strategy, const SlabLimits& limits);

// Repacks and multiplies slab after slab.
void run_slabs(const GemmStrategy& strategy, void* workspace,
               const std::function<void(const CopyParams&)>& copy,
               const std::function<void(const GemmJob&)>& multiply);

// As in plan.h, for a caller that has chosen the strategy to learn its workspace.
void launch_gemm(const GemmStrategy& strategy, const Device& device, void* workspace, Stream stream);

// Follows any strategy, a GPU's too, on the CPU.
void run_on_cpu(const GemmStrategy& strategy);

// The GPU kernels. Each leaves the parts of split tiles to its caller.
void launch_thin(const GemmJob& job, Stream stream);
void launch_general(const GemmJob& job, Stream stream);
void launch_sm80(const GemmJob& job, Stream stream);
void launch_sm90(const GemmJob& job, const Device& device, Stream stream);
void launch_pieces_sm90(const GemmJob& job, const Device& device, Stream stream);

}  // namespace repro
