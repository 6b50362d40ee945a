// One convolution, always as 3-D: the binding gives conv1d and conv2d leading spatial extents of 1.
#pragma once

#include "common/dtype.h"

namespace repro {

// A strided tensor. Strides count elements and may be anything that is not negative.
struct View {
  void* data;
  int64_t size[5];
  int64_t stride[5];
};

// Whether `count` elements along `axis`, from any multiple of `count`, are one aligned access.
inline bool is_vectorised(const View& view, int element_bytes, int axis, int count) {
  bool aligned = view.stride[axis] == 1 && view.size[axis] % count == 0 &&
                 reinterpret_cast<uintptr_t>(view.data) % lesser(element_bytes * count, 16) == 0;
  for (int d = 0; d < 5; ++d) aligned &= d == axis || view.size[d] == 1 || view.stride[d] % count == 0;
  return aligned;
}

// Which of the three tensors is written. A transposed convolution is kGradInput with a bias.
enum class ConvPass { kForward, kGradInput, kGradWeight };

// y[n, k, o] = sum over c, t of x[n, c, o * stride + t * dilation - padding] * w[k, c, t], within a group.
// `padding` is the front one; the sizes of x and y imply the back one, so the two may differ.
struct ConvParams {
  ConvPass pass;
  DType dtype;
  bool tf32;         // float32 operands may be rounded to TF32
  View x;            // N, C, D, H, W
  View w;            // K, C / groups, T, R, S
  View y;            // N, K, Z, P, Q
  const void* bias;  // null, or one contiguous value for each channel of the written x or y
  int64_t stride[3];
  int64_t padding[3];
  int64_t dilation[3];
  int64_t groups;
  int rank;  // which of a kernel's plans to take; 0 is the one that looks fastest
};

}  // namespace repro
