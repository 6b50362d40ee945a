// Launches the copy kernels of direct.h and tiled.h.
#include "common/cuda_check.h"
#include "transpose/direct.h"
#include "transpose/tiled.h"

namespace repro {
namespace {

template <class E, CopyKernel kKernel, bool kHasTable = false>
__global__ void __launch_bounds__(kCopyThreads) copy_kernel(const __grid_constant__ CopyPlan plan) {
  extern __shared__ Chunk shared[];
  const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (block >= plan.blocks) return;
  if constexpr (kKernel == CopyKernel::kElements) {
    copy_elements<E>(plan, block, threadIdx.x);
  } else {
    const TileCopy<E, kHasTable> tile(plan, block, reinterpret_cast<char*>(shared));
    tile.load(threadIdx.x);
    __syncthreads();
    tile.store(threadIdx.x);
  }
}

}  // namespace

void copy_cuda(const CopyParams& params, Stream stream) {
  const CopyLayout layout = simplify(params);
  if (layout.axes.empty()) return;
  const CopyPlan plan = plan_copy(layout);
  dispatch_width(plan.element_bytes, [&](auto zero) {
    using E = decltype(zero);
    const auto kernel = plan.kernel == CopyKernel::kElements ? copy_kernel<E, CopyKernel::kElements>
                        : plan.tile.period.value > 1         ? copy_kernel<E, CopyKernel::kTiles, true>
                                                             : copy_kernel<E, CopyKernel::kTiles>;
    kernel<<<grid_of(plan.blocks), kCopyThreads, plan.shared_bytes, stream>>>(plan);
  });
  check_launch(name_of(plan.kernel));
}

}  // namespace repro
