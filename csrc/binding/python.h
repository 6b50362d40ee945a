// What the hooks need to call Python in the middle of a call.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "binding/ops.h"

namespace repro::binding {

// Keeps our own calls from the hooks, autocast and __torch_function__, however Python's function ends.
class Unseen {
 public:
  Unseen() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Unseen() { Functions::set_disabled_state(before_); }

 private:
  using Functions = at::impl::PythonTorchFunctionTLS;
  const at::impl::TorchFunctionDisabledState before_ = Functions::get_disabled_state();
  const at::AutoGradMode grad_mode_{at::GradMode::is_enabled()};
  const c10::impl::ExcludeDispatchKeyGuard bypass_{c10::autocast_dispatch_keyset.add(kBypass)};
};

// Whether autograd may record this call, or an autograd.Function around it. Such a function turns off both
// kinds of gradient for its forward pass, while no_grad turns off only one.
inline bool may_be_recorded() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return state.get_grad_mode() || (!state.get_fw_grad_mode() && !state.get_inference_mode());
}

inline py::object to_python(const c10::IValue& value, const c10::Argument& argument) {
  if (value.isInt()) {
    c10::TypePtr type = argument.real_type();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (type->kind() == c10::ScalarTypeType::Kind) return py::cast(value.toScalarType());
  }
  // torch.pow(2, x) makes its number a tensor on x's GPU. torch turns only a CPU's back into a number.
  if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu())
    return py::cast(value.toTensor());
  return torch::jit::toPyObject(value);
}

}  // namespace repro::binding
