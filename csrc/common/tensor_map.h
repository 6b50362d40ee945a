// Encodes TMA tensor maps. The encoder is fetched from the driver at run time, so nothing links against
// libcuda.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <initializer_list>

#include "common/index.h"

namespace repro {

struct TensorMapAxis {
  int64_t size;          // below 2^31, as coordinates are int32
  int64_t stride_bytes;  // a multiple of 16 below 2^40; ignored for the first axis, which is contiguous
  int box;               // the extent that one copy covers, at most 256
  int step = 1;  // a copy takes every step-th element of that extent; at most 8, and 1 for the first axis
};

inline auto tensor_map_encoder() {
  static const auto encoder = [] {
    void* entry = nullptr;
    cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault, &found);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &entry, cudaEnableDefault, &found);
#endif
    if (!entry) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  return encoder;
}

// `data` is aligned to 16 bytes, and `axes` are 2 to 5, innermost first. `swizzle_bytes` is 0, 32, 64 or 128,
// and a box's first axis spans no more than that. With the type TFLOAT32, loads round float32 to the nearest
// TF32.
inline CUtensorMap make_tensor_map(const void* data, CUtensorMapDataType type,
                                   std::initializer_list<TensorMapAxis> axes, int swizzle_bytes = 0,
                                   CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5], rank = 0;
  for (const TensorMapAxis& axis : axes) {
    sizes[rank] = narrow(axis.size, "an extent of a tensor map");
    strides[rank] = axis.stride_bytes;
    box[rank] = axis.box;
    steps[rank++] = axis.step;
  }
  const auto swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                             : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const auto encode = [&] {
    return tensor_map_encoder()(&map, type, rank, const_cast<void*>(data), sizes, strides + 1, box, steps,
                                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has made no runtime call yet, such as autograd's, has no current context.
    int device = 0;
    cudaGetDevice(&device);
    cudaSetDevice(device);
    status = encode();
  }
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with CUDA error " + std::to_string(status));
  return map;
}

}  // namespace repro
