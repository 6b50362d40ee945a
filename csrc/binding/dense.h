// What the ops of common/grid.h share: the choice of a grid, and dense copies of tensors that are not dense.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/DimVector.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "binding/launch.h"
#include "common/grid.h"
#include "transpose/copy.h"

namespace repro::binding {

// Defines an op, with one function for the CPU and for CUDA.
template <class Function>
void define(torch::Library& library, const std::string& schema, Function function) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str());
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA})
    library.impl(name.c_str(), torch::dispatch(key, function));
}

// The value of an enum whose names are `names`, in order.
template <class Enum>
Enum named(const char* argument, std::string_view name, at::ArrayRef<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  TORCH_CHECK_VALUE(found != names.end(), argument, " is '", name, "'; expected one of ", names);
  return static_cast<Enum>(found - names.begin());
}

// Calls body with the grid of the tensor's device. The work is cut as for `multiprocessors`, if that is not
// 0. On the CPU it is cut for a fixed number, so that no sum depends on the number of threads.
template <class Body>
void with_grid(const at::Tensor& tensor, int64_t multiprocessors, const Body& body) {
  TORCH_CHECK_VALUE(multiprocessors >= 0 && multiprocessors <= 65536, "multiprocessors is ", multiprocessors,
                    "; expected 0 to 65536");
  const auto count = [&](int own) { return multiprocessors ? static_cast<int>(multiprocessors) : own; };
  if (tensor.is_cpu()) {
    c10::DataPtr scratch;
    return body(CpuGrid{{count(4), [&](int64_t bytes) {
                           return (scratch = c10::GetCPUAllocator()->allocate(bytes)).get();
                         }}});
  }
  [[maybe_unused]] Launch launch(tensor);
#ifdef REPRO_CUDA
  body(GpuGrid{
      {count(launch.device().multiprocessors), [&](int64_t bytes) { return launch.workspace(bytes); }},
      launch.stream()});
#endif
}

// The native copy, between tensors of one shape and dtype.
inline void copy_strided(const at::Tensor& source, const at::Tensor& out) {
  CopyParams params{address_of(source), address_of(out), static_cast<int>(out.element_size()), {}};
  for (int64_t d = 0; d < out.dim(); ++d)
    params.axes.push_back({out.size(d), source.stride(d), out.stride(d)});
  if (out.is_cpu()) return copy_cpu(params);
  [[maybe_unused]] const Launch launch(out);
#ifdef REPRO_CUDA
  copy_cuda(params, launch.stream());
#endif
}

// Raises if writing `out` could change `input` before it is read. With `in_place`, they may be one tensor.
inline void check_apart(const at::Tensor& out, const at::Tensor& input, bool in_place = false) {
  at::assert_no_internal_overlap(out);
  in_place ? at::assert_no_partial_overlap(out, input) : at::assert_no_overlap(out, input);
}

// An order of axes in memory, innermost first.
class Layout {
 public:
  // The order of a tensor's own strides.
  explicit Layout(const at::Tensor& tensor) : Layout(tensor.dim(), false) {
    const at::IntArrayRef strides = tensor.strides();
    std::sort(order_.begin(), order_.end(),
              [&](int64_t a, int64_t b) { return std::pair(strides[a], b) < std::pair(strides[b], a); });
  }

  Layout(int64_t rank, bool channels_last) : order_(rank) {
    std::iota(order_.rbegin(), order_.rend(), 0);
    if (channels_last) std::rotate(order_.begin(), order_.end() - 2, order_.end() - 1);
  }

  // Whether the channels are the tensor's innermost axis, of those that have several elements.
  static bool is_channels_last(const at::Tensor& tensor) {
    if (tensor.dim() < 3 || tensor.size(1) == 1 || tensor.stride(1) == 0) return false;
    for (int64_t d = 2; d < tensor.dim(); ++d) {
      if (tensor.size(d) > 1 && tensor.stride(d) <= tensor.stride(1)) return false;
    }
    return true;
  }

  const c10::DimVector& order() const { return order_; }

  // Whether the tensor is dense in this order, and aligned to 16 bytes.
  bool holds(const at::Tensor& tensor) const {
    int64_t stride = 1;
    for (const int64_t d : order_) {
      if (tensor.size(d) > 1 && tensor.stride(d) != stride) return false;
      stride *= tensor.size(d);
    }
    return reinterpret_cast<uintptr_t>(address_of(tensor)) % 16 == 0;
  }

  at::Tensor empty_like(const at::Tensor& tensor) const {
    c10::DimVector strides(order_.size());
    int64_t stride = 1;
    for (const int64_t d : order_) strides[d] = std::exchange(stride, stride * tensor.size(d));
    return tensor.new_empty_strided(tensor.sizes(), strides);
  }

  // The tensor itself if this layout holds it, else a copy.
  at::Tensor input(const at::Tensor& tensor) const {
    if (holds(tensor)) return tensor;
    at::Tensor copy = empty_like(tensor);
    copy_strided(tensor, copy);
    return copy;
  }

  // Calls write with the address of `out` or, if this layout does not hold it, of a tensor to copy into it.
  template <class Write>
  void output(const at::Tensor& out, const Write& write) const {
    if (holds(out)) return write(address_of(out));
    const at::Tensor dense = empty_like(out);
    write(address_of(dense));
    copy_strided(dense, out);
  }

 private:
  c10::DimVector order_;
};

}  // namespace repro::binding
