// The Hopper GEMM, for float16, bfloat16 and TF32.
// Tiling: persistent blocks of 128 rows by 256, 192 or 128 columns, in steps of 128 bytes of k. One thread
// feeds a ring of
//   stages through TMA; two warpgroups multiply 64 rows each. In a cluster of two, each block loads its share
//   of their common panel of b for both.
// Bound: the tensor cores, and the power they draw.
// Limits: aligned operands and extents up to 2^30, which slabs.cpp sees to.
#include "common/cuda_check.h"
#include "common/tensor_map.h"
#include "gemm/sm90_epilogue.cuh"

namespace repro::sm90 {
namespace {

constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;
constexpr int kRows = 128;
// Every copy moves one box: 64 rows of a or columns of b, by one step.
constexpr int kBoxSide = 64, kBoxBytes = kBoxSide * 128;

template <class T>
using MmaType = std::conditional_t<std::is_same_v<T, Half>, ptx::F16,
                                   std::conditional_t<std::is_same_v<T, float>, ptx::TF32, ptx::BF16>>;

// The block's shared memory.
template <class T, int kWidth>
struct Layout {
  using Held = HeldTile<std::conditional_t<sizeof(T) == 2, MmaType<T>, ptx::F16>, kWidth>;
  using Bias = StagedBias<T, kWidth>;
  static constexpr int kBoxesA = kRows / kBoxSide, kBoxesB = kWidth / kBoxSide;
  static constexpr int kStageBytes = (kBoxesA + kBoxesB) * kBoxBytes;
  static constexpr int kStages = 25 / (kBoxesA + kBoxesB);
  using Ring = ptx::StageRing<kStages>;
  static constexpr int kHeld = kStages * kStageBytes;
  static constexpr int kBias = kHeld + kConsumerWarps * Held::kSharedBytes;
  static constexpr int kBarriers = kBias + kConsumerWarps * Bias::kSharedBytes;
  static constexpr int kBytes = kBarriers + Ring::kBytes;
};

struct Arguments {
  CUtensorMap a, b;
  GemmJob job;
  int cluster;  // blocks in one
};

template <bool kAlongK>
REPRO_DEVICE void load_box(uint32_t target, const CUtensorMap& map, int outer, int k, int batch,
                           uint32_t barrier, bool for_both) {
  const int at[] = {kAlongK ? k : outer, kAlongK ? outer : k, batch};
  for_both ? ptx::tensor_load_multicast(target, map, at, barrier, 0b11)
           : ptx::tensor_load(target, map, at, barrier);
}

template <class L, bool kAlongKA, bool kAlongKB>
REPRO_DEVICE void produce(const Arguments& args, uint32_t shared, typename L::Ring ring) {
  const GemmParams& p = args.job.params;
  const Schedule& s = args.job.schedule;
  const int rank = ptx::cluster_rank(), pair_shift = args.cluster - 1;
  for (int64_t item = blockIdx.x >> pair_shift; item < s.items(); item += gridDim.x >> pair_shift) {
    const Work work = s.work(item);
    const int row = static_cast<int>(work.tile.row) + rank * kRows, col = static_cast<int>(work.tile.col);
    Step step = s.step(work.tile, work.first_step);
#pragma unroll 1
    for (int left = static_cast<int>(work.end_step - work.first_step); left > 0; --left) {
      const uint32_t stage = shared + ring.stage * L::kStageBytes;
      const int k = static_cast<int>(step.k), batch = static_cast<int>(step.batch);
      ring.wait_empty();
      ptx::mbarrier_arrive_expect(ring.full(), L::kStageBytes);
#pragma unroll
      for (int i = 0; i < L::kBoxesB; ++i) {
        if ((i & pair_shift) != rank) continue;
        load_box<kAlongKB>(stage + (L::kBoxesA + i) * kBoxBytes, args.b, col + i * kBoxSide, k,
                           p.b.batch_stride ? batch : 0, ring.full(), pair_shift);
      }
#pragma unroll
      for (int i = 0; i < L::kBoxesA; ++i) {
        load_box<kAlongKA>(stage + i * kBoxBytes, args.a, row + i * kBoxSide, k, p.a.batch_stride ? batch : 0,
                           ring.full(), false);
      }
      ring.advance();
      s.advance(step);
    }
  }
  // The block may not end while its partner can still signal its barriers.
  for (int i = 0; i < L::kStages; ++i, ring.advance()) ring.wait_empty();
}

template <class T, int kWidth, bool kAlongKA, bool kAlongKB>
REPRO_DEVICE void multiply_stage(float (&sums)[kWidth / 2], uint32_t a_boxes, uint32_t b_boxes,
                                 bool accumulate) {
  const uint64_t a = ptx::swizzled_descriptor(a_boxes, kAlongKA ? 16 : kBoxBytes);
  const uint64_t b = ptx::swizzled_descriptor(b_boxes, kAlongKB ? 16 : kBoxBytes);
  constexpr int kAlong = 32 / 16, kAcross = 16 * 128 / 16;  // from one instruction's k to the next
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    ptx::wgmma<MmaType<T>, kWidth, !kAlongKA, !kAlongKB>(sums, a + i * (kAlongKA ? kAlong : kAcross),
                                                         b + i * (kAlongKB ? kAlong : kAcross),
                                                         accumulate || i > 0);
  }
  ptx::wgmma_commit();
}

template <class T, int kWidth, bool kAlongKA, bool kAlongKB, class L = Layout<T, kWidth>>
REPRO_DEVICE void consume(const Arguments& args, uint32_t shared, typename L::Ring ring, int warp) {
  const GemmParams& p = args.job.params;
  const Schedule& s = args.job.schedule;
  const int first_row = ptx::cluster_rank() * kRows + warp * 16, pair_shift = args.cluster - 1;
  typename L::Held held(p.out, shared + L::kHeld + warp * L::Held::kSharedBytes);
  const typename L::Bias bias{p, shared + L::kBias + warp * L::Bias::kSharedBytes};
  const auto release = [&](uint32_t barrier) {
    if (threadIdx.x % 32 < args.cluster) ptx::mbarrier_arrive_cluster(barrier, threadIdx.x % 32);
  };

  float sums[kWidth / 2];
  const auto start_step = [&](bool accumulate) {
    const uint32_t stage = shared + ring.stage * L::kStageBytes, barrier = ring.empty();
    ring.wait_full();
    multiply_stage<T, kWidth, kAlongKA, kAlongKB>(sums, stage + warp / 4 * kBoxBytes,
                                                  stage + L::kBoxesA * kBoxBytes, accumulate);
    ring.advance();
    return barrier;
  };

  for (int64_t item = blockIdx.x >> pair_shift; item < s.items(); item += gridDim.x >> pair_shift) {
    // Every item has a step, so the tensor cores start before it is even known where the item lies.
    uint32_t in_use = start_step(false);
    const Work work = s.work(item);
    const Tile corner{work.tile.batch, work.tile.row + first_row, work.tile.col};
    const int rows = static_cast<int>(lesser<int64_t>(p.m - corner.row, 16));
    const int cols = static_cast<int>(lesser<int64_t>(p.n - corner.col, kWidth));
    const bool is_part = work.part >= 0, biased = p.bias.data && !is_part;
    void* target = address<T>(p.out, corner.batch, corner.row, corner.col);
    if (is_part) target = static_cast<float*>(args.job.parts) + work.part * s.area() + first_row * kWidth;
    if (biased) bias.fetch(corner);

#pragma unroll 1
    for (int left = static_cast<int>(work.end_step - work.first_step) - 1; left > 0; --left) {
      const uint32_t next = start_step(true);
      ptx::wgmma_wait<1>();
      release(in_use);
      in_use = next;
      if (sizeof(T) == 2 && held.pending()) held.write_piece();
    }
#pragma unroll 1
    while (sizeof(T) == 2 && held.pending()) held.write_piece();
    ptx::wgmma_wait<0>();
    ptx::pin_registers(sums);
    release(in_use);

    if (biased) bias.add_to(sums);
    if (is_part) {
      store_floats(sums, {static_cast<float*>(target), kWidth, 1, rows, round_up(cols, 2)});
    } else if constexpr (sizeof(T) == 4) {
      store_floats(sums, {static_cast<float*>(target), p.out.row_stride, p.out.col_stride, rows, cols});
    }
    // Also after a part, with nothing to write: the old pairs are then dead, and their registers free above.
    if constexpr (sizeof(T) == 2) held.hold(sums, static_cast<uint16_t*>(target), rows, is_part ? 0 : cols);
  }
#pragma unroll 1
  while (sizeof(T) == 2 && held.pending()) held.write_piece();
}

template <class T, int kWidth, bool kAlongKA, bool kAlongKB>
__global__ void __launch_bounds__(kThreads, 1) gemm_sm90(const __grid_constant__ Arguments args) {
  using L = Layout<T, kWidth>;
  extern __shared__ __align__(1024) char memory[];
  const uint32_t shared = ptx::shared_address(memory);
  const typename L::Ring ring{shared + L::kBarriers};
  const int warp = ptx::warp_index();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(args.a);
    ptx::prefetch_tensor_map(args.b);
    ring.init(1, kConsumerWarps * args.cluster);
  }
  ptx::cluster_sync();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<40>();
    if (warp == kConsumerWarps && ptx::elect_one()) produce<L, kAlongKA, kAlongKB>(args, shared, ring);
  } else {
    ptx::setmaxnreg_inc<232>();
    consume<T, kWidth, kAlongKA, kAlongKB>(args, shared, ring, warp);
  }
}

CUtensorMap map_of(const Lines& lines, const GemmParams& p) {
  const int bytes = size_of(p.dtype);
  const auto type = bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const int64_t pitch = lines.pitch() * bytes;
  const TensorMapAxis k{p.k, pitch, 128 / bytes}, outer{lines.outer, pitch, kBoxSide};
  const TensorMapAxis batch{lines.batch_stride ? p.batch : 1,
                            lines.batch_stride ? lines.batch_stride * bytes : pitch, 1};
  return make_tensor_map(lines.data, type, {lines.along_k() ? k : outer, lines.along_k() ? outer : k, batch},
                         128, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

template <class T, int kWidth>
void launch_width(const GemmJob& job, const Device& device, Stream stream) {
  const Lines a = lines_of_a(job.params), b = lines_of_b(job.params);
  auto kernel = gemm_sm90<T, kWidth, true, true>;
  if constexpr (sizeof(T) == 2) {
    if (!a.along_k())
      kernel = b.along_k() ? gemm_sm90<T, kWidth, false, true> : gemm_sm90<T, kWidth, false, false>;
    if (a.along_k() && !b.along_k()) kernel = gemm_sm90<T, kWidth, true, false>;
  }
  const Arguments args{map_of(a, job.params), map_of(b, job.params), job, job.schedule.shape.m / kRows};
  const auto clusters = std::min<int64_t>(job.schedule.items(), device.multiprocessors / args.cluster);
  constexpr int kBytes = Layout<T, kWidth>::kBytes;
  allow_shared_bytes(kernel, "gemm_sm90", kBytes);
  launch_kernel(kernel, "gemm_sm90",
                {static_cast<unsigned>(clusters * args.cluster), kThreads, kBytes, true, args.cluster},
                stream, args);
}

template <class T>
void launch_type(const GemmJob& job, const Device& device, Stream stream) {
  const int width = job.schedule.shape.n;
  (width == 256   ? launch_width<T, 256>
   : width == 192 ? launch_width<T, 192>
                  : launch_width<T, 128>)(job, device, stream);
}

}  // namespace
}  // namespace repro::sm90

void repro::launch_sm90(const GemmJob& job, const Device& device, Stream stream) {
  dispatch(job.params.dtype, [&](auto zero) {
    if constexpr (sizeof(zero) < 8) sm90::launch_type<decltype(zero)>(job, device, stream);
  });
}
