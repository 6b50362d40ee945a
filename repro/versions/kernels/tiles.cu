// The mma.sync tiles as whole kernels, for comparing compilers. NVRTC 11.2 compiles this file.
// Every extent is a whole number of tiles. A macro picks the kernel, which is always named `kernel`.
#include "gemm/sm80_tile.cuh"

using namespace repro;

template <class Tile, class Value>
__device__ void store(const Tile& tile, unsigned short* out, long long n, Value value) {
  out += blockIdx.x * Tile::kRows * n + blockIdx.y * Tile::kCols;
  tile.for_each_pair([&](int row, int col, float low, float high) {
    const int column = blockIdx.y * Tile::kCols + col;
    *reinterpret_cast<unsigned*>(out + row * n + col) =
        ptx::pack<ptx::F16>(value(low, column), value(high, column + 1));
  });
}

extern "C" __global__ void __launch_bounds__(sm80::kThreads, 1)
    kernel(const char* a, const char* b, void* out, const float* bias, long long m, long long n, long long k,
           long long width) {
  extern __shared__ __align__(128) char shared[];
#if defined(FP16) || defined(FUSED)
  // out = a.T @ b, for a of k x m and b of k x n.
  using Tile = sm80::MmaTile<ptx::F16, 128, 256, false, false>;
  a += blockIdx.x * 128 * 2;
  b += blockIdx.y * 256 * 2;
  Tile tile;
  tile.multiply(ptx::shared_address(shared), k / 32, [&](unsigned a_panel, unsigned b_panel) {
    Tile::A::load(a_panel, a, 2 * m, 128, 32);
    Tile::B::load(b_panel, b, 2 * n, 256, 32);
    a += 32 * 2 * m;
    b += 32 * 2 * n;
  });
#elif defined(TF32_TILE)
  // out = a @ b.T, for a of m x k and b of n x k.
  using Tile = sm80::MmaTile<ptx::TF32, 256, 128, true, true>;
  a += blockIdx.x * 256 * 4 * k;
  b += blockIdx.y * 128 * 4 * k;
  Tile tile;
  tile.multiply(ptx::shared_address(shared), k / 16, [&](unsigned a_panel, unsigned b_panel) {
    Tile::A::load(a_panel, a, 4 * k, 256, 16);
    Tile::B::load(b_panel, b, 4 * k, 128, 16);
    a += 64;
    b += 64;
  });
#else
  // A 3 x 3 convolution of a channels-last image, as m positions of k / 9 channels in rows of `width`.
  // The last two columns of each row of the result mean nothing.
  using Tile = sm80::MmaTile<ptx::F16, 128, 256, true, true>;
  const int position_bytes = 2 * k / 9, row_steps = k / 3 / 32;
  a += blockIdx.x * 128ll * position_bytes;
  b += blockIdx.y * 256 * 2 * k;
  int left = row_steps;
  Tile tile;
  tile.multiply(ptx::shared_address(shared), k / 32, [&](unsigned a_panel, unsigned b_panel) {
    Tile::A::load(a_panel, a, position_bytes, 128, 32);
    Tile::B::load(b_panel, b, 2 * k, 256, 32);
    a += 64;
    b += 64;
    if (--left == 0) left = row_steps, a += (width - 3) * position_bytes;
  });
#endif

#if defined(TF32_TILE)
  float* corner = static_cast<float*>(out) + blockIdx.x * 256 * n + blockIdx.y * 128;
  tile.for_each_pair([&](int row, int col, float low, float high) {
    *reinterpret_cast<float2*>(corner + row * n + col) = make_float2(low, high);
  });
#elif defined(FUSED)
  store(tile, static_cast<unsigned short*>(out), n,
        [&](float sum, int column) { return fmaxf(sum + bias[column], 0); });
#else
  store(tile, static_cast<unsigned short*>(out), n, [](float sum, int) { return sum; });
#endif
}
