// Runs a strategy on the GPU: repacking, the kernel, and the pass that adds up split tiles.
#include "common/cuda_check.h"
#include "gemm/strategy.h"

namespace repro {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) gemm_finish(const __grid_constant__ GemmJob job) {
  const Schedule& s = job.schedule;
  const int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (element < s.split_tiles * s.area()) finish<T>(job, static_cast<uint32_t>(element));
}

void multiply(GemmKernel kernel, const GemmJob& job, [[maybe_unused]] const Device& device, Stream stream) {
  switch (kernel) {
#ifdef REPRO_SM90
    case GemmKernel::kSm90:
      launch_sm90(job, device, stream);
      break;
    case GemmKernel::kPiecesSm90:
      launch_pieces_sm90(job, device, stream);
      break;
#endif
#ifdef REPRO_SM80
    case GemmKernel::kSm80:
      launch_sm80(job, stream);
      break;
#endif
    case GemmKernel::kThin:
      launch_thin(job, stream);
      break;
    case GemmKernel::kGeneral:
      launch_general(job, stream);
      break;
    default:
      throw std::logic_error("the planned GEMM kernel is not in this build");
  }
  const int blocks =
      narrow(ceil_div(job.schedule.split_tiles * job.schedule.area(), kThreads), "split elements");
  if (blocks == 0) return;
  dispatch(job.params.dtype,
           [&](auto zero) { gemm_finish<decltype(zero)><<<blocks, kThreads, 0, stream>>>(job); });
  check_launch("gemm_finish");
}

}  // namespace

void launch_gemm(const GemmParams& params, const Device& device, void* workspace, Stream stream) {
  launch_gemm(choose_strategy(params, device), device, workspace, stream);
}

void launch_gemm(const GemmStrategy& strategy, const Device& device, void* workspace, Stream stream) {
  run_slabs(
      strategy, workspace, [&](const CopyParams& copy) { copy_cuda(copy, stream); },
      [&](const GemmJob& job) { multiply(strategy.kernel, job, device, stream); });
}

}  // namespace repro
