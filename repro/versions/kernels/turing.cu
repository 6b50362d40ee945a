// The same 128 x 256 x 32 tile for sm_75, which has no cp.async and half the depth in an instruction.
// out = a @ b.T. It is only disassembled.
#include "gemm/sm80_tile.cuh"

using namespace repro;
using A = sm80::Panel<ptx::F16, 128, true>;
using B = sm80::Panel<ptx::F16, 256, true>;

__device__ __forceinline__ void mma(float (&d)[4], unsigned a0, unsigned a1, unsigned b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a0), "r"(a1), "r"(b));
}

extern "C" __global__ void __launch_bounds__(sm80::kThreads, 1)
    kernel(const uint4* a, const uint4* b, float4* out, int steps) {
  extern __shared__ __align__(128) char shared[];
  const int line = threadIdx.x / 4, chunk = threadIdx.x % 4, warp = threadIdx.x / 32;
  a += (blockIdx.x * 128ll + line) * steps * 4 + chunk;
  b += (blockIdx.y * 256ll + line) * steps * 4 + chunk;
  float sums[4][8][4] = {};
  uint4 next[6];
  const auto fetch = [&](int step) {
#pragma unroll
    for (int i = 0; i < 6; ++i) next[i] = (i < 2 ? a : b)[((i < 2 ? i : i - 2) * 64 * steps + step) * 4];
  };
  fetch(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    char* stage = shared + step % 2 * (A::kBytes + B::kBytes);
#pragma unroll
    for (int i = 0; i < 6; ++i)
      *reinterpret_cast<uint4*>(stage + A::offset(line, chunk) + i * 4096) = next[i];
    __syncthreads();
    fetch(min(step + 1, steps - 1));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned x[4][4], y[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        A::read<true>(x[i], ptx::shared_address(stage), warp % 2 * 64 + 16 * i, half);
        B::read<false>(y[i], ptx::shared_address(stage) + A::kBytes, warp / 2 * 64 + 16 * i, half);
      }
#pragma unroll
      for (int n = 0; n < 64; ++n) {
        const int k = n / 32, j = n / 4 % 8, i = j % 2 ? 3 - n % 4 : n % 4;
        mma(sums[i][j], x[i][2 * k], x[i][2 * k + 1], y[j / 2][j % 2 * 2 + k]);
      }
    }
  }
  // In the order of the registers.
  out += ((blockIdx.x * gridDim.y + blockIdx.y) * 32ll) * sm80::kThreads + threadIdx.x;
#pragma unroll
  for (int n = 0; n < 32; ++n) out[n * sm80::kThreads] = reinterpret_cast<float4&>(sums[n / 8][n % 8]);
}
