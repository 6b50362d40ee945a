// Fusion's own hooks, for operators that the guard need not see. All but two only save speed: an
// operator that has no hook asks a deferred tensor for its storage, which computes it.
#include <ATen/InferSize.h>
#include <ATen/Operators.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <torch/library.h>

#include "binding/fusion/calls.h"
#include "binding/fusion/tensor.h"

namespace repro::binding::fusion {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::SymIntArrayRef;

constexpr DispatchKeySet kBelow(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

template <class Op>
std::string name_of() {
  return c10::toString(c10::OperatorName(Op::name, Op::overload_name));
}

// Whether torch would make this view of so many elements. If not, it raises its own error.
bool lies_within(const Geometry& view, int64_t elements) {
  int64_t last = view.offset;
  for (size_t d = 0; d < view.sizes.size(); ++d) {
    if (view.sizes[d] < 1 || view.strides[d] < 0 ||
        (view.sizes[d] > 1 && std::max(view.sizes[d], view.strides[d]) > INT32_MAX))
      return false;
    if ((last += (view.sizes[d] - 1) * view.strides[d]) >= elements) return false;
  }
  return view.offset >= 0 && view.offset < elements;
}

// `change` turns the tensor's geometry into the view's, or returns false.
template <class Op, class Change, class... Args>
void hook_view(torch::Library& library, Change change, Tensor (*)(const Tensor&, Args...)) {
  library.impl(name_of<Op>().c_str(), [change](DispatchKeySet keys, const Tensor& x, Args... args) {
    if (C10_UNLIKELY(may_be_deferred(x)) && !has_names(x)) {
      const Lock lock;
      const auto buffer = buffer_of(x);
      Geometry view = Geometry::of(x);
      if (buffer && change(view, args...) && view.sizes.size() == view.strides.size() &&
          lies_within(view, buffer->value()->bytes / x.element_size()))
        return deferred_tensor(buffer, view, &x);
    }
    return Op::redispatch(keys & kBelow, x, args...);
  });
}

bool restride(Geometry& view, SymIntArrayRef sizes, SymIntArrayRef strides) {
  const auto new_sizes = c10::asIntArrayRefSlowOpt(sizes), new_strides = c10::asIntArrayRefSlowOpt(strides);
  if (!new_sizes || !new_strides) return false;
  view.sizes = c10::DimVector(*new_sizes), view.strides = c10::DimVector(*new_strides);
  return true;
}

bool as_strided(Geometry& view, SymIntArrayRef sizes, SymIntArrayRef strides,
                const std::optional<c10::SymInt>& offset) {
  if (offset) view.offset = offset->maybe_as_int().value_or(-1);
  return restride(view, sizes, strides);
}

bool reshape(Geometry& view, SymIntArrayRef any_sizes) {
  const auto given = c10::asIntArrayRefSlowOpt(any_sizes);
  if (!given) return false;
  const c10::DimVector sizes = at::infer_size_dv(*given, c10::multiply_integers(view.sizes));
  const auto strides = at::detail::computeStride(view.sizes, view.strides, sizes);
  if (strides) view.sizes = sizes, view.strides = *strides;
  return strides.has_value();
}

// `backend` gives the keys that the operator's arguments ask for, beside those of its tensors.
template <class Op, class Backend, class... Args>
void hook_composite(torch::Library& library, Backend backend, Tensor (*)(const Tensor&, Args...)) {
  struct Boxed final : c10::OperatorKernel {
    void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
      call(op, keys, stack, [&] { op.redispatchBoxed(keys, stack); });
    }
  };
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  const auto boxed = c10::BoxedKernel::makeFromFunctor(std::make_unique<Boxed>());
  library.impl(name_of<Op>().c_str(), [=](DispatchKeySet keys, const Tensor& x, Args... args) {
    const bool is_wanted = wants(keys & kBelow, x);
    keys = (keys & kBelow) | backend(args...);
    return is_wanted ? c10::impl::BoxedKernelWrapper<Tensor(const Tensor&, Args...)>::call(boxed, op, keys, x,
                                                                                           args...)
                     : Op::redispatch(keys, x, args...);
  });
}

// `parameter.data = x` copies the storage without asking for it. It calls this operator first.
bool can_take_data_of(const Tensor& tensor, const Tensor& x) {
  if (may_be_deferred(x)) x.has_storage();
  return at::native::_has_compatible_shallow_copy_type(tensor, x);
}

// It reads the storage without asking for it, and would take a tensor with none for empty.
const Tensor& resize_with_storage(DispatchKeySet keys, const Tensor& x, SymIntArrayRef sizes,
                                  std::optional<at::MemoryFormat> format) {
  if (may_be_deferred(x)) x.has_storage();
  return at::_ops::resize_::redispatch(keys & kBelow, x, sizes, format);
}

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void add_own_hooks() {
  using namespace at::_ops;
  const auto library_for = [](DispatchKey key) -> torch::Library& {  // it is never destroyed
    return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };
  torch::Library& library = library_for(DispatchKey::BackendSelect);
  hook_view<at::_ops::as_strided>(library, fusion::as_strided, &at::_ops::as_strided::call);
  hook_view<_reshape_alias>(library, restride, &_reshape_alias::call);
  hook_view<view>(library, fusion::reshape, &view::call);
  hook_view<_unsafe_view>(library, fusion::reshape, &_unsafe_view::call);
  hook_view<alias>(library, [](Geometry&) { return true; }, &alias::call);

  const auto none = [](const auto&...) { return DispatchKeySet(); };
  hook_composite<at::_ops::clone>(library, none, &at::_ops::clone::call);
  hook_composite<repeat>(library, none, &repeat::call);
  hook_composite<new_zeros>(library, none, &new_zeros::call);
  hook_composite<new_empty_strided>(library, none, &new_empty_strided::call);

  library.impl("resize_", TORCH_FN(resize_with_storage));
  for (const DispatchKey key :
       {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::BackendSelect})
    library_for(key).impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data_of));

  // torch has a kernel of its own on this key, which only adds the key of the result's backend.
  NoWarnings quiet;
  const c10::WarningUtils::WarningHandlerGuard no_warning(&quiet);
  const auto of_result = [](auto dtype, auto layout, auto device, const auto&...) {
    return DispatchKeySet(c10::computeDispatchKey(dtype, layout, device));
  };
  hook_composite<_to_copy>(library, of_result, &_to_copy::call);
}

}  // namespace repro::binding::fusion
