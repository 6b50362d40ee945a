// Chooses the kernel and the tile for a product.
#include <algorithm>

#include "common/constants.h"
#include "gemm/strategy.h"

namespace repro {
namespace {

// The stride of an axis of one element means nothing, so it becomes whatever suits the tensor cores.
void settle_strides(int64_t outer, int64_t k, int64_t& outer_stride, int64_t& k_stride) {
  if (outer == 1) outer_stride = k_stride == 1 || k == 1 ? round_up(k, 8) : 1;
  if (k == 1) k_stride = outer_stride == 1 ? round_up(outer, 8) : 1;
}

// Kernels write along rows, so a column-major result is computed as its transpose.
GemmParams normalised(GemmParams p) {
  if (p.m > 1 && p.n > 1 && p.out.row_stride < p.out.col_stride) {
    p = {p.dtype,
         p.tf32,
         p.batch,
         p.n,
         p.m,
         p.k,
         transposed(p.b),
         transposed(p.a),
         transposed(p.bias),
         transposed(p.out),
         p.sum_batch};
  }
  if (p.batch == 1) p.a.batch_stride = p.b.batch_stride = 0, p.sum_batch = false;
  if (p.sum_batch) p.out.batch_stride = p.bias.batch_stride = 0;
  settle_strides(p.m, p.k, p.a.row_stride, p.a.col_stride);
  settle_strides(p.n, p.k, p.b.col_stride, p.b.row_stride);
  return p;
}

bool needs_pieces(const GemmParams& p) { return p.dtype == DType::kF32 && !p.tf32; }

// Why tensor cores do not take this product, or null.
const char* tensor_core_refusal(const GemmParams& p, const Device& device) {
  if (device.tier == Tier::kGeneral) return "this GPU or build has no tensor-core kernels";
  if (p.dtype == DType::kF64) return "it is in float64";
  if (needs_pieces(p) && device.tier != Tier::kSm90)
    return "it is in float32 with TF32 off, which only Hopper's kernel takes";
  // With few rows, cutting b takes longer than the product. With few terms, a plain sum is the more accurate.
  if (needs_pieces(p) && (p.m < kPiecesTile.m || std::min(p.n, p.k) < kPiecesTile.k))
    return "it is in float32 with TF32 off, and too narrow to gain";
  if (p.bias.data && p.bias.row_stride != 0 && p.bias.col_stride != 0) return "the bias is a whole matrix";
  if (p.k < 8 || p.batch == 0 || p.m * p.n < 256) return "the matrices are too small";
  // Repacking triples the traffic of a product that only streams its larger operand.
  const bool streams = std::min(p.m, p.n) <= 2;
  if (streams && (p.dtype == DType::kF32 || !is_aligned(p.m > p.n ? lines_of_a(p) : lines_of_b(p), p))) {
    return "it has one or two rows or columns, and its larger operand would have to be repacked";
  }
  return nullptr;
}

Tiling thin_tiling(const GemmParams& p, const Device& device) {
  // Threads share an element's sum where that makes them read the larger operand side by side.
  const Lines large = p.m >= p.n ? lines_of_a(p) : lines_of_b(p);
  int lanes = 1;
  if (large.k_stride <= large.outer_stride || large.outer < 8) {
    while (lanes < 32 && lanes * kThinItems < p.k) lanes *= 2;
  }
  const Constants& c = constants();
  return {{1, 1, lanes * kThinItems},
          static_cast<int64_t>(device.multiprocessors * c.gemm_thin_threads) / lanes,
          c.gemm_thin_split,
          c.gemm_thin_parts};
}

Tiling sm90_tiling(const GemmParams& p, const Device& device) {
  const Constants& c = constants();
  Tiling best{};
  double least = 0;
  for (const int width : {256, 192, 128}) {
    for (const int cluster : {2, 1}) {
      if (cluster == 2 && (p.m <= 128 || device.multiprocessors < 2)) continue;
      const Tiling tiling{{128 * cluster, width, 128 / size_of(p.dtype)},
                          device.multiprocessors / cluster,
                          c.gemm_sm90_split * 256 / width,
                          c.gemm_sm90_parts};
      // Narrow tiles and lone blocks load more for each product.
      const double step = (width / 256.0 + (256 - width) / 128.0 * c.gemm_narrow_extra) *
                          (cluster == 2 ? 1 : 1 + c.gemm_lone_extra);
      const double time = (duration(make_schedule(p, tiling, false), tiling) + c.gemm_start) * step;
      if (least == 0 || time < least) best = tiling, least = time;
    }
  }
  return best;
}

}  // namespace

bool is_aligned(const Lines& lines, const GemmParams& p) {
  const int64_t bytes = size_of(p.dtype), pitch = lines.pitch() * bytes, batch = lines.batch_stride * bytes;
  // TF32 instructions cannot transpose an operand.
  if (!lines.along_k() && (lines.outer_stride != 1 || p.dtype == DType::kF32)) return false;
  const bool disjoint = lines.pitch() >= (lines.along_k() ? p.k : lines.outer);
  return disjoint && (reinterpret_cast<uintptr_t>(lines.data) | pitch | batch) % 16 == 0 &&
         std::max(pitch, batch) < int64_t{1} << 40;
}

GemmStrategy choose_strategy(const GemmParams& params, const Device& device, const SlabLimits& limits) {
  GemmStrategy s{normalised(params), GemmKernel::kThin};
  const GemmParams& p = s.params;
  if (s.empty()) return s;
  const Constants& c = constants();
  const bool tensor_cores = !tensor_core_refusal(p, device);
  if (tensor_cores && needs_pieces(p)) {
    s.kernel = GemmKernel::kPiecesSm90;
    s.tiling = {kPiecesTile, device.multiprocessors, c.gemm_pieces_split, c.gemm_pieces_parts};
  } else if (tensor_cores) {
    s.kernel = device.tier == Tier::kSm90 ? GemmKernel::kSm90 : GemmKernel::kSm80;
    const TileShape sm80 = p.dtype == DType::kF32 ? TileShape{256, 128, 16} : TileShape{128, 256, 32};
    s.tiling = s.kernel == GemmKernel::kSm90
                   ? sm90_tiling(p, device)
                   : Tiling{sm80, device.multiprocessors, c.gemm_sm80_split, c.gemm_sm80_parts};
  } else if (std::min(p.m, p.n) <= 4 || p.m * p.n <= 1024) {
    s.tiling = thin_tiling(p, device);
  } else {
    s.kernel = GemmKernel::kGeneral;
    const int side = p.dtype == DType::kF64 ? 64 : 128;
    s.tiling = {{side, side, 8}, 2 * device.multiprocessors, c.gemm_general_split, c.gemm_general_parts};
  }
  cut_into_slabs(s, limits);
  return s;
}

GemmStrategy choose_cpu_strategy(const GemmParams& params) {
  GemmStrategy s{normalised(params), GemmKernel::kCpu};
  if (s.empty()) return s;
  const auto side = [](int64_t extent) { return extent <= 1 ? 1 : extent <= 16 ? 16 : 128; };
  // A fixed number of workers, so that the result does not depend on the number of threads.
  s.tiling = {{side(s.params.m), side(s.params.n), 256}, 16, 4, 1};
  cut_into_slabs(s, {});
  return s;
}

GemmPlan plan_gemm(const GemmParams& params, const Device& device) {
  const GemmStrategy s = choose_strategy(params, device);
  const bool packs = s.a_bytes + s.b_bytes > 0;
  switch (s.kernel) {
    case GemmKernel::kSm90:
      return {packs ? "gemm_sm90_repacked" : "gemm_sm90", s.workspace()};
    case GemmKernel::kPiecesSm90:
      return {"gemm_pieces_sm90", s.workspace()};
    case GemmKernel::kSm80:
      return {packs ? "gemm_sm80_repacked" : "gemm_sm80", s.workspace()};
    default:
      return {s.kernel == GemmKernel::kThin ? "gemm_general_thin" : "gemm_general", s.workspace(),
              tensor_core_refusal(s.params, device)};
  }
}

}  // namespace repro
