// Fusion's part of the guard's hook. It sees the calls that have a large or a deferred tensor. A call with a
// recipe is deferred; any other runs at once on plain tensors, and its large results become deferred ones.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "binding/fusion/values.h"
#include "binding/kinds.h"

namespace repro::binding::fusion {

// What a thread's guards ask for. No chain starts at a tensor with fewer bytes, and none has one that spans
// `limit`.
struct Settings {
  int64_t least_bytes = 0, limit = 0;
  bool on_cpu = false;
};

// Null if the thread's calls on this backend are not to be deferred. Defined in hooks.cpp.
std::optional<Settings> settings_for(c10::DispatchKeySet keys);

// The least of any thread's `least_bytes`. It is 0 until a guard first fuses, since no tensor is deferred.
inline std::atomic<int64_t> least_bytes_anywhere = 0;

template <class... Args>
[[gnu::flatten]] inline bool wants(c10::DispatchKeySet keys, const Args&... args) {
  const int64_t least = least_bytes_anywhere.load(std::memory_order_relaxed);
  const auto counts = [least](const at::Tensor& x) {
    const c10::Storage& storage = x.unsafeGetTensorImpl()->unsafe_storage();
    return !storage || static_cast<int64_t>(storage.nbytes()) >= least;
  };
  return least && is_on_device(keys) && (any_tensor(args, counts) || ...) && !Inside::flag();
}

// `at_once` runs the operator on the arguments that are then on the stack. `cover` marks its autograd node.
void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack,
          c10::function_ref<void()> at_once, c10::function_ref<void()> cover = nullptr);

// Hooks the operators that the guard itself need not see: views, and some that only call others.
void add_own_hooks();

}  // namespace repro::binding::fusion
