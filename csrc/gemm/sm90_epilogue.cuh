// How a consumer warp of the Hopper GEMM writes its 16 rows of a tile.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/strategy.h"

namespace repro::sm90 {

// Where one warp's rows go. Strides count elements.
template <class T>
struct Target {
  T* data;
  int64_t row_stride, col_stride;
  int rows, cols;  // those that exist; may be negative

  REPRO_DEVICE bool aligned_to(int bytes) const {
    return col_stride == 1 && (reinterpret_cast<uintptr_t>(data) | row_stride * sizeof(T)) % bytes == 0;
  }
};

// Float32 results and the parts of split tiles leave straight from the registers, a full sector at a time.
template <int kCount>
REPRO_DEVICE void store_floats(const float (&sums)[kCount], const Target<float>& to) {
  const int row = threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
  const bool in_pairs = to.aligned_to(8) && to.cols % 2 == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (row + 8 * half >= to.rows) continue;
    float* data = to.data + (row + 8 * half) * to.row_stride + col * to.col_stride;
    if (in_pairs) {
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        const float2 pair{sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
        if (8 * j < to.cols - col) *reinterpret_cast<float2*>(data + 8 * j) = pair;
      }
    } else {
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j, data += 8 * to.col_stride) {
        keep_in_place(data);
        if (8 * j < to.cols - col) data[0] = sums[4 * j + 2 * half];
        if (8 * j + 1 < to.cols - col) data[to.col_stride] = sums[4 * j + 2 * half + 1];
      }
    }
  }
}

// Half-precision results wait in registers, rounded, and leave 64 columns at a time between the next tile's
// steps. So the tensor cores wait only for the rounding, and even an unaligned result costs little.
template <class Mma, int kWidth>
class HeldTile {
 public:
  static constexpr int kSharedBytes = 16 * 128;

  REPRO_DEVICE HeldTile(const Matrix& out, uint32_t shared) : out_(out), shared_(shared) {}

  REPRO_DEVICE bool pending() const { return cols_ > 0; }

  REPRO_DEVICE void hold(const float (&sums)[kWidth / 2], uint16_t* data, int rows, int cols) {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) pairs_[i] = ptx::pack<Mma>(sums[2 * i], sums[2 * i + 1]);
    data_ = data, rows_ = rows, cols_ = cols;
  }

  REPRO_DEVICE void write_piece() {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* p = pairs_ + 4 * i;
      ptx::stmatrix(shared_ + ptx::swizzle(lane % 16 * 128 + lane / 16 * 16 + i * 32),
                    {p[0], p[1], p[2], p[3]});
    }
    // The rest moves up, as registers cannot be indexed at run time.
#pragma unroll
    for (int i = 16; i < kWidth / 4; ++i) pairs_[i - 16] = pairs_[i];
    __syncwarp();
    const Target<uint16_t> to{data_, out_.row_stride, out_.col_stride, rows_, cols_};
    if (to.aligned_to(16) && (cols_ >= 64 || cols_ % 8 == 0)) {
      write_chunks(to, lane);
    } else {
      write_elements(to, lane);
    }
    __syncwarp();
    data_ += 64 * out_.col_stride, cols_ -= 64;
  }

 private:
  REPRO_DEVICE void write_chunks(const Target<uint16_t>& to, int lane) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + lane / 8, col = lane % 8 * 8;
      uint32_t w[4];
      ptx::load_shared(w, shared_ + ptx::swizzle(row * 128 + col * 2));
      if (row < to.rows && col < to.cols) {
        __stcs(reinterpret_cast<uint4*>(to.data + row * to.row_stride + col), {w[0], w[1], w[2], w[3]});
      }
    }
  }

  REPRO_DEVICE void write_elements(const Target<uint16_t>& to, int lane) const {
    uint16_t* data = to.data + lane * to.col_stride;
#pragma unroll 1
    for (int first = 0; first < to.rows; first += 4) {
      uint16_t values[4][2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i / 2][i % 2] = ptx::load_shared_half(shared_ + ptx::swizzle((first * 2 + i) * 64 + lane * 2));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i, data += to.row_stride) {
        if (first + i < to.rows && lane < to.cols) data[0] = values[i][0];
        if (first + i < to.rows && lane + 32 < to.cols) data[32 * to.col_stride] = values[i][1];
      }
    }
  }

  const Matrix& out_;
  const uint32_t shared_;
  uint32_t pairs_[kWidth / 4];
  uint16_t* data_;
  int rows_, cols_ = 0;
};

// A bias with one value a column or one a row. It is fetched while the tile's first step runs.
template <class T, int kWidth>
struct StagedBias {
  static constexpr int kSharedBytes = 4 * kWidth;

  const GemmParams& p;
  uint32_t shared;

  REPRO_DEVICE bool by_column() const { return p.bias.row_stride == 0; }

  // `corner` is the warp's first element.
  REPRO_DEVICE void fetch(const Tile& corner) const {
    const T* data = address<T>(p.bias, corner.batch, corner.row, corner.col);
    const int64_t stride = p.bias.row_stride + p.bias.col_stride;
    const int count =
        static_cast<int>(by_column() ? p.n - corner.col : lesser<int64_t>(p.m - corner.row, 16));
    const int lane = threadIdx.x % 32;
    T values[kWidth / 32] = {};
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      if (32 * i + lane < count) values[i] = data[(32 * i + lane) * stride];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      ptx::store_shared(shared + 4 * (32 * i + lane), {__float_as_uint(widen(values[i]))});
    }
    __syncwarp();
  }

  REPRO_DEVICE void add_to(float (&sums)[kWidth / 2]) const {
    const int lane = threadIdx.x % 32;
    uint32_t rows[2][1];
    ptx::load_shared(rows[0], shared + lane / 4 * 4);
    ptx::load_shared(rows[1], shared + lane / 4 * 4 + 32);
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      uint32_t pair[2];
      ptx::load_shared(pair, shared + 32 * j + lane % 4 * 8);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[4 * j + i] += __uint_as_float(by_column() ? pair[i % 2] : rows[i / 2][0]);
    }
  }
};

}  // namespace repro::sm90
