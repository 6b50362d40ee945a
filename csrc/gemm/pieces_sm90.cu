// The Hopper GEMM for float32 with TF32 off, as six products of bfloat16 pieces (common/pieces.h).
// Tiling: persistent blocks of 128 x 128, in steps of 32. b is cut into pieces beforehand, laid out as a
// stage holds it. a arrives as it is, and is cut in registers. Two warpgroups take turns at the tensor cores:
// while one multiplies, the other cuts, and adds its last step to its sums. That addition rounds to nearest,
// where the tensor cores would truncate. Bound: the tensor cores, at a sixth of their bfloat16 rate. Limits:
// `a` is aligned and contiguous along k, and extents are up to 2^30, which slabs.cpp sees to.
#include "common/cuda_check.h"
#include "common/pieces.h"
#include "common/tensor_map.h"
#include "gemm/sm90_epilogue.cuh"

namespace repro::sm90 {
namespace {

constexpr int kSide = kPiecesTile.n, kDepth = kPiecesTile.k, kPieces = 3;
constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;
// One step of b is [piece][4][column] slots of 16 bytes. Word t of slot g holds k = 8t + 2g and the next,
// which is the order in which a thread finds its part of `a` in two loads without bank conflicts.
constexpr int kGroups = 4, kSlotsOfB = kPieces * kGroups * kSide;
constexpr int kBytesOfA = kSide * kDepth * sizeof(float), kStageBytes = kBytesOfA + 16 * kSlotsOfB,
              kStages = 5;
using Ring = ptx::StageRing<kStages>;

struct Arguments {
  CUtensorMap a;
  GemmJob job;
};

// A block takes one step of one tile, and a thread one of its columns.
__global__ void __launch_bounds__(kSide) cut_b(const __grid_constant__ GemmJob job, bool in_chunks) {
  const GemmParams& p = job.params;
  const auto step = job.schedule.k_steps.divide(blockIdx.x);
  const int64_t batch = step.quotient / job.schedule.tiles_n, k = step.remainder * kDepth;
  const int64_t column = (step.quotient - batch * job.schedule.tiles_n) * kSide + threadIdx.x;
  const float* from = address<float>(p.b, batch, k, column);
  float values[kDepth] = {};
  if (column < p.n && in_chunks && k + kDepth <= p.k) {
#pragma unroll
    for (int i = 0; i < kDepth; i += 4)
      reinterpret_cast<float4&>(values[i]) = __ldg(reinterpret_cast<const float4*>(from + i));
  } else if (column < p.n) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) values[i] = k + i < p.k ? __ldg(from + i * p.b.row_stride) : 0;
  }
  uint4* to = static_cast<uint4*>(job.pieces) + int64_t{blockIdx.x} * kSlotsOfB + threadIdx.x;
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    uint32_t words[4][kPieces];
#pragma unroll
    for (int t = 0; t < 4; ++t) cut_into_pieces(values[8 * t + 2 * g], values[8 * t + 2 * g + 1], words[t]);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      to[(piece * kGroups + g) * kSide] = {words[0][piece], words[1][piece], words[2][piece],
                                           words[3][piece]};
  }
}

REPRO_DEVICE void produce(const Arguments& args, uint32_t shared, Ring ring) {
  const GemmParams& p = args.job.params;
  const Schedule& s = args.job.schedule;
  for (int64_t item = blockIdx.x; item < s.items(); item += gridDim.x) {
    const Work work = s.work(item);
    Step step = s.step(work.tile, work.first_step);
    for (int64_t left = work.end_step - work.first_step; left > 0; --left, ring.advance(), s.advance(step)) {
      const uint32_t stage = shared + ring.stage * kStageBytes;
      const int64_t tile = (p.b.batch_stride ? step.batch * s.tiles_n : 0) + work.tile.col / kSide;
      const int at[] = {static_cast<int>(step.k), static_cast<int>(work.tile.row),
                        p.a.batch_stride ? static_cast<int>(step.batch) : 0};
      ring.wait_empty();
      ptx::mbarrier_arrive_expect(ring.full(), kStageBytes);
      ptx::tensor_load(stage, args.a, at, ring.full());
      ptx::bulk_load(
          stage + kBytesOfA,
          static_cast<uint4*>(args.job.pieces) + (tile * s.k_steps.value + step.k / kDepth) * kSlotsOfB,
          16 * kSlotsOfB, ring.full());
    }
  }
}

// This thread's operands for each piece, and each half of a step.
REPRO_DEVICE void cut_a(uint32_t stage, int warp, uint32_t (&a)[kPieces][2][4]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, lower = i % 2;
    uint32_t bits[4], words[2][kPieces];
    ptx::load_shared(
        bits, stage + ptx::swizzle((16 * warp + 8 * lower + lane / 4) * 128 + lane % 4 * 32 + half * 16));
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      cut_into_pieces(__uint_as_float(bits[2 * j]), __uint_as_float(bits[2 * j + 1]), words[j]);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) a[piece][half][2 * j + lower] = words[j][piece];
    }
  }
}

REPRO_DEVICE void multiply_step(float (&own)[kSide / 2], const uint32_t (&a)[kPieces][2][4], uint32_t b) {
  ptx::wgmma_fence();
#pragma unroll
  for (int order = kPieces - 1; order >= 0; --order) {  // as for_each_product(), but unrolled
#pragma unroll
    for (int i = 0; i < 2 * (order + 1); ++i) {
      const uint32_t first = b / 16 + ((order - i / 2) * kGroups + 2 * (i % 2)) * kSide;
      ptx::wgmma_from_registers(own, a[i / 2][i % 2], uint64_t{8} << 32 | kSide << 16 | first,
                                order < kPieces - 1 || i > 0);
    }
  }
  ptx::wgmma_commit();
}

REPRO_DEVICE void consume(const GemmJob& job, uint32_t shared, Ring ring, int warp) {
  const GemmParams& p = job.params;
  const Schedule& s = job.schedule;
  const int turn = 1 + warp / 4, other_turn = 3 - turn, lane = threadIdx.x % 32;
  if (turn == 2) ptx::barrier_arrive(other_turn, 32 * kConsumerWarps);
  const auto zero = static_cast<uint32_t>(p.m >> 32);
  float own[kSide / 2];
  for (int64_t item = blockIdx.x; item < s.items(); item += gridDim.x) {
    const Work work = s.work(item);
    float sums[kSide / 2] = {};
#pragma unroll 1
    for (int left = static_cast<int>(work.end_step - work.first_step); left > 0; --left, ring.advance()) {
      const uint32_t stage = shared + ring.stage * kStageBytes;
      uint32_t a[kPieces][2][4];
      ring.wait_full();
      cut_a(stage, warp, a);
      // The barrier's name depends on the last pieces, or ptxas would do most of the cutting inside the turn.
      uint32_t last = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) last |= a[kPieces - 1][i / 4][i % 4];
      ptx::barrier_wait(turn | (last & zero), 32 * kConsumerWarps);
      multiply_step(own, a, stage + kBytesOfA);
      ptx::barrier_arrive(other_turn, 32 * kConsumerWarps);
      ptx::wgmma_wait<0>();
      ptx::pin_registers(own);
      if (lane == 0) ptx::mbarrier_arrive(ring.empty());
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) sums[i] += own[i];
    }
    const Tile corner{work.tile.batch, work.tile.row + 16 * warp, work.tile.col};
    const int rows = static_cast<int>(lesser<int64_t>(p.m - corner.row, 16));
    const int cols = static_cast<int>(lesser<int64_t>(p.n - corner.col, kSide));
    Target<float> target{address<float>(p.out, corner.batch, corner.row, corner.col), p.out.row_stride,
                         p.out.col_stride, rows, cols};
    if (work.part >= 0) {
      target = {static_cast<float*>(job.parts) + work.part * s.area() + 16 * warp * kSide, kSide, 1, rows,
                round_up(cols, 2)};
    } else if (p.bias.data) {
      const StagedBias<float, kSide> bias{p,
                                          shared + kStages * kStageBytes + Ring::kBytes + warp * 4 * kSide};
      bias.fetch(corner);
      bias.add_to(sums);
    }
    store_floats(sums, target);
  }
  if (turn == 1) ptx::barrier_wait(turn, 32 * kConsumerWarps);
}

__global__ void __launch_bounds__(kThreads, 1) gemm_pieces_sm90(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char memory[];
  const uint32_t shared = ptx::shared_address(memory);
  const Ring ring{shared + kStages * kStageBytes};
  const int warp = ptx::warp_index();
  if (threadIdx.x == 0) ring.init(1, kConsumerWarps);
  __syncthreads();
  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<56>();
    if (warp == kConsumerWarps && ptx::elect_one()) produce(args, shared, ring);
  } else {
    ptx::setmaxnreg_inc<224>();
    consume(args.job, shared, ring, warp);
  }
}

}  // namespace
}  // namespace repro::sm90

void repro::launch_pieces_sm90(const GemmJob& job, const Device& device, Stream stream) {
  using namespace sm90;
  const GemmParams& p = job.params;
  const Schedule& s = job.schedule;
  if (job.cuts_pieces) {
    const int steps =
        narrow((p.b.batch_stride ? p.batch : 1) * s.tiles_n * s.k_steps.value, "the steps of b");
    cut_b<<<steps, kSide, 0, stream>>>(job, is_aligned(lines_of_b(p), p));
  }
  const int64_t pitch = p.a.row_stride * sizeof(float), batch = p.a.batch_stride * sizeof(float);
  const Arguments args{
      make_tensor_map(
          p.a.data, CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
          {{p.k, 0, kDepth}, {p.m, pitch, kSide}, {batch ? p.batch : 1, batch ? batch : pitch, 1}}, 128,
          CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
      job};
  constexpr int kBytes =
      kStages * kStageBytes + Ring::kBytes + kConsumerWarps * StagedBias<float, kSide>::kSharedBytes;
  check_cuda(cudaFuncSetAttribute(gemm_pieces_sm90, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
             "a GEMM's set-up");
  gemm_pieces_sm90<<<std::min<int64_t>(s.items(), device.multiprocessors), kThreads, kBytes, stream>>>(args);
  check_launch("gemm_pieces_sm90");
}
