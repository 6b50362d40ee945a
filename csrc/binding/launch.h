// What every op needs between torch and a kernel. It includes no CUDA header, so that the binding builds
// against a CPU-only torch, and rebuilds where there is no nvcc.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <optional>

#include "common/device.h"
#include "common/dtype.h"

namespace repro::binding {

// Raises a TypeError that names `op`, unless the tensor is float16, bfloat16, float32 or float64.
DType dtype_of(const at::Tensor& tensor, const char* op);

// Raises unless `tensor` has the dtype and the device of `like`.
void check_alike(const at::Tensor& tensor, const char* name, const at::Tensor& like, const char* like_name);

// A copy-on-write tensor, as `_lazy_clone()` makes, shares its memory until it is written. This gives each of
// the tensors memory of its own, and so may move it, with all its views. An op calls it on everything that it
// writes, before it takes any address: an input may be one of those views.
void materialize(const at::Tensor& tensor);

inline void materialize(const std::optional<at::Tensor>& tensor) {
  if (tensor) materialize(*tensor);
}

template <class... Tensors, class = std::enable_if_t<(sizeof...(Tensors) > 1)>>
void materialize(const Tensors&... tensors) {
  (materialize(tensors), ...);
}

// Leaves a copy-on-write tensor shared, so only a new or a materialized one may be written through it.
// A meta tensor has no address, but its offset still tells a plan how it would be aligned.
inline void* address_of(const at::Tensor& tensor) {
  return tensor.is_meta() ? reinterpret_cast<void*>(256 + tensor.storage_offset() * tensor.element_size())
                          : const_cast<void*>(tensor.const_data_ptr());
}

// Lowers a GPU's limits, to plan for another card. Raises if it lacks the tier.
struct Limits {
  int64_t tier = -1;         // -1 for its best
  int64_t shared_bytes = 0;  // 0 for all that it has
};

// A GPU for plans made without one: an H100, within these limits.
Device model_device(Limits limits);

Stream current_stream(c10::DeviceIndex index);  // torch's

// One op's use of a GPU: while it lives, the tensor's GPU is the current one. Raises in a build without CUDA.
class Launch {
 public:
  explicit Launch(const at::Tensor& tensor, Limits limits = {});

  const Device& device() const { return device_; }
  Stream stream() const { return stream_; }  // torch's current stream

  // Scratch memory from torch's allocator, for kernels on stream(); null for 0 bytes. One at a time.
  void* workspace(int64_t bytes);

 private:
  c10::DeviceGuard guard_;
  Device device_;
  Stream stream_;
  at::Tensor workspace_;
};

}  // namespace repro::binding
