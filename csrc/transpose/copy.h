// A copy between two strided views of one shape. A permute, a transpose and a repacking are all this.
#pragma once

#include <vector>

#include "common/device.h"

namespace repro {

struct CopyAxis {
  int64_t size;
  int64_t src_stride;  // zero or more
  int64_t dst_stride;
};

// No two elements of dst, nor one of dst and one of src, may share memory. Bytes between the elements of
// dst, such as a row's padding, are left as they are.
struct CopyParams {
  const void* src;
  void* dst;
  int element_bytes;           // 1, 2, 4, 8 or 16
  std::vector<CopyAxis> axes;  // in any order; strides count elements
};

// Any size and alignment. One launch, no workspace, safe during graph capture. Only under REPRO_CUDA.
void copy_cuda(const CopyParams& params, Stream stream);

void copy_cpu(const CopyParams& params);

}  // namespace repro
