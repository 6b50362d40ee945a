// A deferred tensor has sizes, strides and a dtype, but no storage until someone asks for it. Until then
// every reader and writer of its memory passes our hooks, so its value may be computed late and in another
// layout.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include "binding/fusion/values.h"
#include "binding/kinds.h"

namespace repro::binding::fusion {

struct Geometry {
  c10::DimVector sizes, strides;
  int64_t offset;
  at::ScalarType dtype;

  static Geometry of(const at::Tensor& x) {
    return {c10::DimVector(x.sizes()), c10::DimVector(x.strides()), x.storage_offset(), x.scalar_type()};
  }
};

// What a deferred tensor and its views share, in place of a storage.
class Buffer {
 public:
  static std::shared_ptr<Buffer> make(const ValuePtr& value);
  ~Buffer();

  const ValuePtr& value() const { return value_; }  // null once it is revealed
  void assign(const ValuePtr& value);

  // Gives it a storage for good. With `waits`, our kernel has ended on return: the caller may hand the
  // address to a stream that waits only for an event from before that kernel's launch.
  const c10::Storage& reveal(bool waits, std::string_view reason);

 private:
  ValuePtr value_;
  c10::Storage storage_;
};

void reveal_all(bool waits, std::string_view reason);

// If it is set, it is told of each buffer that gets a storage.
inline void (*on_reveal)(const Buffer&, const c10::Storage&) = nullptr;

inline c10::Stream stream_on(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// A quick test that needs no Lock.
bool may_be_deferred(const at::Tensor& x);

// The argument with its tensors changed. A list is left alone unless it may hold a deferred one.
template <class Change>
c10::IValue with_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList() || !any_tensor(value, may_be_deferred)) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), change));
  return list;
}

// Null unless the tensor is deferred.
std::shared_ptr<Buffer> buffer_of(const at::Tensor& x);

// With `like`, the new tensor has its dispatch keys, as a view has.
at::Tensor deferred_tensor(std::shared_ptr<Buffer> buffer, const Geometry& geometry,
                           const at::Tensor* like = nullptr);
at::Tensor plain_tensor(c10::Storage storage, const Geometry& geometry, const at::Tensor* like = nullptr);

// Drops the references that `deferred_tensor` has kept to gradients, if nobody else holds those any more.
void release_gradients();

}  // namespace repro::binding::fusion
